"""What layouts read rows into, and the functions that read and check the value of one field.

Each `read_*` function takes a value and its field's name, and raises a `RowError` that names the field and the fix.
"""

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
"""A chat message as transformers takes it, with a "role", a "content" that is text, and optional keys."""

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
_TRUTH_VALUES = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class RowError(Exception):
    """One row cannot be used. The message gives the cause and the fix, and the caller adds the file and line."""


@dataclass(frozen=True)
class Dialogue:
    """A conversation whose assistant turns are trained."""

    messages: list[Message]
    """All messages, the answer included. An assistant message with "weight": 0 is not trained."""
    first_answer: int = 0
    """The index of the first message that may be trained. Assistant turns before it belong to the prompt."""
    tools: list[Any] | None = None
    """The descriptions of the tools that the assistant may call, for the chat template."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The row's keyword arguments for the chat template."""
    from_text: bool = False
    """Whether the row gave plain text rather than messages, so that it can be trained without a chat template."""
    desirable: bool | None = None
    """Whether the answer is a good one, in rows for KTO."""

    @property
    def trained_turns(self) -> list[int]:
        """The indices of the messages that are trained."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_answer and message["role"] == "assistant" and message.get("weight", 1)
        ]


@dataclass(frozen=True)
class Document:
    """Text that takes no chat template, and is trained from start to end."""

    text: str


@dataclass(frozen=True)
class Texts:
    """A row to embed: a query, its positive and any negatives; two texts with a score; or one text with a class."""

    texts: list[str]
    score: float | None = None
    """How similar the first two texts are."""
    category: str | None = None
    """The class of the text, or of the query and its positive."""
    symmetric: bool = False
    """Whether the texts are of one kind, and so take neither the query's prompt nor the document's."""


def kind_of(value: Any) -> str:
    """Describe a value's type for an error message, as in "field 'x' is a list"."""
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    if isinstance(value, str):
        return "text"
    if isinstance(value, int):
        return "a number"
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list):
        return "a list" if value else "empty"
    return type(value).__name__


def read_text(value: Any, name: str) -> str:
    """Read a text. A number counts as one, and is spelled as its file spells it."""
    if isinstance(value, WrittenFloat):
        return value.text
    is_nan = isinstance(value, float) and math.isnan(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and not is_nan:
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"field '{name}' is {kind_of(value)}. It should be text.")
    return value


def check_unicode(text: str) -> None:
    """Raise `RowError` if the text has a lone surrogate, since the tokenizer's error would not name the cause."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as \\ud83d alone. Remove it.") from None


def read_number(value: Any, name: str) -> float:
    """Read a finite number, which a table may write with a decimal comma. A truth value counts as 1 or 0."""
    if isinstance(value, str) and value.strip().lower() in _TRUTH_VALUES:
        return float(read_truth(value, name))
    try:
        if isinstance(value, str):
            # Python alone would read "1_0" as 10.
            number = math.nan if "_" in value else float(value.replace(",", "."))
        else:
            number = float(value)
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"field '{name}' is {_describe_value(value)}. It should be a number.")
    return number


def _describe_value(value: Any) -> str:
    return repr(value)[:60] if isinstance(value, str | int) else kind_of(value)


def read_cell(value: Any) -> Any:
    """Parse a table's cell that holds a list, as JSON or as Python prints it. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(value.strip())
    return value


def read_truth(value: Any, name: str) -> bool:
    """Read a truth value, written as true or false, 1 or 0, or yes or no."""
    spelling = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if spelling not in _TRUTH_VALUES:
        raise RowError(
            f"field '{name}' is {_describe_value(value)}. It should be true or false, 1 or 0, or 'yes' or 'no'."
        )
    return _TRUTH_VALUES[spelling]


def read_json(value: Any, name: str) -> Any:
    """Read a value that may be stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"field '{name}' should hold JSON, but does not parse ({error}). Correct it.") from None


def read_tools(value: Any, name: str) -> list[Any] | None:
    """Read tool descriptions into OpenAI's format, which chat templates expect. Return None if there are none."""
    tools = read_json(value, name) if value else None
    if not tools:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError(f"field '{name}' should be a list of tool descriptions, each an object.")
    return [tool if "type" in tool or "function" in tool else {"type": "function", "function": tool} for tool in tools]


def read_messages(value: Any, name: str, role: str | None = None) -> list[Message]:
    """Read a list of messages, a single message or, if `role` is given, plain text that this role says."""
    if role is None:
        value = read_cell(value)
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
    # ShareGPT writes "from" and "value" for "role" and "content".
    role_key = "from" if item.get("role") is None and "from" in item else "role"
    content_key = "value" if item.get("content") is None and "value" in item else "content"
    if item.get(role_key) is None:
        raise RowError(f"field '{name}' has no 'role'. Give it one, such as 'user' or 'assistant'.")
    spelling = read_text(item[role_key], f"{name}.{role_key}")
    role = _ROLES.get(spelling.strip().lower())
    if role is None:
        raise RowError(f"field '{name}.{role_key}' is the unknown role '{spelling}'. {suggest(spelling, _ROLES)}")
    content, content_name = item.get(content_key), f"{name}.{content_key}"
    if role == "tool_call":
        return {"role": "assistant", "content": "", "tool_calls": _read_calls(content, content_name)}

    message: Message = {"role": role, **{key: item[key] for key in ("name", "tool_call_id") if item.get(key)}}
    calls_key = _first_filled(item, ("tool_calls", "function_call"))
    if calls_key:
        message["tool_calls"] = _read_calls(item[calls_key], f"{name}.{calls_key}")
        if content is None:
            content = ""
    message["content"], reasoning = _read_content(content, content_name)
    if reasoning_key := _first_filled(item, _REASONING_KEYS):
        reasoning = read_text(item[reasoning_key], f"{name}.{reasoning_key}")
    if reasoning:
        # Templates disagree on the key, so the reasoning goes under all of them.
        message.update(dict.fromkeys(_REASONING_KEYS, reasoning))
    for key in ("weight", "loss"):
        if item.get(key) not in (None, 0, 1):
            raise RowError(f"field '{name}.{key}' should be 1 to train this turn, or 0 to leave it out.")
        if item.get(key) == 0:
            message["weight"] = 0
    return message


def _first_filled(item: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if item.get(key)), None)


def _read_content(content: Any, name: str) -> tuple[str, str]:
    """Return the text and the reasoning of a message's content, which is text or a list of parts."""
    if not isinstance(content, list):
        return read_text(content, name), ""
    text, reasoning = [], []
    for index, part in enumerate(content):
        if not isinstance(part, Mapping):
            part = {"text": part}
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
    if not isinstance(value, list):
        value = [value]
    calls = []
    for call in value:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RowError(f"field '{name}' should hold tool calls, each with a 'name' and 'arguments'.")
        arguments = read_json(function.get("arguments") or {}, f"{name}.arguments")
        call_id = {"id": call["id"]} if call.get("id") else {}
        calls.append({**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
