"""Sends a run's config and metrics to W&B, MLflow or SwanLab, through their own clients.

Each client takes its server, its login and its mode from its own environment variables.
"""

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from framework.core.secret import hidden_arguments

_PROJECT = "espalier"
_EXPERIMENT_ID = "MLFLOW_EXPERIMENT_ID"  # `mlflow.set_experiment` sets it too.
_MOST_MLFLOW_PARAMETERS = 100
_LONGEST_MLFLOW_VALUE = 500


class TrackedRun:
    """A run on one tracker.

    Args:
        folder: The work folder, whose name becomes the run's.
        config: The run's config, with its secrets hidden.
        run_id: The `id` of the run to continue, or None for a new one.

    Attributes:
        takes_steps_again: Whether the tracker accepts a value for a step that it has had one for.
    """

    id: str
    takes_steps_again = True

    def __init__(self, folder: Path, config: Mapping[str, object], run_id: str | None) -> None: ...

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Send the metrics of one step. A step may come again, after an evaluation or a resume."""

    def finish(self, has_failed: bool) -> None:
        """End the run on the tracker, unless the user's own program has started it."""


class WandbRun(TrackedRun):
    def __init__(self, folder: Path, config: Mapping[str, object], run_id: str | None) -> None:
        import wandb

        self.is_own = wandb.run is None  # A sweep's agent, or the user's program, may have started one.
        with _hidden_command_line():
            self.run = wandb.run or wandb.init(
                project=os.environ.get("WANDB_PROJECT", _PROJECT),
                name=os.environ.get("WANDB_NAME", folder.name),
                dir=os.environ.get("WANDB_DIR", str(folder)),
                id=run_id,
                resume="allow",
            )
        self.id = self.run.id
        self.run.config.update(config, allow_val_change=True)
        # W&B's own counter cannot go back to a checkpoint, or take a second line for a step.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log({"step": step, **metrics})

    def finish(self, has_failed: bool) -> None:
        if self.is_own:
            self.run.finish(exit_code=int(has_failed))


class MlflowRun(TrackedRun):
    """Starts runs as `mlflow.start_run` does, so MLflow itself follows its variables and `mlflow.set_experiment`.

    A run that the user names or has started is used itself. Parameters cannot change, so if another trainer has used
    it already, this one gets a run nested in it.
    """

    def __init__(self, folder: Path, config: Mapping[str, object], run_id: str | None) -> None:
        import mlflow

        self.client = mlflow.MlflowClient()
        self.started: list[str] = []  # The runs to end, the outermost first.
        parameters = {_mlflow_key(key): str(value)[:_LONGEST_MLFLOW_VALUE] for key, value in _flat(config)}
        try:
            self.id = self._choose_run(folder.name, parameters, run_id)
            if self.id != run_id:
                self._log_parameters(parameters)
        except BaseException:
            self.finish(has_failed=True)  # The next trainer would take a run that is left active for the user's.
            raise

    def _choose_run(self, name: str, parameters: Mapping[str, str], run_id: str | None) -> str:
        import mlflow

        if mlflow.active_run() is None and os.environ.get("MLFLOW_RUN_ID"):
            self._start()
        active = mlflow.active_run()
        if active is None:
            if run_id is not None and self._can_continue(run_id):
                return self._start(run_id=run_id)
            return self._start(run_name=name, experiment_id=self._default_experiment())
        given = active.info.run_id
        if run_id == given:
            return given
        if run_id is not None and self.client.get_run(run_id).data.tags.get("mlflow.parentRunId") == given:
            return self._start(run_id=run_id)
        logged = self.client.get_run(given).data.params
        if "train.type" in logged or any(logged.get(key, value) != value for key, value in parameters.items()):
            return self._start(run_name=name, experiment_id=active.info.experiment_id)
        return given

    def _start(self, run_id: str | None = None, run_name: str | None = None, experiment_id: str | None = None) -> str:
        import mlflow

        run = mlflow.start_run(run_id, experiment_id, run_name, nested=mlflow.active_run() is not None)
        self.started.append(run.info.run_id)
        return self.started[-1]

    def _can_continue(self, run_id: str) -> bool:
        """Return whether the run is not deleted, and in the experiment whose id is set, if one is."""
        info = self.client.get_run(run_id).info
        return info.lifecycle_stage == "active" and os.environ.get(_EXPERIMENT_ID) in (None, "", info.experiment_id)

    def _default_experiment(self) -> str | None:
        """Return the id of the project's experiment, or None if the user has chosen one."""
        if os.environ.get(_EXPERIMENT_ID) or os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            return None
        experiment = self.client.get_experiment_by_name(_PROJECT)
        return experiment.experiment_id if experiment else self.client.create_experiment(_PROJECT)

    def _log_parameters(self, parameters: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        entries = [Param(key, value) for key, value in parameters.items()]
        for start in range(0, len(entries), _MOST_MLFLOW_PARAMETERS):
            self.client.log_batch(self.id, params=entries[start : start + _MOST_MLFLOW_PARAMETERS])

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self.client.log_batch(self.id, [Metric(_mlflow_key(key), value, now, step) for key, value in metrics.items()])

    def finish(self, has_failed: bool) -> None:
        import mlflow

        status = "FAILED" if has_failed else "FINISHED"
        while self.started:
            run_id = self.started.pop()
            active = mlflow.active_run()
            if active is not None and active.info.run_id == run_id:
                mlflow.end_run(status)
            else:
                self.client.set_terminated(run_id, status)


class SwanlabRun(TrackedRun):
    takes_steps_again = False

    def __init__(self, folder: Path, config: Mapping[str, object], run_id: str | None) -> None:
        import swanlab

        def unless_set(default: str, *variables: str) -> str | None:
            return None if any(f"SWANLAB_{name}" in os.environ for name in variables) else default

        self.run = swanlab.init(
            project=unless_set(_PROJECT, "PROJECT_NAME", "PROJ_NAME"),
            name=unless_set(folder.name, "EXPERIMENT_NAME", "EXP_NAME"),
            log_dir=unless_set(str(folder / "swanlog"), "LOG_DIR", "LOGDIR"),
            config=dict(config),
            id=run_id,
            resume="allow" if run_id else None,
            # Its record of the runtime has the command line, which it reads from the operating system.
            settings=swanlab.Settings(probe=swanlab.Settings.Probe(runtime=False)) if _has_secret_argument() else None,
        )
        self.id = self.run.id

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log(dict(metrics), step=step)

    def finish(self, has_failed: bool) -> None:
        self.run.finish("crashed" if has_failed else "success")


CLIENTS: dict[str, type[TrackedRun]] = {"wandb": WandbRun, "mlflow": MlflowRun, "swanlab": SwanlabRun}


@contextmanager
def _hidden_command_line() -> Iterator[None]:
    """W&B records `sys.argv` when a run starts, and an override there may give a secret."""
    words = sys.argv
    sys.argv = hidden_arguments(words)
    try:
        yield
    finally:
        sys.argv = words


def _has_secret_argument() -> bool:
    return hidden_arguments(sys.argv) != sys.argv


def _flat(section: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _mlflow_key(name: str) -> str:
    """MLflow refuses other characters in a name, such as that of `ndcg@10`."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
