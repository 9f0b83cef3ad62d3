"""A scored completion, as the output and the summary need it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from framework.config.data_sections import Preprocessor
from framework.data import Dialogue, PromptEncoder
from framework.data.layouts.messages import REASONING_KEYS, Message
from framework.rl.episodes import Episode
from framework.rl.records import episode_values
from framework.rl.source import Rollouts
from framework.sampling.passing import PassRule

REASONING = "reasoning_content"


@dataclass(frozen=True)
class Attempt:
    """One completion of a row.

    Attributes:
        dialogue: The prompt and all that followed it. Its `first_answer` is where the completion begins.
        text: The tokens that the model drew as text, without the last stop token.
        reward: The weighted sum of `rewards`, or None if it has none.
        rewards: Each function's unweighted result.
        has_passed: Whether it is right, or None if nothing has judged that.
        is_truncated: Whether a limit ended it.
        fault: What went wrong that is not the model's doing, if anything did.
        failed_calls: How many of its calls got an error.
        values: Its value in each mean that training logs. NaN stands for none.
        logged: What reward functions have passed to `log_extra` for it.
    """

    dialogue: Dialogue
    text: str
    reward: float | None
    rewards: Mapping[str, float | None]
    has_passed: bool | None
    is_truncated: bool
    fault: str | None
    failed_calls: int
    values: Mapping[str, float]
    logged: Mapping[str, object]


def attempts_of(
    rollouts: Rollouts, rule: PassRule, encoder: PromptEncoder, section: Preprocessor, has_tools: bool
) -> Iterator[Attempt]:
    """Yield an attempt for each episode. `encoder` and `section` are those of the run."""
    scores = rollouts.scores
    values = episode_values(rollouts.episodes, scores, has_tools)
    for index, episode in enumerate(rollouts.episodes):
        reward = _number(scores.total[index])
        rewards = {name: _number(results[index]) for name, results in scores.by_name.items()}
        yield Attempt(
            _dialogue(episode, encoder, section),
            encoder.tokenizer.decode(episode.tokens if episode.is_truncated else episode.tokens[:-1]),
            reward,
            rewards,
            has_passed=rule(reward, rewards),
            is_truncated=episode.is_truncated,
            fault=episode.fault,
            failed_calls=episode.failed_calls,
            values=scores.metrics | {name: float(column[index]) for name, column in values.items()},
            logged={name: column[index] for name, column in scores.columns.items() if column[index] is not None},
        )


def _dialogue(episode: Episode, encoder: PromptEncoder, section: Preprocessor) -> Dialogue:
    """Return the dialogue with all that the config has added to it, so that it stands by itself."""
    given = encoder.dialogue_of(episode.row)
    prompt = replace(
        given,
        messages=episode.prompt or given.messages,
        tools=episode.tools or given.tools,
        template_options={**section.chat_template_kwargs, **given.template_options},
        from_text=given.from_text and len(episode.messages) <= 1 and episode.prompt == given.messages,
    )
    if section.system_prompt is not None and prompt.messages[0]["role"] != "system":
        instructed = replace(prompt, messages=[{"role": "system", "content": section.system_prompt}, *prompt.messages])
        # Text that has been through the template already gets none.
        if not prompt.from_text or encoder.prompt(instructed) == encoder.prompt(prompt):
            prompt = instructed
    answers = episode.messages or [{"role": "assistant", "content": ""}]
    messages = list(map(_with_one_reasoning, [*prompt.messages, *answers]))
    return replace(prompt, messages=messages, first_answer=len(prompt.messages))


def _with_one_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key == REASONING or key not in REASONING_KEYS}


def _number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
