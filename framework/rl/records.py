"""Converts episodes to the arguments of reward functions, to metrics, and to the lines of the files of rollouts."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from framework.core.secret import scrubbed
from framework.data.image_records import ImageRecorder
from framework.losses.policy import centred
from framework.ops.tree import common_prefix
from framework.rl.episodes import Episode
from framework.rl.rewards import Completion, Scores

_IDS = "prompt_ids", "completion_ids", "turns"
_LOGGED_BY_THE_RUN = "mode", "step", "epoch", "loss", "kl", "lr", "grad_norm", "step_seconds", "rollout_seconds"


def as_completion(episode: Episode, is_dialogue: bool) -> Completion:
    """Return an episode as reward functions see it. As in TRL, a prompt of plain text gets its completion as text."""
    row = episode.row
    is_text = row.extras["dialogue"]["from_text"] and not is_dialogue
    return Completion(
        row.place,
        episode.prompt[-1]["content"] if is_text else episode.prompt,
        episode.text if is_text else episode.scored or [{"role": "assistant", "content": ""}],
        episode.tokens,
        row.extras["columns"],
        own_reward=episode.own_reward,
        has_answer=episode.has_answer,
        group=episode.group,
        final_answer=row.extras.get("final_answer"),
        pictures=tuple(image.picture for image in row.images),
    )


def episode_values(episodes: Sequence[Episode], scores: Scores, has_tools: bool) -> dict[str, np.ndarray]:
    """Return a value for each episode under the name of the metric that is their mean. NaN stands for none."""
    counts = {
        "completion_length": [len(episode.tokens) for episode in episodes],
        "truncated_share": [episode.is_truncated for episode in episodes],
    }
    if has_tools:
        counts["tool_calls"] = [episode.calls for episode in episodes]
        counts["failed_tool_calls"] = [episode.failed_calls for episode in episodes]
    has_fault = np.array([episode.fault is not None for episode in episodes])
    values = {
        "reward": scores.total,
        **{f"rewards/{name}": rewards for name, rewards in scores.by_name.items()},
        **{name: np.where(has_fault, np.nan, np.array(one, float)) for name, one in counts.items()},
    }
    if has_tools or any(episode.used for episode in episodes):
        values["fault_share"] = has_fault.astype(float)
    return values


def step_metrics(episodes: Sequence[Episode], scores: Scores, group_size: int, has_tools: bool) -> dict[str, float]:
    """Return what the log says of a step's episodes."""
    values = episode_values(episodes, scores, has_tools)
    metrics = {name: float(np.nanmean(one)) for name, one in values.items() if np.isfinite(one).any()}
    entropy = sum(sample.entropy for episode in episodes for _, sample in episode.turns)
    metrics |= {
        "reward_std": float(np.nanstd(scores.total, ddof=1)) if np.isfinite(scores.total).sum() > 1 else 0.0,
        "no_signal_share": float(1 - centred(scores.total.reshape(-1, group_size)).filled(0).any(1).mean()),
        "entropy": entropy / (sum(len(episode.tokens) for episode in episodes) or 1),
    }
    if "fault_share" in metrics:  # Timing decides which episodes share a pass, and so the entropy's last bits.
        metrics["entropy"] = round(metrics["entropy"], 4)
    return metrics | _apart_from({*metrics, *_LOGGED_BY_THE_RUN}, scores.metrics)


def rollout_lines(episodes: Sequence[Episode], scores: Scores, advantages: np.ndarray) -> list[dict[str, Any]]:
    """Return a line of the step's file for each episode."""
    lines = []
    recorder = ImageRecorder()
    for index, episode in enumerate(episodes):
        line = {
            "row": episode.row.row,
            "place": episode.row.place,
            "question": episode.prompt[-1]["content"],
            **recorder.field(episode.row.images),
            "completion": episode.answer,
            "messages": episode.dialogue,
            "prompt_messages": len(episode.prompt),
            "reward": _number(scores.total[index]),
            "rewards": {name: _number(values[index]) for name, values in scores.by_name.items()},
            "advantage": float(advantages[index]),
            "truncated": episode.is_truncated,
            "prompt_ids": episode.turns[0][0].tolist() if episode.turns else [],
            "completion_ids": episode.tokens,
        }
        if episode.fault is not None:
            line["fault"] = episode.fault
        if len(episode.turns) > 1 or episode.calls:
            line["turns"] = _turn_entries(episode)
        logged = {name: values[index] for name, values in scores.columns.items() if len(values) == len(episodes)}
        lines.append(line | _apart_from({*line, "fault", "turns", "images"}, logged))
    return lines


def without_credentials(line: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a line of a step's file with any key hidden that a tool has quoted, and then without its ids."""
    texts = {name: value for name, value in line.items() if name not in _IDS}
    # Some part of an image in base64 may look like a key.
    cleaned = {name: value if name == "images" else _scrubbed_texts(value) for name, value in texts.items()}
    return line if all(cleaned[name] is value for name, value in texts.items()) else cleaned


def _scrubbed_texts(value: object) -> object:
    """Return `value` with all its texts scrubbed. It is the same object if none has changed."""
    cleaned: object = value
    if isinstance(value, str):
        cleaned = scrubbed(value)
    elif isinstance(value, dict):
        cleaned = {name: _scrubbed_texts(part) for name, part in value.items()}
    elif isinstance(value, list):
        cleaned = list(map(_scrubbed_texts, value))
    return value if cleaned is value or cleaned == value else cleaned


def _turn_entries(episode: Episode) -> list[dict[str, Any]]:
    """Return each turn's ids, without those that its prompt shares with the turn before, prompt and completion."""
    entries = []
    before = np.empty(0, int)
    for prompt, sample in episode.turns:
        shared = common_prefix(before, prompt)
        entries.append({"shared": shared, "added_ids": prompt[shared:].tolist(), "completion_ids": sample.tokens})
        before = np.concatenate([prompt, sample.tokens])
    return entries


def _apart_from(taken: Collection[str], logged: Mapping[str, Any]) -> dict[str, Any]:
    """Return what reward functions have logged, under names that are not `taken`."""
    return {f"logged/{name}" if name in taken else name: value for name, value in logged.items()}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
