"""What people who come from other tools type, and the switches for trying things out."""

import json
import re
from pathlib import Path

import pytest

from tests.support import runs


@pytest.fixture
def train(command):
    data = runs.write_jsonl("rows.jsonl", runs.chats(10))
    return lambda *arguments: command("train", data, "train.dataloader.global_batch_size=1", *arguments, kind="sft")


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("train.learning_rate=1e-4", "'train.optimizer.lr'"),
        ("num_train_epochs=2", "'train.max_epochs'"),
        ("model.lora.lora_alpha=8", "'model.lora.alpha'"),
        ("train.warmup_ratio=0.1", "warmup_iters'. A value below 1 is a share"),
        ("train.packing=true", "Remove it: batches have no padding"),
    ],
)
def test_a_peers_key_gets_our_name(train, override, hint):
    status, _, err = train(override)
    assert status == 2
    assert hint in err
    assert "Choose from" not in err


def test_a_peers_flag_and_file_get_our_names(train, espalier, capsys):
    with pytest.raises(SystemExit):
        train("--learning_rate", "1e-4", "--lora-rank=8")
    err = capsys.readouterr().err
    assert "--learning_rate: Here it is 'train.optimizer.lr'" in err
    assert "--lora-rank: Here it is 'model.lora.r'" in err
    Path("theirs.yaml").write_text("model_name_or_path: a/b\nstage: sft")
    assert "espalier convert theirs.yaml" in espalier("train", "theirs.yaml")[2]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("sft --model a/b", "`espalier convert` writes that config"),
        ("chat job.yaml", "Here it is `espalier infer MODEL`"),
        ("export --adapters run --merge_lora true", "--adapters: Give the folder as the first argument"),
        ("export --adapters=run", "--adapters: Give the folder as the first argument"),
        ("infer run --max_new_tokens 8", "--max_new_tokens: Here it is max_new_tokens=VALUE"),
        ("train --model=a/b", "--model: Here it is 'model.name_or_path'"),
    ],
)
def test_a_peers_command_gets_ours(espalier, capsys, typed, hint):
    with pytest.raises(SystemExit, match="2"):
        espalier(*typed.split())
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize(("override", "steps"), [("max_epochs=1.0", 10), ("max_epochs=0.3", 3), ("max_iters=2e0", 2)])
def test_lengths_as_people_type_them(make, override, steps):
    key, value = override.split("=")
    options = {f"train.{key}": float(value), "train.dataloader.global_batch_size": 1}
    assert repr(make("sft", runs.chats(10), options).max_iters) == str(steps)


@pytest.mark.slow
def test_a_dry_run_predicts_the_run_and_writes_nothing(train, make, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("framework.engine.engine.Engine.load", lambda self: pytest.fail("weights were loaded"))
        status, out, _ = train("--dry-run", "train.max_epochs=0.5")
    assert status == 0
    assert not Path("run").exists()
    lines = dict(re.findall(r"(\w+): +(.*)", out))
    assert list(lines) == ["steps", "tokens", "parameters", "memory", "disk"]
    assert train("train.max_epochs=0.5")[0] == 0
    log = runs.read_log("run")
    assert lines["steps"].startswith(f"{len(log)} of")
    assert lines["tokens"].startswith(
        f"{round(sum(line['tokens_per_second'] * line['step_seconds'] for line in log)):,},"
    )
    written = sum(path.stat().st_size for path in Path("run").rglob("*.safetensors")) / 2**20
    assert float(lines["disk"].split()[1]) == pytest.approx(written, abs=0.06)
    assert "another recipe" in train("--dry-run", "train.seed=1")[2]
    assert "would be removed" in train("--dry-run", "--overwrite", "train.seed=1")[1]
    assert len(runs.read_log("run")) == 5


def test_overwriting_removes_only_what_a_run_wrote(train):
    assert train("train.max_iters=3", "dataset.val_ratio=0.2", "train.checkpoint.best.metric_key=loss")[0] == 0
    own = [Path("run", name) for name in ("notes.txt", "checkpoints/keep.txt", "tensorboard/mine")]
    for path in own:
        path.write_text("mine")
    assert train("--overwrite", "train.max_iter=1")[0] == 2
    Path("run/output/rows.jsonl").write_text(Path("rows.jsonl").read_text())
    assert "overwriting would remove" in train("--overwrite", "dataset.train=run/output/*.jsonl")[2]
    assert len(runs.read_log("run")) == 3
    assert train("--overwrite", "train.max_iters=1", "train.seed=1")[0] == 0
    assert [line["step"] for line in runs.read_log("run")] == [1]
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["keep.txt", "step-00000001"]
    assert not Path("run/output_best").exists()
    assert all(path.read_text() == "mine" for path in own)


def test_train_returns_the_last_metrics_and_need_not_export(make):
    def trainer():
        options = {"train.export": False, "train.max_iters": 2}
        return make("sft", runs.chats(4), options, eval_dataset=runs.chats(2, 1), work_dir="run")

    metrics = trainer().train()
    assert metrics["step"] == 2
    assert metrics["train_loss"] == runs.read_log("run")[-1]["loss"]
    assert metrics["ppl"] == runs.read_log("run", "eval")[-1]["ppl"]
    assert not Path("run/output").exists()
    assert trainer().train() == metrics


@pytest.mark.slow
def test_a_notebook_shows_progress(saved):
    import nbclient
    import nbformat

    cfg = {"model": saved(), "train": {"max_iters": 3, "export": False}}
    code = f"""
import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from framework import build_trainer
build_trainer("sft-trainer", {{"cfg_file": {cfg!r}, "train_dataset": {runs.chats(4)!r}}}).train()["step"]"""
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), timeout=300)
    shown = [output["data"] for output in notebook.cells[0].outputs if "data" in output]
    bars = [data for data in shown if "<progress" in data.get("text/html", "")]
    assert [bar["text/plain"].split()[:2] for bar in bars] == [["train", "3/3"]]
    assert "loss" in bars[0]["text/plain"]
    assert json.loads(shown[-1]["text/plain"]) == 3
