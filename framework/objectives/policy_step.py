"""Turns scored episodes into a step: their advantages, and the log-probabilities that the loss compares with."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from framework.core.config.rollout import VllmEngine
from framework.engine import Engine, Step
from framework.losses import PolicyLoss, PolicyTotals
from framework.objectives.base import Objective
from framework.rollouts import Episode
from framework.rollouts.vllm import importance_weights


def policy_step(
    episodes: Sequence[Episode],
    rewards: np.ndarray,
    objective: Objective,
    engine: Engine,
    max_new_tokens: int,
    server: VllmEngine | None,
) -> tuple[Step, np.ndarray]:
    """Return the step, and each episode's advantage. `rewards` is (prompts, samples).

    A row of the step is one episode. Its extras are its `advantage` and, where the loss needs them, a value for each
    label under `old`, `reference` and `corrections`. An episode whose gradient is zero is only counted in the totals.
    """
    loss, reference = objective.criterion, objective.live_reference
    assert isinstance(loss, PolicyLoss)
    rows = [episode.as_example() for episode in episodes]
    weights, lengths = np.array([row.weight for row in rows]), np.array([len(one.tokens) for one in episodes])
    is_unmasked = np.array([not (one.is_truncated and loss.mask_truncated_completions) for one in episodes])
    totals = PolicyTotals(float(weights.sum()), (float((weights * lengths)[is_unmasked].sum()) or 1.0,), max_new_tokens)
    extras: list[dict[str, Any]] = [{} for _ in rows]

    def score(name: str, run: Any, chosen: np.ndarray) -> None:
        if indices := [index for index in np.flatnonzero(chosen) if name not in extras[index]]:
            logps: Tensor = run([rows[index] for index in indices])
            parts = np.split(logps.cpu().double().numpy(), lengths[indices].cumsum()[:-1])
            for index, part in zip(indices, parts, strict=True):
                extras[index][name] = part

    def score_old(chosen: np.ndarray) -> None:
        score("old", lambda some: engine.forward(some).values, chosen)

    metrics, divergences = {}, np.zeros(len(rows))
    if reference is not None:
        score("reference", reference.logprobs, is_unmasked)
        if loss.has_kl_in_reward:
            score_old(is_unmasked)
            divergences[is_unmasked] = [(one["old"] - one["reference"]).sum() for one in extras if one]
        metrics["kl"] = float(divergences @ weights) / totals.labels[0]  # Otherwise the passes add it.
    advantages = loss.advantages(rewards, divergences.reshape(rewards.shape)).ravel()
    is_trained = is_unmasked & ((advantages != 0) | (reference is not None and not loss.has_kl_in_reward))
    masked_losses = [weights[index] * loss.masked_loss(advantages[index]) for index in np.flatnonzero(~is_unmasked)]
    metrics["loss"] = float(sum(masked_losses)) / totals.rows

    if loss.num_iterations > 1:
        score_old(is_trained)
    if server is not None and server.importance_sampling != "none" and is_trained.any():
        score_old(is_trained)
        metrics |= _add_corrections(list(compress(zip(episodes, extras, strict=True), is_trained)), server)
    trained = [
        replace(rows[index], extras=extras[index] | {"advantage": advantages[index]})
        for index in np.flatnonzero(is_trained)
    ]
    return Step(trained, totals, updates=loss.num_iterations, metrics=metrics), advantages


def _add_corrections(pairs: Sequence[tuple[Episode, dict[str, Any]]], server: VllmEngine) -> dict[str, float]:
    """Give each episode's extras its importance weights, and return how far the server is from the trained model."""
    differences = []
    for episode, extras in pairs:
        theirs = np.concatenate([sample.logprobs or () for _, sample in episode.turns])
        differences.append(extras["old"] - theirs)
        extras["corrections"] = importance_weights(differences[-1], server)
    return {
        "engine_logp_difference": float(np.abs(np.concatenate(differences)).mean()),
        "importance_weight": float(np.concatenate([extras["corrections"] for _, extras in pairs]).mean()),
    }
