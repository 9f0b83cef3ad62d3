"""Turns a job of LLaMA-Factory, TRL or ms-swift into a config, and accounts for each of its settings."""

from collections.abc import Mapping
from pathlib import Path

from framework.config.peer_keys import SAME_VALUE
from framework.convert.data import convert_data
from framework.convert.job import Job
from framework.convert.losses import convert_loss
from framework.convert.model import convert_model, name_hubs
from framework.convert.peers import read_job
from framework.convert.training import convert_training

# The converters of these sections know when such a key applies.
_CONDITIONAL = (
    "model.lora.",
    "train.loss.",
    "train.rollout.",
    "train.on_policy",
    "train.teacher_top_k",
    "teacher.",
    "ref_",
)


def convert_job(path: Path, loss_options: Mapping[str, set[str]], trainer: str | None = None) -> Job:
    """Return the job in the file `path`, with its `config` and what could not be carried over.

    Args:
        path: A YAML or JSON file of settings, or a shell script with the command. Nothing in it is run.
        loss_options: The name of each of our losses, with the keys that it takes.
        trainer: The kind of job, such as `dpo`, which TRL's files do not say.
    """
    job = read_job(path, trainer)
    convert_model(job)
    convert_data(job)
    convert_loss(job, loss_options)
    convert_training(job)
    for name, key in SAME_VALUE.items():
        if not key.startswith(_CONDITIONAL) and name not in job.taken:
            job.carry(name)
    name_hubs(job)
    return job
