"""Checks of single kernels. Each is called directly, so that no fallback can stand in for it."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import Runtime
from framework.doctor.check import Measurement
from framework.ops import AttentionOptions, TokenTree, label_logprobs, reference_attention, reference_label_logprobs
from framework.ops.attention import AttentionFeatures, candidates, check_kernel
from framework.ops.attention_efficient import efficient_attention
from framework.ops.attention_plain import blockwise_attention
from framework.ops.head import choose_head
from framework.ops.kernel_choice import TOLERANCES, KernelChoice
from framework.optim.adamw8bit import AdamW8bit

BLOCKWISE = KernelChoice("blockwise", "", blockwise_attention)
EFFICIENT = KernelChoice("efficient", "", efficient_attention)
_CPU = torch.device("cpu")
_TIMED_CALLS = 3
# The numbers of query heads and of key heads.
_HEADS_ON_CPU = 4, 2
_HEADS_ON_ACCELERATORS = 16, 4
# These sizes keep an accelerator busy. The head's are its tokens, its width and its vocabulary.
TIMED_LENGTH = 2048
TIMED_HEAD = 4096, 1024, 32768
_EIGHT_BIT_TOLERANCE = 3e-2


def measure_attention(runtime: Runtime, needs: AttentionFeatures, kernel: KernelChoice | None = None) -> Measurement:
    """Check an attention kernel, by default the one that training would try first for layers with these features."""
    device = runtime.device
    dtype = runtime.dtype
    chosen = kernel or [*candidates(device.type, dtype, needs), BLOCKWISE][0]
    heads, key_heads = _HEADS_ON_CPU if device.type == "cpu" else _HEADS_ON_ACCELERATORS

    def inputs(tree: TokenTree) -> list[Tensor]:
        shapes = (heads, needs.width), (key_heads, needs.width), (key_heads, needs.value_width)
        tensors = [tensor.to(dtype) for tensor in _random(*((len(tree), *shape) for shape in shapes))]
        return [*tensors, torch.linspace(0, 4, heads)] if needs.sinks else tensors

    def attend(function: Callable[..., Tensor], tree: TokenTree, dropout: float, *tensors: Tensor) -> Tensor:
        options = AttentionOptions(
            needs.width**-0.5,
            window=50 if needs.window else None,
            softcap=1.5 if needs.softcap else None,
            sinks=tensors[3] if needs.sinks else None,
            dropout=dropout,
        )
        return function(*tensors[:3], tree, options)

    errors: dict[str, float] = {}
    # Kernels take other paths for a row that is shorter than their tiles.
    for length, remark in ((100, ""), (4, " on a short row")):
        tree = _tree(length, device, needs.causal)
        found = _errors(
            ["query", "key", "value", "sinks"],
            partial(attend, chosen.implementation, tree, 0.0),
            partial(attend, reference_attention, _tree(length, _CPU, needs.causal), 0.0),
            inputs(tree),
            device,
        )
        for label, error in found.items():
            if not remark or errors[label] <= TOLERANCES[dtype]:  # One fault is reported once.
                errors[label + remark] = error
    if needs.dropout:  # Its masks cannot be compared with the CPU's, but those of the two passes can.
        check_kernel(chosen.implementation, device, dtype, needs)
    long_tree = _tree(128 if device.type == "cpu" else TIMED_LENGTH, device, needs.causal)
    timed = partial(attend, chosen.implementation, long_tree, 0.1 if needs.dropout else 0.0)
    seconds = _seconds(timed, inputs(long_tree), runtime)
    return Measurement(chosen.name, errors, TOLERANCES[dtype], len(long_tree) / seconds)


def measure_head(runtime: Runtime, softcap: float | None = None, gradient_in_forward: bool = False) -> Measurement:
    """Check the output head. With a soft cap it has a bias too. SFT takes its gradient in the forward pass."""
    device = runtime.device
    dtype = runtime.dtype
    choose_head.cache_clear()

    def inputs(tokens: int, width: int, vocabulary: int) -> list[Tensor]:
        hidden, weight, bias = _random((tokens, width), (vocabulary, width), (vocabulary,))
        # Trained weights are fp32. These lose nothing when they are rounded.
        return [hidden.to(dtype), (weight * width**-0.5).to(dtype).float(), *([bias] if softcap else [])]

    def logprobs(is_reference: bool, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        labels = torch.linspace(0, len(weight) - 1, len(hidden), device=hidden.device).long()
        if is_reference:
            return reference_label_logprobs(hidden, weight, labels, bias, 2.0, softcap)
        direction = _upstream(labels.shape).to(device, non_blocking=True) if gradient_in_forward else None
        return label_logprobs(hidden, weight, labels, bias, 2.0, softcap, direction=direction)

    actual = partial(logprobs, False)
    errors = _errors(["hidden", "weight", "bias"], actual, partial(logprobs, True), inputs(70, 64, 9001), device)
    timed = inputs(64, 64, 4096) if device.type == "cpu" else inputs(*TIMED_HEAD)
    speed = len(timed[0]) / _seconds(actual, timed, runtime)
    return Measurement(choose_head(device, dtype).name, errors, TOLERANCES[dtype], speed)


def measure_adamw8bit(runtime: Runtime) -> Measurement:
    """Compare five updates by `AdamW8bit` on the device with those of AdamW on the CPU."""
    actual = _updated_weight(AdamW8bit, runtime.device)
    error = _relative_error(actual, _updated_weight(torch.optim.AdamW, _CPU))
    return Measurement("torchao", {"the update": error}, _EIGHT_BIT_TOLERANCE, None)


def _updated_weight(optimizer_class: Callable[..., torch.optim.Optimizer], device: torch.device) -> Tensor:
    weight = torch.zeros(24, 512, device=device, requires_grad=True)
    optimizer = optimizer_class([weight], lr=0.01, weight_decay=0.0)
    for gradient in _random(*[weight.shape] * 5):
        weight.grad = gradient.to(device)
        optimizer.step()
    return weight


def _tree(length: int, device: torch.device, causal: bool) -> TokenTree:
    """Return a tree with branches at two depths, a segment of one token, and a sequence that shares nothing."""
    ids = np.arange(4 * length + 9, dtype=np.int32)
    sequences = [
        ids[: 2 * length],
        np.r_[ids[:length], ids[2 * length : 3 * length]],
        np.r_[ids[:3], ids[-1:]],
        ids[3 * length : -2],
    ]
    return TokenTree(sequences, device, causal)


def _random(*shapes: Sequence[int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def _upstream(shape: Sequence[int]) -> Tensor:
    """Return the gradient of a kernel's output. It is not negative, as the head's `direction` must be."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(1))


def _errors(
    names: Sequence[str],
    actual: Callable[..., Tensor],
    expected: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    device: torch.device,
) -> dict[str, float]:
    """Compare `actual` on the device with `expected` on the CPU in fp32, in the output and each input's gradient."""
    found = _output_and_gradients(actual, [tensor.to(device) for tensor in inputs])
    wanted = _output_and_gradients(expected, [tensor.float() for tensor in inputs])
    labels = ["the output", *(f"the gradient of {name}" for name in names[: len(inputs)])]
    return dict(zip(labels, map(_relative_error, found, wanted), strict=True))


def _output_and_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    return [output, *torch.autograd.grad(output, leaves, _upstream(output.shape).to(output))]


@torch.no_grad()
def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu().float() - expected.float()).norm() / expected.float().norm())


def _seconds(function: Callable[..., Tensor], inputs: Sequence[Tensor], runtime: Runtime) -> float:
    """Return the median time of a forward and backward pass, after one that warms up."""
    leaves = [tensor.to(runtime.device).requires_grad_() for tensor in inputs]
    times = []
    upstream = None
    for _ in range(1 + _TIMED_CALLS):
        runtime.synchronize()
        started = time.perf_counter()
        output = function(*leaves)
        upstream = _upstream(output.shape).to(output) if upstream is None else upstream
        torch.autograd.grad(output, leaves, upstream)
        runtime.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])
