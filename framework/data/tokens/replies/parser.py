"""`ReplyParser`: the tokens of a reply to a `Reply`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framework.core import Tokenizer
from framework.data.layouts.messages import REASONING_KEYS, Message
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.replies import probe
from framework.data.tokens.replies.calls import UNKNOWN_FORM, CallReader, Function, Tools, read_calls, syntax_of
from framework.data.tokens.replies.framing import Parts, framing_of
from framework.data.tokens.replies.probe import Probe
from framework.ops import Tokens

# How many of a prompt's last tokens are searched for the start of the reply, in turn.
_TAIL_LENGTHS = 64, 2048
_PROBE_ERROR = "probeerror"


@dataclass(frozen=True)
class Reply:
    """One turn of the model.

    Attributes:
        message: The turn as chat templates take it. Its `content` is the answer alone. It has `tool_calls` if it makes
            any, and if it reasons, `reasoning_content`, with the same under the keys that other templates read.
        text: The turn as it was written, with its reasoning in `<think>` tags, even if the prompt has opened that.
        call_error: Why a call cannot be read, or None. The message then has this key too, and no calls. Its `content`
            is the text that was written, which is no answer.
        is_inline: Whether the model had no tools, and wrote any reasoning in those very tags.
    """

    message: Message
    text: str
    call_error: str | None = None
    is_inline: bool = False

    @property
    def scored(self) -> Message:
        """The message for reward functions. As in TRL, `<think>` tags stay in its content if there are no tools."""
        if self.is_inline:
            return {"role": "assistant", "content": self.text}
        return {**self.message, "content": ""} if self.call_error else self.message


class ReplyParser:
    """Reads replies in the way in which the chat template of `encoder` writes them, in time linear in their length."""

    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = encoder.tokenizer
        self._stop_tokens = set(encoder.stop_tokens)
        self._probe = Probe(encoder)
        self._framing, self._header = framing_of(encoder, self._probe)

    def __call__(self, prompt: Sequence[int] | Tokens, reply: Sequence[int] | Tokens, tools: Tools | None) -> Reply:
        """Parse a reply, which may have been cut off.

        Args:
            prompt: The ids that the model was given. Only their end is read.
            reply: The ids that it wrote, with or without the one that stopped it.
            tools: The descriptions of the tools that it may call. Without any, a call is only text.
        """
        return self._parse(prompt, reply, tools or None)

    def with_calls(self, prompt: Sequence[int] | Tokens, reply: Sequence[int] | Tokens) -> Reply:
        """Parse a reply that may call tools whose descriptions are not at hand."""
        return self._parse(prompt, reply, [])

    def _parse(self, prompt: Sequence[int] | Tokens, reply: Sequence[int] | Tokens, tools: Tools | None) -> Reply:
        reader = None if tools is None else self._reader
        ids = np.asarray(reply).tolist()
        if ids and ids[-1] in self._stop_tokens:
            ids.pop()
        text = self._left_open(prompt) + self._tokenizer.decode([token for token in ids if token not in self._hidden])
        parts = self._framing.split(text, reader.mark if reader else None)
        answer = parts.rest if parts.reasoning is None else parts.rest.strip()
        if reader is None or tools is None:
            return Reply(
                _message(answer, parts.reasoning), parts.text, is_inline=not (tools or parts.has_other_markers)
            )
        try:
            return self._assembled(parts, *read_calls(reader, answer, tools))
        except ValueError as error:
            problem = f"the tool call cannot be read: {error}."
            return Reply(_message(answer, parts.reasoning) | {"call_error": problem}, parts.text, problem)

    @property
    def hides_tools(self) -> bool:
        """Whether the chat template leaves the tools out of the prompt."""
        return self._probe.hides_tools

    @property
    def reads_calls(self) -> bool:
        """Whether the chat template shows the tools, and writes calls in a form that can be read back."""
        return not self.hides_tools and self._reader is not None

    def error_message(self, reply: Reply) -> Message:
        """Return the message that tells the model of the reply's `call_error`."""
        return {"role": self._role_of_errors, "content": f"Error: {reply.call_error}"}

    @cached_property
    def _role_of_errors(self) -> str:
        """Some templates refuse or drop a tool's result that follows no call."""
        messages = [{"role": "assistant", "content": probe.ANSWER}, {"role": "tool", "content": _PROBE_ERROR}]
        prompt = self._probe.after_question(messages, probe.TOOLS)
        after_error = prompt.partition(_PROBE_ERROR)[2]
        return "tool" if self._header and self._header.search(after_error) else "user"

    def _assembled(self, parts: Parts, beside: str, calls: list[Message]) -> Reply:
        if not calls:
            return Reply(_message(beside, parts.reasoning), parts.text)
        if beside and parts.reasoning is not None and not self._takes_all_three:
            return Reply(_message("", f"{parts.reasoning}\n{beside}".strip()) | {"tool_calls": calls}, parts.text)
        return Reply(_message(beside, parts.reasoning) | {"tool_calls": calls}, parts.text)

    @cached_property
    def _takes_all_three(self) -> bool:
        """Whether the template takes a turn with reasoning, text and a call. That of gpt-oss does not."""
        return bool(self._probe.reply({"content": probe.ANSWER, **probe.THOUGHT, "tool_calls": [probe.CALL]}))

    def _left_open(self, prompt: Sequence[int] | Tokens) -> str:
        """Return the opener of any reasoning that the prompt has begun, with the whitespace that ends the prompt."""
        for length in _TAIL_LENGTHS:
            tail = self._tokenizer.decode(np.asarray(prompt[-length:]).tolist())
            for opener in self._framing.pairs:
                if tail.rstrip().endswith(opener):
                    return tail[tail.rindex(opener) :]
            if self._header is None:
                break
            _, *turns = self._header.split(tail)
            if turns:  # The prompt may hold the first words of the reply.
                begun = turns[-1].lstrip()
                pairs = self._framing.pairs.items()
                return next((one for one, closer in pairs if begun.startswith(one) and closer not in begun), "")
            if length >= len(prompt):
                break
        return ""

    @cached_property
    def _reader(self) -> CallReader | None:
        """The first reader that reads back a call which the template has written."""
        texts = [self._probe.reply({"content": "", "tool_calls": [probe.CALL] * count}) for count in (1, 2)]
        one, two = (self._framing.split(text).rest.strip() for text in texts)
        own = getattr(self._tokenizer, "response_template", None)
        for reader in (syntax_of(one, two), _ResponseTemplate(self._tokenizer, own, one) if own else None):
            with suppress(ValueError):
                if reader and [call["function"] for call in read_calls(reader, one, probe.TOOLS)[1]] == [
                    probe.FUNCTION
                ]:
                    return reader
        return None

    @cached_property
    def _hidden(self) -> set[int]:
        """The special tokens that mark neither reasoning nor a call, and so are left out."""
        tokenizer = self._tokenizer
        special = {token: str(text) for token, text in tokenizer.added_tokens_decoder.items() if text.special}
        special |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
        markup = f"{self._framing.markup} {self._reader.markup if self._reader else ''}"
        return {token for token, text in special.items() if text not in markup}


@dataclass(frozen=True)
class _ResponseTemplate:
    """A `CallReader` that follows a tokenizer's own `response_template`, through transformers' parser."""

    tokenizer: Tokenizer
    template: Mapping[str, Any]
    markup: str
    mark: re.Pattern[str] | None = None

    def read(self, text: str) -> tuple[str, list[Function]]:
        # Such a template may end a call at the token that ends the turn.
        ending = self.tokenizer.eos_token or ""
        try:
            parsed = self.tokenizer.parse_response(text + ending, self.template, prefix="", tools=None)
            functions = [call["function"] for call in parsed.get("tool_calls", ())]
            calls = [Function(one["name"], one["arguments"]) for one in functions]
        except (LookupError, TypeError, ValueError):
            raise ValueError(UNKNOWN_FORM) from None
        return (parsed.get("content") or "").removesuffix(ending) if calls else text, calls


def _message(content: str, reasoning: str | None) -> Message:
    message: Message = {"role": "assistant", "content": content}
    return message if reasoning is None else message | dict.fromkeys(REASONING_KEYS, reasoning)
