"""The one place that picks the device and the precision."""

import hashlib
import os
import random
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from framework.core.errors import ConfigError
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import free_host_memory, peak_host_memory
from framework.core.runtime.peak_flops import peak_flops

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    """Where a run computes, and in which precision. Trained weights are fp32 in all of them."""

    device: torch.device
    precision: str
    device_reason: str = field(default="", compare=False)
    precision_reason: str = field(default="", compare=False)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def default_max_tokens(self) -> int:
        """Enough to keep the device busy. More would cost memory and gain nothing."""
        return 1024 if self.device.type == "cpu" else 16384

    @property
    def _module(self) -> Any:
        """`torch.cuda` or `torch.npu`, which have the same functions."""
        return torch.get_device_module(self.device)

    @property
    def device_name(self) -> str:
        return (
            f"{torch.get_num_threads()} threads"
            if self.device.type == "cpu"
            else self._module.get_device_name(self.device)
        )

    @cached_property
    def peak_flops(self) -> float | None:
        return None if self.precision == "fp32" else peak_flops(self.device_name)

    def activate(self) -> None:
        """Make this the calling thread's device."""
        if self.device.type != "cpu":
            self._module.set_device(self.device)

    def synchronize(self) -> None:
        self._module.synchronize()

    def autocast(self, cached: bool = True) -> torch.autocast:
        """A `cached` copy of a weight lives to the end of the block, which pays only if it is used again."""
        mixed = self.precision != "fp32"
        return torch.autocast(
            self.device.type, dtype=self.dtype if mixed else None, enabled=mixed, cache_enabled=cached
        )

    def free_memory(self) -> int:
        if self.device.type == "cpu":
            return free_host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        cached = self._module.memory_reserved(self.device) - self._module.memory_allocated(self.device)
        return self._module.mem_get_info(self.device)[0] + cached

    def peak_memory(self) -> int:
        """Since the process began: of tensors on an accelerator, and of the whole process on CPU."""
        return peak_host_memory() if self.device.type == "cpu" else self._module.max_memory_allocated(self.device)

    def empty_cache(self) -> None:
        if self.device.type != "cpu":
            self._module.empty_cache()


def pick_runtime(device: str, precision: str) -> Runtime:
    present = distributed.accelerator()
    if device not in ("auto", "cpu", present):
        raise ConfigError(f"device: torch finds no {device} device on this machine. Use 'auto' or 'cpu'.")
    kind, device_reason, precision_reason = device, "as configured", "as configured"
    if device == "auto":
        kind, device_reason = (
            present,
            "torch finds no accelerator" if present == "cpu" else "the accelerator torch finds",
        )
    if kind != "cpu" and distributed.world_size() > 1:
        if distributed.local_rank() >= (count := torch.get_device_module(kind).device_count()):
            raise ConfigError(f"device: this machine has {count} {kind} devices. Start at most that many processes.")
        torch.get_device_module(kind).set_device(distributed.local_rank())
    if precision == "auto":
        precision = "bf16" if has_bf16(kind) else "fp32"
        precision_reason = "the hardware has it" if precision == "bf16" else "the hardware has no bf16"
    name = kind if kind == "cpu" else f"{kind}:{torch.get_device_module(kind).current_device()}"
    return Runtime(torch.device(name), precision, device_reason, precision_reason)


def pinned(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An array or a list as a host tensor that `device` can fetch by itself."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type in ("cuda", "npu") and not tensor.is_pinned() else tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A plain copy would make the host wait for all that the device has been given so far."""
    return pinned(values, device, dtype).to(device, non_blocking=True)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA is sure to raise torch's own class for it."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def has_bf16(kind: str) -> bool:
    """Whether the hardware computes in bf16. Emulation is many times slower than fp32."""
    if kind == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.get_device_module(kind).is_bf16_supported()


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a matrix product of `tensor` would run here, autocast considered."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def seed_everything(*parts: int | str) -> None:
    """Seed Python, NumPy and torch from `parts`. Seeding each step spares checkpoints any generator state."""
    seed = int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
