"""The shipped configs, run on a tiny model."""

import csv
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from framework.cli import main
from tests.support import oracle, tiny
from tests.support.gpt3 import write_gpt3
from tests.support.runs import assistant, read_log, user, weights

CONFIGS = Path(__file__).parents[2] / "configs"
NAMES = {path.name for path in CONFIGS.iterdir() if path.suffix in (".json", ".yaml")}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(NAMES - {"agent.json"}))  # A random model never names a city.
def test_an_example_lowers_its_held_out_loss(name, saved, encoder):
    Path("configs").symlink_to(CONFIGS)
    model = encoder() if name.startswith(("class", "emb", "rerank")) else saved()
    if name == "gpt3.json":
        model = write_gpt3("gpt3")
    overrides = [f"model.name_or_path={model}", "train.work_dir=run", "evaluation.at_start=true"]
    if name in (
        "classification.json",
        "embedding.json",
    ):  # A random model learns nothing about unseen texts from these few.
        overrides += ["dataset.val_ratio=0", "dataset.val=configs/data/support_topics.csv"]
    if name == "reranker.json":
        overrides += ["dataset.val_ratio=0", "dataset.val=configs/data/support_mined.jsonl", "train.optimizer.lr=1e-3"]
    if name == "reasoning.json":  # The tiny model's own template writes no reasoning.
        overrides += [f"preprocessor.chat_template={Path(find_spec('trl').origin).parent}/chat_templates/qwen3.jinja"]
    if name == "distill.json":
        teacher = tiny.save("teacher", "qwen3")
        overrides += [f"teacher.name_or_path={teacher}", "train.optimizer.lr=1e-3", "train.max_iters=6"]
    if name == "grpo.json":  # A random model can only learn to be brief.
        overrides += ["train.optimizer.lr=1e-2", "train.max_iters=8"]
    assert main(["train", f"configs/{name}", *overrides, "train.precision=fp32", "train.max_epochs=1"]) == 0
    first, *_, last = read_log("run", "eval")
    assert last["reward"] > first["reward"] if name == "grpo.json" else last["loss"] < first["loss"]


@pytest.mark.slow
def test_the_agents_task_needs_both_turns_and_holds_out_its_cities(saved, espalier):
    train, val = (
        [json.loads(line)["route"] for line in (CONFIGS / "data" / name).read_text().splitlines()]
        for name in ("parcels.jsonl", "parcels_val.jsonl")
    )
    assert not {city for route in train for city in route} & {city for route in val for city in route}
    code = (CONFIGS / "agent.py").read_text().partition("\n\n")[2]
    assert code in (CONFIGS.parent / "docs/tutorials/agent.md").read_text()
    start, depot, end = train[0]
    visits = [[depot, end], [depot, depot], [start, end], [end], [f"{depot} {end}"]]
    replies = [[f"{city}<|im_end|>" for city in turns] for turns in visits]
    Path("replies.jsonl").write_text(json.dumps({"row": 1, "replies": replies}))
    status, _, _ = espalier(
        "sample", "agent", f"model.name_or_path={saved()}", "train.rollout.max_new_tokens=200",
        "--replies", "replies.jsonl", "--output", "tried.jsonl",
    )  # fmt: skip
    assert status == 0
    assert [json.loads(line)["reward"] for line in Path("tried.jsonl").read_text().splitlines()] == [1, 0.25, 0, 0, 0]


@pytest.mark.slow
def test_each_custom_component_does_its_part(saved, espalier):
    status, _, _ = espalier(
        "train",
        "custom",
        f"model.name_or_path={saved()}",
        "train.precision=fp32",
        "dataset.val_ratio=0",
        f"dataset.val={CONFIGS}/data/votes.csv",
    )
    assert status == 0
    steps, before, after = read_log("work_dirs/custom"), oracle.load(saved()), oracle.load("work_dirs/custom/output")
    assert steps[0]["loss"] == pytest.approx(1.0)
    changed = {name for name, value in weights(before).items() if not value.equal(after.get_parameter(name))}
    assert changed == {name for name in weights(before) if ".layers.1." in name}
    spikes = json.loads(Path("work_dirs/custom/spikes.json").read_text())
    assert spikes == [line["step"] for line in steps if line["grad_norm"] > 1]
    assert read_log("work_dirs/custom", "start")[0]["strategy"] == "DistributedDataParallel"
    with (CONFIGS / "data/votes.csv").open() as file:
        votes = [
            (row["question"], row[row["winner"]], row["ba"["ab".index(row["winner"])]]) for row in csv.DictReader(file)
        ]
    losses = [
        [oracle.sft_loss(after, tiny.tokenizer(), [{"messages": [user(q), assistant(a)]}]) for a in both]
        for q, *both in votes
    ]
    assert read_log("work_dirs/custom", "eval")[0]["win_rate"] == sum(bool(won < lost) for won, lost in losses) / 6


def test_list_shows_options_and_plugins(espalier):
    status, out, _ = espalier("list")
    assert status == 0
    assert all(
        name in out for name in ("dpo-trainer", "EarlyStopHook", "metric_key (required)", "chat: espalier", "AdamW")
    )
    _, out, _ = espalier("list", "SpikeHook", "--json", "--plugins", CONFIGS / "custom.py")
    assert json.loads(out)["options"] == {"limit": 10.0}
    assert "Did you mean 'losses'" in espalier("list", "loses")[2]


def test_copying_the_examples_keeps_a_users_changes(espalier):
    Path("configs").mkdir()
    Path("configs/kto.json").write_text("mine")
    assert "cannot read the file" in espalier("train", "configs/ipo.json")[2]  # It is the user's own folder.
    assert espalier("examples")[0] == 0
    assert Path("configs/kto.json").read_text() == "mine"
    assert Path("configs/data/votes.csv").exists()
