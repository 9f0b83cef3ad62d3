"""The cards that can be simulated, and the variables that tell a process and its children which one to use."""

import os
from dataclasses import dataclass

CARD_VARIABLE = "ESPALIER_SIMULATED_CARD"
MEMORY_VARIABLE = "ESPALIER_SIMULATED_MEMORY"
COUNT_VARIABLE = "ESPALIER_SIMULATED_DEVICES"
KIB = 2**10
MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Card:
    """What a program can learn about an accelerator.

    Attributes:
        kind: torch's type of device.
        name: The product name that the driver reports.
        memory: The bytes that a process can allocate, which are fewer than the data sheet's.
        has_bf16: Whether it computes in bf16 natively.
        multiprocessors: The number of SMs, or of an NPU's matrix cores.
        capability: CUDA's compute capability.
        shared_memory_per_block: The most bytes of shared memory that a kernel can ask for.
        shared_memory_per_multiprocessor: The bytes of shared memory that an SM's blocks have together.
        threads_per_multiprocessor: The most threads that an SM holds at once.
        l2_cache: The size of the L2 cache in bytes.
        memory_clock_khz: The memory's clock rate.
        memory_bus_bits: The width of the memory's bus.
    """

    kind: str
    name: str
    memory: int
    has_bf16: bool
    multiprocessors: int
    capability: tuple[int, int] | None = None
    shared_memory_per_block: int = 0
    shared_memory_per_multiprocessor: int = 0
    threads_per_multiprocessor: int = 0
    l2_cache: int = 0
    memory_clock_khz: int = 0
    memory_bus_bits: int = 0

    @property
    def half_precision(self) -> str:
        """The 16-bit type in which the card should train."""
        return "bf16" if self.has_bf16 else "fp16"

    @property
    def has_flash_attention(self) -> bool:
        """Whether torch's flash attention runs on it, which needs Ampere or later."""
        return self.capability is not None and self.capability >= (8, 0)


CARDS = {
    "h100": Card(
        kind="cuda",
        name="NVIDIA H100 80GB HBM3",
        memory=int(78.6 * GIB),
        has_bf16=True,
        multiprocessors=132,
        capability=(9, 0),
        shared_memory_per_block=227 * KIB,
        shared_memory_per_multiprocessor=228 * KIB,
        threads_per_multiprocessor=2048,
        l2_cache=50 * MIB,
        memory_clock_khz=2_619_000,
        memory_bus_bits=5120,
    ),
    "4090": Card(
        kind="cuda",
        name="NVIDIA GeForce RTX 4090",
        memory=int(23.2 * GIB),
        has_bf16=True,
        multiprocessors=128,
        capability=(8, 9),
        shared_memory_per_block=99 * KIB,
        shared_memory_per_multiprocessor=100 * KIB,
        threads_per_multiprocessor=1536,
        l2_cache=72 * MIB,
        memory_clock_khz=10_501_000,
        memory_bus_bits=384,
    ),
    "t4": Card(
        kind="cuda",
        name="Tesla T4",
        memory=int(14.6 * GIB),
        has_bf16=False,
        multiprocessors=40,
        capability=(7, 5),
        shared_memory_per_block=64 * KIB,
        shared_memory_per_multiprocessor=64 * KIB,
        threads_per_multiprocessor=1024,
        l2_cache=4 * MIB,
        memory_clock_khz=5_001_000,
        memory_bus_bits=256,
    ),
    "910b": Card(kind="npu", name="Ascend910B2", memory=int(60.6 * GIB), has_bf16=True, multiprocessors=24),
}


def current_card() -> Card | None:
    """Return the card that this process simulates, if any."""
    name = os.environ.get(CARD_VARIABLE)
    return CARDS[name] if name else None


def device_count() -> int:
    """Return how many cards the machine has. Unless that is set, it has one for each rank that torchrun starts."""
    return int(os.environ.get(COUNT_VARIABLE) or os.environ.get("LOCAL_WORLD_SIZE") or 1)
