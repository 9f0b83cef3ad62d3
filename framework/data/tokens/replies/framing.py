"""Separates a reply's reasoning from the rest. Templates either put tags around it, or give it a channel of its own."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from framework.data.tokens.encoder import Encoder
from framework.data.tokens.replies.markup import TAG, exactly_from_start, from_last_tag, loosely, with_optional_end
from framework.data.tokens.replies.probe import ANSWER, REASONING, THOUGHT, Probe
from framework.data.tokens.thinking import REASONING_MARKERS

THINK = "<think>"
END_THINK = "</think>"
# Many templates never write reasoning, though their models do. These pairs count if the tokenizer knows them.
_KNOWN_PAIRS = {**REASONING_MARKERS, "<|START_THINKING|>": "<|END_THINKING|>", "◁think▷": "◁/think▷"}
_QUOTED = r'```(?s:.*?)(?:```|\Z)|`[^`\n]*+`?|"(?:[^"\\\n]|\\.)*+"?'
_ENDS_A_THOUGHT = re.compile(r"[\nA-Za-z0-9.!?})\]$*>。！？]")  # noqa: RUF001
_RECIPIENT = re.compile(r"\bto=(?!(?:self|user|commentary)\b)([^\s<]*)")
_START_OF_HEADER = re.compile(r"\s*(to=|<\|)")
_NAME_AND_TAG = re.compile(rf"[\w.-]*+(?:{TAG.pattern})")
_ADDRESSED = "<|to|>"


class Parts(NamedTuple):
    """A reply without its template's framing.

    Attributes:
        reasoning: The reasoning, or None if the reply has no block for it.
        rest: The answer and any calls.
        text: The reply as it was written, but with `<think>` tags around its reasoning, whatever the markers were.
        has_other_markers: Whether those were other markers than these tags.
    """

    reasoning: str | None
    rest: str
    text: str
    has_other_markers: bool = False


class Tags:
    """Reads replies in which an opener and a closer stand around the reasoning.

    Args:
        pairs: The closer of each opener.
        answer_opener: What the template writes before an answer.
        answer_closer: What it writes between an answer and the token that ends the turn.
    """

    def __init__(self, pairs: Mapping[str, str], answer_opener: str = "", answer_closer: str = "") -> None:
        markers = [*pairs, *pairs.values()]
        self.pairs = pairs
        self.markup = " ".join(markers)
        self._answer_opener = answer_opener
        self._answer_closer = answer_closer
        self._marker_or_quote = re.compile(f"({'|'.join(map(re.escape, markers))})|{_QUOTED}")

    def split(self, text: str, call_mark: re.Pattern[str] | None = None) -> Parts:
        """Take a reply apart. No block opens after a match of `call_mark`, since a call's arguments may hold any text.

        The first closer ends a block. Outside of one, a marker that is quoted or stands within a sentence is text.
        """
        thoughts: list[str] = []
        written: list[str] = []
        has_other_markers = False
        position = 0
        call = call_mark.search(text) if call_mark else None
        while marker := self._next_marker(text, position, call.start() if call else len(text), not thoughts):
            before = text[position : marker.start()]
            has_other_markers |= marker[0] not in (THINK, END_THINK)
            if marker[0] not in self.pairs:  # The model has left out the opener.
                thoughts.append(before)
                written += [before, END_THINK]
                position = marker.end()
                continue
            closer = self.pairs[marker[0]]
            end = text.find(closer, marker.end())
            thought = text[marker.end() : end if end >= 0 else None]
            if end < 0:
                written += [self._bare(before), THINK, _defused(thought)]
                return Parts(_joined([*thoughts, thought]), self._bare(before), "".join(written), has_other_markers)
            thoughts += [before, thought]
            written += [before, THINK, _defused(thought), END_THINK]
            position = end + len(closer)
            if call_mark and call and call.start() < position:
                call = call_mark.search(text, position)
        rest = self._bare(text[position:])
        return Parts(_joined(thoughts) if thoughts else None, rest, "".join([*written, rest]), has_other_markers)

    def _next_marker(self, text: str, start: int, end: int, takes_closer: bool) -> re.Match[str] | None:
        for found in self._marker_or_quote.finditer(text, start, end):
            if found[1] and (takes_closer or found[1] in self.pairs):
                before = found.start() - 1
                while before >= start and text[before] in " \t":
                    before -= 1
                is_first = before < start or text[before] == "\n"
                if is_first or _ENDS_A_THOUGHT.match(text, found.start() - 1):
                    return found
        return None

    def _bare(self, answer: str) -> str:
        if self._answer_opener and answer.lstrip().startswith(self._answer_opener):
            answer = answer.lstrip().removeprefix(self._answer_opener).lstrip()
        if self._answer_closer and answer.rstrip().endswith(self._answer_closer):
            answer = answer.rstrip().removesuffix(self._answer_closer).rstrip()
        return answer


class Channels:
    """Reads replies that are a series of blocks, each with a header that says what it holds, as those of gpt-oss are.

    Args:
        reasoning_header: The start of a block of reasoning.
        answer_header: The start of an answer.
        separator: What ends one block and begins the next.
    """

    def __init__(self, reasoning_header: str, answer_header: str, separator: str) -> None:
        self.pairs: Mapping[str, str] = {reasoning_header: separator}
        # gpt-oss puts the last of these into a call's header, though its template does not.
        self.markup = f"{reasoning_header} {answer_header} {separator} <|constrain|>"
        self._reasoning_header = reasoning_header
        self._headers = re.compile(f"(?P<reasoning>{loosely(reasoning_header)})|(?P<answer>{loosely(answer_header)})")
        self._separator = re.compile(with_optional_end(separator).removeprefix(r"\s*+"))
        last_tag = from_last_tag(answer_header)
        self._end_of_header = last_tag if reasoning_header.endswith(last_tag) else None

    def split(self, text: str, call_mark: re.Pattern[str] | None = None) -> Parts:
        """Take a reply apart. A block for any other channel is text beside the calls, or else reasoning."""
        blocks = [(kind, body) for kind, body in self._blocks(text) if body or kind == "reasoning"]
        is_calling = any(kind == "call" for kind, _ in blocks)
        said = ("answer", "call", "aside") if is_calling else ("answer",)
        thoughts = [body for kind, body in blocks if kind not in said]
        rest = "\n".join(body for kind, body in blocks if kind in said)
        if not thoughts:
            return Parts(None, rest, rest)
        is_closed = bool(rest) or self._separator.search(text) is not None
        written = THINK + _defused("\n".join(thoughts)) + END_THINK * is_closed + rest
        return Parts(_joined(thoughts), rest, written, has_other_markers=True)

    def _blocks(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield the kind and the text of each block: `reasoning`, `answer`, `call` or `aside`."""
        for index, block in enumerate(self._separator.split(text)):
            if found := self._headers.match(block):
                yield str(found.lastgroup), block[found.end() :]
            elif self._end_of_header is None:  # Each kind of block begins with a tag of its own.
                yield "call" if _NAME_AND_TAG.match(block) else "aside" if index else "answer", block
            else:
                header, end, body = block.partition(self._end_of_header)
                is_begun = _START_OF_HEADER.match(block) or self._reasoning_header.startswith(block.strip())
                if not (end or index or is_begun):
                    yield "answer", block
                elif recipient := _RECIPIENT.search(header):
                    # Models order the parts of a call's header in several ways, of which a template shows only one.
                    yield "call", f"{_ADDRESSED}{recipient[1]}{end}{body}"
                else:
                    yield "aside", body


Framing = Tags | Channels
"""Both have `split`, the closer of each opener of reasoning in `pairs`, and all their markers in `markup`."""
THINK_TAGS = Tags({THINK: END_THINK})


def framing_of(encoder: Encoder, probe: Probe) -> tuple[Framing, re.Pattern[str] | None]:
    """Return how the chat template frames a reply's parts, and a pattern for the header before a reply, if any."""
    known = f"{encoder.tokenizer.chat_template} {' '.join(encoder.vocabulary.added_tokens.values())}"
    pairs = {opener: closer for opener, closer in _KNOWN_PAIRS.items() if opener == THINK or closer in known}
    header = probe.header
    before_answer, is_shown, after_answer = probe.reply({"content": ANSWER}).partition(ANSWER)
    # Cohere's templates call reasoning a plan.
    opener, has_reasoning, rest = probe.reply({"content": ANSWER, **THOUGHT, "tool_plan": REASONING}).partition(
        REASONING
    )
    between, is_before_answer, _ = rest.partition(ANSWER)
    if has_reasoning and is_before_answer and between.strip():
        separator = between.removesuffix(before_answer)
        if opener.strip() and separator != between and from_last_tag(header) in separator:
            return Channels(opener.strip(), before_answer.strip(), separator.strip()), _header_pattern(header)
        if not opener.strip():  # Every reply has it, so it has been taken for a part of the header.
            opener = from_last_tag(header)
            header = header.removesuffix(opener)
        closer = TAG.match(between.strip())
        pairs[opener.strip()] = closer[0] if closer else between.strip()
    for closer_text in pairs.values():
        before_answer = before_answer.rpartition(closer_text)[2]
    wrapping = (before_answer.strip(), after_answer.strip()) if is_shown else ("", "")
    return Tags(pairs, *wrapping), _header_pattern(header)


def _header_pattern(header: str) -> re.Pattern[str] | None:
    return re.compile(exactly_from_start(from_last_tag(header))) if header.strip() else None


def _joined(thoughts: list[str]) -> str:
    return "\n".join(filter(None, map(str.strip, thoughts)))


def _defused(thought: str) -> str:
    """Keep reasoning that had other markers from ending at a tag that it mentions."""
    return thought.replace(END_THINK, "< /think>")
