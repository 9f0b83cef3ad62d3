"""Reads the completions that reward functions get: a text, or the messages of an episode."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.data.tokens.replies.framing import END_THINK, THINK, THINK_TAGS

TextOrMessages = str | Sequence[Mapping[str, Any]]


def answer_of(completion: TextOrMessages) -> str:
    """Return the answer of the model's last turn. Reasoning that has not ended holds none, nor does a broken call."""
    message = _last_turn(completion)
    if message.get("call_error"):
        return ""
    content = message.get("content") or ""
    return (THINK_TAGS.split(content).rest if message.get("reasoning_content") is None else content).strip()


def text_with_reasoning(completion: TextOrMessages) -> str:
    """Return the text of the model's last turn, with any reasoning in `<think>` tags before it."""
    message = _last_turn(completion)
    content = message.get("content") or ""
    reasoning = message.get("reasoning_content")
    if reasoning is None:
        return content
    if not (content or message.get("tool_calls") or message.get("call_error")):  # Nothing shows that it has ended.
        return f"{THINK}\n{reasoning}"
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{content}"


def _last_turn(completion: TextOrMessages) -> Mapping[str, Any]:
    if isinstance(completion, str):
        return {"content": completion}
    return next((one for one in reversed(completion) if one.get("role", "assistant") == "assistant"), {})
