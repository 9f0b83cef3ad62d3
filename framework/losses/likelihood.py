"""Losses on single answers."""

from torch import Tensor

from framework.core.capabilities import Capability, declares, has_capability
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals


class LikelihoodLoss(Loss):
    """The mean of `per_token` over the global batch's labels."""

    def per_token(self, logps: Tensor) -> Tensor:
        raise NotImplementedError

    @declares(Capability.LINEAR, Capability.KNOWN_METRICS)
    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        return LossOutput(self.per_token(scores.token_logps).sum() / sum(totals.labels))


@LOSSES.register_module(module_name="cross-entropy")
class CrossEntropy(LikelihoodLoss):
    @declares(Capability.LINEAR)
    def per_token(self, logps: Tensor) -> Tensor:
        return -logps

    @property
    def is_sum_of_outputs(self) -> bool:
        return has_capability(self.__call__, Capability.LINEAR) and has_capability(self.per_token, Capability.LINEAR)
