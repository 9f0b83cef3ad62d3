"""Generates the answers that evaluation's text metrics compare with the rows' own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framework.core import ConfigError
from framework.data import Batch, Encoder, Example, RunData, TokenSequence
from framework.data.layouts.messages import Message
from framework.data.tokens.replies import Reply, ReplyParser
from framework.engine import Engine, GenerationSettings
from framework.ops import Tokens


@dataclass(frozen=True)
class GeneratedTurn:
    """What the model wrote in place of one trained turn of a row.

    Attributes:
        tokens: Its ids, without the stop token.
        is_cut: Whether a limit ended it.
        plain: The reply, in which calls stay as they were written.
        with_calls: The reply, with its calls read.
        target: The row's own turn, read like `plain`.
        target_with_calls: The same, read like `with_calls`.
    """

    tokens: list[int]
    is_cut: bool
    plain: Reply
    with_calls: Reply
    target: Reply
    target_with_calls: Reply

    @property
    def scored(self) -> Message:
        """The message for reward functions."""
        return (self.with_calls if "tool_calls" in self.with_calls.message else self.plain).scored

    @property
    def details(self) -> dict[str, object]:
        """Its `finish_reason`, and any `reasoning`, `tool_calls` or `call_error`."""
        message = self.with_calls.message
        parts = {key: message[key] for key in ("reasoning", "tool_calls", "call_error") if message.get(key)}
        return parts | {"finish_reason": "length" if self.is_cut else "stop"}


class AnswerGenerator:
    """Answers the rows of a run's validation sets greedily."""

    def __init__(self, data: RunData) -> None:
        self.data = data

    @cached_property
    def _parser(self) -> ReplyParser:
        encoder = self.data.encoder
        return ReplyParser(encoder if isinstance(encoder, Encoder) else Encoder(self.data.tokenizer))

    def require_readable_calls(self) -> None:
        """Refuse a chat template under which every reply would seem to call nothing."""
        if not self._parser.reads_calls:
            raise ConfigError(
                "evaluation.metrics: this model's chat template shows no tools, or writes no calls that can be read "
                "back. Set preprocessor.chat_template=chatml, or remove the metric of calls."
            )

    def outputs(self, batch: Batch, engine: Engine, all_turns: bool) -> tuple[dict[str, Any], list[GeneratedTurn]]:
        """Answer the last turn, or `all_turns`, of each row that has a gold answer, if evaluation generates.

        Returns:
            `preds`, `tgts`, `replies` and, for all turns, `turns`, which `Metric.add` describes. Then the last turn of
            each of those rows.
        """
        rows = [row for row in batch.examples if row.has_gold_answer]
        if engine.cfg.evaluation.generation is None or not rows:
            return {}, []
        wanted = [_trained_turns(row, engine.generator.stop_tokens) if all_turns else [_last_turn(row)] for row in rows]
        generated = iter(self._generate([turn for turns in wanted for turn in turns], engine))
        by_row = [[next(generated) for _ in turns] for turns in wanted]
        last_turns = [turns[-1] for turns in by_row]
        batch["tgts"] = [turn.target.message["content"].strip() for turn in last_turns]
        outputs: dict[str, Any] = {
            "preds": [turn.plain.message["content"].strip() for turn in last_turns],
            "tgts": batch["tgts"],
            "replies": [turn.details for turn in last_turns],
        }
        if all_turns:
            outputs["turns"] = [
                [{"reply": turn.with_calls.message, "target": turn.target_with_calls.message} for turn in turns]
                for turns in by_row
            ]
        return outputs, last_turns

    def _generate(self, turns: list[tuple[TokenSequence, Tokens]], engine: Engine) -> list[GeneratedTurn]:
        assert engine.cfg.evaluation.generation is not None
        limit = engine.cfg.evaluation.generation.max_new_tokens
        answers = engine.generate([prompt for prompt, _ in turns], GenerationSettings(limit, engine.eval_max_tokens))
        positions = engine.generator.positions
        generated = []
        for (sequence, rest), answer in zip(turns, answers, strict=True):
            prompt = sequence.input_ids
            is_cut = len(answer) >= limit or bool(positions and len(prompt) + len(answer) >= positions)
            gold = engine.generator.until_stop(rest.tolist())
            generated.append(GeneratedTurn(answer, is_cut, *self._read(prompt, answer), *self._read(prompt, gold)))
        return generated

    def _read(self, prompt: Tokens, reply: list[int]) -> tuple[Reply, Reply]:
        return self._parser(prompt, reply, None), self._parser.with_calls(prompt, reply)


def _last_turn(row: Example) -> tuple[TokenSequence, Tokens]:
    sequence = row.answers[0][-1]
    return sequence[: sequence.last_answer], sequence.input_ids[sequence.last_answer :]


def _trained_turns(row: Example, stop_tokens: list[int]) -> list[tuple[TokenSequence, Tokens]]:
    """Return the prompt of each trained turn of the row's first answer, and all tokens that follow it."""
    turns = []
    for sequence in row.answers[0]:
        ids = sequence.input_ids
        previous = None
        for start in np.flatnonzero(sequence.trained[1:] & ~sequence.trained[:-1]) + 1:
            # Labels that go on after a masked part of a turn begin no new one.
            if previous is None or np.isin(ids[previous:start], stop_tokens).any():
                turns.append((sequence[:start], ids[start:]))
            previous = start
    return turns or [_last_turn(row)]
