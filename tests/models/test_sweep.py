"""The sweep of all model types, and some cases that it has found."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import framework
from framework.core import ConfigError
from framework.models.forward import image_check, probe
from tests.support import seeing
from tests.support.runs import user

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "reference" / "models.md"
pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    importlib.import_module("model_sweep.image_trial")
    return importlib.import_module("model_sweep")


def test_the_script_agrees_with_the_table_in_the_docs(sweep, tmp_path):
    expected = {"llama": "tree", "jamba": "tree", "gemma3": "tree", "bloom": "padded", "xlnet": "refused"}
    page = Path(shutil.copy(PAGE, tmp_path))
    command = [sys.executable, ROOT / "tools" / "sweep_models.py", *expected, "--write", page]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "5 types: 3 tree, 1 padded, 1 refused" in finished.stdout
    written, documented = sweep.table.read_table(page), sweep.table.read_table(PAGE)
    assert {name: written[name].outcome for name in expected} == expected
    assert all(written[name] == documented[name] for name in expected)
    assert "FAILED" not in {result.outcome for result in documented.values()}


@pytest.mark.parametrize(
    ("model_type", "outcome", "reason"),
    [
        ("glm_moe_dsa", "tree", "the indexer is unfolded"),  # Its layers pass their selection on.
        ("deepseek_v4", "tree", "the attention is unfolded"),
        ("doge", "one sequence at a time", "past its budget"),
        ("ministral3", "tree", ""),  # It scales queries by their positions.
        ("zaya", "tree", "unfolded"),  # Its mixer returns three tensors.
        ("blt", "padded", "test tree"),  # Its config has no hidden size.
        ("reformer", "refused", "backward pass fails"),
        ("pi0", "refused", "no vocabulary"),
    ],
)
def test_unusual_types_are_exact_or_refused(model_type, outcome, reason, sweep, tmp_path):
    result = sweep.trial.run_trial(model_type, tmp_path)
    assert result.outcome == outcome, result.detail
    assert reason in result.reason


def test_the_sweep_finds_what_the_start_up_check_cannot_see(sweep, tmp_path, monkeypatch):
    """Without the rule on its config, Llama 4 passes the check, and its chunks are taken for a sliding window."""
    monkeypatch.setattr(probe, "sparse_parts", lambda config: [None])
    with pytest.raises(AssertionError, match="not close"):
        sweep.trial.run_trial("llama4_text", tmp_path)


@pytest.mark.parametrize("model_type", ["smolvlm", "llava_onevision"])
def test_image_trials_agree_with_the_table_in_the_docs(model_type, sweep, tmp_path):
    """SmolVLM2's processor asks for a package for videos, and OneVision's scales an image otherwise beside another."""
    documented = sweep.table.read_table(PAGE, sweep.table.ON_IMAGES)
    result = sweep.image_trial.run_image_trial(model_type, tmp_path)
    assert result.outcome == "tree", result.detail
    assert result == documented[model_type]
    assert "FAILED" not in {result.outcome for result in documented.values()}


def test_towers_that_mix_up_the_images_of_a_pass_are_refused(sweep, tmp_path, monkeypatch):
    """Without the layer that merges its patches, MiniCPM-V reads each later image from the first one's patches."""
    monkeypatch.delitem(sweep.image_sizes.CONFIGS, "minicpmv4_6")
    result = sweep.image_trial.run_image_trial("minicpmv4_6", tmp_path)
    assert result[:2] == ("refused", "its towers give an image other features beside another image")


def test_the_start_up_check_skips_layers_that_are_annotated_as_returning_tuples(tmp_path):
    model = seeing.model("gemma4")
    model.config.vision_config.num_hidden_layers = 3
    seeing.save(tmp_path, "gemma4")
    type(model)(model.config).save_pretrained(tmp_path)
    packed = framework.pipeline("chat", model=str(tmp_path), device="cpu").packed
    ran = []
    for number, layer in enumerate(packed.vision.towers.model.vision_tower.encoder.layers):
        layer.mlp.register_forward_hook(lambda *_, number=number: ran.append(number))
    with image_check.shortened(packed), torch.no_grad():
        packed.image_features(packed.vision.processor.probe_images)
    assert ran == [0, 0]


def test_an_image_past_a_window_that_the_start_up_check_did_not_reach_is_refused(tmp_path):
    """The check's images take at most 56 tokens here, and a square one takes 64."""
    path = Path(seeing.save(tmp_path, "gemma4_bidirectional"), "config.json")
    config = json.loads(path.read_text())
    config["text_config"]["sliding_window"] = 58
    path.write_text(json.dumps(config))
    chat = framework.pipeline("chat", model=str(tmp_path), device="cpu")
    with pytest.raises(ConfigError, match="sliding window of 58"):
        chat([{"messages": [user("<image>")], "images": [seeing.picture(0, (32, 32))]}], max_new_tokens=1)


def _trainer(folder, options):
    train = {"work_dir": str(folder / "run"), "precision": "fp32", "max_iters": 1}
    model = {"name_or_path": str(folder / "model")}
    cfg = {"device": "cpu", "model": model, "preprocessor": {"image": options}, "train": train}
    return framework.build_trainer("sft-trainer", {"cfg_file": cfg, "train_dataset": seeing.chats()[:1]})


@pytest.mark.parametrize(
    ("family", "of_tokenizer", "options"),
    [
        ("gemma3", {}, {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
        ("idefics3", {"do_image_splitting": True}, {"do_image_splitting": False}),
    ],
)
def test_an_option_wins_over_the_defaults_of_a_call_and_of_the_tokenizer(family, of_tokenizer, options, tmp_path):
    path = Path(seeing.save(tmp_path / "model", family), "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | of_tokenizer))
    trainer = _trainer(tmp_path, options)
    trainer.train()
    (example,) = trainer.data.train.examples
    row = seeing.chats()[0]
    base, exported = (
        seeing.inputs(transformers.AutoProcessor.from_pretrained(folder), **row)["input_ids"][0].tolist()
        for folder in (tmp_path / "model", trainer.folder.output)
    )
    assert exported != base
    assert example.sequences[0].input_ids.tolist() == exported[: len(example.sequences[0].input_ids)]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma4", {"size": {"height": 48, "width": 48}}, "size: Gemma4Processor has no such option"),
        ("gemma4", {"image_seq_length": 70}, "image_seq_length: Gemma4Processor has no such option"),
        ("qwen3_vl", {"crop_size": {"height": 8, "width": 8}}, "crop_size: Qwen3VLProcessor has no such option"),
        ("gemma3", {"pan_and_scan_max_num_crops": 2}, "unless you set do_pan_and_scan"),
    ],
)
def test_an_option_that_the_processor_would_ignore_is_refused(family, options, message, tmp_path):
    seeing.save(tmp_path / "model", family)
    with pytest.raises(ConfigError, match=message):
        _trainer(tmp_path, options).train()
