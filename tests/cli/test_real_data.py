"""Public files train as they are. They lie beside the checkout, in `shared/data`, or these tests skip."""

import math
from pathlib import Path

import pytest

from tests.support.rows import TEMPLATES
from tests.support.runs import read_log

SHARED = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs shared/data")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "rows"),
    [
        ("dpo", "dpo_en_demo.json", 300),
        ("dpo", "orca_validation.jsonl", 284),
        ("dpo", "instruction_pref.json", 1100),
        ("kto", "kto_en_demo.json", 300),
        ("sft", "gsm8k_train.jsonl", 449),
    ],
)
def test_a_public_file_trains_with_no_row_lost(kind, name, rows, saved, command):
    roomy = f"model.name_or_path={saved(max_position_embeddings=2**15)}", f"preprocessor.max_length={2**15}"
    short = "train.max_iters=2", "train.dataloader.global_batch_size=2"
    status, _, err = command("train", SHARED / name, *roomy, *short, kind=kind)
    assert status == 0, err
    assert f"dataset.train: {rows:,} rows" in err
    assert [0 < line["grad_norm"] < math.inf for line in read_log("run")] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("banking_test.csv", [], 3080),
        ("stsb-en-dev.csv", ['dataset.columns=["sentence1","sentence2","score"]', "train.loss.type=cosent"], 1500),
    ],
)
def test_a_public_table_trains_with_no_row_lost(name, options, rows, command):
    status, _, err = command("train", SHARED / name, *options, "train.max_iters=1", kind="embedding")
    assert status == 0, err
    assert f"dataset.train: {rows:,} rows" in err


@pytest.mark.slow
def test_every_public_file_loads_with_at_most_a_mapping_of_columns(saved, command):
    kinds = {"banking": "embedding", "stsb": "embedding", "gsm8k": "sft", "glaive": "sft", "kto": "kto"}
    model = f"model.name_or_path={saved(max_position_embeddings=2**15)}", f"preprocessor.max_length={2**15}"
    files = [path for path in sorted(SHARED.rglob("*.*")) if path.suffix != ".md"]
    assert len(files) == 14
    for path in files:
        kind = next((kind for word, kind in kinds.items() if word in path.name), "dpo")
        options = {
            "stsb": ['dataset.columns=["sentence1","sentence2","score"]', "train.loss.type=cosent"],
            "glai": [f"preprocessor.chat_template={TEMPLATES / 'qwen2_5.jinja'}"],  # One that has tools.
        }
        status, _, err = command("preview", path, *model, *options.get(path.name[:4], []), kind=kind)
        assert (status, "dropped" in err) == (0, False), err
