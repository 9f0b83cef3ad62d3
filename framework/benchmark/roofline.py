"""Estimates, without a GPU, the memory traffic of one decoder layer outside its matrix products and attention.

On a GPU, all other operations take the time that their bytes take. Nothing is computed here: an uncompiled layer is
traced on fake tensors, and a compiled one is counted from the kernels that Inductor plans for Triton. Every kernel is
taken to read its inputs and write its outputs once, with no help from a cache.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework.benchmark.job import SHAPES
from framework.config.lora import Lora
from framework.models.forward.compile import CompiledForward
from framework.models.layers import decoder_layers
from framework.models.loading.mapped import move_to_device, store_frozen_in_half_precision
from framework.models.lora import add_lora, base_model_of
from framework.models.patches.attention import attending_to, enable_tree_attention
from framework.ops import TokenTree

DEFAULT_SHAPE = "qwen3-1.7b"
DEFAULT_TOKENS = 16_384
H100_BYTES_PER_SECOND = 2.8e12
_PRODUCTS = "aten.mm", "aten.addmm", "aten.bmm", "espalier.add_product_"
# These move no data, although their schemas do not call them views.
_FREE = "aten._unsafe_view", "aten.new_empty", "prim.device"


@dataclass
class LayerTraffic:
    """What the forward and backward pass of a layer launch. `bytes` and `kernels` leave out the `products`."""

    bytes: int = 0
    kernels: int = 0
    products: int = 0
    graph_breaks: int | None = None

    def add(self, operation: str, size: int) -> None:
        """Count a kernel, given the name of its operator and the bytes that it reads and writes."""
        if operation in _PRODUCTS:
            self.products += 1
        elif not operation.startswith("espalier."):
            self.kernels += 1
            self.bytes += size


class _Stop(Exception):
    """Ends a pass whose results are not needed."""


def run_roofline(shape: str, tokens: int, precision: str) -> dict[str, LayerTraffic]:
    """Count the layer as plain transformers and as Espalier run it, with all weights trained and with LoRA."""
    from framework.models.patches.lora_products import keep_adapter_outputs

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    counts = {}
    for has_lora, suffix in ((False, ""), (True, ", LoRA")):
        plain = _one_layer_model(shape, dtype, has_lora)
        counts[f"Plain transformers{suffix}"] = _count(plain, tokens, None, _traced)
        model = _one_layer_model(shape, torch.float32, has_lora)
        if has_lora:
            store_frozen_in_half_precision(model, dtype)
        move_to_device(model, torch.device("cpu"))
        if has_lora and dtype != torch.float32:
            keep_adapter_outputs(model)
        counts[f"Espalier uncompiled{suffix}"] = _count(model, tokens, dtype, _traced)
        counts[f"Espalier{suffix}"] = _count(model, tokens, dtype, _planned)
    return counts


def roofline_table(counts: Mapping[str, LayerTraffic], tokens: int) -> str:
    """Format the counts as Markdown."""
    lines = [
        "| Layer | KiB per token outside products | Their ms on an H100 | Their kernels | Products | Graph breaks |",
        "|---|---|---|---|---|---|",
    ]
    for name, count in counts.items():
        breaks = "" if count.graph_breaks is None else count.graph_breaks
        kib, milliseconds = count.bytes / tokens / 1024, 1000 * count.bytes / H100_BYTES_PER_SECOND
        lines.append(f"| {name} | {kib:,.0f} | {milliseconds:.1f} | {count.kernels} | {count.products} | {breaks} |")
    return "\n".join(lines)


def _one_layer_model(shape: str, dtype: torch.dtype, has_lora: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape] | one_layer), dtype=dtype)
    model.to_empty(device="cpu")
    enable_tree_attention(model)
    return (add_lora(model, Lora()) if has_lora else model).eval()


def _count(model: Any, tokens: int, autocast: torch.dtype | None, counter: Callable[..., None]) -> LayerTraffic:
    """Run the model up to its layer, and give that call to `counter`."""
    (layer,), traffic = decoder_layers(model), LayerTraffic()

    def intercept(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        counter(traffic, layer, (args[0].detach().requires_grad_(), *args[1:]), kwargs)
        raise _Stop

    ids = torch.zeros(1, tokens, dtype=torch.int64)
    with (
        suppress(_Stop),
        layer.register_forward_pre_hook(intercept, with_kwargs=True),
        torch.autocast("cpu", autocast, enabled=autocast == torch.bfloat16, cache_enabled=False),
        attending_to(TokenTree([np.zeros(tokens, np.int32)]), partial(_attention, autocast)),
    ):
        base_model_of(model)(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return traffic


class _FreeAttention(torch.autograd.Function):
    """Stands for an attention kernel, and moves nothing."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return inputs[0].new_empty(inputs[0].shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_empty(shape) for shape in ctx.shapes)


def _attention(dtype: torch.dtype | None, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return _FreeAttention.apply(*(tensor.to(dtype or tensor.dtype) for tensor in (query, key, value)))


class _Tracer(TorchDispatchMode):
    def __init__(self, traffic: LayerTraffic) -> None:
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), str(operation.overloadpacket)
        if not operation.is_view and name not in _FREE:
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            self.traffic.add(name, sum(map(_distinct_bytes, tensors)))
        return result


def _distinct_bytes(tensor: Tensor) -> int:
    """Return the size of a tensor, in which an expanded dimension counts once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _traced(traffic: LayerTraffic, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    trained = [args[0], *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    with FakeTensorMode(allow_non_fake_inputs=True), _Tracer(traffic):
        output = layer.forward(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            torch.autograd.grad(output, trained, output.new_empty(output.shape))


def _planned(traffic: LayerTraffic, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Compile the layer as training does, up to the point where the kernels of both passes are chosen."""
    from torch._inductor.compile_fx import compile_fx

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    forward = CompiledForward(layer.forward, partial(compile_fx, inner_compile=_plan_kernels))
    forward.is_on = True
    with suppress(_Stop), _counting_kernels(traffic):
        forward(*args, **kwargs)
        raise RuntimeError(f"the layer was not compiled: {forward.failure}")
    traffic.graph_breaks = len(torch._dynamo.utils.counters["graph_break"])


def _stop(*_: Any) -> None:
    raise _Stop


def _plan_kernels(*args: Any, **kwargs: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx_inner

    try:
        compile_fx_inner(*args, **kwargs)
    except torch._inductor.exc.InductorError as error:
        if not isinstance(error.inner_exception, _Stop):
            raise
    return torch._functorch.aot_autograd.make_boxed_func(_stop)


@contextmanager
def _counting_kernels(traffic: LayerTraffic) -> Iterator[None]:
    from torch._inductor.scheduler import NopKernelSchedulerNode

    def count(nodes: list[Any]) -> None:
        for node in nodes:
            operator = getattr(getattr(node, "node", None), "op_overload", None) if node.is_extern() else None
            only_unpacks = node.is_extern() and operator is None
            if not only_unpacks and not isinstance(node, NopKernelSchedulerNode):
                traffic.add(str(operator.overloadpacket) if operator else "fused", node.get_read_write_buffers_sizes())
        _stop()

    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False, _post_fusion_custom_pass=count),
    ):
        yield
