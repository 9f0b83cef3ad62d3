"""The packed model of embedding models."""

import itertools
import math
from collections.abc import Sequence

from framework.core import Model
from framework.core.runtime.device import Runtime
from framework.data import Batch, Example, TokenBudget
from framework.models.forward.heads.pooling import PoolingHead
from framework.models.forward.packed import PackedModel

# A step of several micro-batches takes two passes, which cost a third more. So texts are padded into one batch until
# that makes it this many times as large.
MAX_PADDING = 1.5


class Embedder(PackedModel):
    """Takes a micro-batch of texts, and returns their vectors, of shape (texts, width)."""

    def __init__(self, model: Model, runtime: Runtime, poolings: Sequence[str], width: int) -> None:
        super().__init__(model, runtime, "single", PoolingHead(model, poolings, width))
        self.poolings = poolings

    def cut(self, examples: Sequence[Example], budget: TokenBudget) -> list[Batch]:
        """Split rows into micro-batches. Where those are padded, texts of very different lengths do not share one."""
        lengths = [example.length for example in examples]
        if self.packing != "padded" or max(lengths, default=0) * len(lengths) <= MAX_PADDING * sum(lengths):
            return super().cut(examples, budget)

        def length_bucket(example: Example) -> int:
            return int(math.log(max(example.length, 16), MAX_PADDING))

        batches = []
        for _, bucket in itertools.groupby(sorted(examples, key=length_bucket), length_bucket):
            batches += super().cut(list(bucket), budget)
        return batches
