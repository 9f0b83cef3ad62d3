"""Converts a peer's batch size, and tells how the peer divides a step, on which some of its losses depend."""

import math
from dataclasses import dataclass

from framework.convert.job import ONLINE_KINDS, SWIFT, TRL, Job

MEGATRON_SIZES = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"
_SWIFT_ROWS_A_STEP = 16


@dataclass(frozen=True)
class Division:
    """A peer's step: each of `replicas` takes `accumulation` micro-batches of `each` rows."""

    each: int
    accumulation: int
    replicas: int

    @property
    def rows(self) -> int:
        """The rows of a step. In RL, these are completions."""
        return self.each * self.accumulation * self.replicas


def division_of(job: Job) -> Division:
    """Return how the peer divides a step. A job that does not say how many processes it had is taken to have one."""
    each = job.number("per_device_train_batch_size") or 1
    splits = math.prod(job.number(name) or 1 for name in (*MEGATRON_SIZES, "sequence_parallel_size"))
    replicas = max(1, (job.processes or 1) // splits)
    rows = job.number("global_batch_size") or _SWIFT_ROWS_A_STEP
    accumulation = None if job.take("global_batch_size") else job.number("gradient_accumulation_steps")
    return Division(each, accumulation or math.ceil(rows / each / replicas), replicas)


def average_of_means(job: Job, things: str, over_all: str, over_rows: str) -> str:
    """Return the average that equals a peer's mean over micro-batches of each one's mean over its `things`.

    That is `over_all` for a step of one micro-batch, and `over_rows` for micro-batches of one row. For any other
    division there is none, since no loss here depends on micro-batches, and the batch size is left unconverted.
    """
    division = division_of(job)
    if division.each == division.rows:
        return over_all
    if division.each == 1:
        return over_rows
    job.leave(
        "per_device_train_batch_size",
        f"{job.peer} averages over the {things} of each micro-batch, and here that mean is over the whole step",
    )
    return over_all


def convert_batches(job: Job) -> None:
    """Set the size of a step, and the order of its rows."""
    division = division_of(job)
    fills_a_step = job.peer == SWIFT and not job.take("gradient_accumulation_steps")
    is_known = bool(job.processes or fills_a_step or job.take("global_batch_size"))
    if not is_known:
        job.notes.append("The file does not say how many processes ran. If there were several, give --processes.")
    rows = division.rows
    if job.kind in ONLINE_KINDS:
        rows = max(1, rows // (job.number("num_generations") or 8))
        job.put("train.dataloader.global_batch_size", rows)
    elif is_known:
        job.put("train.dataloader.global_batch_size", job.number("global_batch_size") or division.rows)
    else:
        job.put("train.dataloader.batch_size_per_gpu", division.each)
        job.put(
            "train.optimizer.options.cumulative_iters", division.accumulation if division.accumulation > 1 else None
        )
    _convert_last_step(job, division, rows)
    _convert_order(job)


def _convert_last_step(job: Job, division: Division, rows: int) -> None:
    """Leave out the step at the end of an epoch that is not full, if the peer does."""
    samples = job.kind in (*ONLINE_KINDS, "distillation") or (job.peer, job.kind) == (SWIFT, "gkd")
    if not any([job.take("dataloader_drop_last"), samples]) or not job.epoch_rows % rows:
        return
    job.put("train.train_iters_per_epoch", job.epoch_rows // rows or None)
    if not samples and job.epoch_rows % rows >= division.each * division.replicas:
        job.leave("dataloader_drop_last", "it drops only an epoch's last micro-batch, and here its whole last step")


def _convert_order(job: Job) -> None:
    strategy = job.take("train_sampling_strategy")
    shuffles_once = job.take("dataset_shuffle", "shuffle_dataset")
    shuffles_each_epoch = strategy != "sequential" and job.take("train_dataloader_shuffle") is not False
    job.take("train_dataloader_shuffle")
    if job.kind in (*ONLINE_KINDS, "distillation"):
        shuffles_each_epoch = False
    always_shuffles = (job.peer, job.kind) in ((TRL, "kto"), (SWIFT, "gkd"))
    if job.take("disable_shuffling") or not (always_shuffles or shuffles_once or shuffles_each_epoch):
        job.put("train.dataloader.shuffle", False)
    if strategy not in (None, "random", "sequential"):
        job.leave("train_sampling_strategy", "the rows of a step are drawn at random here")
    if job.take("group_by_length"):
        job.leave("group_by_length", "the rows of a step are drawn at random here, whatever their lengths")
    for name in ("packing", "neat_packing"):
        if job.take(name):
            job.leave(
                name,
                "its batch size counts full sequences, and here it counts rows. Multiply the batch size by the number "
                "of rows that fit into one",
            )
