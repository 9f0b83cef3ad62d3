"""The head of embedding models, which pools the hidden states of each text into a vector."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import Model
from framework.core.runtime.device import Runtime
from framework.data import Example, TokenSequence
from framework.models.forward.heads.base import Head, ModelOutput, TokenSplit
from framework.models.lora import base_model_of
from framework.ops import KernelChoice, TokenTree

AFTER_POOLING = "after_pooling"
"""The name under which a model holds the layers that follow pooling, so that they are trained and saved with it."""
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
"""The pooling modes, under sentence-transformers' names."""


def position_padding(model: Model) -> int | None:
    """Return the padding token of a model like RoBERTa, whose position ids count from the number after it."""
    for module in model.modules():
        if isinstance(getattr(module, "position_embeddings", None), nn.Embedding):
            return getattr(module, "padding_idx", None)
    return None


def encoder_positions(tree: TokenTree, padding_token: int | None) -> np.ndarray:
    """Return the position id of each of the tree's tokens, given the model's `position_padding`."""
    if padding_token is None:
        return tree.positions
    # A padding token inside a text has the padding position, and is not counted.
    is_real = tree.tokens != padding_token
    positions = np.empty_like(tree.positions)
    for path in tree.paths:
        positions[path] = np.where(is_real[path], is_real[path].cumsum(), 0) + padding_token
    return positions


class PoolingHead(Head):
    """Gives vectors of shape (texts, width). Several `poolings` are concatenated, and then cut to `width` entries."""

    def __init__(self, model: Model, poolings: Sequence[str], width: int) -> None:
        self.poolings = poolings
        self.width = width
        self._padding_token = position_padding(model)
        takes_cache = "use_cache" in inspect.signature(base_model_of(model).forward).parameters
        self._model_options = {"use_cache": False} if takes_cache else {}
        self.attach(model)

    def describe(self, runtime: Runtime) -> KernelChoice:
        return KernelChoice(f"{'+'.join(self.poolings)} pooling", f"it gives vectors of {self.width} entries", None)

    def attach(self, model: Model) -> None:
        self._base_model = base_model_of(model)

    def output_count(self, example: Example) -> int:
        return len(example.sequences)

    def position_ids(self, tree: TokenTree) -> np.ndarray:
        return encoder_positions(tree, self._padding_token)

    def indices(self, sequences: Sequence[TokenSequence], paths: list[np.ndarray]) -> dict[str, np.ndarray]:
        pooled = [path[sequence.trained] for sequence, path in zip(sequences, paths, strict=True)]
        return {
            "pooled": np.concatenate(pooled),
            "text_of_token": np.arange(len(pooled)).repeat([len(tokens) for tokens in pooled]),
            "position_weights": np.concatenate([np.flatnonzero(sequence.trained) + 1 for sequence in sequences]),
            "cls": np.array([tokens[0] for tokens in pooled]),
            "lasttoken": np.array([tokens[-1] for tokens in pooled]),
        }

    def hidden_states(self, model: Model, inputs: dict[str, Tensor]) -> Tensor:
        return base_model_of(model)(**inputs, **self._model_options).last_hidden_state

    def outputs(self, states: Tensor, indices: dict[str, Tensor], split: TokenSplit, is_summed: bool) -> ModelOutput:
        with torch.autocast(states.device.type, enabled=False):
            vectors = torch.cat([_pool(mode, states, indices) for mode in self.poolings], dim=1)
            layers = getattr(self._base_model, AFTER_POOLING, None)
            if layers is not None:
                vectors = layers(vectors)
            return ModelOutput(vectors[:, : self.width])


def _pool(mode: str, states: Tensor, indices: dict[str, Tensor]) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, indices[mode]).float()
    tokens = states.index_select(0, indices["pooled"]).float()
    texts = indices["text_of_token"]
    zeros = tokens.new_zeros(len(indices["cls"]), tokens.shape[1])
    if mode == "max":
        return zeros.scatter_reduce(0, texts[:, None].expand_as(tokens), tokens, "amax", include_self=False)
    weights = (indices["position_weights"] if mode == "weightedmean" else torch.ones_like(texts))[:, None].float()
    totals = zeros[:, :1].index_add(0, texts, weights)
    return zeros.index_add(0, texts, tokens * weights) / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
