"""The private names of torch. Each key of `NAMES` is an attribute of this module.

A name is looked up each time that it is read, so the compiler's modules, which take seconds to import, load only when
they are needed. Code that `torch.compile` traces must import the name beforehand.
"""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

NAMES = {
    # Kernels
    "cpu_flash_attention": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "cpu_flash_attention_backward": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "efficient_attention": "torch:ops.aten._efficient_attention_forward",
    "efficient_attention_backward": "torch:ops.aten._efficient_attention_backward",
    "flash_attention": "torch:ops.aten._flash_attention_forward",
    "flash_attention_backward": "torch:ops.aten._flash_attention_backward",
    "foreach_add_": "torch:_foreach_add_",
    "grouped_mm": "torch:ops.aten._grouped_mm",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise.default",
    "onednn_repack": "torch:ops.mkldnn._reorder_linear_weight.default",
    # The dispatcher and autograd
    "DispatchKey": "torch:_C.DispatchKey",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "ForceDispatchKeyGuard": "torch:_C._ForceDispatchKeyGuard",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "current_graph_task_id": "torch:_C._current_graph_task_id",
    "disabled_torch_function": "torch:_C._disabled_torch_function_impl",
    "excluded_dispatch_keys": "torch:_C._dispatch_tls_local_exclude_set",
    "included_dispatch_keys": "torch:_C._dispatch_tls_local_include_set",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # The compiler
    "FailOnRecompileLimitHit": "torch._dynamo.exc:FailOnRecompileLimitHit",
    "InductorError": "torch._inductor.exc:InductorError",
    "NopKernelSchedulerNode": "torch._inductor.scheduler:NopKernelSchedulerNode",
    "TorchDynamoException": "torch._dynamo.exc:TorchDynamoException",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "default_cache_dir": "torch._inductor.runtime.cache_dir_utils:default_cache_dir",
    "disable_cache_limit": "torch._dynamo.utils:disable_cache_limit",
    "dynamo_config": "torch._dynamo.config",
    "dynamo_counters": "torch._dynamo.utils:counters",
    "functorch_config": "torch._functorch.config",
    "inductor_config": "torch._inductor.config",
    "lookup_backend": "torch._dynamo:lookup_backend",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    # The machine
    "is_avx512_bf16_supported": "torch.cpu:_is_avx512_bf16_supported",
    "set_print_stack_traces_on_fatal_signal": "torch:_C._set_print_stack_traces_on_fatal_signal",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return _reader_of(NAMES[name])()
    except (AttributeError, ImportError) as error:
        raise ImportError(f"torch {torch.__version__} lacks {NAMES[name]}. Install an earlier torch.") from error


@functools.cache
def _reader_of(path: str) -> Callable[[], Any]:
    """Import the module of `path` once, since kernels are looked up in every call."""
    module_name, _, attributes = path.partition(":")
    module = pkgutil.resolve_name(module_name)
    return functools.partial(operator.attrgetter(attributes), module) if attributes else lambda: module


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after this module's forward pass."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the very dict that holds the module's children."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the very dict that holds the module's own parameters."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the very dict that holds the module's own buffers."""
    return module._buffers
