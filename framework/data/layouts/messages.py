"""Reads chat messages in any peer's or provider's form into the form that chat templates take."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from framework.core import suggest
from framework.data.layouts.accounting import note_unused, remark
from framework.data.layouts.content import Piece, read_content, read_result, read_tool_output
from framework.data.layouts.rules import present_rules
from framework.data.layouts.tools import read_calls
from framework.data.layouts.values import (
    MEDIA_KEYS,
    WEIGHT_KEYS,
    RowError,
    as_list,
    first_filled,
    first_present,
    kind_of,
    media_error,
    read_cell,
    read_text,
    read_weight,
)

Message = dict[str, Any]
"""A chat message as transformers takes it, with a "role", a "content" that is text, and optional keys.

An assistant's message may have a "weight" for its loss. If its parts differ in weight, it has "piece_weights" instead:
`(kind, characters, weight)` for each part of its reasoning, then of its content, and then for each call.

A message that came with image parts has `IMAGE_MARK` in their places, and "images": for each of its marks the image, or
None if the row lists that elsewhere. `with_images` moves them to the dialogue.
"""

IMAGE_MARK = "<image>"
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("tool", "function", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_KINDS = "reasoning", "text", "call"
_PLAIN_KEYS = {"role", "content"}
_LABEL_KEYS = "name", "tool_call_id"
_DETAIL_KEYS = "train_detail", "training_detail"
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


@dataclass
class _Turn:
    """A message as its pieces, which can still be joined with those of the next.

    Attributes:
        labels: Its "name" and "tool_call_id", if it has them.
    """

    role: str
    pieces: list[Piece]
    labels: dict[str, object] = field(default_factory=dict)


def read_messages(value: object, name: str, role: str | None = None) -> list[Message]:
    """Return the messages in the field `name` in the form that chat templates take, or raise `RowError`.

    `value` is a list of messages, a single message or, if `role` is given, plain text that this role says. Assistant
    messages that follow one another become one turn, in which each keeps its own weight.
    """
    if role is None:
        value = read_cell(value)
    if _is_plain_chat(value):  # Most rows are in their final form already.
        return [{"role": item["role"], "content": item["content"]} for item in value]
    if isinstance(value, Mapping):
        turns = list(_read_item(value, name))
    elif isinstance(value, list) and value:
        turns = [turn for index, item in enumerate(value) for turn in _read_item(item, f"{name}[{index}]")]
    elif role is None:
        raise RowError(f"field '{name}' is {kind_of(value)}. It should be a list of messages.")
    else:
        return [{"role": role, "content": read_text(value, name)}]
    messages = [_message(turn) for turn in _joined(turns)]
    if present_rules().is_strict:
        _sort_results(messages)
    _check_order_of_results(messages)
    return messages


def says_the_same(first: Message, second: Message) -> bool:
    """Return whether two messages differ in nothing but their weights and the ids of their calls."""

    def said(message: Message) -> tuple[object, ...]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message["role"], message["content"], message.get("reasoning"), calls

    return said(first) == said(second)


def _sort_results(messages: list[Message]) -> None:
    """Put the results of a turn's calls in the order of those calls, since most templates write no ids."""
    for index, message in enumerate(messages):
        ids = [str(call.get("id")) for call in message.get("tool_calls", ())]
        following = slice(index + 1, index + 1 + len(ids))
        results = {str(result.get("tool_call_id")): result for result in messages[following]}
        if len(results) == len(ids) > 1 and results.keys() == set(ids) - {"None"}:
            messages[following] = [results[call_id] for call_id in ids]


def _check_order_of_results(messages: Sequence[Message]) -> None:
    waiting: list[object] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [call.get("id") for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            expected = waiting.pop(0)
            found = message.get("tool_call_id")
            if None not in (expected, found) and expected != found:
                remark(
                    "have a tool's result whose id is not that of the call in its place, and most templates omit ids"
                )


def is_message(value: object) -> bool:
    """Return whether `value` is meant as a message, rather than being an object of the user's own."""
    if not isinstance(value, Mapping):
        return False
    role = value.get("role") or value.get("from")
    if isinstance(role, str) and _role_of(role):
        return True
    # One whose role is misspelt or missing must be reported, and not trained as JSON.
    return value.keys() >= {"from", "value"} or ("content" in value and ("role" in value or len(value) == 1))


def is_answer(value: object) -> bool:
    """Return whether `value` is a message of the assistant's, in any spelling."""
    return isinstance(value, Mapping) and _role_of(str(value.get("role") or value.get("from"))) == "assistant"


def continued(start: Message, rest: Message) -> Message:
    """Return one turn in which `rest` goes on from `start`, and only `rest` is trained."""
    pieces = [piece._replace(weight=0.0) for piece in pieces_of(start)] + pieces_of(rest)
    return _message(_Turn("assistant", pieces))


def with_pieces(answer: Message, pieces: Sequence[Piece]) -> Message:
    """Return an assistant's message in which these pieces replace those that `pieces_of` gives."""
    labels = {key: answer[key] for key in _LABEL_KEYS if key in answer}
    return _message(_Turn("assistant", list(_spaced(pieces)), labels))


def _is_plain_chat(value: object) -> TypeGuard[list[Message]]:
    if type(value) is not list or not value:
        return False
    previous = None
    for item in value:
        if type(item) is not dict or item.keys() != _PLAIN_KEYS or type(item["content"]) is not str:
            return False
        if item["role"] not in ("system", "user", "assistant") or item["role"] == previous:
            return False
        previous = item["role"]
    return True


def _role_of(spelling: str) -> str | None:
    return _ROLES.get(spelling.strip().lower().replace("-", "_"))


def _read_item(item: object, name: str) -> Iterator[_Turn]:
    if not isinstance(item, Mapping):
        raise RowError(f"field '{name}' is {kind_of(item)}. It should be an object with 'role' and 'content'.")
    if role_key := first_filled(item, ("role", "from")):
        yield from _read_message(item, name, role_key)
    elif item.get("parts") and present_rules().reads_native_forms:  # Gemini takes one without a role for the user's.
        yield from _read_message({**item, "role": "user"}, name, "role")
    elif item.get("type") == "function_call":  # This and the next two are items of OpenAI's Responses API.
        yield _Turn("assistant", [Piece("call", *call) for call in read_calls(item, name)])
    elif item.get("type") == "reasoning":
        key = first_filled(item, ("content", "summary"))
        note_unused(item, name, ("type", key))
        pieces = read_content(item[key], f"{name}.{key}") if key else []
        yield _Turn("assistant", [piece._replace(kind="reasoning") for piece in pieces])
    elif item.get("type") == "function_call_output":
        yield _result_turn(read_result(item, name))
    elif (question := first_filled(item, ("human", "user"))) and (
        answer := first_filled(item, ("assistant", "gpt", "bot"))
    ):
        # ms-swift's ShareGPT form holds a question and its answer in one item.
        note_unused(item, name, (question, answer), is_answer=True)
        yield _Turn("user", read_content(item[question], f"{name}.{question}"))
        yield _Turn("assistant", read_content(item[answer], f"{name}.{answer}"))
    else:
        raise RowError(f"field '{name}' has no 'role'. Give it one, such as 'user' or 'assistant'.")


def _read_message(item: Mapping[str, Any], name: str, role_key: str) -> Iterator[_Turn]:
    spelling = read_text(item[role_key], f"{name}.{role_key}")
    role = _role_of(spelling)
    if role is None:
        raise RowError(f"field '{name}.{role_key}' is the unknown role '{spelling}'. {suggest(spelling, _ROLES)}")
    takes_images = role in ("system", "user")  # Ollama lists a message's images beside its text.
    media_key = first_filled(item, sorted(MEDIA_KEYS.intersection(item), key=lambda key: key == "images"))
    if media_key == "image" and takes_images:
        raise RowError(f"field '{name}.image' is not read. Call it 'images', or move it to the row.")
    if media_key and not (media_key == "images" and takes_images):
        raise media_error(f"{name}.{media_key}")
    content_key = first_present(item, ("content", "value", "parts", "refusal")) or "content"
    content = item.get(content_key)
    content_name = f"{name}.{content_key}"
    labels = {key: item[key] for key in _LABEL_KEYS if item.get(key)}
    used = [role_key, content_key, "images", *labels, *WEIGHT_KEYS]
    if item.get("type") == "message":
        used.append("type")
    weight = read_weight(item, name)

    if role in ("assistant", "tool_call"):
        if role == "tool_call":
            pieces = _read_call_message(content, content_name)
        else:
            pieces = _read_answer(item, name, content_key, used)
        pieces = [piece._replace(weight=weight) if piece.weight is None else piece for piece in _spaced(pieces)]
        if any(piece.kind == "result" for piece in pieces):
            raise RowError(
                f"field '{content_name}' holds a tool's result. Move that to a message with the role 'tool'."
            )
        yield _Turn("assistant", pieces or [Piece("text", "", weight)], labels if role == "assistant" else {})
    elif role == "tool" and content_key != "parts" and not _holds_results(content):
        yield _Turn(role, [Piece("text", read_tool_output(content, content_name))], labels)
    else:
        pieces = read_content(content, content_name)
        if media_key:
            pieces = _with_listed_images(pieces, as_list(item[media_key]), name)
        yield from _split_at_results(_Turn(role, pieces, labels), content_name)
    if weight and role not in ("assistant", "tool_call"):
        remark("ask to train a message that is not the assistant's, which is never trained")
    note_unused(item, name, used, is_answer=role in ("assistant", "tool_call"))


def _with_listed_images(pieces: list[Piece], images: Sequence[object], name: str) -> list[Piece]:
    """Put the images that a message lists before its text."""
    if IMAGE_MARK in _text_of(pieces, "text"):
        raise RowError(
            f"field '{name}' has both 'images' and {IMAGE_MARK}. Move the list to the row, or remove the marks."
        )
    return [Piece("image", image) for image in images] + pieces


def _spaced(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Yield the pieces with a line break between texts that a call stands between, since templates join those."""
    text = ""
    follows_call = False
    for piece in pieces:
        if piece.kind == "text" and piece.value:
            if text and follows_call:
                remark("have text after a call in one message, which is trained before the call")
                if not (text[-1].isspace() or piece.value[0].isspace()):
                    piece = piece._replace(value="\n" + piece.value)
            text = piece.value
            follows_call = False
        follows_call = follows_call or piece.kind == "call"
        yield piece


def _holds_results(content: object) -> bool:
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and ("toolResult" in part or part.get("type") == "tool_result") for part in content
    )


def _read_call_message(content: object, name: str) -> list[Piece]:
    """Read a message with the role `tool_call`. LLaMA-Factory lets reasoning and tags stand around its JSON."""
    pieces = []
    if isinstance(content, str):
        if thought := _THOUGHT_BEFORE_CALL.match(content):
            pieces = [Piece("text", thought[0])]
            content = content[thought.end() :]
        if content.lstrip().startswith("<tool_call>"):
            content = [call.strip().removesuffix("</tool_call>") for call in content.split("<tool_call>")[1:]]
    return pieces + [Piece("call", *call) for call in read_calls(content, name)]


def _read_answer(item: Mapping[str, Any], name: str, content_key: str, used: list[str]) -> list[Piece]:
    """Read an assistant's reasoning, content and calls, and add the keys that held them to `used`."""
    calls_key = first_filled(item, ("tool_calls", "function_call"))
    pieces = []
    if item.get(content_key) is not None or not calls_key:
        pieces = read_content(item.get(content_key), f"{name}.{content_key}")
    if detail_key := first_filled(item, _DETAIL_KEYS):
        pieces = _cut_by_offsets(pieces, item[detail_key], f"{name}.{detail_key}")
        used.append(detail_key)
    if reasoning_key := first_filled(item, REASONING_KEYS):
        reasoning = [
            piece._replace(kind="reasoning") for piece in read_content(item[reasoning_key], f"{name}.{reasoning_key}")
        ]
        if _text_of(reasoning, "reasoning") != _text_of(pieces, "reasoning"):
            pieces = reasoning + pieces
        used += [key for key in REASONING_KEYS if item.get(key) == item[reasoning_key]]
    if calls_key:
        pieces += [Piece("call", *call) for call in read_calls(item[calls_key], f"{name}.{calls_key}")]
        used.append(calls_key)
    return pieces


def _cut_by_offsets(pieces: list[Piece], details: object, name: str) -> list[Piece]:
    """Apply axolotl's spans of characters, whose ends are inclusive. What no span covers is not trained."""
    text = _text_of(pieces, "text")
    weights = [0.0] * len(text)
    for index, detail in enumerate(as_list(details)):
        span = detail if isinstance(detail, Mapping) else {}
        begin = span.get("begin_offset")
        end = span.get("end_offset")
        weight = read_weight(span, f"{name}[{index}]")
        if not (isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= end <= len(text)) or weight is None:
            raise RowError(
                f"field '{name}[{index}]' should have 'train', and a 'begin_offset' and an 'end_offset' within the "
                f"{len(text)} characters of the content."
            )
        weights[begin : end + 1] = [weight] * len(weights[begin : end + 1])
    runs = itertools.groupby(zip(text, weights, strict=True), lambda pair: pair[1])
    cut = [Piece("text", "".join(character for character, _ in run), weight) for weight, run in runs]
    return [piece for piece in pieces if piece.kind != "text"] + cut


def _split_at_results(turn: _Turn, name: str) -> Iterator[_Turn]:
    """Give each tool's result a turn of its own. Anthropic, Gemini and Bedrock put them into the user's message."""
    if any(piece.kind in ("call", "reasoning") for piece in turn.pieces):
        raise RowError(
            f"field '{name}' holds a call or reasoning, which only an assistant's message may. Move it there."
        )
    if not turn.pieces:
        yield turn
    for is_result, pieces in itertools.groupby(turn.pieces, lambda piece: piece.kind == "result"):
        if is_result:
            yield from map(_result_turn, pieces)
        else:
            yield _Turn(turn.role, list(pieces), turn.labels)


def _result_turn(result: Piece) -> _Turn:
    labels = {key: value for key, value in result.value.items() if key not in _PLAIN_KEYS}
    return _Turn("tool", [Piece("text", result.value["content"])], labels)


def _joined(turns: Sequence[_Turn]) -> list[_Turn]:
    joined: list[_Turn] = []
    for turn in turns:
        if not joined or not joined[-1].role == turn.role == "assistant":
            joined.append(turn)
            continue
        previous = joined[-1]
        before = _text_of(previous.pieces, "text")
        after = _text_of(turn.pieces, "text")
        # Templates write a turn's text before its calls, so text that follows a call needs a turn of its own.
        if after and any(piece.kind == "call" for piece in previous.pieces):
            joined.append(turn)
            continue
        if before and after:
            remark("have assistant messages that follow one another, which are trained as one turn")
            # Messages with weights are pieces of one text. Others are whole sentences, which must not run together.
            has_weights = any(piece.weight is not None for piece in previous.pieces + turn.pieces)
            if not (has_weights or before[-1].isspace() or after[0].isspace()):
                previous.pieces.append(Piece("text", "\n"))
        previous.pieces += turn.pieces
    return joined


def _text_of(pieces: Sequence[Piece], kind: str) -> str:
    return "".join([piece.value for piece in pieces if piece.kind == kind])


def _message(turn: _Turn) -> Message:
    message: Message = {"role": turn.role, **turn.labels}
    if calls := [piece.value for piece in turn.pieces if piece.kind == "call"]:
        message["tool_calls"] = calls
    message["content"] = _text_of(turn.pieces, "text")
    if any(piece.kind == "image" for piece in turn.pieces):
        message |= _with_marks(turn)
    if reasoning := _text_of(turn.pieces, "reasoning"):
        # Templates disagree on the key, so the reasoning goes under all of them.
        message.update(dict.fromkeys(REASONING_KEYS, reasoning))
    if turn.role == "assistant" and any(piece.weight not in (None, 1) for piece in turn.pieces):
        message |= _weights(turn.pieces)
    return message


def _with_marks(turn: _Turn) -> Message:
    if turn.role == "assistant":
        raise RowError("an assistant's message has an image, and a model writes only text. Move it to a question.")
    content = ""
    images: list[object] = []
    for piece in turn.pieces:
        content += IMAGE_MARK if piece.kind == "image" else piece.value
        images += [piece.value] if piece.kind == "image" else [None] * (content.count(IMAGE_MARK) - len(images))
    return {"content": content, "images": images}


def _weights(pieces: Sequence[Piece]) -> Message:
    weighted = [piece._replace(weight=1.0) if piece.weight is None else piece for piece in pieces]
    visible = [piece for piece in weighted if piece.kind == "call" or piece.value.strip()] or weighted
    if len({piece.weight for piece in visible}) == 1:
        return {} if visible[0].weight == 1 else {"weight": visible[0].weight}
    ordered = sorted(weighted, key=lambda piece: _KINDS.index(piece.kind))
    return {"piece_weights": [(kind, 0 if kind == "call" else len(value), weight) for kind, value, weight in ordered]}


def pieces_of(message: Message) -> list[Piece]:
    """Return the reasoning, the text and the calls of an assistant's message, cut where their weights change."""
    calls = list(message.get("tool_calls", ()))
    rest = {"reasoning": message.get("reasoning", ""), "text": message["content"]}
    sizes = [(kind, len(text)) for kind, text in rest.items()] + [("call", 0)] * len(calls)
    uniform: list[tuple[Any, int, float]] = [(kind, size, message.get("weight", 1.0)) for kind, size in sizes]
    pieces = []
    for kind, size, weight in message.get("piece_weights") or uniform:
        if kind == "call":
            pieces.append(Piece(kind, calls.pop(0), weight))
        else:
            pieces.append(Piece(kind, rest[kind][:size], weight))
            rest[kind] = rest[kind][size:]
    return pieces
