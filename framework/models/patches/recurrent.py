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
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal, Protocol, cast

import torch
from torch import Tensor, nn

from framework.core import warn
from framework.core.private.transformers_names import checkpointing_function, set_checkpointing_function
from framework.core.runtime.device import compute_dtype
from framework.models.layers import decoder_layers
from framework.models.patches.context import keeping_context, setting
from framework.models.patches.fla_versions import triton_advice
from framework.models.patches.replace import replace_forward_with_method, replace_global
from framework.models.patches.scans import SCAN_KINDS, ScanKind
from framework.models.patches.unfolding import Patched, call_unfolded, require_same_tree
from framework.ops.eager_call import eager_call, register
from framework.ops.kernel_choice import KernelChoice, first_that_passes
from framework.ops.recurrence import Scan, check_variable_length_scan, tree_convolution, tree_scan
from framework.ops.tree_nodes import TreeNodes

Recurrence = Literal["shared", "unfolded"]
# These do a mixer's convolution and scan in one kernel. A mixer takes the usual way when one returns None.
_FUSED_MIXERS = "mamba2_split_conv1d_scan_combined", "mamba_inner_fn"
# These need no tree. They are wrapped since transformers 5.17 gives even CPU tensors to an installed GPU kernel.
_WITHOUT_TREE = (
    "causal_conv1d_update",
    "mamba2_selective_state_update",
    "mamba_selective_scan",
    "mamba_selective_state_update",
    "recurrent_kimi_delta_attention",
    "torch_recurrent_gated_delta_rule",
)


@dataclass(frozen=True)
class _Pass:
    nodes: TreeNodes
    recurrence: Recurrence


class _Mixer(Patched, Protocol):
    stock_forward: Callable[..., Any]


_current_pass: ContextVar[_Pass | None] = ContextVar("recurrent_pass", default=None)
_plain_kernels: ContextVar[bool] = ContextVar("plain_recurrent_kernels", default=False)
_scan_stand_in: ContextVar[Callable[..., Tensor] | None] = ContextVar("scan_stand_in", default=None)
# The functions that have been put into modeling files.
_replacements: set[Callable[..., Any]] = set()
# What a compiled layer calls for a convolution or a scan, by the file and the name of the stock function.
_uncompiled: dict[str, Callable[..., Any]] = {}
# Whether flash-linear-attention has passed its check, by the kind of scan, the device and the shapes.
_checked: dict[tuple[object, ...], bool] = {}


def recurring_along(nodes: TreeNodes, recurrence: Recurrence | None) -> AbstractContextManager[None]:
    """Return a context in which mixers take their input for this tree's flat row."""
    return setting(_current_pass, None if recurrence is None else _Pass(nodes, recurrence))


@contextmanager
def plain_recurrent_kernels() -> Iterator[None]:
    """Make mixers use plain torch inside the block. Fused kernels round too coarsely for a check in fp32."""
    with setting(_plain_kernels, True):
        yield


def replacing_scans(stand_in: Callable[[ScanKind, list[Tensor]], Tensor] | None) -> AbstractContextManager[None]:
    """Return a context in which `stand_in` gives the output of each scan from its tokens' tensors."""
    return setting(_scan_stand_in, stand_in)


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that mix tokens without attention. Each has a convolution as a direct child."""
    return [
        module
        for layer in decoder_layers(model)
        for module in layer.modules()
        if not hasattr(module, "base_layer")
        and any(isinstance(getattr(child, "base_layer", child), nn.Conv1d) for child in module.children())
    ]


def enable_tree_recurrence(model: nn.Module) -> None:
    """Make the mixers of `model` follow the tree of `recurring_along`."""
    for mixer in find_mixers(model):
        if not hasattr(mixer, "stock_forward"):
            patched = cast(_Mixer, mixer)
            patched.stock_forward = mixer.forward
            patched.had_tree = False
            replace_forward_with_method(mixer, _mixer_forward)
        for cls in type(mixer).__mro__:
            _replace_modeling_globals(sys.modules[cls.__module__])
    for layer in decoder_layers(model):
        # transformers' own activation checkpointing runs a layer again in backward, where it needs the same tree.
        checkpoint = checkpointing_function(layer)
        if checkpoint is not None and getattr(checkpoint, "func", None) is not _checkpoint_in_context:
            set_checkpointing_function(layer, functools.partial(_checkpoint_in_context, checkpoint))


def has_scans(model: nn.Module) -> bool:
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


def _checkpoint_in_context(
    checkpoint: Callable[..., Any], function: Callable[..., Any], *args: object, **kwargs: object
) -> Any:
    return checkpoint(keeping_context(function), *args, **kwargs)


def _mixer_forward(mixer: _Mixer, *args: object, **kwargs: object) -> Any:
    """Call the mixer's own forward pass, on a padded batch of the tree's sequences if it is to be unfolded."""
    nodes = None if torch.compiler.is_compiling() else _nodes_to_unfold(mixer)  # An unfolded model is not compiled.
    if nodes is None:
        return mixer.stock_forward(*args, **kwargs)
    return call_unfolded(mixer.stock_forward, nodes.unfolded, args, kwargs)


def _nodes_to_unfold(mixer: _Mixer) -> TreeNodes | None:
    current = _current_pass.get()
    require_same_tree(mixer, current is not None)
    return current.nodes if current is not None and current.recurrence == "unfolded" else None


def _replace_modeling_globals(file: ModuleType) -> None:
    """Wrap the convolution and the scans of one of transformers' modeling files, once for the whole process.

    Mixers call them as globals of their file, so they cannot be replaced for one model. Without a tree, the wrappers
    call the stock functions.
    """
    for name in (*_FUSED_MIXERS, *_WITHOUT_TREE, *SCAN_KINDS, "causal_conv1d_fn"):
        if not hasattr(file, name) or getattr(file, name) in _replacements:
            continue
        if name in _FUSED_MIXERS:
            replacement = _unless_compiling(_dispatcher(getattr(file, name), lambda *arguments: None))
        elif name in _WITHOUT_TREE:
            replacement = _plain_on_cpu(getattr(file, name))
        else:
            kind = SCAN_KINDS.get(name)
            on_tree = _convolve if kind is None else functools.partial(_scan, kind)
            replacement = _as_one_operation(_dispatcher(getattr(file, name), on_tree), f"{file.__name__}.{name}", kind)
        replace_global(file, name, replacement)
        _replacements.add(replacement)


def _dispatcher(stock: Callable[..., Any], on_tree: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `on_tree` while mixers share a tree, and otherwise `stock` or its plain form."""
    plain = _torch_implementation(stock)

    @functools.wraps(plain, updated=())
    def dispatch(*args: object, **kwargs: object) -> Any:
        current = _current_pass.get()
        function = plain if _takes_plain_kernel(*args, *kwargs.values()) else stock
        if current is None or current.recurrence != "shared":
            return function(*args, **kwargs)
        arguments = _signature(plain).bind(*args, **kwargs).arguments
        arguments.pop("kwargs", None)  # Those of the model's forward pass, which hold nothing for a tree.
        return on_tree(function, current.nodes, arguments)

    return dispatch


def _plain_on_cpu(stock: Callable[..., Any]) -> Callable[..., Any]:
    plain = _torch_implementation(stock)
    return lambda *args, **kwargs: (plain if _takes_plain_kernel(*args, *kwargs.values()) else stock)(*args, **kwargs)


def _takes_plain_kernel(*arguments: object) -> bool:
    is_on_cpu = next(argument.is_cpu for argument in arguments if isinstance(argument, Tensor))
    return is_on_cpu or _plain_kernels.get()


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


def _passes_check(kind: ScanKind, fused: Scan, reference: Scan, tensors: list[Tensor]) -> bool:
    """Return whether flash-linear-attention can be used. It is compared with plain torch once for each shape."""
    device = tensors[0].device
    key = kind, device, *((tensor.dtype, tensor.shape[2:]) for tensor in tensors)
    if key not in _checked:
        offers = [KernelChoice("flash-linear-attention", "", fused)] if takes_fla(device) else []
        dtype = compute_dtype(tensors[0])
        check = functools.partial(check_variable_length_scan, reference=reference, samples=tensors, dtype=dtype)
        _checked[key] = first_that_passes(offers, KernelChoice("torch", "", None), check, device) in offers
        advice = triton_advice(kind, device) if offers and not _checked[key] else None
        if advice:
            warn(advice)
    return _checked[key]
