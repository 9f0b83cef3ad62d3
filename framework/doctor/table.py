"""Describes the machine, and formats results as a table to paste into a bug report."""

import platform
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from framework import __version__
from framework.core.runtime.device import Runtime
from framework.doctor.check import Result

_PACKAGES = (
    "torch",
    "transformers",
    "peft",
    "triton",
    "torch-npu",
    "flash-attn-3",
    "flash-linear-attention",
    "bitsandbytes",
    "torchao",
    "deepspeed",
    "megatron-core",
)
_ROW = "{:<12}  {:<28}  {:<6}  {:>7}  {:>7}  {:>10}  {}"
HEADING = _ROW.format("group", "check", "result", "error", "limit", "tokens/s", "path")


def describe_machine(runtime: Runtime) -> dict[str, str]:
    """Return the system, the device and the versions of the installed packages that matter. None is imported."""
    device = runtime.device
    found = {"espalier": __version__, "python": platform.python_version(), "system": platform.platform()}
    if device.type == "cpu":
        found["device"] = f"cpu, {torch.backends.cpu.get_cpu_capability()}"
    else:
        found["device"] = f"{torch.get_device_module(device).device_count()} x {runtime.device_name}"
    if device.type == "cuda":
        found["cuda"] = "{}, compute capability {}.{}".format(torch.version.cuda, *torch.cuda.get_device_capability())
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def format_row(result: Result) -> str:
    """Return the table's line for one result. The reason for a failure or a skip follows the path."""
    numbers = (result.error, ".1e"), (result.tolerance, ".0e"), (result.tokens_per_second, ",.0f")
    cells = ["" if number is None else format(number, style) for number, style in numbers]
    remarks = ": ".join(filter(None, (result.path, result.note)))
    return _ROW.format(result.group, result.name, result.status, *cells, remarks)


def format_summary(results: Sequence[Result], seconds: float) -> str:
    """Return the counts, after the traceback or the last output of each check that crashed."""
    counts = Counter(result.status for result in results)
    crashes = [f"{one.group}, {one.name}:\n{one.details.rstrip()}" for one in results if one.details]
    total = f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped, in {seconds:.0f} seconds"
    return "\n\n".join([*crashes, total])
