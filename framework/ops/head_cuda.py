"""The language-model head on CUDA.

cuBLAS multiplies a chunk of tokens by the full weight, and the Triton kernels of `head_kernels` do the rest.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from framework.ops.head_tiled import Gradients, SoftmaxState, TiledHead, add_tile_gradients

# This bounds the (tokens, vocabulary) products of one chunk. With a few thousand tokens in a chunk, computing the
# weight's gradient is not memory-bound.
RUN_BYTES = 2**30
# A kernel handles this many vocabulary entries at a time.
BLOCK = 4096
WARPS = 8


class TritonHead(TiledHead):
    """Runs the head with Triton kernels. For backward it keeps `hidden @ weight.T`, in the dtype of `hidden`."""

    @staticmethod
    def bytes_per_kept_logit(hidden: Tensor) -> int:
        return hidden.itemsize

    def local_softmax(self, kept_bytes: int) -> tuple[Tensor, SoftmaxState]:
        from framework.ops.head_kernels import softmax_kernel

        label_logits, max_logit, sum_exp = self.hidden.new_empty((3, len(self.hidden), 1), dtype=torch.float32)
        weight = self.weight.to(self.hidden.dtype)
        kept: dict[int, tuple[Tensor, ...]] = {}
        for index, rows in enumerate(self._chunks()):
            products = self.hidden[rows] @ weight.T
            self._launch(softmax_kernel, 1, products, rows, label_logits, max_logit, sum_exp)
            kept_bytes -= products.nbytes
            if kept_bytes >= 0:
                kept[index] = (products,)
        return label_logits, SoftmaxState(max_logit, sum_exp, kept)

    def add_local_gradients(self, softmax: SoftmaxState, upstream: Tensor, gradients: Gradients) -> None:
        from framework.ops.head_kernels import gradient_kernel

        weight = self.weight.to(self.hidden.dtype)
        upstream = upstream.float().contiguous()
        blocks = math.ceil(len(weight) / BLOCK)
        for index, rows in enumerate(self._chunks()):
            kept = softmax.kept.pop(index, None)
            products = self.hidden[rows] @ weight.T if kept is None else kept[0]
            # The kernel overwrites `products` with their gradient.
            self._launch(gradient_kernel, blocks, products, rows, upstream, softmax.max_logit, softmax.sum_exp)
            add_tile_gradients(gradients, products, self.hidden, weight, rows)

    def _chunks(self) -> Iterator[slice]:
        chunk_size = max(1, RUN_BYTES // (len(self.weight) * self.hidden.itemsize))
        return (slice(start, start + chunk_size) for start in range(0, len(self.hidden), chunk_size))

    def _launch(self, kernel: Any, blocks: int, products: Tensor, rows: slice, *per_token: Tensor) -> None:
        """Launch `blocks` programs of `kernel` for each token of the chunk `rows`."""
        kernel[len(products), blocks](
            products,
            products if self.bias is None else self.bias.contiguous(),  # Without a bias, any pointer will do.
            self.labels[rows].contiguous(),
            *(tensor[rows] for tensor in per_token),
            len(self.weight),
            self.vocabulary_offset,
            float(self.scale),
            float(self.softcap or 1.0),
            HAS_BIAS=self.bias is not None,
            HAS_CAP=self.softcap is not None,
            BLOCK=BLOCK,
            num_warps=WARPS,
        )
