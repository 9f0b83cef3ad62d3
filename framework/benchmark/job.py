"""What the benchmark asks of each process, and what it gets back."""

from dataclasses import dataclass, field
from typing import Any

OURS = "espalier"
PLAIN = "transformers"
LEARNING_RATE = 5e-6

# The allocator settings that Espalier gives itself on CPU, which a peer's users could set too. A way whose name ends
# in `-malloc` has them in its environment.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


@dataclass(frozen=True)
class Peer:
    package: str
    module: str
    ways: tuple[str, ...]
    by_default: int
    """How many of its ways run unless others are named."""


_TRL = Peer("trl", "trl", ("trl-one-batch", "trl-micro-batches", "trl-micro-batches-malloc", "trl-liger", PLAIN), 2)
PEERS = {
    **dict.fromkeys(("dpo", "kto", "sft"), _TRL),
    "embedding": Peer("sentence-transformers", "sentence_transformers", ("st", "st-malloc", "st-cached-malloc"), 1),
    "kto-head": Peer("liger-kernel", "liger_kernel", ("liger", "liger-uncompiled", "plain"), 3),
    "startup": Peer("torch", "torch", (), 0),
    "parallel": Peer("torch", "torch", ("ddp", "fsdp", "tp", "pp", "zero3"), 4),
}


def _shape(kind: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return {"model_type": kind, **dict(zip((*names, "num_key_value_heads"), sizes, strict=True)), **others}


SHAPES = {
    "qwen3-1.7b": _shape("qwen3", 151_936, 2048, 6144, 28, 16, 8, head_dim=128, tie_word_embeddings=True),
    "llama-3-8b": _shape("llama", 128_256, 4096, 14_336, 32, 32, 8),
    "llama-100m": _shape("llama", 16_000, 768, 2048, 12, 12, 4),
    "tiny": _shape("llama", 300, 32, 48, 2, 4, 2),
}


@dataclass(frozen=True)
class Job:
    objective: str
    model: str
    batch_size: int
    steps: int
    precision: str
    device: str
    max_tokens: int | None = None
    sizes: tuple[int, ...] = ()
    """Matryoshka's."""
    accuracy_files: tuple[str, str] | None = None
    """Texts with classes: the known ones, and those to classify by their nearest known one."""
    lora: bool = False
    compile: bool = False
    peer_batch_size: int | None = None
    """The rows of a micro-batch of `transformers` and `trl-liger`. By default a step's."""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    """From the model being loaded to the end of the last step."""
    peak_mib: float
    losses: list[float]
    first_call_seconds: float | None = None
    """For the head alone, where `seconds` is a later call's: the first one, with any compiling."""
    accuracies: dict[str, float] | None = None
    """By size."""
    step_seconds: list[float] = field(default_factory=list)
    utilisations: list[float] = field(default_factory=list)
    """Of each step, on a known device."""


@dataclass(frozen=True)
class HeadJob:
    shape: tuple[int, int, int, int]
    """Rows, positions, width, vocabulary."""
    precision: str
    device: str
