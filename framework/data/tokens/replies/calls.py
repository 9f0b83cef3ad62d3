"""Reads tool calls in the syntax that a chat template shows when it writes some."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from framework.data.tokens.replies import probe
from framework.data.tokens.replies.markup import TAG, exactly_from_start, loosely, with_optional_end
from framework.data.tokens.replies.values import Cursor, declared_types, typed

Tools = Sequence[Mapping[str, Any]]
UNKNOWN_FORM = "it does not have the form that the prompt describes"
_NAME = r"[\w.-]++"
_VARIABLES = {probe.NAME: f"(?P<name>{_NAME})", probe.CALL_ID: r"[\w.:-]++"}
_COUNTER = re.compile(r"(?<=\\s\*\+)\d+")
_ARGUMENT_KEYS = "arguments", "parameters", "args"
_BARE_CALL = re.compile(rf"""\s*+(?:```\w*+|{TAG.pattern})?[\s\[]*+\{{\s*+["']name["']\s*+:\s*+["']({_NAME})["']""")
_QUOTES = "`'\""


class Function(NamedTuple):
    """One call as it was written.

    Attributes:
        bare: The arguments whose text does not show their type, so that "7" may be a number or a string.
    """

    name: object
    arguments: object
    bare: frozenset[str] = frozenset()


class CallReader(Protocol):
    """Reads the calls in the part of a reply that is not reasoning."""

    @property
    def mark(self) -> re.Pattern[str] | None:
        """What shows that a call begins."""

    @property
    def markup(self) -> str:
        """A text with all the tokens that calls are written with."""

    def read(self, text: str) -> tuple[str, list[Function]]:
        """Return the text beside the calls, and the calls. Raise `ValueError` if one cannot be read."""


@dataclass(frozen=True)
class CallSyntax:
    """A `CallReader` for calls that are written as `head body (link body)* tail`.

    Attributes:
        head: The markup before the first body. It has the group `name`, unless the body holds the name.
        link: The same between two bodies, or None if a second call begins anew.
        tail: The markup after the last body.
        body: Reads a body, given the name if that has been found.
        stray: The tags that occur only inside a call or at its end.
    """

    mark: re.Pattern[str]
    markup: str
    head: re.Pattern[str]
    link: re.Pattern[str] | None
    tail: re.Pattern[str]
    body: Callable[[Cursor, str | None], Function]
    stray: re.Pattern[str]
    quote: str = ""

    def read(self, text: str) -> tuple[str, list[Function]]:
        """Return the text beside the calls, and the calls. Raise `ValueError` if one cannot be read."""
        texts = []
        functions = []
        cursor = Cursor(text, quote=self.quote)
        while mark := _unquoted(self.mark, text, cursor.position):
            texts.append(text[cursor.position : mark.start()])
            cursor.position = mark.start()
            found: re.Match[str] | None = cursor.expect(self.head, "the start of a call, with the tool's name")
            while found:
                functions.append(self.body(cursor, found.groupdict().get("name")))
                found = cursor.take(self.link) if self.link else None
            cursor.expect(self.tail, "the end of the call")
        texts.append(text[cursor.position :])
        beside = "\n".join(filter(None, map(str.strip, texts))) if functions else text
        if stray := _unquoted(self.stray, beside, 0):
            raise ValueError(f"{stray[0]} stands outside a call")
        return beside, functions


def _unquoted(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str] | None:
    """Return the first match that is not merely mentioned, directly after an opening quotation mark or backtick."""
    for found in pattern.finditer(text, start):
        before = text[max(start, found.start() - 2) : found.start()]
        if not (before and before[-1] in _QUOTES and before[:-1] in ("", " ", "\n", "(")):
            return found
    return None


def syntax_of(one: str, two: str) -> CallSyntax | None:
    """Derive the syntax from how a template writes the probe's call once, and twice. Return None if it is unknown."""
    with suppress(ValueError):
        start, end, body, quote = _find_body(one)
        head = one[:start].strip()
        tail = one[end:].strip()
        second = two[end:]
        between = second[: _find_body(second)[0]] if probe.TEXT_KEY in second else ""
        tags = [tag for tag in TAG.findall(head + " " + tail) if probe.NAME not in tag]
        opening = TAG.findall(head)[:1]
        stray = "|".join(re.escape(tag) for tag in tags if tag not in opening) or "(?!)"
        return CallSyntax(
            mark=re.compile(_mark(head)),
            markup=one,
            head=_pattern(head),
            link=_pattern(between) if between.strip() else None,
            tail=re.compile(with_optional_end(tail)),
            body=body,
            stray=re.compile(stray),
            quote=quote,
        )
    return None


def _pattern(markup: str) -> re.Pattern[str]:
    """Compile markup in which the name, the id and the number of the call may be any."""
    pattern = _COUNTER.sub(r"\\d++", loosely(markup, _VARIABLES))
    first, group, rest = pattern.partition(_VARIABLES[probe.NAME])
    return re.compile(first + group + rest.replace(_VARIABLES[probe.NAME], _NAME))


def _mark(head: str) -> str:
    """Return a pattern for the least by which the start of a call is known."""
    tag = TAG.search(head)
    if head.startswith(probe.NAME) and tag:
        return rf"(?<![\w.-])[\w.-]*+{re.escape(tag[0])}"
    if head:
        return exactly_from_start(head[: tag.end() if tag else None].partition(probe.NAME)[0])
    # Llama's calls are bare JSON, and so may an answer be.
    keys = "|".join(_ARGUMENT_KEYS)
    return rf'\{{\s*+(?:"type"\s*+:\s*+"function"\s*+,\s*+)?"name"\s*+:\s*+"{_NAME}"\s*+,\s*+"(?:{keys})"'


def _find_body(text: str) -> tuple[int, int, Callable[[Cursor, str | None], Function], str]:
    """Return where the call's body starts and ends, its reader, and any quote of its own. Else raise `ValueError`."""
    key = text.index(probe.TEXT_KEY)
    quote = re.search(rf"({TAG.pattern}){probe.TEXT_VALUE}\1", text)
    for opener in re.finditer(r"[\[{(]", text[:key]):
        for read in (Cursor.json, Cursor.literal):
            cursor = Cursor(text, opener.start(), quote[1] if quote else "")
            with suppress(ValueError):
                value = read(cursor)
                if value == probe.FUNCTION["arguments"]:
                    return opener.start(), cursor.position, _Arguments(read), quote[1] if quote else ""
                if isinstance(value, dict) and (whole := _WholeCall.like(value)):
                    return opener.start(), cursor.position, whole, ""
    return *_TaggedArguments.like(text), ""


@dataclass(frozen=True)
class _Arguments:
    """A body that is an object of the arguments."""

    read: Callable[[Cursor], object]

    def __call__(self, cursor: Cursor, name: str | None) -> Function:
        return Function(name, self.read(cursor))


@dataclass(frozen=True)
class _WholeCall:
    """A body that is a JSON object with the name and the arguments."""

    name_key: str
    arguments_key: str
    other_keys: frozenset[str]

    @classmethod
    def like(cls, call: Mapping[str, object]) -> "_WholeCall | None":
        names = [key for key, value in call.items() if value == probe.NAME]
        arguments = [key for key, value in call.items() if value == probe.FUNCTION["arguments"]]
        return cls(names[0], arguments[0], frozenset({*call, "type", "id"})) if names and arguments else None

    def __call__(self, cursor: Cursor, name: str | None) -> Function:
        call = cursor.json()
        if not isinstance(call, dict):
            raise ValueError(f"it should be an object with '{self.name_key}' and '{self.arguments_key}'")
        key = next((key for key in (self.arguments_key, *_ARGUMENT_KEYS) if key in call), None)
        if key is None and call.keys() - self.other_keys:
            raise ValueError(f"its arguments should be in '{self.arguments_key}'")
        arguments = {} if key is None or call[key] is None else call[key]
        return Function(call.get(self.name_key), Cursor(arguments).json() if isinstance(arguments, str) else arguments)


@dataclass(frozen=True)
class _TaggedArguments:
    """A body in which tags stand around each argument's name and value.

    Attributes:
        opener: The markup before a value, with the group `key`, and `is_text` if it says whether that is a string.
        closer: The tag after a value.
        padding: The whitespace on each side of a value, which is no part of it.
    """

    opener: re.Pattern[str]
    closer: str
    padding: tuple[str, str]

    @classmethod
    def like(cls, text: str) -> "tuple[int, int, _TaggedArguments]":
        start = text.rindex("<", 0, text.index(probe.TEXT_KEY))
        opener, _, rest = text[start:].partition(probe.TEXT_VALUE)
        closer = re.match(rf"(\s*)({TAG.pattern})", rest)
        if closer is None:
            raise ValueError("no tag ends a value")
        end = text.index(closer[2], text.index(str(probe.NUMBER_VALUE))) + len(closer[2])
        variables = {probe.TEXT_KEY: r'(?P<key>[^<>"\n]++)', "true": "(?P<is_text>true|false)"}
        padding = opener[len(opener.rstrip()) :], closer[1]
        return start, end, cls(re.compile(loosely(opener, variables)), closer[2], padding)

    def __call__(self, cursor: Cursor, name: str | None) -> Function:
        arguments: dict[str, object] = {}
        bare = set()
        while found := cursor.take(self.opener):
            key = found["key"].strip()
            value = cursor.until(self.closer).removeprefix(self.padding[0]).removesuffix(self.padding[1])
            is_text = found.groupdict().get("is_text")
            arguments[key] = typed(value, set()) if is_text == "false" else value
            if is_text is None:
                bare.add(key)
        return Function(name, arguments, frozenset(bare))


def read_calls(reader: CallReader, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
    """Return the text beside the calls, and the calls as templates take them. Raise `ValueError` for a broken one."""
    try:
        beside, functions = reader.read(text)
        calls = [_as_call(function, tools) for function in functions]
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None
    # Small models often write a call's JSON without its markup, which would otherwise pass for an answer.
    if not calls and (bare := _BARE_CALL.match(text)) and _tool_called(bare[1], tools):
        raise ValueError(UNKNOWN_FORM)
    return beside, calls


def _tool_called(name: str, tools: Tools) -> Mapping[str, Any]:
    described = (tool.get("function", tool) for tool in tools)
    return next((tool for tool in described if tool.get("name") == name), {})


def _as_call(function: Function, tools: Tools) -> dict[str, Any]:
    """Return the call in the form that templates take, with the types that its tool declares, or raise `ValueError`."""
    if not (isinstance(function.name, str) and function.name):
        raise ValueError("it does not name a tool")
    if not isinstance(function.arguments, dict):
        raise ValueError("its arguments should be an object")
    tool = _tool_called(function.name, tools)
    properties = (tool.get("parameters") or {}).get("properties") or {}
    arguments = dict(function.arguments)
    for key, value in arguments.items():
        types = declared_types(properties.get(key))
        if isinstance(value, str) and (key in function.bare or (types and "string" not in types)):
            arguments[key] = typed(value, types)
    call = {"name": function.name, "arguments": arguments}
    try:
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("it holds a number that is not finite, or half of a surrogate pair") from None
    return {"type": "function", "function": call}
