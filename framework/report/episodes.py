"""Turns a line of a file of rollouts into the parts that the report shows, all of them plain text."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from framework.core.log import Line


class Part(NamedTuple):
    """One piece of an episode: a message's text, its reasoning, or one of its calls.

    Attributes:
        label: Who it is from, or what it is.
        is_sampled: Whether the model wrote it in this episode.
    """

    label: str
    text: str
    is_sampled: bool


def parts_of(line: Line) -> list[Part]:
    """Return the whole episode, from its prompt to its last reply."""
    messages = line.get("messages") or [{"role": "assistant", "content": line.get("completion")}]
    prompt_length = line.get("prompt_messages", 0)
    if not prompt_length and messages[0]["role"] == "assistant" and "question" in line:
        # Earlier releases stored the completion's messages alone, beside the prompt's last text.
        messages = [{"role": "user", "content": line["question"]}, *messages]
    return [part for at, message in enumerate(messages) for part in _parts_of_message(message, at >= prompt_length)]


def _parts_of_message(message: Line, follows_prompt: bool) -> Iterator[Part]:
    role = str(message["role"])
    is_sampled = follows_prompt and role == "assistant"
    calls = message.get("tool_calls") or []
    if reasoning := message.get("reasoning_content"):
        yield Part("reasoning", _text(reasoning), is_sampled)
    if role == "tool":
        yield Part(
            f"result of {message['name']}" if message.get("name") else "result", _text(message["content"]), False
        )
    elif message.get("content") or not calls:
        yield Part(role, _text(message.get("content")), is_sampled)
    for call in calls:
        function = call.get("function", call)
        yield Part("call", f"{function.get('name')}({_text(function.get('arguments'))})", is_sampled)


def _text(value: object) -> str:
    """Return text as it is, a message's list of parts as their texts, and anything else as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and value and all(isinstance(part, Mapping) and "type" in part for part in value):
        return "".join(_text(part["text"]) if "text" in part else f"[{part['type']}]" for part in value)
    return json.dumps(value, ensure_ascii=False)
