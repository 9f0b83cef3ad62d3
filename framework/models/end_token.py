"""The tokens that end an answer: which they are, and whether a model with frozen weights can learn to write one."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from framework.core import Model
from framework.models.lora import base_model_of

if TYPE_CHECKING:
    from transformers import GenerationConfig

_ROWS_AT_ONCE = 4096
# A row that is this much nearer to another, or to zero or the mean, than rows usually are has never been trained.
_NEAR = 0.05


@torch.no_grad()
def cannot_learn_token(model: Model, token: int) -> bool:
    """Return whether the output layer's row for `token` is frozen, and has never been trained.

    Pre-training leaves the rows of unused tokens at zero, or pushes them all the same way, and resizing puts new ones
    at the mean. No hidden state can then make such a token likelier than its twins.
    """
    layer = base_model_of(model).get_output_embeddings()
    if layer is None or _trains_row(layer, token) or token >= len(layer.weight):
        return False
    row = layer.weight[token].float()
    parts = layer.weight.split(_ROWS_AT_ONCE)
    distances = torch.cat([(part.float() - row).norm(dim=1) for part in parts])
    mean = sum(part.float().sum(0) for part in parts) / len(layer.weight)
    usual = distances.median()
    distances[token] = torch.inf
    return bool(min(distances.min(), row.norm(), (row - mean).norm()) < _NEAR * usual)


def _trains_row(layer: nn.Module, token: int) -> bool:
    if rows := getattr(layer, "token_adapter", None):  # peft's wrapper, which trains only some rows.
        return any(token in tokens for tokens in rows.token_indices.values())
    return any(parameter.requires_grad for parameter in layer.parameters())


def all_stop_tokens(generation_config: "GenerationConfig", *others: int | None) -> list[int]:
    """Return the config's end-of-sequence tokens and then `others`, without repeats."""
    configured = generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return [token for token in dict.fromkeys([*configured, *others]) if token is not None]
