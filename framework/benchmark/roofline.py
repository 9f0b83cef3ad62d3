"""Estimates, without a GPU, the memory traffic of one decoder layer outside its matrix products and attention.

On a GPU, all other operations take the time that their bytes take. Nothing is computed here: an uncompiled layer is
traced on fake tensors, and a compiled one is counted from the kernels that Inductor plans for Triton. Every kernel is
taken to read its inputs and write its outputs once, with no help from a cache.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from framework.benchmark.job import SHAPES
from framework.benchmark.measure import MeasurementDone
from framework.benchmark.summary import markdown_table
from framework.config import Lora
from framework.core import Model
from framework.core.private import torch_names
from framework.models import decoder_layers
from framework.models.forward.compile import CompiledForward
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
    rows = [
        [
            name,
            f"{count.bytes / tokens / 1024:,.0f}",
            f"{1000 * count.bytes / H100_BYTES_PER_SECOND:.1f}",
            str(count.kernels),
            str(count.products),
            "" if count.graph_breaks is None else str(count.graph_breaks),
        ]
        for name, count in counts.items()
    ]
    return markdown_table(
        ["Layer", "KiB per token outside products", "Their ms on an H100", "Their kernels", "Products", "Graph breaks"],
        rows,
    )


def _one_layer_model(shape: str, dtype: torch.dtype, has_lora: bool) -> Model:
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape] | one_layer), dtype=dtype)
    model.to_empty(device="cpu")
    enable_tree_attention(model)
    return (add_lora(model, Lora()) if has_lora else model).eval()


def _count(model: Model, tokens: int, autocast: torch.dtype | None, counter: Callable[..., None]) -> LayerTraffic:
    """Run the model up to its layer, and give that call to `counter`."""
    (layer,) = decoder_layers(model)
    traffic = LayerTraffic()

    def intercept(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        counter(traffic, layer, (args[0].detach().requires_grad_(), *args[1:]), kwargs)
        raise MeasurementDone

    ids = torch.zeros(1, tokens, dtype=torch.int64)
    with (
        suppress(MeasurementDone),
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


def _attention(dtype: torch.dtype | None, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return _FreeAttention.apply(*(tensor.to(dtype or tensor.dtype) for tensor in (query, key, value)))


class _Tracer(torch_names.TorchDispatchMode):
    def __init__(self, traffic: LayerTraffic) -> None:
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(
        self, operation: Any, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = operation(*args, **(kwargs or {}))
        name = str(operation.overloadpacket)
        if not operation.is_view and name not in _FREE:
            tensors = [leaf for leaf in torch_names.tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            self.traffic.add(name, sum(map(_distinct_bytes, tensors)))
        return result


def _distinct_bytes(tensor: Tensor) -> int:
    """Return the size of a tensor, in which an expanded dimension counts once."""
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _traced(traffic: LayerTraffic, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    trained = [args[0], *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    with torch_names.FakeTensorMode(allow_non_fake_inputs=True), _Tracer(traffic):
        output = layer.forward(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            torch.autograd.grad(output, trained, output.new_empty(output.shape))


def _planned(traffic: LayerTraffic, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Compile the layer as training does, up to the point where the kernels of both passes are chosen."""

    def count(nodes: list[Any]) -> NoReturn:
        for node in nodes:
            operator = getattr(getattr(node, "node", None), "op_overload", None) if node.is_extern() else None
            only_unpacks = node.is_extern() and operator is None
            if not only_unpacks and not isinstance(node, torch_names.NopKernelSchedulerNode):
                traffic.add(str(operator.overloadpacket) if operator else "fused", node.get_read_write_buffers_sizes())
        raise MeasurementDone

    torch.compiler.reset()
    torch_names.dynamo_counters.clear()
    forward = CompiledForward(layer.forward, partial(torch_names.compile_fx, inner_compile=_plan_kernels))
    forward.is_on = True
    with (
        suppress(MeasurementDone),
        torch_names.functorch_config.patch(enable_autograd_cache=False),
        torch_names.inductor_config.patch(cpu_backend="triton", fx_graph_cache=False, _post_fusion_custom_pass=count),
    ):
        forward(*args, **kwargs)
        raise RuntimeError(f"the layer was not compiled: {forward.failure}")
    traffic.graph_breaks = len(torch_names.dynamo_counters["graph_break"])


def _stop(*_: object) -> NoReturn:
    raise MeasurementDone


def _plan_kernels(*args: object, **kwargs: object) -> Callable[..., NoReturn]:
    try:
        torch_names.compile_fx_inner(*args, **kwargs)
    except torch_names.InductorError as error:
        if not isinstance(error.inner_exception, MeasurementDone):
            raise
    return torch_names.make_boxed_func(_stop)
