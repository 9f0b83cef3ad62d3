"""Holds and checks the options of one benchmark. It imports no torch, so that a mistake is reported at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from framework.benchmark.features import FEATURES
from framework.benchmark.job import IMAGE_BATCH_SIZES, LEARNING_RATE, PEERS, PLAIN_HEAD, PLAIN_TRANSFORMERS, Job, Peer
from framework.core import UserError, install_advice

DEFAULT_DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_STEPS = 8
DEFAULT_STEPS_ON_IMAGES = 2
_DEFAULT_MODELS = {
    **dict.fromkeys(("embedding", "embed", "mine", "classification"), DEFAULT_ENCODER),
    **dict.fromkeys(("reranker", "rerank"), DEFAULT_RERANKER),
}
_LEARNING_RATES = {"grpo": 1e-6, "episodes": 1e-6, "embedding": 1e-4, "classification": 3e-4}
_OTHER_TRAINERS = "episodes", "reward", "reranker", "distill", "distill-online"
_LANGUAGE_OBJECTIVES = "sft", "dpo", "kto", "grpo"
# The options that apply to some benchmarks only.
_APPLIES_TO = {
    "test": ("embedding", "classification"),
    "random": (*_LANGUAGE_OBJECTIVES, "roofline"),
    "lora": (*_LANGUAGE_OBJECTIVES, "images"),
    "peer_batch_size": (*_LANGUAGE_OBJECTIVES, *_OTHER_TRAINERS, "wide", "images"),
    "teacher": ("distill", "distill-online", "wide"),
    "only": ("wide", "images"),
    "image_options": ("images",),
    "train_towers": ("images",),
}
_PARTS = {"wide": list(FEATURES), "images": list(IMAGE_BATCH_SIZES)}
_NEED_NO_PEER_PACKAGE = {PLAIN_TRANSFORMERS, PLAIN_HEAD}


@dataclass(frozen=True)
class BenchmarkOptions:
    """What to measure. Each field is the argument of that name of `espalier benchmark`, whose help describes it."""

    objective: str
    data: str | None = None
    model: str | None = None
    teacher: str | None = None
    random: str | None = None
    lora: bool = False
    compile: bool = False
    batch_size: int | None = None
    peer_batch_size: int | None = None
    max_tokens: int | None = None
    sizes: Sequence[int] = (384, 64, 16)
    test: str | None = None
    steps: int | None = None
    shape: tuple[int, int, int, int] = (8, 256, 576, 49152)
    rows: Sequence[int] = (100_000, 1_000_000)
    repeats: int = 1
    precision: str | None = None
    device: str = "auto"
    peers: Sequence[str] | None = None
    only: Sequence[str] | None = None
    image_options: dict[str, Any] | None = None
    train_towers: bool = False

    def __post_init__(self) -> None:
        for option, objectives in _APPLIES_TO.items():
            if getattr(self, option) and self.objective not in objectives:
                raise UserError(f"--{option.replace('_', '-')} is for {', '.join(objectives)}. Remove it.")
        for name in self.only or ():
            if name not in (parts := _PARTS[self.objective]):
                raise UserError(f"--only: {self.objective} does not measure {name}. Choose from: {', '.join(parts)}.")
        needs_data = self.objective in (*_LANGUAGE_OBJECTIVES, *_OTHER_TRAINERS, "embedding", "classification", "wide")
        if needs_data and not self.data and not self.random:
            raise UserError("name a data file after the objective.")
        if not needs_data and self.objective != "images" and self.data is not None:
            raise UserError("this takes no data file. Remove it.")

    @property
    def step_count(self) -> int:
        """The steps of a training run."""
        return self.steps or (DEFAULT_STEPS_ON_IMAGES if self.objective == "images" else DEFAULT_STEPS)

    def job(self, objective: str, precision: str, batch_size: int) -> Job:
        """Return the job of an objective or a task. In the wide benchmark, `model` names only the language model."""
        model = _DEFAULT_MODELS.get(objective, self.model or DEFAULT_DECODER)
        return Job(
            objective=objective,
            model=model if self.objective == "wide" else self.model or model,
            batch_size=batch_size,
            steps=self.step_count,
            precision=precision,
            device=self.device,
            max_tokens=self.max_tokens,
            sizes=tuple(self.sizes),
            teacher=self.teacher or DEFAULT_TEACHER if objective.startswith("distill") else None,
            lora=self.lora or self.random == "llama-3-8b",
            compile=self.compile or self.device == "cuda",  # It stands for a real run, which a GPU compiles.
            learning_rate=_LEARNING_RATES.get(objective, LEARNING_RATE),
        )

    def peer_variants(self) -> list[str]:
        """Return the variants to compare Espalier with, after checking that they apply and are installed."""
        peer = PEERS[self.objective]
        variants = self._default_variants(peer) if self.peers is None else list(self.peers)
        for variant in variants:
            if variant not in peer.variants:
                raise UserError(
                    f"--peers: {variant} does not run {self.objective}. Choose from: {', '.join(peer.variants)}."
                )
        needs_package = self.objective == "memory" or set(variants) - _NEED_NO_PEER_PACKAGE
        if needs_package and find_spec(peer.package.replace("-", "_")) is None:
            raise UserError(f"the benchmark needs its peers. {install_advice('benchmark')}")
        return variants

    def _default_variants(self, peer: Peer) -> list[str]:
        """On random rows or tensors, choose the plain variant, and those with Liger Kernel where they can run."""
        is_on_random_rows = self.objective in ("sft", "dpo", "kto") and self.random and not self.data
        if not is_on_random_rows and self.objective != "kto-head":
            return list(peer.variants[: peer.default_count])
        can_run_liger = find_spec("liger_kernel") is not None
        if self.random:
            can_run_liger = can_run_liger and find_spec("trl") is not None and self.device == "cuda"
        return [name for name in peer.variants if name in _NEED_NO_PEER_PACKAGE or (can_run_liger and "liger" in name)]
