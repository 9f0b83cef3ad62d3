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
_MOST_MLFLOW_PARAMETERS = 100
_LONGEST_MLFLOW_VALUE = 500


class TrackedRun:
    """A run on one tracker.

    Args:
        folder: The work folder, whose name becomes the run's.
        config: The run's config, with its secrets hidden.
        run_id: The `id` of the run to continue, or None for a new one.
    """

    id: str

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
    def __init__(self, folder: Path, config: Mapping[str, object], run_id: str | None) -> None:
        import mlflow
        from mlflow.entities import Param

        self.client = mlflow.MlflowClient()
        active = mlflow.active_run()
        self.is_own = active is None
        if active is not None:
            self.id = active.info.run_id
        elif run_id is not None:
            self.id = run_id
            self.client.update_run(run_id, status="RUNNING")
        else:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            experiment = self.client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self.client.create_experiment(name)
            self.id = self.client.create_run(experiment_id, run_name=folder.name).info.run_id
        if self.id != run_id:  # MLflow lets no parameter of a continued run change.
            parameters = [Param(_mlflow_key(key), str(value)[:_LONGEST_MLFLOW_VALUE]) for key, value in _flat(config)]
            for start in range(0, len(parameters), _MOST_MLFLOW_PARAMETERS):
                self.client.log_batch(self.id, params=parameters[start : start + _MOST_MLFLOW_PARAMETERS])

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self.client.log_batch(self.id, [Metric(_mlflow_key(key), value, now, step) for key, value in metrics.items()])

    def finish(self, has_failed: bool) -> None:
        if self.is_own:
            self.client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


class SwanlabRun(TrackedRun):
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
