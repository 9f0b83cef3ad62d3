"""Activation checkpointing: keep each decoder layer's input only, and run the layer again in backward."""

import copy
import functools
import math
from collections.abc import Callable, MutableMapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from framework.core import ConfigError, Model
from framework.models.forward.offload import ActivationOffload
from framework.models.forward.tiles import TiledModule, find_tiled_modules, in_tiles
from framework.models.patches.context import keeping_context
from framework.models.patches.replace import replace_forward
from framework.models.patches.wrappers import wrap_layers


@dataclass(frozen=True)
class LongBatches:
    """Above how many tokens a layer's checkpoint waits in host memory, and above how many its MLP runs in tiles."""

    offload_above: float = math.inf
    tile_above: float = math.inf


def enable_activation_checkpointing(model: Model, long: LongBatches | None = None) -> None:
    """Make each layer recompute its activations in backward. A second call changes only what `long` says.

    transformers' switch for this acts in training mode only, which would tie it to dropout.
    """
    offload = ActivationOffload()

    def recomputed(layer: torch.nn.Module) -> _Recomputed:
        inner = layer.forward
        if isinstance(inner, _Recomputed):
            if long is None or long == inner.long:
                return inner
            inner = inner.inner
        limits = long or LongBatches()
        return _Recomputed(inner, limits, offload, find_tiled_modules(layer) if limits.tile_above < math.inf else [])

    if not wrap_layers(model, recomputed):
        raise ConfigError("train.activation_checkpointing: this model does not mark its layers. Set it to false.")


def recompute_in_backward(layer: torch.nn.Module) -> None:
    """Make one layer, such as a tower's, keep only its input for backward."""
    replace_forward(layer, _Recomputed(layer.forward, LongBatches(), ActivationOffload(), []))


@dataclass(eq=False)
class _Recomputed:
    """Runs a layer's forward pass, which is `inner`, inside a checkpoint."""

    inner: Callable[..., Any]
    long: LongBatches
    offload: ActivationOffload
    tiled_modules: list[TiledModule]

    def __call__(self, *args: torch.Tensor, **kwargs: object) -> Any:
        forward = self.inner
        tokens = args[0].shape[:-1].numel() if args else 0
        if tokens > self.long.tile_above:
            # Tiles run uncompiled, since a graph would hold a copy of the MLP for each of them.
            forward = functools.partial(in_tiles, self.tiled_modules, getattr(forward, "eager", forward))
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        layer = keeping_context(_with_keywords(forward, kwargs))
        with self.offload.keeping_on_host(args[0]) if tokens > self.long.offload_above else nullcontext():
            # torch's determinism check compares shapes, and would fail on weights that ZeRO-3 has released meanwhile.
            return checkpoint(layer, *args, use_reentrant=False, determinism_check="none")


def _with_keywords(forward: Callable[..., Any], kwargs: dict[str, object]) -> Callable[..., Any]:
    """Bind `kwargs`, such that a second run finds their mappings as the first run did, and changes only copies.

    Layers that share keys and values pass them on in a mapping, whose entries a later layer may replace.
    """
    mappings = {name: copy.copy(value) for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    if not mappings:
        return functools.partial(forward, **kwargs)
    first_run = [kwargs]

    def run(*args: object) -> Any:
        if first_run:
            return forward(*args, **first_run.pop())
        return forward(*args, **kwargs | {name: copy.copy(mapping) for name, mapping in mappings.items()})

    return run
