"""The loss of distillation. The model's head has computed each token's divergence, with the options given here."""

from typing import Literal

from framework.config import Positive, Share
from framework.core import Capability, declares, has_capability
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals


@LOSSES.register_module(module_name="jsd")
class Jsd(Loss):
    """Averages the generalized Jensen-Shannon divergence between teacher and student over all trained tokens.

    In the scores that it is given, `token_logps` holds each token's divergence in place of its log-probability.

    Args:
        beta: 0 is KL(teacher, student), 1 is KL(student, teacher), and any other is the teacher's share of a mixture.
        temperature: What both models' logits are divided by.
        average: Whether the loss is the mean over all `tokens`, or the mean over `rows` of each one's mean.
    """

    def __init__(
        self, beta: Share = 0.5, temperature: Positive = 1.0, average: Literal["tokens", "rows"] = "tokens"
    ) -> None:
        self.beta = beta
        self.temperature = temperature
        self.average = average

    @property
    def is_sum_of_outputs(self) -> bool:
        return self.average == "tokens" and has_capability(self.__call__, Capability.LINEAR)

    @declares(Capability.LINEAR)
    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        if self.average == "rows":
            return LossOutput((scores.logps.sum(1) / scores.lengths.sum(1)).sum() / totals.rows)
        return LossOutput(scores.times_weights(scores.token_logps).sum() / sum(totals.labels))
