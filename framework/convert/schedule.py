"""Converts the length of a peer's run, and its schedule of learning rates."""

import math
from typing import Any

from framework.convert.job import LLAMA_FACTORY, Job

_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}


def convert_schedule(job: Job) -> None:
    """Set the run's length and `train.lr_scheduler`. The optimizer must have been converted."""
    given = job.take("lr_scheduler_type")
    if given not in _SCHEDULES:
        job.leave("lr_scheduler_type", "linear takes its place")
    job.put("train.lr_scheduler.type", _SCHEDULES.get(given, "linear"))
    options = dict(job.take("lr_scheduler_kwargs") or {})
    warmup = job.number("warmup_steps") or min(job.number("warmup_ratio") or 0, 1 - 1e-9)
    job.take("warmup_ratio")
    if given == "constant":  # Under it, transformers does not warm up.
        warmup = 0
    first_factor = 0.0
    if given == "warmup_stable_decay":
        first_factor = _convert_decay(job, options, warmup)
    elif given != "constant" and (least := job.number("min_lr") or options.pop("min_lr", None)):
        job.put("train.lr_scheduler.min_lr_ratio", least / job.config.train.optimizer.lr)
    elif given == "cosine_with_min_lr":
        job.put("train.lr_scheduler.min_lr_ratio", options.pop("min_lr_rate", None))
    if options:
        job.leave("lr_scheduler_kwargs", f"the schedule here takes no {', '.join(options)}")
    section = {"warmup_iters": warmup, "warmup_ratio": first_factor} if warmup else None
    job.config.merge_from_dict({"train.lr_scheduler.options.warmup": section})
    _convert_length(job, depends_on_length=_SCHEDULES.get(given) != "constant" or 0 < warmup < 1)


def _convert_decay(job: Job, options: dict[str, Any], warmup: float) -> float:
    """Remove what is carried from the `options` of `wsd`, and return the factor from which it warms up."""
    decay_steps = options.pop("num_decay_steps", None)
    steps = job.number("max_steps")
    if job.peer == LLAMA_FACTORY and decay_steps is None and steps > 0:
        after_warmup = steps - (warmup if warmup >= 1 else math.ceil(warmup * steps))
        decay_steps = after_warmup - after_warmup // 3
    elif job.peer == LLAMA_FACTORY:
        job.leave(
            "lr_scheduler_type",
            "LLaMA-Factory starts the decay a third of the way from the warm-up to the end. Set "
            "train.lr_scheduler.decay_iters to the steps after that",
        )
    least = options.pop("min_lr_ratio", 0.0)
    job.put("train.lr_scheduler", {"decay_type": options.pop("decay_type", "cosine"), "min_lr_ratio": least})
    job.put("train.lr_scheduler.decay_iters", decay_steps)
    return least


def _convert_length(job: Job, depends_on_length: bool) -> None:
    steps = job.number("max_steps") or 0
    epochs = job.number("num_train_epochs")
    if steps > 0:
        job.put("train.max_iters", steps)
    else:
        job.put("train.max_epochs", epochs)
    # ms-swift stops after these, in a schedule that is laid out for the whole length.
    last_epoch = job.number("max_epochs")
    if last_epoch and (steps > 0 or last_epoch < epochs):
        job.put("train.max_epochs", last_epoch)
        if depends_on_length:
            job.leave(
                "max_epochs", "ms-swift stops then in the middle of its schedule, and here the schedule ends then"
            )
    if job.take("resume_from_checkpoint"):
        job.leave(
            "resume_from_checkpoint",
            "another tool's optimizer and place in the data cannot be read, so this run starts afresh. To start from "
            "that checkpoint's weights, name it in model.name_or_path",
        )
