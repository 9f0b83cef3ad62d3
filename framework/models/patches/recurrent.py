"""Takes a token tree through the linear attention, convolution and Mamba layers of stock transformers models.

Such a layer, called a mixer, treats each token alone except in two functions: a short convolution and a scan. There are
two ways through it, and the start-up check picks the first that is exact.

- `shared`: the mixer runs once on the flat row, and those two functions are made to follow the tree. No token is
  computed twice.
- `unfolded`: the mixer is given each sequence of the tree as a row of a padded batch. That needs no knowledge of it,
  but computes shared tokens again. The rest of the model still shares them.

Without a tree, as in generation, the model runs as it always did.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from types import MethodType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from framework.core.console import warn
from framework.core.errors import TrainingError
from framework.core.runtime.device import compute_dtype
from framework.models.forward.activation_checkpointing import keeping_context
from framework.models.layers import decoder_layers
from framework.models.patches.fla_versions import triton_advice
from framework.models.patches.scans import SCAN_KINDS, ScanKind
from framework.ops.eager_call import eager_call, register
from framework.ops.kernel_choice import KernelChoice, first_that_passes
from framework.ops.recurrence import Scan, check_variable_length_scan, tree_convolution, tree_scan
from framework.ops.tree_nodes import TreeNodes

Recurrence = Literal["shared", "unfolded"]
# These do a mixer's convolution and scan in one kernel. A mixer takes the usual way when one returns None.
_FUSED_MIXERS = "mamba2_split_conv1d_scan_combined", "mamba_inner_fn"


@dataclass(frozen=True)
class _Pass:
    nodes: TreeNodes
    recurrence: Recurrence


_current_pass: ContextVar[_Pass | None] = ContextVar("recurrent_pass", default=None)
_plain_kernels: ContextVar[bool] = ContextVar("plain_recurrent_kernels", default=False)
_scan_stand_in: ContextVar[Callable[..., Tensor] | None] = ContextVar("scan_stand_in", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def recurring_along(nodes: TreeNodes, recurrence: Recurrence | None) -> Any:
    """Return a context in which mixers take their input for this tree's flat row."""
    return _setting(_current_pass, None if recurrence is None else _Pass(nodes, recurrence))


def plain_recurrent_kernels() -> Any:
    """Return a context in which mixers use plain torch. Fused kernels round too coarsely for a check in fp32."""
    return _setting(_plain_kernels, True)


def replacing_scans(stand_in: Callable[[ScanKind, list[Tensor]], Tensor] | None) -> Any:
    """Return a context in which `stand_in` gives the output of each scan from its tokens' tensors."""
    return _setting(_scan_stand_in, stand_in)


def find_mixers(model: Any) -> list[nn.Module]:
    """Return the modules that mix tokens without attention. Each has a convolution as a direct child."""
    return [
        module
        for layer in decoder_layers(model)
        for module in layer.modules()
        if not hasattr(module, "base_layer")
        and any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children())
    ]


def enable_tree_recurrence(model: Any) -> None:
    """Make the mixers of `model` follow the tree of `recurring_along`."""
    for mixer in find_mixers(model):
        if "stock_forward" not in vars(mixer):
            # With any callable but a method, the compiler would give each layer a graph of its own.
            vars(mixer).update(stock_forward=mixer.forward, had_tree=False)
            mixer.forward = MethodType(_mixer_forward, mixer)
        for cls in type(mixer).__mro__:
            _replace_functions(vars(sys.modules[cls.__module__]))
    for layer in decoder_layers(model):
        # transformers' own activation checkpointing runs a layer again in backward, where it needs the same tree.
        checkpoint = vars(layer).get("_gradient_checkpointing_func")
        if checkpoint is not None and getattr(checkpoint, "func", None) is not _checkpoint_in_context:
            vars(layer)["_gradient_checkpointing_func"] = functools.partial(_checkpoint_in_context, checkpoint)


def has_scans(model: Any) -> bool:
    """Return whether any mixer has a scan for which flash-linear-attention has a kernel."""
    return bool(_scan_kinds(model))


def _scan_kinds(model: nn.Module) -> list[ScanKind]:
    files = {sys.modules[type(mixer).__module__] for mixer in find_mixers(model)}
    return [kind for name, kind in SCAN_KINDS.items() if any(hasattr(file, name) for file in files)]


def has_fused_scans(model: nn.Module, device: torch.device) -> bool:
    """Return whether the model's scans are sure to run in flash-linear-attention, which takes far less memory."""
    return takes_fla(device) and not any(triton_advice(kind, device) for kind in _scan_kinds(model))


def takes_fla(device: torch.device) -> bool:
    """Return whether flash-linear-attention is installed and has kernels for this device."""
    return device.type != "cpu" and find_spec("fla") is not None


def _checkpoint_in_context(checkpoint: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(keeping_context(function), *args, **kwargs)


def _mixer_forward(mixer: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace a mixer's `forward`, to unfold its input where that is asked for."""
    nodes = None if torch.compiler.is_compiling() else _nodes_to_unfold(mixer)  # Those are never compiled.
    if nodes is None:
        return mixer.stock_forward(*args, **kwargs)
    tokens, entries = nodes.unfolded

    def unfold(value: Any) -> Any:
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == (1, len(entries))
        return value[0].index_select(0, tokens.flatten()).unflatten(0, tokens.shape) if is_per_token else value

    def fold(value: Any) -> Any:
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == tokens.shape
        return value.flatten(0, 1).index_select(0, entries)[None] if is_per_token else value

    result = mixer.stock_forward(*map(unfold, args), **{name: unfold(value) for name, value in kwargs.items()})
    return tuple(map(fold, result)) if isinstance(result, tuple) else fold(result)


def _nodes_to_unfold(mixer: Any) -> TreeNodes | None:
    current = _current_pass.get()
    is_recomputed = torch._C._current_graph_task_id() != -1
    if is_recomputed and mixer.had_tree and current is None:
        raise TrainingError(
            "a recurrent layer is being recomputed without its token tree, which would give wrong gradients. "
            "Remove your own activation checkpointing, and set train.activation_checkpointing=true."
        )
    mixer.had_tree = current is not None
    return current.nodes if current is not None and current.recurrence == "unfolded" else None


def _replace_functions(names: dict[str, Any]) -> None:
    """Wrap the convolution and the scans of one modeling file. Without a tree, they call the stock functions."""
    on_tree: dict[str, Callable[..., Any]] = {name: functools.partial(_scan, kind) for name, kind in SCAN_KINDS.items()}
    on_tree["causal_conv1d_fn"] = _convolve
    on_tree.update((name, lambda *args, **kwargs: None) for name in _FUSED_MIXERS)
    for name in on_tree.keys() & names.keys():
        if not hasattr(names[name], "follows_token_trees"):
            names[name] = _dispatcher(names[name], on_tree[name])
            if name in _FUSED_MIXERS:
                names[name] = _unless_compiling(names[name])
            else:
                names[name] = _as_one_operation(names[name], f"{names['__name__']}.{name}", SCAN_KINDS.get(name))
            vars(names[name])["follows_token_trees"] = True


def _dispatcher(stock: Callable[..., Any], on_tree: Callable[..., Any]) -> Callable[..., Any]:
    plain = _torch_implementation(stock)

    @functools.wraps(plain, updated=())
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        current = _current_pass.get()
        is_plain = _plain_kernels.get() or (current is not None and current.nodes.tree.device.type == "cpu")
        function = plain if is_plain else stock
        if current is None or current.recurrence != "shared":
            return function(*args, **kwargs)
        arguments = _signature(plain).bind(*args, **kwargs).arguments
        arguments.pop("kwargs", None)  # Those of the model's forward pass, which hold nothing for a tree.
        return on_tree(function, current.nodes, arguments)

    return dispatch


def _unless_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: None if torch.compiler.is_compiling() else function(*args, **kwargs)


def _as_one_operation(function: Callable[..., Any], name: str, kind: ScanKind | None) -> Callable[..., Any]:
    """Make a scan of this `kind`, or else a convolution, a single operation in a compiled layer."""
    parameters = tuple(_signature(function).parameters)
    # The output has the shape of this argument.
    like = "value" if kind is not None and "value" in kind.token_arguments else "hidden_states"
    returns_state = kind is not None and kind.returns_state
    _uncompiled[name] = function

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        tensors = {key: value for key, value in given.items() if key in parameters and isinstance(value, Tensor)}
        constants = tuple((key, value) for key, value in given.items() if key in parameters and key not in tensors)
        operation = _register_call(name, tuple(tensors), constants, returns_state)
        output = eager_call(operation, list(tensors.values()), given[like].shape, given[like].dtype)
        return (output, None) if returns_state else output

    return call


_uncompiled: dict[str, Callable[..., Any]] = {}


@torch.compiler.assume_constant_result
def _register_call(name: str, tensor_names: tuple[str, ...], constants: tuple[Any, ...], returns_state: bool) -> str:
    def call(*tensors: Tensor) -> Tensor:
        result = _uncompiled[name](**dict(zip(tensor_names, tensors, strict=True)), **dict(constants))
        return result[0] if returns_state else result

    return register(f"{name}{tensor_names, constants}", call)


def _torch_implementation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Strip the wrappers that prefer an installed kernel: the `kernels` package's module, and transformers' own."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)


_signature = functools.cache(inspect.signature)


def _convolve(function: Callable[..., Any], nodes: TreeNodes, arguments: dict[str, Any]) -> Tensor:
    inputs = arguments.pop("hidden_states")
    context = (arguments["weight"].shape[-1] - 1) * arguments.get("dilation", 1)
    return tree_convolution(functools.partial(function, **arguments), inputs, nodes, context)


def _scan(kind: ScanKind, function: Callable[..., Any], nodes: TreeNodes, arguments: dict[str, Any]) -> Any:
    tensors = [arguments.pop(name) for name in kind.token_arguments]
    reference = functools.partial(kind.reference, _torch_implementation(function), arguments)
    fused = functools.partial(kind.variable_length, arguments)
    if stand_in := _scan_stand_in.get():
        output = stand_in(kind, tensors)
    elif not _plain_kernels.get() and _passes_check(kind, fused, reference, tensors):
        output = tree_scan(fused, tensors, nodes.variable_length_plan)
    else:
        output = tree_scan(reference, tensors, nodes.batched_plan)
    return (output, None) if kind.returns_state else output


_checked: dict[Any, bool] = {}


def _passes_check(kind: ScanKind, fused: Scan, reference: Scan, tensors: list[Tensor]) -> bool:
    """Return whether flash-linear-attention can be used. It is compared with plain torch once for each shape."""
    device, dtype = tensors[0].device, compute_dtype(tensors[0])
    key = kind, device, *((tensor.dtype, tensor.shape[2:]) for tensor in tensors)
    if key not in _checked:
        offers = [KernelChoice("flash-linear-attention", "", fused)] if takes_fla(device) else []
        check = functools.partial(check_variable_length_scan, reference=reference, samples=tensors, dtype=dtype)
        _checked[key] = first_that_passes(offers, KernelChoice("torch", "", None), check, device) in offers
        if offers and not _checked[key] and (advice := triton_advice(kind, device)):
            warn(advice)
    return _checked[key]
