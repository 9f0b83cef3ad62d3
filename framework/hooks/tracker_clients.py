"""Sends a run's config and metrics to W&B, MLflow or SwanLab, through their own clients.

Each client takes its server, its login and its mode from its own environment variables.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_PROJECT = "espalier"
_MOST_MLFLOW_PARAMETERS, _LONGEST_MLFLOW_VALUE = 100, 500


class TrackedRun:
    """A run on one tracker.

    Args:
        folder: The work folder, whose name becomes the run's.
        config: The run's config.
        run_id: The `id` of the run to continue, or None for a new one.
    """

    id: str

    def __init__(self, folder: Path, config: Mapping[str, Any], run_id: str | None) -> None: ...

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def finish(self, has_failed: bool) -> None:
        raise NotImplementedError


class WandbRun(TrackedRun):
    def __init__(self, folder: Path, config: Mapping[str, Any], run_id: str | None) -> None:
        import wandb

        self.is_own = wandb.run is None  # A sweep's agent, or the user's program, may have started one.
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
    def __init__(self, folder: Path, config: Mapping[str, Any], run_id: str | None) -> None:
        import mlflow
        from mlflow.entities import Param

        self.client, active = mlflow.MlflowClient(), mlflow.active_run()
        self.is_own = active is None
        if active is None and run_id is not None:
            self.id = run_id
            self.client.update_run(run_id, status="RUNNING")
            return  # MLflow lets no parameter change.
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if active is None:
            experiment = self.client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self.client.create_experiment(name)
        self.id = (active or self.client.create_run(experiment_id, run_name=folder.name)).info.run_id
        parameters = [Param(_mlflow_key(key), str(value)[:_LONGEST_MLFLOW_VALUE]) for key, value in _flat(config)]
        for start in range(0, len(parameters) if self.id != run_id else 0, _MOST_MLFLOW_PARAMETERS):
            self.client.log_batch(self.id, params=parameters[start : start + _MOST_MLFLOW_PARAMETERS])

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self.client.log_batch(self.id, [Metric(_mlflow_key(key), value, now, step) for key, value in metrics.items()])

    def finish(self, has_failed: bool) -> None:
        if self.is_own:
            self.client.set_terminated(self.id, "FAILED" if has_failed else "FINISHED")


class SwanlabRun(TrackedRun):
    def __init__(self, folder: Path, config: Mapping[str, Any], run_id: str | None) -> None:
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
        )
        self.id = self.run.id

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log(dict(metrics), step=step)

    def finish(self, has_failed: bool) -> None:
        self.run.finish("crashed" if has_failed else "success")


CLIENTS: dict[str, type[TrackedRun]] = {"wandb": WandbRun, "mlflow": MlflowRun, "swanlab": SwanlabRun}


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _mlflow_key(name: str) -> str:
    """MLflow refuses other characters in a name, such as that of `ndcg@10`."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
