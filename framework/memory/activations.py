"""Measures the activations of a training pass without weights or arithmetic, on torch's fake tensors.

One layer of each kind is run forward and backward, and stands for the others of its kind. No formula could keep up
with what the layers of each family keep: experts, recurrent scans, shared keys, adapters.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import Model
from framework.core.private.torch_names import FakeTensorMode
from framework.memory.fake_tensors import StandIns, Tracker, make_fake
from framework.memory.gathering import expert_modules
from framework.memory.size import Activations, Bytes, active_experts
from framework.models import decoder_layers
from framework.models.forward.tiles import TILES, find_tiled_modules, in_tiles
from framework.models.loading.mapped import store_frozen_in_half_precision
from framework.models.lora import base_model_of, fused_experts, has_adapter, meta_copy
from framework.models.patches.attention import attending_to, enable_tree_attention
from framework.models.patches.experts import enable_grouped_experts
from framework.models.patches.recurrent import enable_tree_recurrence, recurring_along, replacing_scans
from framework.models.patches.replace import replace_forward
from framework.models.patches.scans import MAMBA2, ScanKind
from framework.ops import TokenTree
from framework.ops.tree_nodes import TreeNodes

_SCAN_CHUNK = 64


def measure_activations(
    model: Model,
    dtype: torch.dtype,
    frozen_in_half: bool,
    fused_scans: bool,
    dropout: bool = False,
    tiles: bool = False,
    exchanges: bool = False,
) -> Activations | None:
    """Return what a pass of `model` takes, or None if its code needs real values to run.

    Args:
        model: A transformers or peft model. Its weights are not read, and it is not changed.
        dtype: The dtype of the computation.
        frozen_in_half: Whether the frozen matrices will be stored in that dtype.
        fused_scans: Whether recurrent layers will use fused kernels, and not plain torch.
        dropout: Whether the model's dropout is on.
        tiles: Whether MLPs, experts and norms run in tiles.
        exchanges: Whether the experts are divided over ranks, which exchange their tokens.
    """
    try:
        return _measure(meta_copy(model).train(dropout), dtype, frozen_in_half, fused_scans, tiles, exchanges)
    except Exception:  # A model's code can fail on fake tensors in any number of ways.
        return None


def _measure(
    model: Model, dtype: torch.dtype, frozen_in_half: bool, fused_scans: bool, tiles: bool, exchanges: bool
) -> Activations:
    base = base_model_of(model)
    tokens = _token_count(model, tiles)
    if frozen_in_half:
        store_frozen_in_half_precision(model, dtype)
    if base.is_backend_compatible():
        enable_tree_attention(base)
    enable_tree_recurrence(model)
    enable_grouped_experts(model, dtype)
    if dtype != torch.float32 and has_adapter(model):
        from framework.models.patches.lora_products import keep_adapter_outputs

        keep_adapter_outputs(model)
    tree = TokenTree([np.zeros(tokens, np.int32)], torch.device("cpu"))
    tracker = Tracker(model)
    if tiles:
        for layer in decoder_layers(model):
            replace_forward(layer, partial(in_tiles, find_tiled_modules(layer), layer.forward))
    if exchanges:
        for experts in (module for layer in decoder_layers(model) for module in expert_modules(layer)):
            replace_forward(experts, partial(_exchange, experts.forward))
    layers = _one_of_each_kind(model, tracker)
    # With LoRA, a first layer keeps less than those that it stands for, since its input needs no gradient.
    base.get_input_embeddings().register_forward_hook(lambda module, arguments, output: output.requires_grad_())

    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad(), torch.random.fork_rng([]):
        make_fake(model)
        ids = torch.zeros(1, tokens, dtype=torch.int64)
        inputs = {"input_ids": ids, "position_ids": torch.arange(tokens)[None], "attention_mask": torch.ones_like(ids)}
        with tracker:
            with (
                StandIns(),
                torch.autocast("cpu", dtype, enabled=dtype != torch.float32, cache_enabled=False),
                attending_to(tree, partial(_attention, dtype)),
                recurring_along(TreeNodes(tree), "shared"),
                replacing_scans(_fused_scan if fused_scans else None),
            ):
                states = base.base_model(**inputs, use_cache=False)[0]
            outside = tracker.live - sum(layer.kept for layer in set(layers))
            states.sum().backward()
    return _summary(layers, outside, tokens)


def _summary(layers: "list[_Layer]", outside: np.ndarray, tokens: int) -> Activations:
    """Add up the layers. While one of them runs, only those before it keep anything."""

    def as_bytes(pair: np.ndarray) -> Bytes:
        return Bytes(int(pair[0]) // tokens, int(pair[1]))

    kept = np.array([layer.kept for layer in layers])
    working = np.array([layer.peak - layer.before for layer in layers])
    outputs = np.array([layer.output_bytes for layer in layers])
    peak = (kept.cumsum(0) - kept + working).max(0)
    peak_with_checkpoints = (outputs.cumsum() - outputs + working[:, 0]).max()
    return Activations(
        layers=as_bytes(kept.sum(0)),
        checkpoints=int(peak_with_checkpoints - working[:, 0].max()) // tokens,
        before=int(layers[0].before[0]) // tokens,
        after=int(outside[0] - layers[0].before[0]) // tokens,
        largest_layer=as_bytes(working.max(0)),
        temporary=as_bytes(peak - kept.sum(0)),
        states=int(outputs.max()) // tokens,
    )


def _token_count(model: Model, tiles: bool) -> int:
    """Return a length that fills the chunks of scans, and at which no activation has the shape of a weight."""
    config = base_model_of(model).config.get_text_config()
    settings = config.to_dict()
    chunk = max(_SCAN_CHUNK, settings.get("chunk_size") or 0, settings.get("mamba_chunk_size") or 0)
    routes = active_experts(config) or 1
    sizes = {size for parameter in model.parameters() for size in parameter.shape}
    # With fewer rows than experts, only some of those would be cast.
    experts = max((len(model.get_parameter(name)) for name in fused_experts(model)), default=0)
    tokens = next(n for n in count(chunk, chunk) if n * routes >= experts and not sizes & {n, n * routes})
    if not tiles:
        return tokens
    # A tile must be longer than the trial that a module gets before it is tiled, and not shaped like a weight either.
    lengths = (n for n in count(tokens, tokens) if n >= 8 * TILES)
    return next(n for n in lengths if not sizes & {n, n * routes, n // TILES, n // TILES * routes})


class _Layer:
    """Measures one layer, in the tracker's pairs: what was live `before` it, what it `kept`, and its `peak`."""

    def __init__(self, module: nn.Module, tracker: Tracker) -> None:
        self.tracker = tracker
        self.output_bytes = 0
        self.other_outputs: tuple[Tensor, ...] | None = None  # What it returns beside the states, if it is a tuple.
        self.before = self.kept = self.peak = np.zeros(2, np.int64)
        module.register_forward_pre_hook(self._begin)
        module.register_forward_hook(self._end)

    def _begin(self, module: nn.Module, arguments: object) -> None:
        self.before = self.tracker.live.copy()
        self.tracker.watcher = self

    def _end(self, module: nn.Module, arguments: object, output: Tensor | tuple[Tensor, ...]) -> None:
        self.kept = self.tracker.live - self.before
        self.tracker.watcher = None
        if isinstance(output, tuple):
            self.other_outputs = output[1:]
            output = output[0]
        self.output_bytes = output.nbytes
        output.register_hook(lambda gradient: setattr(self.tracker, "watcher", self))

    def skip(self, hidden_states: Tensor, *arguments: object, **options: object) -> Tensor | tuple[Tensor, ...]:
        """Take the place of the `forward` of a later layer of this kind."""
        return hidden_states if self.other_outputs is None else (hidden_states, *self.other_outputs)


def _one_of_each_kind(model: Model, tracker: Tracker) -> list[_Layer]:
    """Measure the first layer of each kind and skip the others. Return the measurement that stands for each."""
    first: dict[object, _Layer] = {}
    layers = []
    for module in decoder_layers(model):
        shapes = [(name, p.shape, p.requires_grad) for name, p in module.named_parameters()]
        # Such switches say whether a layer shares its keys with later ones.
        switches = [value for part in module.modules() for value in vars(part).values() if isinstance(value, bool)]
        kind = *shapes, *switches
        if kind in first:
            replace_forward(module, first[kind].skip)
        else:
            first[kind] = _Layer(module, tracker)
        layers.append(first[kind])
    return layers


class _Kernel(torch.autograd.Function):
    """Stands for a fused kernel, which keeps its inputs and its output of the given shape, and nothing else."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        output = inputs[0].new_empty(shape)
        ctx.save_for_backward(output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.empty_like, ctx.saved_tensors[1:])


def _attention(dtype: torch.dtype, query: Tensor, key: Tensor, value: Tensor, *settings: object) -> Tensor:
    return _Kernel.apply((*query.shape[:-1], value.shape[-1]), query.to(dtype), key.to(dtype), value.to(dtype))


def _exchange(forward: Callable[..., Tensor], states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Make the tensors that an exchange of tokens does, on a rank that receives as many rows as it sends."""
    experts = chosen.reshape(-1, 1)
    received = states.repeat_interleave(chosen.shape[-1], dim=0).clone()
    results = forward(received, experts, torch.ones_like(experts, dtype=received.dtype))
    returned = results.clone()
    in_order = returned.clone().unflatten(0, chosen.shape)
    return (in_order * weights[..., None]).sum(1).to(states.dtype)


def _fused_scan(kind: ScanKind, tensors: list[Tensor]) -> Tensor:
    if kind is not MAMBA2:
        return _Kernel.apply(tensors[2].shape, *tensors)
    inputs, step, *groups = tensors
    per_head = [group.repeat_interleave(inputs.shape[2] // group.shape[2], dim=2) for group in groups]
    return _Kernel.apply(inputs.shape, inputs, step, *per_head)
