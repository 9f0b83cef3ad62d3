"""The forward pass of an embedding model: a micro-batch of texts in, their vectors out."""

import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.runtime.device import Runtime
from framework.data import Batch, Example, TokenSequence
from framework.models.forward.packed import PackedModel
from framework.models.lora import base_model_of
from framework.ops import TokenTree
from framework.ops.kernel_choice import KernelChoice

AFTER_POOLING = "after_pooling"
"""The name under which a model holds the layers that follow pooling, so that they are trained and saved with it."""
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
"""As sentence-transformers names them."""
# Two passes cost a third more, so texts are padded together until that wastes more than this.
MAX_PADDING = 1.5


def position_padding(model: Any) -> int | None:
    """The padding token of models like RoBERTa, whose positions count from the number after it."""
    for module in model.modules():
        if isinstance(getattr(module, "position_embeddings", None), nn.Embedding):
            return getattr(module, "padding_idx", None)
    return None


class Embedder(PackedModel):
    """Several `poolings` lie side by side in a vector, of which the first `width` entries are kept."""

    def __init__(self, model: Any, runtime: Runtime, poolings: Sequence[str], width: int) -> None:
        super().__init__(model, runtime, "single")
        self.poolings, self.width = poolings, width
        self._padding = position_padding(model)
        self._no_cache = (
            {"use_cache": False} if "use_cache" in inspect.signature(base_model_of(model).forward).parameters else {}
        )

    @property
    def head_choice(self) -> KernelChoice:
        return KernelChoice(f"{'+'.join(self.poolings)} pooling", f"it gives vectors of {self.width} entries", None)

    def output_count(self, example: Example) -> int:
        return len(example.sequences)

    def cut(self, examples: Sequence[Example], max_tokens: int) -> list[Batch]:
        lengths = [example.length for example in examples]
        if self.packing != "padded" or max(lengths, default=0) * len(lengths) <= MAX_PADDING * sum(lengths):
            return super().cut(examples, max_tokens)

        def size_class(example: Example) -> int:
            return int(math.log(max(example.length, 16), MAX_PADDING))

        groups = [list(group) for _, group in itertools.groupby(sorted(examples, key=size_class), size_class)]
        return list(itertools.chain(*(PackedModel.cut(self, group, max_tokens) for group in groups)))

    def position_ids(self, tree: TokenTree) -> np.ndarray:
        if self._padding is None:
            return tree.positions
        # A padding token inside a text has that one position, and is not counted.
        real = tree.tokens != self._padding
        positions = np.empty_like(tree.positions)
        for path in tree.paths:
            positions[path] = real[path].cumsum() * real[path] + self._padding
        return positions

    def run_model(self, inputs: dict[str, Any]) -> Tensor:
        return base_model_of(self.model)(**inputs, **self._no_cache).last_hidden_state

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        places = [path[sequence.trained] for sequence, path in zip(sequences, paths, strict=True)]
        counts = np.array([len(rows) for rows in places])
        return {
            "places": np.concatenate(places),
            "owners": np.arange(len(places)).repeat(counts),
            "ranks": np.concatenate([np.flatnonzero(sequence.trained) + 1 for sequence in sequences]),
            "cls": np.array([rows[0] for rows in places]),
            "lasttoken": np.array([rows[-1] for rows in places]),
        }

    def outputs(self, states: Tensor, indices: dict[str, Tensor]) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            vectors = torch.cat([_pool(kind, states, indices) for kind in self.poolings], dim=1)
            layers = getattr(base_model_of(self.model), AFTER_POOLING, None)
            return (vectors if layers is None else layers(vectors))[:, : self.width]


def _pool(kind: str, states: Tensor, indices: dict[str, Tensor]) -> Tensor:
    if kind in ("cls", "lasttoken"):
        return states.index_select(0, indices[kind]).float()
    picked, owners = states.index_select(0, indices["places"]).float(), indices["owners"]
    pooled = picked.new_zeros(len(indices["cls"]), picked.shape[1])
    if kind == "max":
        return pooled.scatter_reduce(0, owners[:, None].expand_as(picked), picked, "amax", include_self=False)
    weights = (indices["ranks"] if kind == "weightedmean" else torch.ones_like(owners))[:, None].float()
    totals = pooled[:, :1].index_add(0, owners, weights)
    return pooled.index_add(0, owners, picked * weights) / (totals.sqrt() if kind == "mean_sqrt_len_tokens" else totals)
