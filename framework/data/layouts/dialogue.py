"""The one form that every layout's messages are brought into."""

import ast
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from framework.core.errors import suggest
from framework.data.readers.row import WrittenFloat

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "tool_call",
    "tool_call": "tool_call",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_TRUTHS = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class RowError(Exception):
    """Why one row cannot be used, and the fix. The caller adds the file and line."""


@dataclass(frozen=True)
class Dialogue:
    messages: list[Message]
    first_answer: int = 0
    """Assistant turns before this message belong to the prompt."""
    tools: list[Any] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    from_text: bool = False
    """Whether the row gave plain text, which needs no template."""
    desirable: bool | None = None
    """The answer's class, in rows for KTO."""

    @property
    def trained_turns(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_answer and message["role"] == "assistant" and message.get("weight", 1)
        ]


@dataclass(frozen=True)
class Document:
    """Text that takes no template and is trained whole."""

    text: str


@dataclass(frozen=True)
class Texts:
    """A row to embed: a query, its positive and any negatives; two texts with a score; or one text with a class."""

    texts: list[str]
    score: float | None = None
    category: str | None = None
    symmetric: bool = False
    """Whether the texts are of one kind, and so take neither the query's prompt nor the document's."""


def kind_of(value: Any) -> str:
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    kinds = ((str, "text"), (int, "a number"), (Mapping, "an object"), (list, "a list" if value != [] else "empty"))
    return next((kind for cls, kind in kinds if isinstance(value, cls)), type(value).__name__)


def read_text(value: Any, name: str) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"field '{name}' is {kind_of(value)}. It should be text.")
    return value


def check_unicode(text: str) -> None:
    """A tokenizer's own error would not name the cause."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as \\ud83d alone. Remove it.") from None


def read_number(value: Any, name: str) -> float:
    """A number, which a table may write with a decimal comma. A truth value is 1 or 0."""
    if isinstance(value, str) and value.strip().lower() in _TRUTHS:
        return float(read_truth(value, name))
    try:
        number = float(value.replace(",", ".").replace("_", "?") if isinstance(value, str) else value)
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"field '{name}' is {_shown(value)}. It should be a number.")
    return number


def _shown(value: Any) -> str:
    return repr(value)[:60] if isinstance(value, str | int) else kind_of(value)


def read_cell(value: Any) -> Any:
    """The list that a table's cell holds as JSON, or as Python writes it. Any other value is left as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(value.strip())
    return value


def read_truth(value: Any, name: str) -> bool:
    spelt = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if spelt not in _TRUTHS:
        raise RowError(f"field '{name}' is {_shown(value)}. It should be true or false, 1 or 0, or 'yes' or 'no'.")
    return _TRUTHS[spelt]


def read_json(value: Any, name: str) -> Any:
    """A value that may be stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"field '{name}' should hold JSON, but does not parse ({error}). Correct it.") from None


def read_tools(value: Any, name: str) -> list[Any] | None:
    tools = read_json(value, name) if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError(f"field '{name}' should be a list of tool descriptions, each an object.")
    return [tool if "type" in tool or "function" in tool else {"type": "function", "function": tool} for tool in tools]


def read_messages(value: Any, name: str, role: str | None = None) -> list[Message]:
    """A list of messages, one message, or, where `role` is given, text that this role says."""
    value = read_cell(value) if role is None else value
    if isinstance(value, Mapping):
        return [_read_message(value, name)]
    if isinstance(value, list) and value:
        messages: list[Message] = []
        for index, item in enumerate(value):
            message = _read_message(item, f"{name}[{index}]")
            # ms-swift and ShareGPT write each call of one turn as a message of its own.
            if messages and messages[-1]["role"] == "assistant" and "tool_calls" in message and not message["content"]:
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
        return messages
    if role is None:
        raise RowError(f"field '{name}' is {kind_of(value)}. It should be a list of messages.")
    return [{"role": role, "content": read_text(value, name)}]


def _read_message(item: Any, name: str) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f"field '{name}' is {kind_of(item)}. It should be an object with 'role' and 'content'.")
    role_key = "from" if item.get("role") is None and "from" in item else "role"
    content_key = "value" if item.get("content") is None and "value" in item else "content"
    if item.get(role_key) is None:
        raise RowError(f"field '{name}' has no 'role'. Give it one, such as 'user' or 'assistant'.")
    spelt = read_text(item[role_key], f"{name}.{role_key}")
    role = _ROLES.get(spelt.strip().lower())
    if role is None:
        raise RowError(f"field '{name}.{role_key}' is the unknown role '{spelt}'. {suggest(spelt, _ROLES)}")
    content, content_name = item.get(content_key), f"{name}.{content_key}"
    if role == "tool_call":
        return {"role": "assistant", "content": "", "tool_calls": _read_calls(content, content_name)}

    message: Message = {"role": role, **{key: item[key] for key in ("name", "tool_call_id") if item.get(key)}}
    if calls_key := next((key for key in ("tool_calls", "function_call") if item.get(key)), None):
        message["tool_calls"] = _read_calls(item[calls_key], f"{name}.{calls_key}")
    message["content"], reasoning = ("", "") if content is None and calls_key else _read_content(content, content_name)
    reasoning = next((read_text(item[key], f"{name}.{key}") for key in _REASONING_KEYS if item.get(key)), reasoning)
    if reasoning:
        # Templates disagree on the name.
        message.update(dict.fromkeys(_REASONING_KEYS, reasoning))
    for key in ("weight", "loss"):
        if item.get(key) not in (None, 0, 1):
            raise RowError(f"field '{name}.{key}' should be 1 to train this turn, or 0 to leave it out.")
        if item.get(key) == 0:
            message["weight"] = 0
    return message


def _read_content(content: Any, name: str) -> tuple[str, str]:
    """The text and the reasoning of a message's content."""
    if not isinstance(content, list):
        return read_text(content, name), ""
    text, reasoning = [], []
    for index, part in enumerate(content):
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = part.get("type", "text")
        key = next((key for key in ("text", "thinking", "content", "value") if part.get(key) is not None), "text")
        if kind in ("text", "input_text", "output_text"):
            text.append(read_text(part.get(key), f"{name}[{index}].{key}"))
        elif kind in ("thinking", "reasoning"):
            reasoning.append(read_text(part.get(key), f"{name}[{index}].{key}"))
        else:
            raise RowError(f"field '{name}[{index}]' is a part of type '{kind}'. Only text can be trained; remove it.")
    return "".join(text), "".join(reasoning)


def _read_calls(value: Any, name: str) -> list[dict[str, Any]]:
    value = read_json(value, name)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RowError(f"field '{name}' should hold tool calls, each with a 'name' and 'arguments'.")
        arguments = read_json(function.get("arguments") or {}, f"{name}.arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
