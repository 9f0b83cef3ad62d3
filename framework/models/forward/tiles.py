"""Runs the parts of a layer that act on each token alone, its MLPs, experts and norms, in tiles along the tokens.

Backward computes each tile again, so the inner tensors of only one tile exist at a time. All tiles belong to one
autograd graph, so a parameter gets its gradient once, as DDP and FSDP expect. Routers stay outside the tiles, and see
all tokens in one call. Dropout's masks are drawn for all tokens at once, and so are those of a pass without tiles.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from framework.core.private.torch_names import is_fake, tree_leaves, tree_map_only
from framework.core.runtime.device import is_out_of_memory, keeping_random_state
from framework.models.patches.wrappers import wrapping_forwards
from framework.ops import require_close

TILES = 16
"""With a fixed number of tiles, a layer's memory stays proportional to the tokens."""
# A module is tried on this many tokens, whole and in two unequal tiles.
_TRIAL_TOKENS = 7
_TRIAL_TILE = 4
_TOKENWISE = re.compile(r"MLP|Mlp|FeedForward|FFN|Experts|(RMS|Layer)Norm")
_ROUTING = re.compile(r"Router|Gating|Experts")


class _Dropout(NamedTuple):
    """One call of dropout inside a module, with the shape of its input in the trial."""

    shape: torch.Size
    dtype: torch.dtype
    rate: float

    def draw_mask(self, tokens: int, axis: int, device: torch.device) -> Tensor:
        """Return which entries the call would keep on `tokens` tokens. The draws depend on the shape and the dtype."""
        shape = (*self.shape[:axis], tokens, *self.shape[axis + 1 :])
        return F.dropout(torch.ones(shape, dtype=self.dtype, device=device), self.rate).bool()


class _ReplacingDropout(TorchFunctionMode):
    """Applies the given masks in place of dropout's own, in turn, or else drops nothing. It records the `calls`."""

    def __init__(self, masks: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.masks = masks
        self.calls: list[_Dropout] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not F.dropout or not kwargs["training"] or not 0 < kwargs["p"] < 1:
            return function(*args, **kwargs)
        (states,) = args
        self.calls.append(_Dropout(states.shape, states.dtype, kwargs["p"]))
        return (states * self.masks[len(self.calls) - 1]).mul_(1 / (1 - kwargs["p"])) if self.masks else states


class TiledModule:
    """Calls the forward pass of `module` tile by tile, if a trial on a few tokens shows that this changes nothing."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._trials: dict[tuple[torch.Size, torch.Size, bool], list[_Dropout] | None] = {}

    def __call__(self, forward: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if leaf is not None]
        axis = _token_axis(inputs)
        if axis is None:
            return forward(*args, **kwargs)
        # Backward keeps `run`, which must not keep the tensors.
        skeleton = tree_map_only(Tensor, lambda _: torch.empty(0), (args, kwargs))
        count = len(inputs)

        def run(*tensors: Tensor) -> Any:
            # Stock modules may take views of their input, which must be contiguous for that.
            remaining = iter(tensors)
            masks = tensors[count:]
            positional, named = tree_map_only(Tensor, lambda _: next(remaining).contiguous(), skeleton)
            with _ReplacingDropout(masks) if masks else nullcontext():
                return forward(*positional, **named)

        shape = inputs[0].shape
        case = shape[:axis], shape[axis + 1 :], self.module.training
        if case not in self._trials:
            self._trials[case] = _try_tiles(run, inputs, axis)
        dropouts = self._trials[case]
        if dropouts is None:
            return forward(*args, **kwargs)
        masks = [dropout.draw_mask(shape[axis], axis, inputs[0].device) for dropout in dropouts]
        tiles = _split([*inputs, *masks], math.ceil(shape[axis] / TILES), axis)
        return torch.cat([checkpoint(run, *tile, use_reentrant=False) for tile in tiles], axis)


@torch.no_grad()
def _try_tiles(run: Callable[..., Any], tensors: Sequence[Tensor], axis: int) -> list[_Dropout] | None:
    """Return a module's calls of dropout if tiles give its own output on a few tokens, and otherwise None.

    Its name alone does not prove that it acts on each token alone.
    """
    few = [tensor.narrow(axis, 0, _TRIAL_TOKENS) for tensor in tensors]
    device = tensors[0].device
    try:
        with keeping_random_state(device):
            with _ReplacingDropout() as recorded:
                whole = run(*few)
            with _ReplacingDropout():
                tiled = torch.cat([run(*tile) for tile in _split(few, _TRIAL_TILE, axis)], axis)
        if not is_fake(whole):  # The memory estimate has no values.
            require_close([tiled], [whole], torch.bfloat16)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        return None
    has_token_masks = all(call.shape[: axis + 1] == few[0].shape[: axis + 1] for call in recorded.calls)
    return recorded.calls if has_token_masks and tiled.shape == whole.shape else None


def find_tiled_modules(parent: nn.Module) -> list[TiledModule]:
    """Return the outermost MLPs, experts and norms inside a layer. Of a block with a router, return its parts."""
    found = []
    for child in parent.children():
        # peft's wrapper adds an adapter to the experts' weights only while it is called, so it is tiled with them.
        inner: Any = child
        while hasattr(inner, "base_layer"):
            inner = inner.base_layer
        parts = list(inner.named_modules())[1:]
        has_routing = any(_ROUTING.search(type(part).__name__) or name == "experts" for name, part in parts)
        if _TOKENWISE.search(type(inner).__name__) and not has_routing and not isinstance(inner, nn.ModuleDict):
            found.append(TiledModule(child))
        else:
            found += find_tiled_modules(child)
    return found


def in_tiles(modules: Sequence[TiledModule], layer: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call `layer` with its `modules` in tiles. Afterwards they are unchanged, and so is what a compiler sees."""
    with wrapping_forwards({tiled.module: tiled for tiled in modules}):
        return layer(*args, **kwargs)


def _token_axis(arguments: Sequence[Any]) -> int | None:
    """Return the longest axis before the features, if all arguments are tensors that have it and it is long enough."""
    if not arguments or not all(isinstance(argument, Tensor) and argument.ndim > 1 for argument in arguments):
        return None
    leading = arguments[0].shape[:-1]
    axis = leading.index(max(leading))
    is_shared = all(argument.shape[: axis + 1] == leading[: axis + 1] for argument in arguments)
    return axis if is_shared and leading[axis] >= max(TILES, _TRIAL_TOKENS) else None


def _split(tensors: Sequence[Tensor], size: int, axis: int) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(size, axis) for tensor in tensors), strict=True)
