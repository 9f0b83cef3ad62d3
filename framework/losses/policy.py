"""The losses of online RL, with the formulas, option names and defaults of TRL."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from framework.config import Count, NonNegative, Positive
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals

_STD_FLOOR = 1e-4
_SCALING_OF_BOOLEAN: dict[bool | str, str] = {True: "group", False: "none"}


@dataclass(frozen=True, kw_only=True)
class PolicyScores(AnswerScores):
    """The scores of sampled completions. Each row is one completion.

    Attributes:
        advantages: (rows,) The advantage of each completion.
        old_token_logps: (labels,) The log-probabilities under the weights that sampled, without gradients.
        corrections: (labels,) The importance weights that make up for a sampling engine, such as vLLM, whose
            probabilities differ from `old_token_logps`. None means that they need no correction.
    """

    advantages: Tensor
    old_token_logps: Tensor
    corrections: Tensor | None = None

    def repeat_per_label(self, values: Tensor) -> Tensor:
        """Repeat `values` (rows,) for each label of its completion."""
        return values.repeat_interleave(self.lengths[:, 0], output_size=len(self.token_logps))

    @cached_property
    def log_changes(self) -> Tensor:
        """Return the logarithm of each token's importance ratio, as (labels,)."""
        return self.token_logps - self.old_token_logps


@dataclass(frozen=True)
class PolicyTotals(Totals):
    """The numbers of completions and of their trained tokens, and the most tokens that a completion may have."""

    max_new_tokens: int


class PolicyLoss(Loss):
    """The base of the losses that compare the completions of one prompt by their rewards.

    Args:
        beta: The weight of the KL divergence from the reference model.
        epsilon: How far an importance ratio may fall below 1 before it is clipped.
        epsilon_high: How far it may rise above 1. The default is `epsilon`.
        num_iterations: The number of optimizer updates on each step's completions.
        mask_truncated_completions: Whether a completion that has reached the limit on its length is left untrained.

    Attributes:
        has_kl_in_reward: Whether the divergence is subtracted from the rewards, rather than added to the loss.
    """

    has_kl_in_reward = False

    def __init__(
        self,
        beta: NonNegative = 0.0,
        epsilon: NonNegative = 0.2,
        epsilon_high: NonNegative | None = None,
        num_iterations: Count = 1,
        mask_truncated_completions: bool = False,
    ) -> None:
        self.beta = beta
        self.uses_reference = beta > 0
        self.epsilon = epsilon
        self.epsilon_high = epsilon if epsilon_high is None else epsilon_high
        self.num_iterations = num_iterations
        self.mask_truncated_completions = mask_truncated_completions

    def advantages(self, rewards: np.ndarray, divergences: np.ndarray) -> np.ndarray:
        """Return the advantages of the global batch. All arrays are (prompts, samples).

        Args:
            rewards: The rewards. NaN marks a completion that no function has scored, which gets the advantage 0.
            divergences: With `has_kl_in_reward`, each completion's log-probability minus the reference's.
        """
        raise NotImplementedError

    def masked_loss(self, advantage: float) -> float:
        """Return the loss of a completion that has no trained token, before the division by the totals."""
        return 0.0

    def clipped(self, ratios: Tensor, advantages: Tensor, max_ratio: float | None = None) -> Tensor:
        """Return PPO's clipped loss of each ratio. `max_ratio` also bounds those whose advantage is negative."""
        bounded = ratios if max_ratio is None else ratios.clamp(max=max_ratio)
        return -torch.min(bounded * advantages, ratios.clamp(1 - self.epsilon, 1 + self.epsilon_high) * advantages)


def centred(rewards: np.ndarray) -> np.ma.MaskedArray:
    """Subtract each prompt's mean from `rewards` (prompts, samples), and mask NaN. Equal rewards give exactly 0."""
    masked = np.ma.masked_invalid(rewards)
    shifted = masked - masked.min(1, keepdims=True)
    return shifted - shifted.mean(1, keepdims=True)


def against_others(rewards: np.ndarray) -> np.ma.MaskedArray:
    """Subtract from each of `rewards` (prompts, samples) the mean of its prompt's other ones, and mask NaN."""
    deviations = centred(rewards)
    counts = deviations.count(1, keepdims=True)
    return np.ma.divide(deviations * counts, counts - 1)


@LOSSES.register_module(module_name="dapo")
class Dapo(PolicyLoss):
    """Averages the clipped loss over all tokens of the global batch, so that every token counts alike.

    Args:
        scale_rewards: Whether advantages are divided by the standard deviation of their `group`, of the `batch`, or
            by `none`.
        importance_sampling_level: Whether each `token` has its own ratio, or that of its `sequence`, as in GSPO.
        delta: An upper bound on the ratio that also holds for negative advantages.
        use_bias_correction_kl: Whether each token's KL estimate is multiplied by its importance ratio.
        leave_one_out: Whether a completion's baseline is the mean reward of the others in its group, not that of all.
        kl_in_reward: Whether the KL divergence is subtracted from the reward, rather than added to the loss.
    """

    def __init__(
        self,
        scale_rewards: Literal["group", "batch", "none"] | bool = "group",
        importance_sampling_level: Literal["token", "sequence"] = "token",
        delta: Positive | None = None,
        use_bias_correction_kl: bool = True,
        leave_one_out: bool = False,
        kl_in_reward: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.scale_rewards = _SCALING_OF_BOOLEAN.get(scale_rewards, scale_rewards)
        self.importance_sampling_level = importance_sampling_level
        self.delta = delta
        self.use_bias_correction_kl = use_bias_correction_kl
        self.leave_one_out = leave_one_out
        self.has_kl_in_reward = kl_in_reward

    def advantages(self, rewards: np.ndarray, divergences: np.ndarray) -> np.ndarray:
        if self.has_kl_in_reward:
            rewards = rewards - self.beta * divergences
        advantages = against_others(rewards) if self.leave_one_out else centred(rewards)
        if self.scale_rewards != "none":
            axis = 1 if self.scale_rewards == "group" else None
            advantages = advantages / (np.ma.masked_invalid(rewards).std(axis, ddof=1, keepdims=True) + _STD_FLOOR)
        return advantages.filled(0.0)

    def per_token(self, ratios: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        """Return each token's loss. All tensors are (labels,)."""
        return self.clipped(ratios, advantages, self.delta)

    def reduced(self, losses: Tensor, scores: PolicyScores, totals: Totals) -> Tensor:
        """Return the micro-batch's share of the loss, given its tokens' `losses`."""
        return losses.sum() / totals.labels[0]

    def __call__(self, scores: PolicyScores, totals: Totals) -> LossOutput:
        log_ratios = scores.log_changes
        if self.importance_sampling_level == "sequence":
            log_ratios = scores.repeat_per_label((scores.per_answer(log_ratios) / scores.lengths)[:, 0])
        losses = self.per_token(log_ratios.exp(), scores.repeat_per_label(scores.advantages), scores.token_logps)
        if scores.corrections is not None:
            losses = losses * scores.corrections
        if scores.reference_token_logps is None or self.has_kl_in_reward:
            return LossOutput(self.reduced(losses, scores, totals))
        difference = scores.reference_token_logps - scores.token_logps
        kl = difference.expm1() - difference
        if self.use_bias_correction_kl:
            kl = kl * scores.log_changes.exp()
        metrics = {"kl": kl.detach().sum() / totals.labels[0]}
        return LossOutput(self.reduced(losses + self.beta * kl, scores, totals), metrics)


@LOSSES.register_module(module_name="grpo")
class Grpo(Dapo):
    """Averages the clipped loss over each completion's tokens, and then over the completions."""

    def reduced(self, losses: Tensor, scores: PolicyScores, totals: Totals) -> Tensor:
        return (scores.per_answer(losses) / scores.lengths).sum() / totals.rows


@LOSSES.register_module(module_name="dr_grpo")
class DrGrpo(Dapo):
    """Divides the clipped loss by the most tokens that the completions could have had."""

    def reduced(self, losses: Tensor, scores: PolicyScores, totals: Totals) -> Tensor:
        assert isinstance(totals, PolicyTotals)
        return losses.sum() / (totals.rows * totals.max_new_tokens)


@LOSSES.register_module(module_name="cispo")
class Cispo(Dapo):
    """Weights each log-probability by its importance ratio, capped at `epsilon_high`, so that no gradient is cut."""

    def __init__(self, epsilon_high: Positive = 5.0, **options: Any) -> None:
        super().__init__(epsilon_high=epsilon_high, **options)

    def per_token(self, ratios: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        return -ratios.detach().clamp(max=self.epsilon_high) * advantages * logps


@LOSSES.register_module(module_name="sapo")
class Sapo(Grpo):
    """Replaces clipping with a sigmoid gate, which has one temperature for each sign of the advantage."""

    def __init__(
        self, sapo_temperature_pos: Positive = 1.0, sapo_temperature_neg: Positive = 1.05, **options: Any
    ) -> None:
        super().__init__(**options)
        self.temperatures = sapo_temperature_pos, sapo_temperature_neg

    def per_token(self, ratios: Tensor, advantages: Tensor, logps: Tensor) -> Tensor:
        temperatures = torch.where(advantages > 0, *self.temperatures)
        return -4 / temperatures * torch.sigmoid(temperatures * (ratios - 1)) * advantages


@LOSSES.register_module(module_name="rloo")
class Rloo(PolicyLoss):
    """Compares each completion, as one action, with the mean reward of the others of its group.

    Args:
        beta: The weight of the KL divergence, which is subtracted from the reward.
        normalize_advantages: Whether advantages are divided by their standard deviation over the global batch.
        reward_clip_range: The lowest and the highest reward.
    """

    has_kl_in_reward = True

    def __init__(
        self,
        beta: NonNegative = 0.05,
        normalize_advantages: bool = False,
        reward_clip_range: tuple[float, float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(beta, **options)
        self.normalize_advantages = normalize_advantages
        self.reward_clip_range = reward_clip_range

    def advantages(self, rewards: np.ndarray, divergences: np.ndarray) -> np.ndarray:
        if self.reward_clip_range is not None:
            rewards = rewards.clip(*self.reward_clip_range)
        advantages = against_others(rewards - self.beta * divergences)
        if self.normalize_advantages:  # Their mean is 0 already.
            advantages = advantages / (advantages.std(ddof=1, keepdims=True) + _STD_FLOOR)
        return advantages.filled(0.0)

    def masked_loss(self, advantage: float) -> float:
        return -advantage

    def __call__(self, scores: PolicyScores, totals: Totals) -> LossOutput:
        losses = self.clipped(scores.per_answer(scores.log_changes)[:, 0].exp(), scores.advantages)
        if scores.corrections is not None:
            losses = losses * (scores.per_answer(scores.corrections) / scores.lengths)[:, 0]
        return LossOutput(losses.sum() / totals.rows)
