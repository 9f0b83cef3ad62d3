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
from framework.rl.episodes import Episode
from framework.rl.vllm import importance_weights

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
    """The importance weights for a server whose distribution differs from the trained model's."""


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

    server = None if settings.engine == "local" or settings.engine.importance_sampling == "none" else settings.engine
    if not old and (loss.num_iterations > 1 or server):
        old = logps_of(is_trained, own_logps)
    corrections: ByEpisode = {}
    if server and trained:
        differences = {index: old[index] - _served_logps(episodes[index]) for index in trained}
        corrections = {index: importance_weights(differences[index], server) for index in trained}
        metrics["engine_logp_difference"] = float(np.abs(np.concatenate(list(differences.values()))).mean())
        metrics["importance_weight"] = float(np.concatenate(list(corrections.values())).mean())
    step_rows = []
    for index in trained:
        targets = PolicyTargets(advantages[index], old.get(index), of_reference.get(index), corrections.get(index))
        step_rows.append(replace(rows[index], targets=targets))
    return Step(step_rows, totals, updates=loss.num_iterations, metrics=metrics), advantages


def _served_logps(episode: Episode) -> np.ndarray:
    return np.concatenate([sample.logprobs or () for _, sample in episode.turns])
