"""Experiment trackers, through their real clients and without their servers."""

import json
import shutil
from pathlib import Path

import pytest

from framework.core.errors import ConfigError
from framework.hooks import tracker_clients
from tests.support import runs


@pytest.fixture
def run(make):
    def trainer(names, **arguments):
        options = {"train.logging.report_to": names, "train.max_iters": 4, "train.export": False}
        return make("sft", runs.chats(2), options, eval_dataset=runs.chats(2, 1), work_dir="run", **arguments)

    return trainer


@pytest.fixture(autouse=True)
def no_secret_is_tracked(monkeypatch):
    """The clients record the command line, where an override may give a secret."""
    monkeypatch.setattr("sys.argv", ["espalier", "train", "c.json", 'train.rewards=[{"api_key": "Tr4ck3dKey"}]'])
    yield
    assert [path for path in Path().rglob("*") if path.is_file() and b"Tr4ck3dKey" in path.read_bytes()] == []


def cut_and_resume(run, name):
    """Return the run's id, and the logged training losses by step."""
    with pytest.raises(runs.Killed):
        run([name], callbacks=runs.KillBefore(3)).train()
    first = tracked_id(name)
    run(name).train()
    assert tracked_id(name) == first
    return first, [(line["step"], line["loss"]) for line in runs.read_log("run")]


def tracked_id(name):
    return json.loads(Path("run/trackers.json").read_text())[name]


@pytest.fixture(scope="module")
def mlflow_store(tmp_path_factory):
    """One database serves all tests, since making its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture
def mlflow(mlflow_store, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # This and the next undo what `set_experiment` does.
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    yield mlflow
    assert mlflow.active_run() is None


def track(mlflow, rate, run_id=None):
    """Send one step as a trainer with this rate would, and return MLflow's record of the run."""
    tracked = tracker_clients.MlflowRun(Path("job"), {"train": {"type": "sft-trainer", "lr": rate}}, run_id)
    tracked.log(1, {"train/loss": rate})
    tracked.finish(has_failed=False)
    return mlflow.get_run(tracked.id)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME", "set_experiment"])
def test_mlflow_chooses_the_experiment(way, mlflow, monkeypatch):
    earlier = track(mlflow, 1)
    assert mlflow.get_experiment(earlier.info.experiment_id).name == "espalier"
    chosen = mlflow.create_experiment(way)
    if way == "set_experiment":
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "overruled")
        mlflow.set_experiment(way)
        assert track(mlflow, 1, earlier.info.run_id).info.experiment_id == chosen
    else:
        monkeypatch.setenv(way, chosen if way.endswith("ID") else way)
    info = track(mlflow, 1).info
    assert (info.experiment_id, info.run_name, info.status) == (chosen, "job", "FINISHED")


@pytest.mark.slow
@pytest.mark.parametrize("is_active", [True, False])
def test_a_second_trainer_in_the_users_mlflow_run_gets_a_nested_one(is_active, mlflow, monkeypatch):
    given = mlflow.start_run().info.run_id
    if not is_active:
        mlflow.end_run()

    def in_given(*arguments):
        if not is_active:
            monkeypatch.setenv("MLFLOW_RUN_ID", given)
        return track(mlflow, *arguments)

    assert in_given(1).info.run_id == given
    second = in_given(2)
    assert second.data.tags["mlflow.parentRunId"] == given
    assert in_given(2, second.info.run_id).info.run_id == second.info.run_id
    assert in_given(1, given).info.status == ("RUNNING" if is_active else "FINISHED")
    for rate, data in ((1, mlflow.get_run(given).data), (2, second.data)):
        assert (data.params["train.lr"], data.metrics["train/loss"]) == (str(rate), rate)
    mlflow.end_run()


@pytest.mark.slow
def test_mlflow_gets_one_run(run, mlflow):
    run_id, losses = cut_and_resume(run, "mlflow")
    client = mlflow.MlflowClient()
    assert [(point.step, point.value) for point in client.get_metric_history(run_id, "train/loss")] == losses
    assert [point.step for point in client.get_metric_history(run_id, "eval/ppl")] == [0, 1, 2, 3, 4]
    assert client.get_run(run_id).data.params["train.max_iters"] == "4"
    assert client.get_run(run_id).info.status == "FINISHED"


@pytest.mark.slow
def test_wandb_gets_one_run(run, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run_id, losses = cut_and_resume(run, "wandb")
    wandb.teardown()
    points = []
    for path in sorted(Path("run/wandb").glob(f"offline-run-*/run-{run_id}.wandb")):
        for data in leveldb_records(path):
            items = Record.FromString(data).history.item
            line = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}
            points += [(line["step"], line["train/loss"])] if "train/loss" in line else []
    assert points == losses


def leveldb_records(path):
    """Both clients write LevelDB's log after a header of 7 bytes: parts with a length and a type, in 32 KiB blocks."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 2**15) and room < 7:
            position += room
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record, position = record + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            yield record
            record = b""


@pytest.mark.slow
def test_swanlab_gets_one_run(run, monkeypatch):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    monkeypatch.setenv("SWANLAB_MODE", "offline")
    # Without the process's own command line, which the test cannot change, it takes `sys.argv`.
    monkeypatch.setattr("swanlab.sdk.internal.probe_python.environment.runtime._get_command_linux", lambda: "")
    run_id, losses = cut_and_resume(run, "swanlab")
    paths = Path("run/swanlog").glob(f"run-*/run-{run_id}.swanlab")
    scalars = [Record.FromString(data).scalar for path in paths for data in leveldb_records(path)]
    assert sorted((scalar.step, scalar.value.number) for scalar in scalars if scalar.key == "train/loss") == losses


@pytest.mark.slow
def test_swanlab_shows_the_log_after_steps_were_lost(run, monkeypatch):
    curves = {}

    class KeepsFirstValues(tracker_clients.SwanlabRun):
        """Drops a step that it has had, as SwanLab's client does when it continues a run on a server."""

        def __init__(self, folder, config, run_id):
            self.id = run_id or str(len(curves))
            curves.setdefault(self.id, {})

        def log(self, step, metrics):
            if "train/loss" in metrics:
                curves[self.id].setdefault(step, metrics["train/step_seconds"])

        def finish(self, has_failed):
            pass

    monkeypatch.setitem(tracker_clients.CLIENTS, "swanlab", KeepsFirstValues)
    with pytest.raises(runs.Killed):
        run("swanlab", callbacks=runs.KillBefore(3)).train()
    shutil.copytree("run", "at_step_2")
    run("swanlab").train()
    shutil.copy("run/trackers.json", "at_step_2")  # This is the folder of a run that was killed before it saved again.
    shutil.rmtree("run")
    Path("at_step_2").rename("run")
    run("swanlab").train()
    assert curves[tracked_id("swanlab")] == {line["step"]: line["step_seconds"] for line in runs.read_log("run")}


def test_a_failing_tracker_ends_no_run_and_catches_up_later(run, monkeypatch, capsys):
    sent = []

    class Flaky(tracker_clients.TrackedRun):
        id, is_down = "one", True

        def log(self, step, metrics):
            if step == 2 and self.is_down:
                raise ConnectionError("the server has gone")
            sent.extend([step] * ("train/loss" in metrics))

        def finish(self, has_failed):
            raise SystemExit(1)

    monkeypatch.setitem(tracker_clients.CLIENTS, "wandb", Flaky)
    with pytest.raises(runs.Killed):
        run("wandb", callbacks=runs.KillBefore(4)).train()
    assert "wandb has failed (the server has gone)" in capsys.readouterr().err
    assert sent == [1]
    Flaky.is_down = False
    assert run("wandb").train()["step"] == 4
    assert sent == [1, 2, 3, 4]


def test_a_missing_client_names_its_extra(run, monkeypatch):
    monkeypatch.setattr("framework.hooks.trackers.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'swanlab>="):
        run("swanlab")
