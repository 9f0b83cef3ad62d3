"""Measures the KTO head alone: forward and backward, with a reference head and half the positions ignored."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.benchmark.job import OURS, HeadJob, Measurement
from framework.ops import FusedLinearKTOLoss

TIMED_CALLS = 5
BETA = 0.1


def run_head(job: HeadJob, way: str) -> Measurement:
    """The memory is what a call takes beyond its inputs, gradients included."""
    inputs, function = _inputs(job), _function(way)
    seconds, peaks = [], []
    for _ in range(1 + TIMED_CALLS):
        inputs["_input"].grad = inputs["lin_weight"].grad = None
        before = _reset_peak(job.device)
        started = time.perf_counter()
        loss = function(**inputs)[0]
        loss.backward()
        torch.get_device_module(job.device).synchronize()
        seconds.append(time.perf_counter() - started)
        peaks.append((_peak(job.device) - before) / 2**20)
    return Measurement(median(seconds[1:]), median(peaks[1:]), [loss.item()], first_call_seconds=seconds[0])


def _inputs(job: HeadJob) -> dict[str, Tensor]:
    rows, positions, width, vocabulary = job.shape
    dtype = torch.float32 if job.precision == "fp32" else torch.bfloat16
    torch.manual_seed(0)
    hidden = torch.randn(rows, positions, width, device=job.device, dtype=dtype)
    weight = torch.randn(vocabulary, width, device=job.device, dtype=dtype) / width**0.5
    target = torch.randint(vocabulary, (rows, positions), device=job.device)
    target[:, : positions // 2] = -100
    return {
        "ref_input": hidden + 0.1 * torch.randn_like(hidden),
        "ref_weight": weight.clone(),
        "_input": hidden.requires_grad_(),
        "lin_weight": weight.requires_grad_(),
        "target": target,
        "preference_labels": torch.arange(rows, device=job.device) % 2 == 0,
        "kl": torch.full((1,), 0.5, device=job.device),
    }


def _function(way: str) -> Callable[..., Any]:
    if way == OURS:
        return FusedLinearKTOLoss(beta=BETA, use_ref_model=True)
    if way == "plain":
        return _plain
    from liger_kernel.chunked_loss import LigerFusedLinearKTOLoss

    return LigerFusedLinearKTOLoss(beta=BETA, use_ref_model=True, compiled=way == "liger")


def _plain(target: Tensor, preference_labels: Tensor, kl: Tensor, **heads: Tensor) -> tuple[Tensor]:
    def logps(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = F.linear(hidden, weight).float().flatten(0, 1)
        return -F.cross_entropy(logits, target.flatten(), reduction="none").view_as(target).sum(1)

    reference = logps(heads["ref_input"], heads["ref_weight"])
    gain = logps(heads["_input"], heads["lin_weight"]) - reference - kl
    return (torch.sigmoid(-BETA * torch.where(preference_labels, gain, -gain)).mean(),)


def _reset_peak(device: str) -> int:
    """Returns the bytes in use. On CPU this needs Linux, as Liger does."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Or memory that an earlier call freed would come at no charge.
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
