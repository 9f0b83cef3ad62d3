"""Lets the model answer prompts. Where it calls tools, it gets their results and goes on."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from framework.config import Rollout
from framework.core import ConfigError
from framework.core.runtime import distributed
from framework.data import Example, PromptEncoder, RowError, RowFlag, TokenSequence
from framework.data.layouts.messages import Message
from framework.data.tokens.replies import ReplyParser
from framework.engine import Request, Sample
from framework.ops import Tokens
from framework.rl.tools import KEY, Toolbox

SampleAll = Callable[[Sequence[Request]], list[Sample]]
EVALUATION_STEP = 2**32 - 1
"""The step number that seeds evaluation. No training step uses it."""
_MOST_CHARACTERS_PER_TOKEN = 64


@dataclass
class Episode:
    """One completion of a row's prompt.

    Attributes:
        row: The row.
        seed: The numbers from which its draws come.
        turns: For each turn, the prompt that the model was really given, and what it drew.
        messages: The assistant's messages, with the tools' results between them.
        is_truncated: Whether a limit ended it, and not the model.
        failed_calls: How many of its calls got an error.
    """

    row: Example
    seed: tuple[int, ...]
    turns: list[tuple[Tokens, Sample]] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    is_truncated: bool = False
    failed_calls: int = 0

    @property
    def tokens(self) -> list[int]:
        """The tokens that the model drew, in all turns."""
        return [token for _, sample in self.turns for token in sample.tokens]

    def as_example(self) -> Example:
        """Return an example with a sequence for each turn, whose labels are the very tokens that were drawn."""
        sequences = []
        for prompt, sample in self.turns:
            ids = np.concatenate([prompt, np.array(sample.tokens, np.int32)])
            sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(prompt)))
        return Example(self.row.row, self.row.place, [sequences], remarks=RowFlag.SAMPLED, weight=self.row.weight)


class EpisodeRunner:
    """Runs the episodes of a global batch. All ranks call it together, and get all of them.

    Args:
        settings: The config's `train.rollout`.
        encoder: The encoder that has tokenized the rows, which also writes the prompts of later turns.
        toolbox: The tools, which may be none.
        positions: The length of the longest sequence that the model takes, or None for no limit.
    """

    def __init__(self, settings: Rollout, encoder: PromptEncoder, toolbox: Toolbox, positions: int | None) -> None:
        self.settings = settings
        self.encoder = encoder
        self.toolbox = toolbox
        self.positions = positions
        self.parser = ReplyParser(encoder) if toolbox.functions else None
        if self.parser is not None and self.parser.response_template is None:
            raise ConfigError(
                f"{KEY}: the chat template leaves out tools, or writes calls in a form that cannot be read back. Give "
                "another in preprocessor.chat_template, or give the tokenizer a response_template."
            )

    def __call__(
        self, rows: Sequence[Example], count: int, seed: Sequence[int], sample: SampleAll, stop_tokens: Collection[int]
    ) -> list[Episode]:
        """Return `count` episodes for each row, row after row. `seed` is the same for all of them."""
        episodes = []
        repeats = Counter[int]()
        for row in rows:
            # A row that a step has twice, because of its file's weight, gets further samples and not the same ones.
            numbers = range(repeats[row.row], repeats[row.row] + count)
            episodes += [Episode(row, (*seed, row.row, number)) for number in numbers]
            repeats[row.row] += count
        waiting = [(episode, episode.row.sequences[0].input_ids) for episode in episodes]
        while waiting:
            requests = [Request(ids, self._room(one, ids), (*one.seed, len(one.turns))) for one, ids in waiting]
            for (episode, prompt), drawn in zip(waiting, sample(requests), strict=True):
                episode.is_truncated = drawn.tokens[-1] not in stop_tokens
                episode.turns.append((prompt, drawn))
                episode.messages.append(self._message(prompt, drawn.tokens, episode.is_truncated))
            waiting = self._answer_calls([episode for episode, _ in waiting])
        return episodes

    def _room(self, episode: Episode, prompt: Tokens) -> int:
        """Return how many tokens may be drawn after `prompt`."""
        used = max(len(episode.tokens), len(prompt) - episode.row.length)
        room = self.settings.max_new_tokens - used
        return min(room, self.positions - len(prompt)) if self.positions else room

    def _message(self, prompt: Tokens, tokens: list[int], is_truncated: bool) -> Message:
        if self.parser is not None and not is_truncated:
            return self.parser(prompt.tolist(), tokens, self.toolbox.descriptions)
        text = self.encoder.tokenizer.decode(tokens if is_truncated else tokens[:-1], skip_special_tokens=True)
        return {"role": "assistant", "content": text}

    def _answer_calls(self, episodes: Sequence[Episode]) -> list[tuple[Episode, Tokens]]:
        """Run the calls of the latest turn, and return the episodes that go on, each with its next prompt."""
        calling = [episode for episode in episodes if "tool_calls" in episode.messages[-1]]
        for episode in calling:
            episode.is_truncated = len(episode.turns) > self.settings.max_tool_turns
        calling = [episode for episode in calling if not episode.is_truncated]
        calls = [(episode, call) for episode in calling for call in episode.messages[-1]["tool_calls"]]
        results = distributed.map_across_ranks(self.toolbox, [call["function"] for _, call in calls]) if calls else []
        for (episode, call), (text, has_failed) in zip(calls, results, strict=True):
            call.setdefault("id", f"call{len(episode.messages):05d}")  # Mistral's template wants nine characters.
            episode.messages.append(
                {
                    "role": "tool",
                    "name": call["function"]["name"],
                    "tool_call_id": call["id"],
                    "content": self._as_plain_text(text),
                }
            )
            episode.failed_calls += has_failed
        going_on = []
        for episode in calling:
            prompt = self._next_prompt(episode)
            if prompt is None or self._room(episode, prompt) <= 0:
                episode.is_truncated = True
                while episode.messages[-1]["role"] == "tool":  # The model has not seen it, so it must earn no reward.
                    episode.messages.pop()
            else:
                going_on.append((episode, prompt))
        return going_on

    def _as_plain_text(self, text: str) -> str:
        """Keep a tool's result from ending its turn with one of the template's tokens, or from filling the memory."""
        text = text[: _MOST_CHARACTERS_PER_TOKEN * self.settings.max_new_tokens].encode(errors="replace").decode()
        if self.encoder.keeps_text:
            return text
        return self.encoder.template.typed_marker.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _next_prompt(self, episode: Episode) -> Tokens | None:
        dialogue = self.encoder.dialogue_of(episode.row)
        try:
            ids = self.encoder.prompt(replace(dialogue, messages=[*dialogue.messages, *episode.messages]))
        except (RowError, TypeError):  # The model has written what the template, or the tokenizer, refuses.
            return None
        return np.array(ids, np.int32)
