"""Turns a job of LLaMA-Factory, TRL or ms-swift into a config, and accounts for each of its settings."""

from collections.abc import Mapping
from pathlib import Path

from framework.convert.accounting import leave_the_rest
from framework.convert.batches import convert_batches
from framework.convert.data import convert_data
from framework.convert.images import convert_images
from framework.convert.job import Job
from framework.convert.lengths import convert_lengths
from framework.convert.losses import convert_loss
from framework.convert.model import convert_model, name_hubs
from framework.convert.peers import read_job
from framework.convert.schedule import convert_schedule
from framework.convert.templates import convert_template
from framework.convert.towers import convert_towers
from framework.convert.training import convert_training


def convert_job(
    path: Path, loss_options: Mapping[str, set[str]], trainer: str | None = None, processes: int | None = None
) -> Job:
    """Return the job in the file `path`, with its `config` and what could not be carried over.

    Args:
        path: A YAML or JSON file of settings, or a shell script with the command. Nothing in it is run.
        loss_options: The name of each of our losses, with the keys that it takes.
        trainer: The kind of job, such as `dpo`, which TRL's files do not say.
        processes: The number of processes that ran the job, in place of what the file says.
    """
    job = read_job(path, trainer)
    job.processes = processes or job.processes
    convert_model(job)
    convert_data(job)
    convert_template(job)
    convert_images(job)
    convert_lengths(job)
    convert_batches(job)
    convert_loss(job, loss_options)
    convert_training(job)
    convert_towers(job)
    convert_schedule(job)
    name_hubs(job)
    leave_the_rest(job)
    return job
