"""Compiles each decoder layer as one graph, which serves all layers of its kind and micro-batches of any length.

The compiler fuses norms, casts, rotations and activations, so that they cross the device's memory once. Attention and
the recurrent scans are single operations in that graph (`ops/eager_call.py`).
"""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from framework import __version__
from framework.core import first_line, warn
from framework.core.files import cache_dir
from framework.core.private import torch_names
from framework.core.private.torch_names import tree_leaves, tree_map_only
from framework.models.layers import decoder_layers
from framework.models.patches.attention import current_tree
from framework.models.patches.context import setting
from framework.models.patches.sparse import is_unfoldable
from framework.models.patches.wrappers import wrap_modules

Backend = str | Callable[..., Any]
BACKEND: Backend = "inductor"
# torch specializes a graph for the sizes 0 and 1, and a micro-batch this short gains nothing.
_MIN_TOKENS = 8
_TRACING = {
    # The limit counts the graphs of one class of layer: one for each kind of attention, mode and model.
    "recompile_limit": 64,
    # Otherwise DDP cuts each graph at the edges of its gradient buckets.
    "optimize_ddp": False,
    "specialize_float": True,
}
_PARTITIONING = {
    # Backward keeps the results of matrix products and attention, and recomputes all that is cheap, such as
    # activations, norms, rotations and the half-precision copies of the weights.
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "ban_recompute_materialized_backward": False,
    # A failure then shows in the forward pass, where the layer can still run uncompiled.
    "force_non_lazy_backward_lowering": True,
}
_CODE_GENERATION = {
    # Dropout draws the masks that it would draw uncompiled.
    "fallback_random": True,
    # No choice that affects rounding is made by timing, so that a resumed run repeats bit for bit.
    "deterministic": True,
}
_ACCELERATOR_CODE_GENERATION = {
    # Kernels that do not depend on each other, such as the casts of a layer's weights and gradients, share a launch.
    "combo_kernels": True,
}
_is_paused = ContextVar("compilation_paused", default=False)


def uncompiled() -> AbstractContextManager[None]:
    """Run all layers uncompiled inside the block, where a single small pass is not worth another graph."""
    return setting(_is_paused, True)


class CompiledForward:
    """Runs a layer's forward pass compiled if it is given a token tree, and as before in generation.

    Attributes:
        eager: The forward pass that is not compiled.
        is_on: Whether to use the compiled one at all.
        failure: Why the compiler gave up on this layer, if it did.
        warns: Whether to print that. The start-up check has a message of its own.
    """

    def __init__(self, forward: Callable[..., Any], backend: Backend | None = None) -> None:
        self.eager = forward
        self.compiled = torch.compile(forward, dynamic=False, backend=_configured(backend or BACKEND))
        self.is_on = False
        self.warns = False
        self.failure: str | None = None

    def __call__(self, *args: object, **kwargs: object) -> Any:
        tokens = _token_count(args) if self.is_on and not _is_paused.get() else 0
        if tokens < _MIN_TOKENS:
            return self.eager(*args, **kwargs)
        try:
            return self._run(tokens, args, kwargs)
        except torch_names.TorchDynamoException as error:
            self.is_on = False
            self.failure = first_line(getattr(error, "inner_exception", error))
        if self.warns:
            warn(f"a layer could not be compiled ({self.failure}), and runs uncompiled.")
        return self.eager(*args, **kwargs)

    def _run(self, tokens: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # One graph serves the first layer, whose input may need no gradient, and passes without gradients too. A
        # reference pass thus rounds exactly as training does.
        args = tuple(map(_requiring_gradient, args))
        for tensor in tree_leaves((args, kwargs)):
            # The number of tokens is left open. It is the first long dimension, and all others are sizes of the model.
            if isinstance(tensor, Tensor) and tokens in tensor.shape:
                torch_names.maybe_mark_dynamic(tensor, tensor.shape.index(tokens))
        with torch.enable_grad(), torch_names.dynamo_config.patch(_TRACING):
            output = self.compiled(*args, **kwargs)
        return output if torch.is_grad_enabled() else tree_map_only(Tensor, Tensor.detach, output)


def enable_compilation(model: nn.Module) -> list[CompiledForward]:
    """Give each of the model's layers a `CompiledForward`, and return those. They are not switched on yet."""
    # torch's default lies in the temporary folder, which may not outlast a job. It writes that into the environment.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, torch_names.default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_dir() / "compiled")
    parts = [part for layer in decoder_layers(model) for part in _traceable_parts(layer)]
    return wrap_modules(parts, lambda part: CompiledForward(part.forward))


def _traceable_parts(layer: nn.Module) -> list[nn.Module]:
    """Return the layer or, if some of its modules work in shapes that depend on the batch, the others."""
    if not any(map(is_unfoldable, layer.modules())):
        return [layer]
    children = [child for child in layer.children() if any(True for _ in child.parameters())]
    return [child for child in children if not any(map(is_unfoldable, child.modules()))]


@functools.cache  # Layers share a graph only if they have the same backend object.
def _configured(backend: Backend) -> Callable[..., Any]:
    return functools.partial(_compile_graph, torch_names.lookup_backend(backend))


def _compile_graph(backend: Callable[..., Any], graph: torch.fx.GraphModule, inputs: list[object]) -> Any:
    is_on_cuda = any(isinstance(value, Tensor) and value.is_cuda for value in inputs)
    with (
        # The cache's key does not cover the backward formulas of custom operations.
        torch.compiler.config.patch(cache_key_tag=f"espalier {__version__}"),  # type: ignore[attr-defined]
        torch_names.functorch_config.patch(_PARTITIONING),
        torch_names.inductor_config.patch(_CODE_GENERATION | (_ACCELERATOR_CODE_GENERATION if is_on_cuda else {})),
    ):
        return backend(graph, inputs)


def _token_count(args: tuple[Any, ...]) -> int:
    """Return the tokens in a layer's input, or 0 without a tree. Under context parallelism they are a part of it."""
    tree = current_tree()
    if tree is None:
        return 0
    return args[0].shape[1] if args and len(tree) not in args[0].shape else len(tree)


def _requiring_gradient(argument: object) -> object:
    if isinstance(argument, Tensor) and argument.is_floating_point() and not argument.requires_grad:
        return argument.detach().requires_grad_()
    return argument
