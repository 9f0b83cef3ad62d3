"""The heads that tell whether each label is the model's likeliest token."""

from torch import Tensor

from framework.core import ConfigError
from framework.models.forward.heads.base import Head
from framework.models.forward.heads.labels import FullLogitsHead, LinearLabelHead
from framework.ops.head import label_margins


class _LinearMarginHead(LinearLabelHead):
    def logprobs(self, states: Tensor, labels: Tensor, direction: Tensor | None) -> Tensor:
        return label_margins(states, self.layer.weight, labels, self.bias, self.scale, self.softcap, self.part)


class _FullMarginHead(FullLogitsHead):
    def logprobs(self, states: Tensor, labels: Tensor, direction: Tensor | None) -> Tensor:
        return (states.gather(1, labels[:, None])[:, 0] - states.amax(1)).float()


def margin_head(head: Head) -> Head:
    """Return a head for the same model whose values are each label's logit minus the largest, and so at most 0."""
    if isinstance(head, FullLogitsHead):
        return _FullMarginHead()
    if not isinstance(head, LinearLabelHead):
        raise ConfigError(f"evaluation.metrics: {type(head).__name__} has no logits of tokens. Remove token-accuracy.")
    twin = _LinearMarginHead(head.layer, head.scale, head.softcap)
    twin.part = head.part
    return twin
