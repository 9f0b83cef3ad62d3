"""Tells a server how to read the tool calls of a model whose chat template was replaced."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from framework.core import Tokenizer
from framework.data import RowError, read_messages
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.replies import probe

_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_THINKING = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}}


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


def with_response_template(
    tokenizer: Tokenizer, options: Mapping[str, object] | None, stop_tokens: Sequence[int]
) -> Tokenizer:
    """Return a copy of the tokenizer with the `response_template` that reads back its chat template's calls.

    Args:
        tokenizer: The run's tokenizer.
        options: The chat template's options.
        stop_tokens: The ids that end an answer. A server leaves them in the text that it parses.
    """
    found = _response_template(Encoder(tokenizer, options))
    if found is getattr(tokenizer, "response_template", None):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.response_template = None  # The model's own is for the template that was replaced.
    if found is not None:
        stops = dict.fromkeys(filter(None, [*(tokenizer.decode([one]) for one in stop_tokens), tokenizer.eos_token]))
        stop = rf"\s*(?:{'|'.join(map(re.escape, stops))})"
        fields = copy.deepcopy(found["fields"])
        fields["content"] = {**fields["content"], "close_pattern": stop}
        if (closing := fields["tool_calls"].get("close_pattern", "")).endswith("$"):
            fields["tool_calls"]["close_pattern"] = f"{closing.removesuffix('$')}(?:{stop}|$)"
        tokenizer.response_template = {**found, "fields": fields}
    return tokenizer


def _response_template(encoder: Encoder) -> Mapping[str, Any] | None:
    """Return the first response template, the tokenizer's own or a common one, that reads back the template's call."""
    tokenizer = encoder.tokenizer
    probing = probe.Probe(encoder)
    reply = probing.reply({"content": "", "tool_calls": [probe.CALL]}).rstrip()
    if probing.hides_tools or not reply:
        return None
    anchor = probing.header[max(0, probing.header.rfind("<")) :].rstrip()
    common = [{"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": one} for one in _CALL_FORMATS]
    for candidate in filter(None, [getattr(tokenizer, "response_template", None), *common]):
        with suppress(LookupError, RowError, TypeError, ValueError):
            parsed = tokenizer.parse_response(reply, candidate, prefix=probing.header, tools=probe.TOOLS)
            (message,) = read_messages({"content": "", **parsed, "role": "assistant"}, "reply")
            if [call["function"] for call in message.get("tool_calls", ())] == [probe.FUNCTION]:
                return candidate
    return None
