"""Measures Espalier's side of each training benchmark. A peer's process does not import this file."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from framework.benchmark.episodes import MAX_EPISODE_TOKENS, TURNS, Observations
from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import MeasurementDone, finish_measurement, seconds_of_epochs
from framework.benchmark.settings import (
    MAX_NEW_TOKENS,
    SAMPLES,
    SEED,
    WARMUP_STEPS,
    checksum_reward,
    espalier_config,
    max_new_tokens,
)
from framework.core.log import read_log
from framework.data import Example, Rows
from framework.hooks import Hook, Trainer
from framework.objectives.kto import KtoObjective, borrow_answers, split_pairs
from framework.rl import REWARDS
from framework.trainers import EpochBasedTrainer, KtoTrainer, build_trainer


class _KtoWithTrlPartners(KtoObjective):
    """Takes the KL estimate as TRL does: each prompt gets the answer of the row before it in its batch."""

    def prepare_dataset(self, rows: Rows) -> Sequence[Example]:
        batches = np.arange(len(rows)).reshape(-1, self.cfg.train.dataloader.global_batch_size)
        partners = np.roll(batches, 1, axis=1).ravel().tolist()
        return borrow_answers(split_pairs(rows), partners, self.tokenized.longest_allowed)


class _KtoTrainerLikeTrl(KtoTrainer):
    objective_class = _KtoWithTrlPartners


@dataclass(eq=False)
class _StepRecorder(Hook):
    """Keeps each step's metrics, and ends the run before it saves, because neither side is timed for saving."""

    steps: list[dict[str, float]] = field(default_factory=list)
    started: float = 0.0
    step_ends: list[float] = field(default_factory=list)

    def before_train_iter(self, trainer: Trainer) -> None:
        self.started = self.started or time.perf_counter()

    def after_train_iter(self, trainer: Trainer) -> None:
        self.steps.append(trainer.train_outputs)
        self.step_ends.append(time.perf_counter())
        if self.is_last_iter(trainer):
            raise MeasurementDone


def run_espalier(job: Job, records: list[Record], folder: Path) -> Measurement:
    """Measure any objective on the batches that its peer would form. An encoder is exported to `run/output`."""
    sampled_lengths: list[int] = []
    if job.objective in ("grpo", "episodes"):
        REWARDS.register_module(module_name="checksum", module_cls=checksum_reward(sampled_lengths))
    trainer = trainer_for(job, records, folder, _objective_options(job))
    measurement = measure_trainer(job, trainer)
    if sampled_lengths:
        return replace(measurement, sampled_tokens=sum(sampled_lengths))
    if job.objective == "distill-online":
        mean_lengths = [line["completion_length"] for line in read_log(trainer.log.path, mode="train")]
        return replace(measurement, sampled_tokens=round(job.batch_size * sum(mean_lengths)))
    if job.objective == "embedding" or job.accuracy_files:
        trainer.export(trainer.folder.output)
    return measurement


def trainer_for(job: Job, records: list[Record], folder: Path, options: Mapping[str, object]) -> EpochBasedTrainer:
    """Build the trainer of `job`, with its work folder inside `folder`, and with further config keys in `options`."""
    cfg = espalier_config(job, folder)
    if job.objective == "kto":  # TRL shuffles KTO's rows once, whatever its sampler.
        shuffled = [records[index] for index in np.random.default_rng(SEED).permutation(len(records))]
        return _KtoTrainerLikeTrl(cfg_file=cfg, cfg_options=options, train_dataset=shuffled)
    arguments = {"cfg_file": cfg, "cfg_options": options, "train_dataset": records}
    name = {"episodes": "grpo", "distill-online": "distill"}.get(job.objective, job.objective)
    return build_trainer(f"{name}-trainer", arguments)


def measure_trainer(job: Job, trainer: EpochBasedTrainer) -> Measurement:
    """Train up to the end of the last step, and return the measurement."""
    recorder = _StepRecorder()
    trainer.register_hook(recorder)
    with suppress(MeasurementDone):
        trainer.train()
    compile_seconds = trainer.engine.loaded.compile_seconds if trainer.engine.loaded.is_compiled else 0.0
    reference_seconds = sum(line["seconds"] for line in read_log(trainer.log.path, mode="reference"))
    measurement = finish_measurement(job, recorder.started, [step["loss"] for step in recorder.steps])
    return replace(
        measurement,
        seconds=recorder.step_ends[-1] - recorder.started + reference_seconds,
        epoch_seconds=seconds_of_epochs(job, recorder.started - reference_seconds, recorder.step_ends),
        startup_seconds=max(0.0, measurement.startup_seconds - reference_seconds - compile_seconds),
        compile_seconds=compile_seconds,
        utilisations=[step["mfu"] for step in recorder.steps if "mfu" in step],
        step_seconds=[step["step_seconds"] for step in recorder.steps],
    )


def _objective_options(job: Job) -> Mapping[str, object]:
    """Return the config keys that make the job's objective train as its peer does."""
    linear = {"type": "linear", "options": {"warmup": {"warmup_iters": WARMUP_STEPS, "warmup_ratio": 0}}}
    by_objective: dict[str, Mapping[str, object]] = {
        "grpo": {
            "train.rewards": "checksum",
            "train.rollout": {"num_generations": SAMPLES, "max_new_tokens": max_new_tokens(job)},
        },
        "episodes": {
            "train.rewards": "checksum",
            "train.rollout": {
                "num_generations": SAMPLES,
                "max_new_tokens": MAX_EPISODE_TOKENS,
                "max_tool_turns": TURNS,
                "environment": Observations,
            },
        },
        "distill": {"teacher": job.teacher},
        "distill-online": {
            "teacher": job.teacher,
            "train.on_policy": 1,
            "train.rollout": {"max_new_tokens": MAX_NEW_TOKENS},
        },
        "reranker": {"preprocessor.overflow": "truncate"},
        "embedding": {
            "preprocessor.overflow": "truncate",
            "train.loss": {"type": "infonce", "mrl_dims": list(job.sizes)},
            "train.lr_scheduler": linear,
        },
        "classification": {"preprocessor.overflow": "truncate", "train.lr_scheduler": linear},
    }
    return by_objective.get(job.objective, {})
