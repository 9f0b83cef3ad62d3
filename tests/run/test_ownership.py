"""A work folder loses no file of the user's, and no stale export is taken for the run's model."""

import json
import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from framework import UserError
from framework.cli import main
from framework.core import TrainingError
from framework.core.log import before_and_after
from framework.core.owned import RECORD, Record
from framework.hooks import Hook
from framework.rl import hooks as rl_hooks
from framework.rl.records import _turn_entries
from framework.run.choice import exported_model
from framework.run.work_folder import WorkFolder
from tests.support.kills import contents, plant
from tests.support.runs import chats, pairs, read_log, write_jsonl

pytestmark = pytest.mark.slow
MINE = {
    "output/model.gguf": b"gguf",
    "output/README.md": b"my card",
    "output/adapter/notes.txt": b"notes",
    "output_best/eval.txt": b"scores",
    "checkpoints/step-00000002/why.txt": b"keep",
    "predictions/val-step-00000099.jsonl": b"{}",
    ".partial-draft/a.txt": b"draft",
}
STEP = {"by_epoch": False, "interval": 1}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, saved):
    """A LoRA run of four steps whose best model is that of step 1, which has no checkpoint any more."""
    folder = tmp_path_factory.mktemp("trained")
    train = {"type": "sft-trainer", "work_dir": "run", "max_iters": 4, "optimizer": {"lr": 0.03}}
    train["checkpoint"] = {"period": {**STEP, "interval": 2}, "best": {"metric_key": "loss", "rule": "max"}}
    train["logging"] = {"tensorboard": False}
    cfg = {
        "device": "cpu",
        "model": {"name_or_path": saved(), "lora": {}},
        "dataset": {"train": "rows.jsonl", "val_ratio": 0.25},
        "train": train,
        "evaluation": {"period": STEP},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("ESPALIER_CACHE", str(folder / "cache"))
        write_jsonl("rows.jsonl", chats(8))
        Path("job.json").write_text(json.dumps(cfg))
        assert main(["train", "job.json"]) == 0
        assert [line["step"] for line in read_log("run", "best")] == [1]
    return folder


@pytest.fixture
def job(trained, espalier):
    """Runs a command on a copy of that run, and returns its stdout and stderr."""
    shutil.copytree(trained, ".", dirs_exist_ok=True)

    def run(name, *arguments, status=0):
        config = ["job.json"] if name in ("train", "eval") else []
        found, out, err = espalier(name, *config, *arguments)
        assert found == status, err
        return out, " ".join(err.split())

    return run


def as_released():
    for path in Path("run").rglob(RECORD):
        path.unlink()
    for path in Path("run").rglob("README.md"):  # Their cards had no counts.
        written = path.stat().st_mtime_ns
        path.write_text(re.sub(r"## Data\n\n(- .*\n)+\n", "", path.read_text()))
        os.utime(path, ns=(written, written))


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_a_finished_command_leaves_a_current_export_alone_and_mends_another(job):
    plant("run", MINE)
    before = Path("run/output/model.safetensors").stat()
    _, err = job("train")
    assert Path("run/output/model.safetensors").stat().st_ino == before.st_ino
    best = read_log("run", "best")[0]["value"]
    assert f"the best one is in run/output_best: step 1, with loss {best:.4f}" in err
    assert "8 rows read, 6 used" in err
    assert "8 rows read, 6 used" in Path("run/output_best/README.md").read_text()
    Path("run/output/tokenizer.json").unlink()
    job("train")
    assert Path("run/output/tokenizer.json").exists()
    job("train", "train.export.merge_lora=false")
    assert not Path("run/output/model.safetensors").exists()
    assert contents("run").items() >= {name: MINE[name] for name in MINE if "/." not in f"/{name}"}.items()


@pytest.mark.parametrize("is_released", [False, True])
def test_extending_and_overwriting_keep_the_users_files(job, is_released):
    job("export", "run", "run/output-adapter", "--no-merge", "--last")
    shutil.copytree("run/output", "run/output-unverified")
    if is_released:
        as_released()
    mine = MINE | {"config.json": Path("run/config.json").read_bytes().replace(b'"cpu"', b'"auto"')}
    plant("run", mine)
    mine |= {name: content for name, content in contents("run").items() if name.startswith("output-")}
    for arguments in (
        ["train.max_iters=6"],
        ["train.max_iters=1", "train.checkpoint.period.interval=1", "model.lora=null", "--overwrite"],
    ):
        before = weights("run/output")
        job("train", *arguments)
        assert weights("run/output") != before
        assert {name: Path("run", name).read_bytes() for name in mine} == mine
    assert os.listdir("run/output/adapter") == ["notes.txt"]
    assert os.listdir("run/checkpoints/step-00000002") == ["why.txt"]
    assert sorted(os.listdir("run/checkpoints")) == ["step-00000001", "step-00000002"]
    assert not list(Path("run").rglob("*.kept*"))
    assert not Path("run/output_best/adapter").exists()


@pytest.mark.parametrize(
    "files",
    [
        {"log.jsonl": b'{"mode": "train", "step": 1}\n', "output/a": b"1", "config.json": b"{}"},
        {"log.jsonl": b"text"},
        {"log.jsonl": b"", "config.json": b"{}"},
        {"checkpoints/step-100/model.safetensors": b"1", "checkpoints/step-100/state.json": b"{}"},
        {"dropped.jsonl": b"{}"},
    ],
)
@pytest.mark.parametrize("was_ours", [False, True])
def test_another_tools_folder_is_refused(files, was_ours, trained):
    plant("other", files)
    if was_ours:  # `rm -r other/*` has left the hidden record.
        shutil.copy(trained / "run" / RECORD, "other")
    with pytest.raises(UserError, match="that no run wrote"), WorkFolder("other").claim():
        pass
    assert contents("other") == files


def test_another_model_in_the_place_of_the_export_is_refused(job):
    shutil.rmtree("run/output")
    job("export", "run", "run/output", "--last", "--dtype", "bf16")
    assert "has a 'output' that no run wrote" in job("train", status=2)[1]


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--overwrite", "--dry-run"]])
def test_the_base_of_an_adapter_is_not_replaced(job, flags):
    shutil.copytree("run/output/adapter", "adapter")
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "run/output"}))
    Path("adapter/configuration.json").unlink()
    assert (
        "would overwrite its model"
        in job("train", "model.name_or_path=adapter", "model.lora=null", *flags, status=2)[1]
    )


@pytest.mark.parametrize("is_released", [False, True])
def test_a_shorter_run_does_not_replace_a_finished_model(job, is_released):
    shutil.rmtree("run/checkpoints")
    if is_released:
        as_released()
    before = contents("run")
    for arguments in (["train.max_iters=1"], ["train.max_iters=3", "--dry-run"]):
        assert "holds the model of step 4" in job("train", *arguments, status=2)[1]
    assert contents("run") == before
    assert "last model, of step 4" in job("export", "run", "copy", "--last")[1]
    assert weights("copy") == weights("run/output")


def test_commands_take_the_best_model_or_the_last_and_say_which(job):
    losses = {line["step"]: line["loss"] for line in read_log("run", "eval")}
    for flags, which, step, folder in (([], "best", 1, "output_best"), (["--last"], "last", 4, "output")):
        out, err = job("eval", *flags)
        assert json.loads(out)["loss"] == pytest.approx(losses[step], rel=1e-5)
        assert f"taking the {which} model, of step {step}" in err
        assert f"taking the {which} model" in job("export", "run", which, *flags)[1]
        assert weights(which) == weights(f"run/{folder}")
        assert f"It is in run/{folder}" in job("infer", "run", "max_new_tokens=1", "--prompt", "a", *flags)[1]
    job("export", "run", "alone", "--no-merge")
    assert contents("alone") == contents("run/output_best/adapter")


@pytest.mark.parametrize(("kind", "extra"), [("dpo", []), ("reward", ["model.lora={}"])])
def test_a_best_model_without_a_checkpoint_gets_the_loss_that_was_logged(kind, extra, command):
    settings = {"period": {"max_checkpoint_num": 1}, "best": {"metric_key": "loss", "rule": "max"}}
    rows = write_jsonl("rows.jsonl", pairs(2))
    arguments = rows, f"dataset.val={rows}", "train.max_iters=2", f"train.checkpoint={json.dumps(settings)}", *extra
    assert command("train", *arguments, "train.optimizer.lr=1e-3", kind=kind)[0] == 0
    status, out, err = command("eval", *arguments, kind=kind)
    assert (status, "evaluating run/output_best" in err) == (0, True), err
    assert json.loads(out)["loss"] == pytest.approx(read_log("run", "eval")[0]["loss"], rel=1e-4)


@pytest.mark.parametrize("gone", ["", "model.safetensors"])
def test_an_export_whose_checkpoint_is_pruned_meanwhile_fails(job, gone, monkeypatch):
    def prune(model):
        path = Path("run/checkpoints/step-00000004", gone)
        (Path.unlink if gone else shutil.rmtree)(path)
        return {}

    monkeypatch.setattr("framework.export.from_checkpoint.sample_trained_weights", prune)
    assert "step-00000004" in job("export", "run", "model", "--last", status=2)[1]
    assert not Path("model").exists()


def test_an_export_that_the_run_has_passed_is_stale(job):
    job("train", "train.max_iters=5", "train.export=false")
    with pytest.raises(UserError, match=r"of step 4, is stale.*of step 5"):
        exported_model("run", "last")
    job("train", "train.max_iters=5")
    assert exported_model("run", "last") == "run/output"


def test_an_export_of_a_step_that_the_run_has_taken_back_is_stale(job):
    shutil.rmtree("run/checkpoints/step-00000004")
    for steps in (3, 4):  # The second has the export's step, and other weights, since its schedule was changed.
        job("train", f"train.max_iters={steps}", "train.export=false")
        with pytest.raises(UserError, match="is stale"):
            exported_model("run", "last")


def test_a_run_that_goes_back_gets_the_best_model_of_then(make):
    options = {"train.checkpoint": {"period": {**STEP, "interval": 2}, "best": {"metric_key": "loss"}}}
    options |= {"evaluation.period": STEP, "train.max_iters": 4, "train.optimizer.lr": 1e-3}
    seen = {}

    class Watch(Hook):
        def before_train_iter(self, trainer):
            if trainer.step:
                seen[trainer.step] = weights("run/output_best")
            if trainer.step == 3:
                shutil.copytree("run", "killed")

    make("sft", chats(2), options, work_dir="run", eval_dataset=chats(2), callbacks=Watch()).train()
    assert weights("killed/output_best") == seen[3] != seen[2]
    make("sft", chats(2), options | {"train.max_iters": 2}, work_dir="killed", eval_dataset=chats(2)).train()
    assert weights(exported_model("killed")) == seen[2]
    assert not [*Path("run").glob(".output*"), *Path("killed").glob(".output*")]


@pytest.mark.parametrize(
    "arguments",
    [
        ["train.seed=1"],
        ["dataset.train=fewer.jsonl", "--last"],
        ["dataset.val_ratio=0.5", "--checkpoint", "run/checkpoints/step-00000002"],
        ["train.seed=1", "model.name_or_path=run/output", "model.lora=null", "--untrained"],
    ],
)
def test_trained_rows_do_not_count_as_held_out(job, arguments):
    write_jsonl("fewer.jsonl", chats(8)[1:])
    assert "trained rows could count as held out" in job("eval", *arguments, status=2)[1]


def test_the_advice_for_other_rows_works(job):
    job("eval", "train.seed=1", "dataset.val_ratio=0", f"dataset.val={write_jsonl('other.jsonl', chats(2, seed=5))}")


def test_the_answers_of_a_later_evaluation_are_written_apart(job):
    folder = WorkFolder("run")
    with folder.claim():
        folder.write_predictions("", 0, [{"prediction": "the run's"}])
    before = contents("run/predictions")
    for name, text in (("", "another model's"), ("", "a third's"), ("news", "another set's")):
        folder.write_predictions(name, 0, [{"prediction": text}])
    assert (contents("run/predictions"), len(contents("run/evaluations"))) == (before, 3)


def test_an_edited_report_is_not_replaced(job):
    for _ in range(2):
        job("report", "run", "--samples", "0")
    edited = Path("run/report.html").read_text().replace("</body>", "<p>Mine</p></body>")
    Path("run/report.html").write_text(edited)
    assert "has been edited" in job("report", "run", "--samples", "0", status=2)[1]
    assert Path("run/report.html").read_text() == edited


@pytest.mark.parametrize(("stage", "flags"), [("after_train_iter", {}), ("before_run", {"overwrite": True})])
def test_a_run_whose_folder_is_renamed_stops(stage, flags, make, trained):
    def swap(self, trainer):
        if not Path("moved").exists():
            Path("live").rename("moved")
            shutil.copytree(trained / "run", "live")

    hook = type("Swap", (Hook,), {stage: swap})()
    with pytest.raises(TrainingError, match="has been renamed or removed"):
        make("sft", chats(2), {"train.logging.tensorboard": False}, work_dir="live", callbacks=hook, **flags).train()
    assert contents("live") == contents(trained / "run")


@pytest.mark.parametrize("arguments", [["--dry-run"], [], ["--overwrite"]])
def test_a_disk_that_is_too_small_is_refused_at_the_start(job, arguments, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    before = contents("run")
    assert "its disk has 0.0 MiB free" in job("train", "train.max_iters=9", *arguments, status=2)[1]
    assert contents("run") == before


def test_a_terminated_export_leaves_nothing(job, monkeypatch):
    monkeypatch.setattr("framework.export.write.write_description", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    job("export", "run", "models/new", "--last", status=143)
    assert os.listdir("models") == []


def test_the_summarys_before_is_the_first_steps_loss_at_any_interval(make):
    first = []
    for interval in (1, 3):
        trainer = make(
            "sft", chats(2), {"train.max_iters": 3, "train.logging.interval": interval, "train.export": False}
        )
        trainer.train()
        lines = map(json.loads, trainer.log.path.read_text().splitlines())
        first.append(before_and_after(lines)["training loss"][0])
    assert first == [read_log("run0")[0]["loss"]] * 2


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROLLOUT_FILES", 3), ("MAX_ROLLOUT_BYTES", 35)])
def test_rollouts_are_bounded(limit, value, monkeypatch):
    monkeypatch.setattr(rl_hooks, limit, value)
    hook = rl_hooks.RolloutLogHook(lambda: [{"a": "b"}])
    for step in range(1, 8):
        hook.after_train_iter(SimpleNamespace(folder=WorkFolder("run"), step=step, max_iters=9, train_outputs={}))
        if step == 2:
            plant("run", {"rollouts/step-00000002.jsonl": b"annotated"})
    assert sorted(int(name[5:13]) for name in os.listdir("run/rollouts")) == [1, 2, 6, 7]
    assert len(Record.read(Path("run")).files) == 3


def test_a_rollout_stores_each_token_once():
    turns = [(np.arange(10 * number + 5), SimpleNamespace(tokens=[10 * number + 5])) for number in range(50)]
    entries = _turn_entries(SimpleNamespace(turns=turns))
    assert [token for entry in entries for token in entry["added_ids"] + entry["completion_ids"]] == list(range(496))
