"""Finds the calls and results that a row has written out as text, with Hermes's tags or as xLAM's JSON.

As real calls and results they get the syntax of the model's own chat template, which is what a server parses.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from framework.core.limits import is_small_literal, spells_too_many_values
from framework.data.layouts.accounting import remark
from framework.data.layouts.content import Piece
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import Message, pieces_of, with_pieces
from framework.data.layouts.rules import present_rules
from framework.data.layouts.tools import read_calls, read_tools
from framework.data.layouts.values import RowError, as_list, read_text_or_json

_RESULT_KEYS = frozenset(("name", "content", "tool_call_id"))
_TAG = re.compile("</?(?:tools|tool_call|tool_response)>")
_LISTED_TOOLS = re.compile(r"<tools>(?=(?:\s|\\n)*[\[{])")
_SHOWN_CALL = re.compile(r"<tool_call>(?=(?:\s|\\n)*\{)")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.:]\s)|(?<=\n)")


def with_real_calls(dialogue: Dialogue, is_imitated: bool = True) -> Dialogue:
    """Return the dialogue with real calls and results in place of written ones.

    A row without tools and without a tool's message stays as it is, since its own text says what the tags mean.

    Args:
        dialogue: What a layout has read.
        is_imitated: Whether the model learns to give its answers. A call in one must then be well formed.
    """
    messages = dialogue.messages
    uses_tools = dialogue.tools or any(message["role"] == "tool" for message in messages)
    if not uses_tools or not present_rules().reads_native_forms or _is_rendered(dialogue):
        return dialogue
    trained = set(dialogue.trained_turns if is_imitated else ())
    converted: list[Message] = []
    first_answer = 0
    for index, message in enumerate(messages):
        follows_call = bool(converted) and ("tool_calls" in converted[-1] or converted[-1]["role"] == "tool")
        if message["role"] == "assistant":
            converted.append(_with_calls(message, f"message {index + 1}", dialogue.tools, index in trained))
        elif message["role"] == "tool" or (message["role"] == "user" and follows_call):
            converted += _results_in(message)
        elif message["role"] == "system" and dialogue.tools and index < len(messages) - 1:
            converted += _without_listed_tools(message, dialogue.tools)
        else:
            converted.append(message)
        if index < dialogue.first_answer:
            first_answer = len(converted)
    if converted == messages:
        return dialogue
    return replace(dialogue, messages=converted, first_answer=first_answer, from_text=False)


def are_calls(value: object, tools: Sequence[Any] | None) -> bool:
    """Return whether a JSON value is a call or a list of calls, in a row that has these tools."""
    declared = [function.get("name") for function in _functions(tools or ())]

    def is_call(item: object) -> bool:
        if not isinstance(item, Mapping) or not isinstance(item.get("name"), str):
            return False
        others = item.keys() - {"name", "id"}
        return others == {"arguments"} or (item["name"] in declared and others in ({"parameters"}, {"args"}))

    return bool(tools and value and present_rules().reads_native_forms) and all(map(is_call, as_list(value)))


def _functions(tools: Sequence[Any]) -> list[Mapping[str, Any]]:
    return [tool["function"] for tool in tools if isinstance(tool.get("function"), Mapping)]


def _is_rendered(dialogue: Dialogue) -> bool:
    """Return whether a prompt in plain text describes the tools, as one does that has been through a template."""
    if not dialogue.from_text:
        return False
    prompt = "".join(message["content"] for message in dialogue.messages if message["role"] == "user")
    return any(_describes(prompt, function) for function in _functions(dialogue.tools or ()))


def _describes(prompt: str, function: Mapping[str, Any]) -> bool:
    """A question may well hold a tool's name, or its short description, but neither its schema nor both of them."""
    name = re.escape(str(function.get("name")))
    has_description = bool(function.get("description")) and str(function["description"]) in prompt
    return re.search(rf"(?<!\w){name}(?!\w)" if has_description else rf'"name": ?"{name}"', prompt) is not None


def _parsed(text: str) -> object:
    """Return the value that a text spells as JSON or as Python prints it, or else None."""
    text = _trimmed(text)
    if text.startswith(("{", "[")) and not spells_too_many_values(text):
        for parse in (json.loads, ast.literal_eval) if is_small_literal(text) else (json.loads,):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(text)
    return None


def _trimmed(text: str) -> str:
    """Remove the line breaks inside a pair of tags. Some data sets have them escaped."""
    return text.strip().removeprefix("\\n").removesuffix("\\n").strip()


def _with_calls(message: Message, name: str, tools: Sequence[Any] | None, is_trained: bool) -> Message:
    content = message["content"]
    if "<tool_call>" not in content and not content.rpartition("</think>")[2].lstrip().startswith(("[", "{")):
        return message
    pieces = []
    unseen_thought = len(content) - len(content.rpartition("</think>")[2])  # Reasoning may mention a call.
    for piece in pieces_of(message):
        if piece.kind != "text":
            pieces.append(piece)
            continue
        thought = piece.value[: max(0, unseen_thought)]
        unseen_thought -= len(piece.value)
        pieces.append(piece._replace(value=thought))
        pieces += _split_at_calls(piece._replace(value=piece.value[len(thought) :]), name, tools, is_trained)
    if sum(piece.kind == "call" for piece in pieces) == len(message.get("tool_calls", ())):
        return message
    if "tool_calls" in message:  # A server's log may have each call both as it was sampled and as it was parsed.
        given = [call["function"] for call in message["tool_calls"]]
        pieces = [
            piece
            for piece in pieces
            if piece.kind != "call"
            or piece.value["function"] not in given
            or any(piece.value is call for call in message["tool_calls"])
        ]
    return with_pieces(message, pieces)


def _split_at_calls(piece: Piece, name: str, tools: Sequence[Any] | None, is_trained: bool) -> Iterator[Piece]:
    if are_calls(value := _parsed(piece.value), tools):
        yield from (Piece("call", call, piece.weight) for call, _ in read_calls(value, name))
        return
    first, *blocks = piece.value.split("<tool_call>")
    text = [first]
    backticks = first.count("`")
    for block in blocks:
        body, _, after = block.partition("</tool_call>")
        # A tag inside code is quoted. Other bodies than JSON are in the syntax of the model that they were written for.
        is_call = backticks % 2 == 0 and _trimmed(body).startswith(("{", "["))
        calls = _calls_in(body, name, is_trained and piece.weight != 0) if is_call else None
        if calls is None:
            text += ["<tool_call>", block]
            backticks += block.count("`")
            continue
        yield piece._replace(value="".join(text).rstrip())
        yield from (Piece("call", call, piece.weight) for call in calls)
        text = [after.lstrip()]
        backticks += after.count("`")
    yield piece._replace(value="".join(text))


def _calls_in(body: str, name: str, is_trained: bool) -> list[dict[str, Any]] | None:
    """Read what stands between the tags. A broken call that is not trained may be a mistake that the row shows."""
    value = _parsed(body)
    if value and all(isinstance(call, Mapping) and "name" in call for call in as_list(value)):
        return [call for call, _ in read_calls(value, name)]
    if is_trained:
        raise RowError(
            f"{name} has a <tool_call> that is not a JSON object with a 'name' and 'arguments'. Correct it, or give "
            'that message "weight": 0.'
        )
    return None


def _results_in(message: Message) -> list[Message]:
    """Return a tool's message for each `<tool_response>`, if the message consists of those."""
    before, *blocks = message["content"].split("<tool_response>")
    parts = [block.rpartition("</tool_response>") for block in blocks]
    if not parts or _trimmed(before) or any(not tag or _trimmed(after) for _, tag, after in parts):
        return [message]
    labels = message if len(parts) == 1 and message["role"] == "tool" else {}
    return [{**labels, "role": "tool", **_read_result(body)} for body, _, _ in parts]


def _read_result(body: str) -> Message:
    """Read one result. Hermes wraps what the tool returned in an object that also has the tool's name."""
    value = _parsed(body)
    if isinstance(value, dict) and {"name", "content"} <= value.keys() <= _RESULT_KEYS:
        content = value["content"]
        is_word = content is None or isinstance(content, bool)
        return value | {"content": json.dumps(content) if is_word else read_text_or_json(content, "tool_response")}
    return {"content": body.removeprefix("\n").removesuffix("\n")}


def _without_listed_tools(message: Message, tools: Sequence[Any]) -> list[Message]:
    """Remove from a system prompt its copy of the row's tools, and what it says about Hermes's tags."""
    content = message["content"]
    opening = _LISTED_TOOLS.search(content)
    if opening is None:
        return [message]
    body, _, after = content[opening.end() :].partition("</tools>")
    listed = _parsed(body) or [_parsed(line) for line in body.strip().splitlines()]
    if not all(isinstance(tool, Mapping) for tool in as_list(listed)):
        return [message]
    declared = [function.get("name") for function in _functions(tools)]
    if any(function.get("name") not in declared for function in _functions(read_tools(listed, "system") or ())):
        return [message]
    remark("list their tools in the system prompt too, in Hermes's form, which the chat template's own list replaces")
    before = content[: opening.start()].rstrip()
    if before.endswith(":"):  # Its last sentence announces the list.
        before = "".join(_BETWEEN_SENTENCES.split(before)[:-1])
    if shown := _SHOWN_CALL.search(after):  # The text from the list to an example of a call explains the syntax.
        after = after[shown.end() :].partition("</tool_call>")[2]
    sentences = _BETWEEN_SENTENCES.split(f"{before.rstrip()}\n{after.lstrip()}")
    rest = "".join(sentence for sentence in sentences if not _TAG.search(sentence)).strip()
    return [message | {"content": rest}] if rest else []
