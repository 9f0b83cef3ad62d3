"""Turns scored episodes into a step: their advantages, and the log-probabilities that the loss compares with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from framework.config import Rollout
from framework.data import Example, Targets
from framework.engine import Engine, LiveReference, Step
from framework.losses import PolicyLoss, PolicyTotals
from framework.models.forward.heads.labels import LabelHead
from framework.rl.episodes import Episode
from framework.rl.importance import compare
from framework.rl.vllm_requests import ServedSample

ByEpisode = dict[int, np.ndarray]
"""A value for each label of some episodes, by the episode's index."""


@dataclass(frozen=True)
class PolicyTargets(Targets):
    """The targets of an episode. Each array has a value for each label, and is None unless the loss needs it."""

    advantage: float
    old_logps: np.ndarray | None
    """The log-probabilities under the weights that sampled."""
    reference_logps: np.ndarray | None
    """The log-probabilities under the reference model."""
    corrections: np.ndarray | None
    """The importance weights for vLLM, whose distribution differs from the trained model's."""


def policy_step(
    episodes: Sequence[Episode],
    rewards: np.ndarray,
    loss: PolicyLoss,
    reference: LiveReference | None,
    engine: Engine,
    settings: Rollout,
) -> tuple[Step, np.ndarray]:
    """Return the step, and each episode's advantage. `rewards` is (prompts, samples).

    A row of the step is one episode, with its `PolicyTargets`. One whose gradient is zero only counts in the totals.
    One with a fault counts nowhere.
    """
    rows = [episode.as_example() for episode in episodes]
    is_sound = np.array([episode.fault is None for episode in episodes])
    weights = np.array([row.weight for row in rows]) * is_sound
    lengths = np.array([len(episode.tokens) for episode in episodes])
    is_unmasked = np.array([not (episode.is_truncated and loss.mask_truncated_completions) for episode in episodes])
    is_unmasked &= is_sound
    label_count = float((weights * lengths)[is_unmasked].sum()) or 1.0
    totals = PolicyTotals(float(weights.sum()) or 1.0, (label_count,), settings.max_new_tokens)

    def logps_of(chosen: np.ndarray, run: Callable[[list[Example]], Tensor]) -> ByEpisode:
        indices = np.flatnonzero(chosen).tolist()
        if not indices:
            return {}
        logps = run([rows[index] for index in indices]).cpu().double().numpy()
        return dict(zip(indices, np.split(logps, lengths[indices].cumsum()[:-1]), strict=True))

    def own_logps(some: list[Example]) -> Tensor:
        return engine.forward(some).values

    def untempered_logps(some: list[Example]) -> Tensor:
        packed = engine.strategy.packed
        assert isinstance(packed.head, LabelHead)
        with packed.using_head(packed.head.without_temperature()):
            return own_logps(some)

    metrics = {}
    divergences = np.zeros(len(rows))
    of_reference: ByEpisode = {}
    old: ByEpisode = {}
    if reference is not None:
        of_reference = logps_of(is_unmasked, partial(reference.logprobs, engine))
        if loss.has_kl_in_reward:
            old = logps_of(is_unmasked, own_logps)
            divergences[is_unmasked] = [(old[index] - of_reference[index]).sum() for index in old]
        metrics["kl"] = float(divergences @ weights) / label_count  # Otherwise the passes add it.
    advantages = loss.advantages(rewards, divergences.reshape(rewards.shape)).ravel()
    is_trained = is_unmasked & ((advantages != 0) | (reference is not None and not loss.has_kl_in_reward))
    trained = np.flatnonzero(is_trained).tolist()
    masked_losses = [weights[index] * loss.masked_loss(advantages[index]) for index in np.flatnonzero(~is_unmasked)]
    metrics["loss"] = float(sum(masked_losses)) / totals.rows

    if not old and (loss.num_iterations > 1 or settings.lag):
        old = logps_of(is_trained, own_logps)
    corrections: ByEpisode = {}
    # A step that trains nothing is compared too, since a wrong server may be why its rewards are all equal.
    is_compared = is_trained if trained else is_sound & (lengths > 0)
    if settings.engine != "local" and is_compared.any():
        served = {index: _served_samples(episodes[index]) for index in np.flatnonzero(is_compared).tolist()}
        if next(iter(served.values()))[0].logprob_temperature != settings.temperature:
            ours = logps_of(is_compared, untempered_logps)
        else:
            ours = old if old and trained else logps_of(is_compared, own_logps)
        differences = [ours[index] - np.concatenate([one.logprobs or () for one in served[index]]) for index in served]
        comparison = compare(differences, settings.engine)
        corrections = dict(zip(served, comparison.weights, strict=True))
        metrics |= comparison.metrics
    step_rows = []
    for index in trained:
        targets = PolicyTargets(advantages[index], old.get(index), of_reference.get(index), corrections.get(index))
        step_rows.append(replace(rows[index], targets=targets))
    return Step(step_rows, totals, updates=loss.num_iterations, metrics=metrics), advantages


def _served_samples(episode: Episode) -> list[ServedSample]:
    return [sample for _, sample in episode.turns if isinstance(sample, ServedSample)]
