"""Measures the KTO head alone: forward and backward, with a reference head and half the positions ignored."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.benchmark.job import ESPALIER, PLAIN_HEAD, HeadJob, Measurement
from framework.ops import FusedLinearKTOLoss

TIMED_CALLS = 5
BETA = 0.1


def run_head(job: HeadJob, variant: str) -> Measurement:
    """Measure one variant of the head. Its memory is what a call takes beyond its inputs, gradients included."""
    inputs = _random_inputs(job)
    loss_function = _loss_function(variant)
    seconds = []
    peaks = []
    for _ in range(1 + TIMED_CALLS):
        inputs["_input"].grad = inputs["lin_weight"].grad = None
        bytes_before = _reset_peak(job.device)
        started = time.perf_counter()
        loss = loss_function(**inputs)[0]
        loss.backward()
        torch.get_device_module(job.device).synchronize()
        seconds.append(time.perf_counter() - started)
        peaks.append((_peak_bytes(job.device) - bytes_before) / 2**20)
    return Measurement(median(seconds[1:]), median(peaks[1:]), [loss.item()], first_call_seconds=seconds[0])


def _random_inputs(job: HeadJob) -> dict[str, Tensor]:
    """Return the arguments of the loss, under the names that Liger Kernel gives them."""
    batch_size, length, hidden_size, vocab_size = job.shape
    dtype = torch.float32 if job.precision == "fp32" else torch.bfloat16
    torch.manual_seed(0)
    hidden = torch.randn(batch_size, length, hidden_size, device=job.device, dtype=dtype)
    weight = torch.randn(vocab_size, hidden_size, device=job.device, dtype=dtype) / hidden_size**0.5
    target = torch.randint(vocab_size, (batch_size, length), device=job.device)
    target[:, : length // 2] = -100
    return {
        "ref_input": hidden + 0.1 * torch.randn_like(hidden),
        "ref_weight": weight.clone(),
        "_input": hidden.requires_grad_(),
        "lin_weight": weight.requires_grad_(),
        "target": target,
        "preference_labels": torch.arange(batch_size, device=job.device) % 2 == 0,
        "kl": torch.full((1,), 0.5, device=job.device),
    }


def _loss_function(variant: str) -> Callable[..., tuple[Tensor, ...]]:
    if variant == ESPALIER:
        return FusedLinearKTOLoss(beta=BETA, use_ref_model=True)
    if variant == PLAIN_HEAD:
        return _plain_kto_loss
    from liger_kernel.chunked_loss import LigerFusedLinearKTOLoss

    return LigerFusedLinearKTOLoss(beta=BETA, use_ref_model=True, compiled=variant == "liger")


def _plain_kto_loss(target: Tensor, preference_labels: Tensor, kl: Tensor, **heads: Tensor) -> tuple[Tensor]:
    def logprobs(hidden: Tensor, weight: Tensor) -> Tensor:
        logits = F.linear(hidden, weight).float().flatten(0, 1)
        return -F.cross_entropy(logits, target.flatten(), reduction="none").view_as(target).sum(1)

    reference = logprobs(heads["ref_input"], heads["ref_weight"])
    margin = logprobs(heads["_input"], heads["lin_weight"]) - reference - kl
    return (torch.sigmoid(-BETA * torch.where(preference_labels, margin, -margin)).mean(),)


def _reset_peak(device: str) -> int:
    """Reset the peak of memory to the bytes in use, and return those. On CPU this needs Linux, as Liger does."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise memory that an earlier call freed is reused and not counted.
        Path("/proc/self/clear_refs").write_text("5")  # This resets VmHWM, the peak resident size.
    return _peak_bytes(device)


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
