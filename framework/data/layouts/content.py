"""Reads a message's content: text, or a list of parts in the form of OpenAI, Anthropic, Gemini, Bedrock or a peer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from framework.data.layouts.accounting import note_unused, remark
from framework.data.layouts.tools import read_calls
from framework.data.layouts.values import (
    WEIGHT_KEYS,
    RowError,
    first_filled,
    first_present,
    media_error,
    read_text,
    read_text_or_json,
    read_weight,
)


@dataclass(frozen=True)
class ListedImage:
    """Stands for the image at this index among those that the row lists."""

    index: int


class Piece(NamedTuple):
    """A part of a message.

    Attributes:
        kind: What it is.
        value: The text, the `Call`, or for a tool's result its whole message. For an image it is the image. If the
            part only marks its place, it is a `ListedImage` or None.
        weight: The factor on its loss, or None if the row gives none.
    """

    kind: Literal["reasoning", "text", "call", "result", "image"]
    value: Any
    weight: float | None = None


_TEXT_KEYS = "text", "thinking", "content", "value", "refusal"
_OUTPUT_KEYS = "content", "response", "output", "value", "text"
_TEXT_TYPES = "text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"
_REASONING_TYPES = "thinking", "reasoning"
_CALL_TYPES = "tool_call", "tool_use", "function_call"
_RESULT_TYPES = "tool_result", "tool_response", "function_call_output"
# Gemini and Bedrock give a part no type. Its one key says what it is.
_CALL_KEYS = "functionCall", "function_call", "toolUse"
_RESULT_KEYS = "functionResponse", "function_response", "toolResult"
_MEDIA_KEYS = "inlineData", "inline_data", "fileData", "file_data", "image", "image_url", "video", "audio", "document"
_MEDIA_TYPES = frozenset(
    form.format(kind)
    for kind in ("image", "audio", "video", "file", "document")
    for form in ("{}", "{}_url", "input_{}")
)
_IMAGE_TYPES = "image", "image_url", "input_image"
_IMAGE_KEYS = "image", "image_url", "url", "path", "base64", "bytes", "source", "value"
_TYPES = frozenset((*_TEXT_TYPES, *_REASONING_TYPES, *_CALL_TYPES, *_RESULT_TYPES, *_MEDIA_TYPES))
_UNTYPED_KEYS = frozenset(("text", "json", "reasoningContent", *_CALL_KEYS, *_RESULT_KEYS, *_MEDIA_KEYS))


def read_content(content: object, name: str) -> list[Piece]:
    """Read text, one part, or a list of parts. Any other object stands for its JSON."""
    if isinstance(content, Mapping) and is_part(content):
        return list(_read_part(content, name))
    if not isinstance(content, list) or not any(isinstance(part, str) or _may_be_part(part) for part in content):
        return [] if content == [] else [Piece("text", read_text_or_json(content, name))]
    return [piece for index, part in enumerate(content) for piece in _read_part(part, f"{name}[{index}]")]


def is_part(value: object) -> bool:
    """Return whether this is surely a content part, and not an object of the user's own that has a similar key."""
    if not isinstance(value, Mapping):
        return False
    if isinstance(value.get("type"), str):
        return value["type"] in _TYPES
    return len(value) == 1 and next(iter(value)) in _UNTYPED_KEYS


def _may_be_part(value: object) -> bool:
    return isinstance(value, Mapping) and not _UNTYPED_KEYS.union(_TEXT_KEYS, ["type"]).isdisjoint(value)


def _read_part(part: object, name: str) -> Iterator[Piece]:
    if not isinstance(part, Mapping):
        yield Piece("text", read_text(part, name))
        return
    kind = part.get("type") or "text"
    weight = read_weight(part, name)
    key = first_filled(part, (*_CALL_KEYS, *_RESULT_KEYS, *_MEDIA_KEYS, "reasoningContent", "json"))
    if kind in _RESULT_TYPES:
        yield read_result(part, name)
        return
    if kind in _IMAGE_TYPES or (kind == "text" and key in _MEDIA_KEYS and _is_image(key, part[key])):
        key = first_filled(part, _IMAGE_KEYS) or key
        if key is None and first_filled(part, ("file_id",)):
            raise RowError(f"field '{name}' names a file that was uploaded to a provider. Give the image itself.")
        mark = ListedImage(part["index"]) if isinstance(part.get("index"), int) else None
        yield Piece("image", part[key] if key else mark)
        note_unused(part, name, ("type", "index", key))
        return
    if kind in _CALL_TYPES and "name" in part:
        yield from (Piece("call", call, weight) for call, _ in read_calls(part, name))
        return
    if kind in _CALL_TYPES:
        key = first_filled(part, ("value", "content", "tool_call", *_CALL_KEYS, "function")) or "value"
    if kind in _CALL_TYPES or key in _CALL_KEYS:
        for call, own_weight in read_calls(part.get(key), f"{name}.{key}"):
            yield Piece("call", call, weight if own_weight is None else own_weight)
    elif kind == "redacted_thinking":
        remark("have redacted reasoning, which is left out")
        return
    elif kind not in _TEXT_TYPES and kind not in _REASONING_TYPES:
        raise RowError(f"field '{name}' is a part of type '{kind}'. Only text and images can be trained; remove it.")
    elif key in _MEDIA_KEYS:
        raise media_error(f"{name}.{key}", _media_type(part[key]))
    elif key in _RESULT_KEYS:
        yield read_result(part[key], f"{name}.{key}")
    elif key == "json":
        yield Piece("text", read_text_or_json(part[key], f"{name}.json"), weight)
    elif key == "reasoningContent":
        reasoning = part[key].get("reasoningText") if isinstance(part[key], Mapping) else None
        for piece in _read_part(reasoning, f"{name}.reasoningContent.reasoningText"):
            yield Piece("reasoning", piece.value, weight)
    elif "cachePoint" in part and not first_filled(part, _TEXT_KEYS):
        key = None  # It is an instruction to Bedrock's cache.
    elif part and "type" not in part and part.keys().isdisjoint(_TEXT_KEYS):
        raise RowError(
            f"field '{name}' is a part with '{next(iter(part))}'. Only text and images can be trained; remove it."
        )
    else:
        key = first_present(part, _TEXT_KEYS) or "text"
        is_reasoning = kind in _REASONING_TYPES or part.get("thought") is True
        yield Piece("reasoning" if is_reasoning else "text", read_text(part.get(key), f"{name}.{key}"), weight)
    note_unused(part, name, ("type", "thought", key, *WEIGHT_KEYS), is_answer=True)


def _is_image(key: str, value: object) -> bool:
    return key in _IMAGE_TYPES or _media_type(value).startswith("image/")


def _media_type(value: object) -> str:
    """Return the type, such as "image/png", that one of Gemini's parts gives for its data."""
    return str(value.get("mimeType") or value.get("mime_type") or "") if isinstance(value, Mapping) else ""


def read_result(result: object, name: str) -> Piece:
    """Read a tool's result that is given as a part, or as an item of OpenAI's Responses API."""
    if not isinstance(result, Mapping) or (key := first_present(result, _OUTPUT_KEYS)) is None:
        raise RowError(f"field '{name}' is a tool's result without 'content'. Add what the tool returned.")
    message = {"role": "tool"}
    if result.get("name"):
        message["name"] = result["name"]
    if id_key := first_filled(result, ("tool_use_id", "toolUseId", "tool_call_id", "call_id", "id")):
        message["tool_call_id"] = result[id_key]
    note_unused(result, name, ("type", "name", key, id_key))
    return Piece("result", message | {"content": read_tool_output(result[key], f"{name}.{key}")})


def read_tool_output(content: object, name: str) -> str:
    """Read what a tool returned. A list is JSON unless it consists of parts."""
    if not (isinstance(content, list) and content and all(map(is_part, content))):
        return read_text_or_json(content, name)
    return read_text_parts(content, name, "is a tool's result, and holds more than text")


def read_text_parts(content: object, name: str, problem: str = "holds more than text") -> str:
    """Read content that may hold only text, and join its parts. `problem` is what the error says of the field."""
    pieces = read_content(content, name)
    if any(piece.kind != "text" for piece in pieces):
        raise RowError(f"field '{name}' {problem}. Remove the other parts.")
    return "".join(piece.value for piece in pieces)
