"""Parses what a model has written into a message with reasoning and tool calls, through transformers' parser."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import Message, read_messages
from framework.data.layouts.values import RowError
from framework.data.tokens.encoder import Encoder

_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_THINKING = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}}
_PROBE_FUNCTION: dict[str, Any] = {"name": "probe_tool", "arguments": {"city": "Oslo", "days": 2}}
_PROBE_TYPES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "When."},
}
_PROBE_TOOL: dict[str, Any] = {
    "name": "probe_tool",
    "description": "Probes.",
    "parameters": {"type": "object", "properties": _PROBE_TYPES},
}


def _tagged_arguments(opening: str, argument: str) -> dict[str, Any]:
    calls = {"open_pattern": opening, "close": "</tool_call>", "content": "xml-inline", "transform": _CALL}
    return {**_THINKING, "tool_calls": calls | {"repeats": True, "content_args": {"tag_pattern": argument}}}


def _json_calls(opening: str, closing: str, transform: Mapping[str, object] | None = None) -> dict[str, Any]:
    calls = {"open_pattern": opening, "close_pattern": closing, "content": "json", "repeats": True}
    return {"tool_calls": calls | {"transform": transform or {"type": "function", "function": "{content}"}}}


# The fields of response templates for the common ways to write a call: Hermes's, Qwen3.5's, GLM's, Llama's and
# gpt-oss's. Most tokenizers come without a response template of their own.
_CALL_FORMATS = [
    _THINKING | _json_calls(r"\s*<tool_call>", "</tool_call>"),
    _tagged_arguments(
        r"\s*<tool_call>\s*<function=(?P<name>[^>]+)>", r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
    ),
    _tagged_arguments(
        r"\s*<tool_call>(?P<name>[\w.-]+)", r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
    ),
    _THINKING | _json_calls(r'\{"name": ?"(?P<name>[^"]+)", ?"parameters": ?', r"\}\s*$", _CALL),
    {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {"open": "<|channel|>final<|message|>"},
        **_json_calls(r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>", "$", _CALL),
    },
]


class ReplyParser:
    """Reads replies in the way in which a tokenizer's chat template writes them.

    Attributes:
        response_template: The first response template, the tokenizer's own or a common one, that reads back a call
            which the chat template has written. It is None if the model's calls cannot be read.
        hides_tools: Whether the chat template leaves the tools out of the prompt.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.tokenizer = encoder.tokenizer
        self.stop_tokens = encoder.stop_tokens
        self.response_template: Mapping[str, Any] | None = None
        self.hides_tools = False
        messages: list[Message] = [
            {"role": "user", "content": "Probe"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "probecall", "type": "function", "function": _PROBE_FUNCTION}],
            },
        ]
        tools = [{"type": "function", "function": _PROBE_TOOL}]
        try:
            turn = encoder.template.turn(Dialogue(messages, tools=tools), 1)
        except RowError:
            return
        if _PROBE_TOOL["description"] not in turn.prompt:
            self.hides_tools = True
            return
        prompt, answer = (encoder.vocabulary.ids(text) for text in (turn.prompt, turn.answer.rstrip()))
        # A reply begins after the template's last header, which may be followed by an opening tag of its reasoning.
        header = re.sub(r"\s*<think>.*", "", turn.prompt.rpartition("Probe")[2], flags=re.DOTALL)
        anchor = header[max(0, header.rfind("<")) :].rstrip()
        common = [{"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": one} for one in _CALL_FORMATS]
        for candidate in filter(None, [getattr(self.tokenizer, "response_template", None), *common]):
            self.response_template = candidate
            if [one["function"] for one in self(prompt, answer, tools).get("tool_calls", ())] == [_PROBE_FUNCTION]:
                return
        self.response_template = None

    def __call__(
        self, prompt: Sequence[int], reply: Sequence[int], tools: Sequence[Mapping[str, object]] | None
    ) -> Message:
        """Return the assistant's message. A reply whose calls are malformed is plain text."""
        reply = reply[:-1] if reply and reply[-1] in self.stop_tokens else reply
        if self.response_template is not None:
            with suppress(LookupError, RecursionError, RowError, TypeError, ValueError):
                text = self.tokenizer.decode(reply)
                prefix = self.tokenizer.decode(prompt)
                parsed = self.tokenizer.parse_response(text, self.response_template, prefix=prefix, tools=tools)
                return read_messages({"content": "", **parsed, "role": "assistant"}, "reply")[0]
        return {"role": "assistant", "content": self.tokenizer.decode(reply, skip_special_tokens=True)}
