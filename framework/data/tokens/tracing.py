"""Follows each text and call of a dialogue through the chat template, which silently skips what it does not know."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from framework.data.example import RowFlag
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import Message
from framework.data.layouts.values import RowError
from framework.data.tokens.template import TEMPLATE_ADVICE, Turn
from framework.data.tokens.thinking import REASONING_MARKERS

_CLOSER = re.compile("|".join(map(re.escape, REASONING_MARKERS.values())))
# A template may remove tags, and switches such as /no_think.
_REMOVABLE = re.compile(r"<[^<>]{0,40}>|\[/?THINK\]|/(no_?)?think\b")
_WORDS_CHECKED = 16


def trace_turn(dialogue: Dialogue, start: int, index: int, turn: Turn) -> RowFlag:
    """Check that the message at `index` is in the turn's answer, and those from `start` up to it in its prompt.

    Returns:
        The flags for what is missing and leaves the row usable.

    Raises:
        RowError: The question, the answer, a call, or all the tools are missing.
    """
    flags = _trace_answer(dialogue.messages[index], turn.answer)
    if start == 0 and dialogue.tools:
        functions = [tool["function"] for tool in dialogue.tools if isinstance(tool.get("function"), Mapping)]
        shown = [str(function.get("name")) in turn.prompt for function in functions]
        if shown and not any(shown):
            raise RowError(f"the row has tools, which the chat template does not render. {TEMPLATE_ADVICE}")
        if not all(shown):
            flags |= RowFlag.LOST_TEXT
    for position, earlier in enumerate(dialogue.messages[start:index], start):
        is_answer = earlier["role"] == "assistant"
        # Most templates leave out the reasoning of earlier turns, as the model's makers mean them to.
        text = _split_reasoning(earlier["content"])[1] if is_answer else earlier["content"]
        if not _comes_out(text, turn.prompt):
            if position == index - 1 and earlier["role"] in ("user", "tool"):
                raise RowError(
                    f"the chat template leaves out the text of a {earlier['role']} message. {TEMPLATE_ADVICE}"
                )
            # Some templates write the text beside a call as its reasoning.
            if not (is_answer and earlier.get("tool_calls") and position == start > 0):
                flags |= RowFlag.LOST_TEXT
        if is_answer and _missing_call(earlier, turn.prompt):
            flags |= RowFlag.LOST_TEXT
    return flags


def refuse_lost(flags: RowFlag) -> None:
    """Raise `RowError` if `trace_turn` has found that something is missing."""
    if RowFlag.LOST_REASONING in flags:
        lost = "the row has reasoning that the chat template does not write"
    elif RowFlag.LOST_TEXT in flags:
        lost = "the chat template leaves out a system prompt, a tool, text beside a call, or another part of the prompt"
    else:
        return
    raise RowError(
        f"{lost}. Give a template that writes it in preprocessor.chat_template, such as chatml. To train without it, "
        "set preprocessor.unrendered=drop."
    )


def has_reasoning(dialogue: Dialogue) -> bool:
    """Return whether any message has reasoning, in a key of its own or in its text."""
    return any(one.get("reasoning") or _CLOSER.search(one["content"]) for one in dialogue.messages)


def _trace_answer(message: Message, answer: str) -> RowFlag:
    flags = RowFlag.NONE
    if problem := _missing_call(message, answer):
        raise RowError(f"{problem}. {TEMPLATE_ADVICE}")
    inline_reasoning, text = _split_reasoning(message["content"])
    if not _comes_out(text, answer):
        if not message.get("tool_calls"):
            raise RowError(f"the chat template leaves out the text of an answer. {TEMPLATE_ADVICE}")
        flags |= RowFlag.LOST_TEXT
    if not (_comes_out(message.get("reasoning", ""), answer) and _comes_out(inline_reasoning, answer)):
        flags |= RowFlag.LOST_REASONING
    return flags


def _missing_call(message: Message, rendered: str) -> str | None:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not functions:
        return None
    counts = Counter(function["name"] for function in functions)
    if not any(name in rendered for name in counts):
        return "the row has tool calls, which the chat template does not render"
    values = [value for function in functions for value in _values_in(function["arguments"])]
    lacks_values = not all(_comes_out(value, rendered) for value in values)
    if len(functions) > 1 and (lacks_values or any(rendered.count(name) < count for name, count in counts.items())):
        return f"a turn has {len(functions)} tool calls, and the chat template does not render them all"
    return "the chat template does not render all arguments of a tool call" if lacks_values else None


def _values_in(arguments: object) -> Iterator[str]:
    """Yield the texts and whole numbers in a call's arguments. Templates differ in how they spell other values."""
    if isinstance(arguments, Mapping):
        arguments = list(arguments.values())
    if isinstance(arguments, list):
        for value in arguments:
            yield from _values_in(value)
    elif type(arguments) in (str, int):
        yield str(arguments)


def _split_reasoning(content: str) -> tuple[str, str]:
    end = max((match.end() for match in _CLOSER.finditer(content)), default=0)
    return content[:end], content[end:]


def _comes_out(text: str, rendered: str) -> bool:
    """Return whether `rendered` holds `text`, perhaps trimmed, escaped or without its tags."""
    if text.strip() in rendered:
        return True
    words = re.findall(r"\w+", _REMOVABLE.sub(" ", text))
    spread = words[:: max(1, len(words) // _WORDS_CHECKED)] + words[-1:]
    return all(word in rendered or json.dumps(word)[1:-1] in rendered for word in spread)
