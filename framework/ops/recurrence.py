"""Causal convolutions and recurrent scans over a token tree, built from kernels that take plain sequences."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from framework.ops.kernel_choice import require_close, with_gradients
from framework.ops.tree import TokenTree
from framework.ops.tree_nodes import ScanPlan, TreeNodes


class Scan(Protocol):
    def __call__(
        self, tensors: Sequence[Tensor], state: Tensor | None, keeps_state: bool, boundaries: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Run a recurrence over sequences.

        Args:
            tensors: The inputs of each token, each of shape (batch, length, ...).
            state: The initial state of each sequence, of shape (sequences, ...), or None for zeros.
            keeps_state: Whether the final states are needed.
            boundaries: If given, the batch is one row, in which sequences start at these indices.

        Returns:
            The outputs, of shape (batch, length, ...), and the final states.
        """


def tree_convolution(convolve: Callable[[Tensor], Tensor], inputs: Tensor, nodes: TreeNodes, context: int) -> Tensor:
    """Apply a causal convolution along every path of a tree, in one call.

    Args:
        convolve: The convolution of plain sequences, from and to the shape (1, channels, length).
        inputs: The flat row, of shape (1, channels, tokens). The result has the same shape.
        nodes: The tree.
        context: How many earlier tokens each output depends on.
    """
    if len(nodes.tree.segments) == 1:
        return convolve(inputs)
    tokens, zeros, entries = nodes.windows(context)
    row = inputs[0].T.index_select(0, tokens).index_fill_(0, zeros, 0)
    return convolve(row.T[None])[0].T.index_select(0, entries).T[None]


def tree_scan(scan: Scan, tensors: Sequence[Tensor], plan: ScanPlan) -> Tensor:
    """Run a recurrence along every path of a tree. A node is scanned once, and its children start from its state.

    The `tensors` and the result have the shape (1, tokens, ...).
    """
    sizes = [call.shape[0] * call.shape[1] for level in plan.levels for call in level]
    ordered = [tensor[0] if plan.gather is None else tensor[0].index_select(0, plan.gather) for tensor in tensors]
    inputs = zip(*(tensor.split(sizes) for tensor in ordered), strict=True)
    outputs = []
    states: Tensor | None = None
    for level in plan.levels:
        final_states = []
        for call in level:
            initial = None if states is None or call.parents is None else states.index_select(0, call.parents)
            parts = [part.unflatten(0, call.shape) for part in next(inputs)]
            output, final = scan(parts, initial, call.keeps_state, call.boundaries)
            outputs.append(output.flatten(0, 1))
            if call.keeps_state and final is not None:
                final_states.append(final)
        states = _joined(final_states) if final_states else None
    joined = _joined(outputs)
    return (joined if plan.scatter is None else joined.index_select(0, plan.scatter))[None]


def check_variable_length_scan(scan: Scan, reference: Scan, samples: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Raise unless `scan`, with one call for each depth, gives the outputs and gradients of the batched `reference`.

    The inputs are drawn from `samples`, which are a real layer's, so that they have its shapes and ranges.
    """
    ids = np.arange(300, dtype=np.int32)
    device = samples[0].device
    sequences = [ids[:140], np.r_[ids[:70], ids[200:290]], np.r_[ids[:3], ids[150:152]], ids[298:]]
    nodes = TreeNodes(TokenTree(sequences, device))
    picks = torch.arange(len(nodes.tree), device=device) % samples[0].shape[1]
    inputs = [sample.detach()[:, picks].requires_grad_() for sample in samples]
    actual = tree_scan(scan, inputs, nodes.variable_length_plan)
    expected = tree_scan(reference, [tensor.float() for tensor in inputs], nodes.batched_plan)
    upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)).to(device)
    require_close(with_gradients(actual, inputs, upstream), with_gradients(expected, inputs, upstream), dtype)


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
