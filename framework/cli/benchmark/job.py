"""What the benchmark asks of each process, and what it gets back."""

from dataclasses import dataclass

OURS = "espalier"
LEARNING_RATE = 5e-6

# Each way to run, with what it adds to the environment.
WAYS: dict[str, dict[str, str]] = {
    OURS: {},
    "trl-one-batch": {},
    "trl-micro-batches": {},
    # The allocator settings that Espalier gives itself on CPU, which TRL's users could set too.
    "trl-micro-batches-malloc": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)},
}
HEAD_WAYS = (OURS, "liger", "liger-uncompiled", "plain")


@dataclass(frozen=True)
class Job:
    objective: str
    model: str
    batch_size: int
    steps: int
    precision: str
    device: str


@dataclass(frozen=True)
class Measurement:
    seconds: float
    """From the model being loaded to the end of the last step."""
    peak_mib: float
    losses: list[float]
    first_call_seconds: float | None = None
    """For the head alone, where `seconds` is a later call's: the first one, with any compiling."""


@dataclass(frozen=True)
class HeadJob:
    shape: tuple[int, int, int, int]
    """Rows, positions, width, vocabulary."""
    precision: str
    device: str
