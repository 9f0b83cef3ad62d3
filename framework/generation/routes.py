"""Records the routes of a mixture of experts: to which experts each layer sends a token."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.runtime.device import upload
from framework.models.layers import decoder_layers, uses_experts_interface


def routed_modules(model: nn.Module) -> list[nn.Module]:
    """Return the layers' fused experts, each with any adapters around it. A dense model has none."""
    return [module for layer in decoder_layers(model) for module in _outermost_experts(layer)]


def _outermost_experts(module: nn.Module) -> Iterator[nn.Module]:
    inner: Any = module
    while hasattr(inner, "base_layer"):
        inner = inner.base_layer
    if uses_experts_interface(inner):
        yield module
    else:
        for child in module.children():
            yield from _outermost_experts(child)


@contextmanager
def noting_routes(modules: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield a list that gets the `top_k_index` of each call of these modules. Their layers must run uncompiled."""
    calls: list[Tensor] = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Families name the argument differently, and it is the only one of integers.
        given = (*args, *kwargs.values())
        calls.extend(one for one in given if isinstance(one, Tensor) and not one.is_floating_point())

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


def stacked_routes(calls: Sequence[Tensor], tokens: int) -> Tensor | None:
    """Return one pass's routes as (tokens, layers, experts of a token), or None unless each call had all `tokens`."""
    routes = [call.flatten(0, -2) for call in calls]
    if len({one.shape for one in routes}) != 1 or len(routes[0]) != tokens:
        return None
    return torch.stack(routes, 1).to(torch.int16)


class RouteRecorder:
    """Keeps, for each row of a decoder's logits, the routes of the position that the row comes from.

    Args:
        modules: Those of `routed_modules`. With none, it records nothing.

    Attributes:
        latest: The routes of the latest pass, as (rows, layers, experts of a token), if they are known.
    """

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self.modules = modules
        self.latest: Tensor | None = None
        self._kept: list[Tensor] = []

    @contextmanager
    def recording(self, ids: Tensor, wanted: slice | Tensor) -> Iterator[None]:
        """Record the block's pass on `ids`, which has logits for the `wanted` columns. A CUDA graph can capture it."""
        with noting_routes(self.modules) as calls:
            yield
        routes = stacked_routes(calls, ids.numel())
        self.latest = None if routes is None else routes.unflatten(0, ids.shape)[:, wanted].flatten(0, 1)

    def select(self, rows: Tensor) -> None:
        """Follow the decoder in taking these rows of the latest logits."""
        if self.latest is not None:
            self.latest = self.latest[rows]

    def keep(self, routes: Tensor | None) -> None:
        """Keep a copy of the routes of a pass from which tokens are drawn."""
        if routes is not None:
            self._kept.append(routes.clone())

    def take(self, rows: Sequence[int]) -> dict[int, np.ndarray]:
        """Forget the kept passes, and return the routes of some rows, each as (passes, layers, experts of a token)."""
        kept = self._kept
        self._kept = []
        if not (kept and rows):
            return {}
        chosen = torch.stack(kept, 1)[upload(np.array(rows), kept[0].device)]
        return dict(zip(rows, chosen.cpu().numpy(), strict=True))
