"""Describes the work that a benchmark process is given, the variants that can do it, and what is measured."""

from dataclasses import dataclass, field
from typing import Any

ESPALIER = "espalier"
PLAIN_TRANSFORMERS = "transformers"
PLAIN_HEAD = "plain"
LEARNING_RATE = 5e-6

# These suffixes give a variant what Espalier gives itself on CPU, as far as a peer's users could set it too. Both put
# the allocator's settings into its environment, and the second also lets oneDNN multiply where MKL is slow.
MALLOC = "malloc"
TUNED = "tuned"
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}

TASKS = "evaluate", "generate", "embed", "rerank", "mine", "tokenize", "save", "export", "first-step"
"""What a `Job` can name in place of an objective."""

IMAGE_BATCH_SIZES = {"sft": 8, "dpo": 4, "grpo": 1}
"""The objectives of the benchmark on images, and the rows of a step unless the user chooses them."""

Record = dict[str, Any]
"""One training example as plain JSON, in a layout that Espalier and its peers all read."""


@dataclass(frozen=True)
class Peer:
    """The library that a benchmark compares Espalier with.

    Attributes:
        package: Its name on PyPI. It is imported by that name, with underscores in place of hyphens.
        variants: The setups that `--peers` may name.
        default_count: How many of the first variants run when none are named.
    """

    package: str
    variants: tuple[str, ...]
    default_count: int


_TRL_VARIANTS = "trl-one-batch", "trl-micro-batches", "trl-micro-batches-malloc", "trl-micro-batches-tuned", "trl-liger"
_TRL_AT_ITS_BEST = "trl-micro-batches-tuned", "trl-micro-batches-malloc", "trl-one-batch"
_TRL_ON_IMAGES = "trl-micro-batches-tuned", "trl-one-batch-tuned", "trl-checkpointing-tuned", "trl-micro-batches"
PEERS = {
    "dpo": Peer("trl", (*_TRL_VARIANTS, PLAIN_TRANSFORMERS), 2),
    "kto": Peer("trl", _TRL_VARIANTS, 2),
    "sft": Peer("trl", (*_TRL_VARIANTS, PLAIN_TRANSFORMERS), 2),
    "grpo": Peer("trl", (*_TRL_AT_ITS_BEST, "trl-continuous-malloc"), 1),
    **dict.fromkeys(("episodes", "reward", "distill", "distill-online"), Peer("trl", _TRL_AT_ITS_BEST, 1)),
    "reranker": Peer("sentence-transformers", ("st-tuned", "st-malloc", "st"), 1),
    "embedding": Peer("sentence-transformers", ("st", "st-malloc", "st-tuned", "st-cached-malloc"), 1),
    "classification": Peer("transformers", ("trainer-grouped-tuned", "trainer-tuned", "trainer"), 2),
    "images": Peer("trl", _TRL_ON_IMAGES, 2),
    "wide": Peer("trl", (TUNED, MALLOC), 1),
    "kto-head": Peer("liger-kernel", ("liger", "liger-uncompiled", PLAIN_HEAD), 3),
    "memory": Peer("trl", (), 0),
    "roofline": Peer("torch", (), 0),
    "sparse": Peer("torch", (), 0),
    "startup": Peer("torch", (), 0),
    "parallel": Peer("torch", ("ddp", "fsdp", "tp", "pp", "zero3"), 4),
}


def _model_config(
    model_type: str,
    vocab: int,
    hidden: int,
    intermediate: int,
    layers: int,
    heads: int,
    kv_heads: int,
    **others: object,
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **others,
    }


SHAPES = {
    "qwen3-1.7b": _model_config("qwen3", 151_936, 2048, 6144, 28, 16, 8, head_dim=128, tie_word_embeddings=True),
    "llama-3-8b": _model_config("llama", 128_256, 4096, 14_336, 32, 32, 8),
    "llama-100m": _model_config("llama", 16_000, 768, 2048, 12, 12, 4),
    # Three of every four layers have linear attention, and the heads have the published models' sizes.
    "qwen3.5-100m": _model_config(
        "qwen3_5_text",
        49_152,
        512,
        1792,
        16,
        4,
        1,
        head_dim=256,
        tie_word_embeddings=True,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
    ),
    "tiny": _model_config("llama", 300, 32, 48, 2, 4, 2),
}
"""The transformers configs of the models that the benchmark can build with random weights."""


@dataclass(frozen=True)
class Job:
    """A training run that every variant repeats.

    Attributes:
        max_tokens: Espalier's tokens per micro-batch. By default it chooses them itself.
        sizes: The Matryoshka dimensions that embeddings are trained and tested at.
        accuracy_files: Two files of texts with classes. Each test text, from the second, is classified by the model, or
            gets the class of its nearest text in the first.
        compile: Whether Espalier compiles its layers even if the run is too short for `train.compile: auto` to do so.
        peer_batch_size: The rows in a peer's micro-batch. Each variant has a default of its own.
        epochs: How many times the `steps` are taken, on the same rows in the same order.
        image_options: The options of the model's processor, or None if the rows have no images.
        train_towers: Whether the image towers are trained too.
    """

    objective: str
    model: str
    batch_size: int
    steps: int
    precision: str
    device: str
    max_tokens: int | None = None
    sizes: tuple[int, ...] = ()
    accuracy_files: tuple[str, str] | None = None
    teacher: str | None = None
    lora: bool = False
    compile: bool = False
    peer_batch_size: int | None = None
    learning_rate: float = LEARNING_RATE
    epochs: int = 1
    image_options: dict[str, Any] | None = None
    train_towers: bool = False

    @property
    def has_images(self) -> bool:
        """Whether its rows have images."""
        return self.image_options is not None


@dataclass(frozen=True)
class HeadJob:
    """A forward and backward pass of the KTO head alone, on random tensors.

    Attributes:
        shape: The batch size, sequence length, hidden size and vocabulary size.
    """

    shape: tuple[int, int, int, int]
    precision: str
    device: str


@dataclass(frozen=True)
class Measurement:
    """The time, memory and losses of one variant on one job.

    Attributes:
        seconds: The time of the steps and of any reference pass, or of a task. For a head, that of a warm call.
        losses: Each step's loss, or for a task some figures of its results. All variants should give the same.
        startup_seconds: The time that the process had taken before that, without compiling.
        first_call_seconds: The time of a head's first call, which includes any compilation.
        compile_seconds: The time to compile and check the layers, with an empty cache. It is not part of `seconds`.
        accuracies: A classifier's accuracy, or the nearest neighbour's at each embedding dimension, by name.
        utilisations: The model FLOPs utilisation of each step, on a device whose peak speed is known.
        sampled_tokens: How many tokens were sampled, in online training.
        epoch_seconds: The time of each epoch, with the preparation of its batches. The first has any reference pass.
    """

    seconds: float
    peak_mib: float
    losses: list[float]
    first_call_seconds: float | None = None
    startup_seconds: float = 0.0
    compile_seconds: float = 0.0
    accuracies: dict[str, float] | None = None
    step_seconds: list[float] = field(default_factory=list)
    utilisations: list[float] = field(default_factory=list)
    sampled_tokens: int | None = None
    epoch_seconds: list[float] = field(default_factory=list)
