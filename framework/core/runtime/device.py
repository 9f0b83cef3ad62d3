"""Picks the device and the precision, and hides the differences between CPU, CUDA and NPU."""

import hashlib
import os
import random
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import cast

import numpy as np
import torch

from framework.core.errors import ConfigError, TrainingError
from framework.core.precision import Precision
from framework.core.private import torch_names
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import free_host_memory, peak_host_memory
from framework.core.runtime.peak_flops import peak_flops

DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

FP32_OVERRIDES = "train.precision=fp32 train.resume_despite=train.precision"


@dataclass(frozen=True)
class Runtime:
    """Where a run computes, and in which precision. Trained weights are fp32 in every precision.

    Attributes:
        device_reason: Why this device was picked, in words for the user.
        precision_reason: Why this precision was picked, in words for the user.
    """

    device: torch.device
    precision: Precision
    device_reason: str = field(default="", compare=False)
    precision_reason: str = field(default="", compare=False)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the model computes."""
        return DTYPES[self.precision]

    @property
    def default_max_tokens(self) -> int:
        """The tokens per micro-batch that keep the device busy. More would cost memory and gain nothing."""
        return 1024 if self.device.type == "cpu" else 16384

    @property
    def short_rows_max_tokens(self) -> int:
        """A smaller size for runs that also sample or hold a teacher, at which a CPU is nearly as fast."""
        return 640 if self.device.type == "cpu" else self.default_max_tokens

    @property
    def _module(self) -> ModuleType:
        """The device's module, such as `torch.cuda` or `torch.npu`, which have the same functions."""
        return torch.get_device_module(self.device)

    @property
    def device_name(self) -> str:
        """The accelerator's product name, or the number of threads on CPU."""
        if self.device.type == "cpu":
            return f"{torch.get_num_threads()} threads"
        return self._module.get_device_name(self.device)

    @cached_property
    def peak_flops(self) -> float | None:
        """The device's peak FLOPS in half precision, or None if it is unknown or the run is in fp32."""
        return None if self.precision == "fp32" else peak_flops(self.device_name)

    def activate(self) -> None:
        """Make this the calling thread's device."""
        if self.device.type != "cpu":
            self._module.set_device(self.device)

    def synchronize(self) -> None:
        """Wait until the device has finished all the work that is queued on it."""
        self._module.synchronize()

    def autocast(self, cached: bool = True) -> torch.autocast:
        """Return the autocast context for this precision, which does nothing in fp32.

        With `cached`, the cast copy of a weight lives to the end of the block, which pays only if it is used again.
        """
        mixed = self.precision != "fp32"
        return torch.autocast(
            self.device.type, dtype=self.dtype if mixed else None, enabled=mixed, cache_enabled=cached
        )

    def free_memory(self) -> int:
        """Return the bytes that this process can still allocate. On CPU, a machine's processes share them equally."""
        if self.device.type == "cpu":
            return free_host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        cached = self._module.memory_reserved(self.device) - self._module.memory_allocated(self.device)
        return self._module.mem_get_info(self.device)[0] + cached

    def peak_memory(self) -> int:
        """Return the most bytes used so far: by tensors on an accelerator, and by the whole process on CPU."""
        return peak_host_memory() if self.device.type == "cpu" else self._module.max_memory_allocated(self.device)

    def empty_cache(self) -> None:
        """Give the unused memory of torch's caching allocator back to the accelerator."""
        if self.device.type != "cpu":
            self._module.empty_cache()


def pick_runtime(device: str, precision: str) -> Runtime:
    """Resolve the config's `device` and `train.precision`, either of which may be `auto`.

    With several processes, this also makes the accelerator of the local rank the current one.
    """
    available = distributed.accelerator()
    if device not in ("auto", "cpu", available):
        raise ConfigError(f"device: torch finds no {device} device on this machine. Use 'auto' or 'cpu'.")
    kind = available if device == "auto" else device
    device_reason = precision_reason = "as configured"
    if device == "auto":
        device_reason = _why_no_accelerator() if available == "cpu" else "the accelerator torch finds"
    if kind != "cpu" and distributed.world_size() > 1:
        count = torch.get_device_module(kind).device_count()
        if distributed.local_rank() >= count:
            raise ConfigError(f"device: this machine has {count} {kind} devices. Start at most that many processes.")
        torch.get_device_module(kind).set_device(distributed.local_rank())
    if precision == "auto":
        precision = _fastest_precision(kind)
        precision_reason = "the hardware has it" if precision == "bf16" else "the hardware has no bf16"
    name = kind if kind == "cpu" else f"{kind}:{torch.get_device_module(kind).current_device()}"
    return Runtime(torch.device(name), cast(Precision, precision), device_reason, precision_reason)


def _why_no_accelerator() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return "torch finds no accelerator"
    name = "this Mac's GPU" if found.type == "mps" else f"the {found.type} device"
    return f"Espalier runs on CUDA and Ascend, and cannot use {name}"


def _fastest_precision(kind: str) -> str:
    if has_bf16(kind):
        return "bf16"
    # GPUs before Volta have no tensor cores, and most of them are far slower in fp16 than in fp32.
    if kind == "npu" or (kind == "cuda" and torch.cuda.get_device_capability()[0] >= 7):
        return "fp16"
    return "fp32"


def pinned(values: object, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return an array or a list as a host tensor, in pinned memory if `device` is an accelerator."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type in ("cuda", "npu") and not tensor.is_pinned() else tensor


def upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy an array or a list to `device` without blocking. A plain copy waits for all of the device's queued work."""
    return pinned(values, device, dtype).to(device, non_blocking=True)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether an allocation failed. Only CUDA is sure to raise torch's class, so the message is read too."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def not_finite_error(runtime: Runtime) -> TrainingError:
    """Return the error for a model whose outputs are NaN or infinite."""
    if runtime.precision == "fp16":
        return TrainingError(
            f"the model's outputs exceed the range of fp16. For a config, add {FP32_OVERRIDES}. For `espalier infer`, "
            'add --precision fp32, and for a pipeline precision="fp32".'
        )
    return TrainingError("the model's outputs are not finite. Its weights are damaged, or its training has diverged.")


def has_bf16(kind: str) -> bool:
    """Return whether devices of this type compute in bf16 natively. Emulation is many times slower than fp32."""
    if kind == "cpu":
        return torch_names.is_avx512_bf16_supported()
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.get_device_module(kind).is_bf16_supported()


def is_mkl_slow() -> bool:
    """Return whether this processor has AVX-512 that only oneDNN uses."""
    processor = torch.cpu.get_capabilities()
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_libraries and bool(processor.get("avx512_dq")) and "AMD" in processor.get("cpu_name", "")


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product of `tensor` would run under the current autocast state."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Return a context after which the generators of the host and of `device` are as they were before it."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def hashed_seed(*parts: int | str) -> int:
    """Return a seed below 2**32 that depends on `parts` alone."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def seed_everything(*parts: int | str) -> None:
    """Seed Python, NumPy and torch from `parts`. Seeding each step spares checkpoints any generator state."""
    seed = hashed_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
