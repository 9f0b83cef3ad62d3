"""Records a function's work on a GPU as a CUDA graph, and finds out beforehand whether that can be done.

A replay launches the recorded kernels on the recorded addresses, and runs no Python. A capture that fails halfway can
leave torch's allocator and generator in disorder, so whatever is known to make one fail is looked for first.
"""

import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from framework.core.private import torch_names

T = TypeVar("T")
# The hooks of these packages only change the tensors of a pass, or do nothing without gradients.
_REPLAYABLE_HOOKS = "framework.models.", "framework.memory."
# Other operations, such as collectives and those that call bitsandbytes, may use the host or streams of their own.
_KNOWN_OPERATIONS = "aten::", "espalier::add_product_"
_COPIES = "aten::copy_", "aten::_to_copy", "aten::to"
_INDEXING = "aten::index", "aten::index_put", "aten::index_put_"


class GraphPool:
    """CUDA graphs that share their working memory, so a graph's outputs last only until another is replayed.

    They are freed together, since freeing one can free the cuBLAS workspace that the others use.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T, T]:
        """Call `function` once in the usual way, which also loads its kernels, and once to record it.

        Returns:
            What replays it, the outputs to which each replay writes, and the outputs of the usual call.
        """
        pool = self._graphs[0].pool() if self._graphs else None
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with _on_side_stream(self.device):
            expected = function()
            torch.cuda.empty_cache()  # A capture cannot take over the memory that the allocator has cached.
            with _without_garbage_collection():
                # By default, a call such as pinning memory would fail in every other thread meanwhile.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    outputs = function()
                finally:
                    graph.capture_end()
        return graph.replay, outputs, expected

    def clear(self) -> None:
        """Free all graphs. Later ones get new memory, since torch does not let a pool outlast its graphs."""
        while self._graphs:
            self._graphs.pop().reset()


def model_obstacle(model: nn.Module) -> str | None:
    """Return why no replay could stand for a pass of this model, if its hooks or weights show that."""
    for module in model.modules():
        for hook in torch_names.forward_hooks(module):
            if not str(getattr(hook, "__module__", "")).startswith(_REPLAYABLE_HOOKS):
                return "it has a hook, which a replay would not call"
    if any(type(weight) not in (Tensor, nn.Parameter) or not weight.is_cuda for weight in model.parameters()):
        return "its weights are not plain tensors on the GPU"
    return None


def pass_obstacle(function: Callable[[], object]) -> str | None:
    """Call `function` in the usual way, and return the first thing that it did which a graph cannot."""
    rehearsal = _Rehearsal()
    with rehearsal:
        function()
    return rehearsal.obstacle


class _Rehearsal(torch_names.TorchDispatchMode):
    """Watches the operations of this thread. torch's own check for waits would make those of all threads fail."""

    obstacle: str | None = None

    def __torch_dispatch__(
        self,
        operation: Any,
        types: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        result = operation(*arguments, **options or {})
        tensors = [leaf for leaf in torch_names.tree_leaves((arguments, options, result)) if isinstance(leaf, Tensor)]
        if self.obstacle is None and any(tensor.is_cuda for tensor in tensors):
            name = operation.name().partition(".")[0]
            if not name.startswith(_KNOWN_OPERATIONS):
                self.obstacle = f"it calls {name}"
            elif _copies_with_host(name, tensors) or _reads_values(name, operation.tags, arguments, result):
                self.obstacle = f"{name} needs the host"
        return result


def _copies_with_host(name: str, tensors: Sequence[Tensor]) -> bool:
    if name == "aten::lift_fresh":  # This is all that shows of `torch.tensor(values, device=...)`.
        return True
    return any(tensor.is_cpu and (tensor.ndim > 0 or name in _COPIES) for tensor in tensors)


def _reads_values(name: str, tags: Sequence[torch.Tag], arguments: Sequence[Any], result: object) -> bool:
    if name in _INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if name == "aten::_grouped_mm":
        # Elsewhere torch reads the ends of the groups, and loops over them.
        return arguments[0].dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] not in (9, 10)
    return isinstance(result, int | float) or torch.Tag.dynamic_output_shape in tags


@functools.cache  # Each further stream would get a cuBLAS workspace of its own.
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. The block's work comes after all earlier work, and before all later."""
    side = _side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        torch.cuda.current_stream(device).wait_stream(side)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A collection may free another graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
