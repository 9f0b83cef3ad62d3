"""The packed model of every language-model objective."""

from typing import Any

from framework.core.runtime.device import Runtime
from framework.models.forward.heads import FullLogitsHead, LabelHead
from framework.models.forward.packed import PackedModel, Packing


class LabelScorer(PackedModel):
    """Takes a micro-batch, and returns the log-probability of each of its labels, of shape (labels,).

    Without a `head`, the model computes all its logits itself.
    """

    def __init__(self, model: Any, runtime: Runtime, packing: Packing, head: LabelHead | None) -> None:
        super().__init__(model, runtime, packing, head or FullLogitsHead())
