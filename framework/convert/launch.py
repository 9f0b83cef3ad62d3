"""Reads how a peer's job is launched: how many processes it has, and what accelerate's own file sets."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from framework.config.parsing import read_mapping
from framework.convert.job import LLAMA_FACTORY, Job


def find_beside(job_path: Path, name: str) -> Path:
    """Return a file that a job names: from the working directory, or else from a folder above the job."""
    candidates = [Path(name).expanduser(), *(folder / name for folder in job_path.absolute().parents)]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def read_launch(job: Job, words: Sequence[str], launcher: Mapping[str, list[str]]) -> None:
    """Set `job.processes` if it can be told. `words` are the command up to the tool, and `launcher` their flags."""
    flags = {name: values[0] for name, values in launcher.items() if values}
    if file := flags.get("config_file") or flags.get("accelerate_config"):
        flags = _accelerate_file(job, file) | flags
    if precision := {"bf16", "fp16"} & {flags.get("mixed_precision")}:
        job.given.setdefault(precision.pop(), True)
    each = flags.get("nproc_per_node") or flags.get("num_gpus") or job.environment.get("NPROC_PER_NODE", "")
    # These start a process for each device that they see. ms-swift does not.
    takes_all = job.peer == LLAMA_FACTORY and "python" not in words
    if not each and (takes_all or {"accelerate", "deepspeed"} & set(words)):
        devices = flags.get("include", "").removeprefix("localhost:") or job.environment.get("CUDA_VISIBLE_DEVICES", "")
        each = str(devices.count(",") + 1) if re.fullmatch(r"\d+(,\d+)*", devices) else ""
    nodes = flags.get("nnodes") or flags.get("num_nodes") or job.environment.get("NNODES", "1")
    counts = [flags["num_processes"]] if "num_processes" in flags else [each, nodes]
    if all(count.isdecimal() for count in counts):
        job.processes = math.prod(map(int, counts)) or None


def _accelerate_file(job: Job, name: str) -> dict[str, str]:
    """Give the job the file's strategy, and return the rest as the flags of `accelerate launch`."""
    if not (path := find_beside(job.path, name)).is_file():
        job.notes.append(f"accelerate's file '{name}' was not found, so its processes and its strategy are left out.")
        return {"num_processes": "unknown"}
    settings = read_mapping(path, allows_empty_values=True)
    if settings.get("distributed_type") == "FSDP":
        job.given.setdefault("fsdp", "full_shard")
    elif settings.get("distributed_type") == "DEEPSPEED":
        options = settings.get("deepspeed_config") or {}
        offloads = {
            key: {"device": options.get(f"{key}_device", "none")} for key in ("offload_optimizer", "offload_param")
        }
        zero = {"zero_optimization": {"stage": options.get("zero_stage", 2), **offloads}}
        job.given.setdefault("deepspeed", options.get("deepspeed_config_file") or zero)
    return {key: str(settings[key]) for key in ("num_processes", "mixed_precision") if key in settings}
