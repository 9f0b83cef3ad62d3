"""Losses for supervised fine-tuning, which depend on each label's log-probability alone."""

from torch import Tensor

from framework.core import Capability, declares, has_capability
from framework.core.contracts import checked_call
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals


class LikelihoodLoss(Loss):
    """Averages `per_token` over all labels of the global batch, each with its weight."""

    def per_token(self, logps: Tensor) -> Tensor:
        """Compute the loss of each label.

        Args:
            logps: (labels,) The policy's log-probability of each label in the micro-batch.

        Returns:
            (labels,) The losses, not reduced.
        """
        raise NotImplementedError

    @declares(Capability.LINEAR)
    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        losses = checked_call(self.per_token, scores.token_logps.shape, "a loss for each label", scores.token_logps)
        return LossOutput(scores.times_weights(losses).sum() / sum(totals.labels))


@LOSSES.register_module(module_name="cross-entropy")
class CrossEntropy(LikelihoodLoss):
    """Computes the mean negative log-likelihood of the labels."""

    @declares(Capability.LINEAR)
    def per_token(self, logps: Tensor) -> Tensor:
        return -logps

    @property
    def is_sum_of_outputs(self) -> bool:
        return has_capability(self.__call__, Capability.LINEAR) and has_capability(self.per_token, Capability.LINEAR)
