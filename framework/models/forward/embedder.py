"""The packed model of embedding models."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from framework.core.runtime.device import Runtime
from framework.data import Batch, Example
from framework.models.forward.heads.pooling import AFTER_POOLING, POOLINGS, PoolingHead, position_padding
from framework.models.forward.packed import PackedModel

__all__ = ["AFTER_POOLING", "POOLINGS", "Embedder", "position_padding"]

# A step of several micro-batches takes two passes, which cost a third more. So texts are padded into one batch until
# that makes it this many times as large.
MAX_PADDING = 1.5


class Embedder(PackedModel):
    """Takes a micro-batch of texts, and returns their vectors, of shape (texts, width)."""

    def __init__(self, model: Any, runtime: Runtime, poolings: Sequence[str], width: int) -> None:
        super().__init__(model, runtime, "single", PoolingHead(model, poolings, width))
        self.poolings, self.width = poolings, width

    def cut(self, examples: Sequence[Example], max_tokens: int) -> list[Batch]:
        """Where batches must be padded, put texts of very different lengths into different ones."""
        lengths = [example.length for example in examples]
        if self.packing != "padded" or max(lengths, default=0) * len(lengths) <= MAX_PADDING * sum(lengths):
            return super().cut(examples, max_tokens)

        def length_bucket(example: Example) -> int:
            return int(math.log(max(example.length, 16), MAX_PADDING))

        batches = []
        for _, bucket in itertools.groupby(sorted(examples, key=length_bucket), length_bucket):
            batches += super().cut(list(bucket), max_tokens)
        return batches
