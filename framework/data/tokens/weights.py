"""Finds the tokens of each part of a turn whose parts differ in weight."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from framework.data.layouts.content import Piece
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import REASONING_KEYS, Message, pieces_of
from framework.data.layouts.values import RowError
from framework.data.tokens.template import Template, Turn
from framework.ops.tree import common_prefix

# Characters from this one on are for private use. One is put before each part, to see where the template writes it.
_FIRST_MARK = 0xF0000
_UNPLACED = (
    "the parts of a turn have different weights, and cannot be told apart in what the chat template writes. Give "
    "the whole turn one weight, or give another template in preprocessor.chat_template."
)


class Span(NamedTuple):
    """The text of an answer from the character `start` up to the next span, with the weight of its tokens.

    Attributes:
        without_rest: For a span that begins with a call, the answer as it would be if it ended before that call.
    """

    start: int
    weight: float
    without_rest: str | None = None


def weighted_spans(template: Template, dialogue: Dialogue, index: int, turn: Turn) -> list[Span]:
    """Return the spans of the message at `index`, in order. The template's own text belongs to the part before it."""
    message = dialogue.messages[index]
    if "piece_weights" not in message:
        return [Span(0, float(message.get("weight", 1)))]

    def answer_with(**changes: object) -> str:
        changed = {key: value for key, value in {**message, **changes}.items() if value != []}
        return template.turn(replace(dialogue, messages=[*dialogue.messages[:index], changed]), index).answer

    pieces = [piece for piece in pieces_of(message) if piece.kind == "call" or piece.value]
    spans = _text_spans([piece for piece in pieces if piece.kind != "call"], turn, answer_with)
    for number, piece in enumerate(piece for piece in pieces if piece.kind == "call"):
        if spans:
            shorter = answer_with(tool_calls=message["tool_calls"][:number])
            start = common_prefix(np.array(list(shorter)), np.array(list(turn.answer)))
            spans.append(Span(start, piece.weight or 0.0, shorter))
        else:
            spans.append(Span(0, piece.weight or 0.0))
    spans.sort(key=lambda span: (span.start, span.without_rest is None))
    if not spans or not _calls_lie_in(spans, message, turn):
        raise RowError(_UNPLACED)
    return [Span(0, spans[0].weight), *spans[1:]]


def _text_spans(pieces: list[Piece], turn: Turn, answer_with: Callable[..., str]) -> list[Span]:
    """Render the turn with a mark in each piece, and return a span for each mark that comes out."""
    marked = {"reasoning": "", "text": ""}
    marks = {}
    for number, (kind, text, weight) in enumerate(pieces):
        # A template may trim the text or split it at a tag, so a mark follows any whitespace and tags at the start.
        rest = text.lstrip()
        while rest.startswith(("<think>", "</think>")):
            rest = rest.partition(">")[2].lstrip()
        mark = chr(_FIRST_MARK + number) if rest else ""
        marks[mark] = weight or 0.0, text[: len(text) - len(rest)].strip()
        marked[kind] += text[: len(text) - len(rest)] + mark + rest
    reasoning = dict.fromkeys(REASONING_KEYS, marked["reasoning"]) if marked["reasoning"] else {}
    answer = answer_with(content=marked["text"], **reasoning)
    spans = []
    for mark in sorted((mark for mark in marks if mark and mark in answer), key=answer.index):
        before, _, after = answer.partition(mark)
        weight, tags = marks[mark]
        start = len(before.rstrip().removesuffix(tags)) if tags else len(before)
        spans.append(Span(start, weight))
        answer = before + after
    if answer != turn.answer:
        raise RowError(_UNPLACED)
    return spans


def _calls_lie_in(spans: list[Span], message: Message, turn: Turn) -> bool:
    """Return whether each call's name lies in the span that was found for it, or begins just before it."""
    ends = [span.start for span in spans[1:]] + [len(turn.answer)]
    call_spans = [(span, end) for span, end in zip(spans, ends, strict=True) if span.without_rest is not None]
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return all(
        name in turn.answer[max(0, span.start - len(name) + 1) : end]
        for name, (span, end) in zip(reversed(names), reversed(call_spans), strict=False)
    )


def token_weights(
    spans: list[Span], turn: Turn, answer: list[int], tokenize: Callable[[Turn], tuple[list[int], list[int]]]
) -> np.ndarray | float:
    """Return the weight of each token of `answer`. A token with characters of two spans gets the lower weight."""
    if len(spans) == 1:
        return spans[0].weight
    ids = np.array(answer)
    weights = np.full(len(ids), spans[0].weight, np.float32)

    def shared_tokens(text: str) -> tuple[int, bool]:
        """Return how many tokens of `text` begin the answer, and whether that is all of them."""
        own = np.array(tokenize(Turn(turn.prompt, text))[1])
        count = common_prefix(own, ids)
        return count, count == len(own)

    for span in spans[1:]:
        if span.without_rest is not None:
            start, _ = shared_tokens(span.without_rest)
            is_clean = True
        else:
            start, is_clean = shared_tokens(turn.answer[: span.start])
            if not is_clean:  # A space usually belongs to the next word's token.
                start, is_clean = shared_tokens(turn.answer[: span.start].rstrip())
        straddling = weights[start : start + 1].clip(max=span.weight)
        weights[start:] = span.weight
        if not is_clean:
            weights[start : start + 1] = straddling
    return weights
