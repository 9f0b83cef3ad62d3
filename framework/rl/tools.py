"""The registry of the functions that a model may call, and the answering of its calls."""

import inspect
import json
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import pydantic

from framework.core import ConfigError, Registry, first_line
from framework.core.user_calls import name_of
from framework.rl.calling.caller import Caller
from framework.rl.calling.faults import EnvironmentFault, Fault, is_fault
from framework.rl.calling.outcomes import Outcome, failure
from framework.rl.calling.result_json import JsonValues

TOOLS = Registry("TOOLS")
KEY = "train.rollout.tools"
_MEDIA = "image", "image_url", "audio", "video"
Description = dict[str, Any]
"""What a chat template is told of a tool: `{"type": "function", "function": {"name": ..., ...}}`."""


class Result(NamedTuple):
    """The text that the model is given, and whether it reports a mistake of the model's."""

    text: str
    is_error: bool = False


class Tool:
    """The signature of a function that the model may call. A call's arguments must fit its types.

    Attributes:
        description: What the chat template is told of it, from its annotations and its docstring.
    """

    def __init__(self, name: str, function: Callable[..., object], key: str = KEY) -> None:
        from transformers.utils import get_json_schema

        def checked(**arguments: object) -> dict[str, object]:
            return arguments

        is_object = not inspect.isroutine(function) and not isinstance(function, partial)
        described = type(function).__call__.__get__(function) if is_object else function
        try:
            self.description: Description = get_json_schema(described)
            signature = inspect.signature(described)
            hints = typing.get_type_hints(described, include_extras=True)
            checked.__dict__["__signature__"] = signature
            checked.__annotations__ = {name: hint for name, hint in hints.items() if name in signature.parameters}
            self._checked = pydantic.validate_call(checked)
        except Exception as error:  # Each library has exceptions of its own for what it cannot describe.
            raise ConfigError(
                f"{key}: '{name}' cannot be described to the model ({first_line(error)}). Annotate every "
                "parameter, and describe each under 'Args:' in the docstring."
            ) from None
        self.description["function"]["name"] = name

    async def call(
        self, caller: Caller, source: str, function: Callable[..., object], arguments: Mapping[str, object]
    ) -> Result:
        """Answer a call with `function`, which has this signature and which messages call `source`.

        Raises:
            Fault: The function has failed, and the model is not to blame.
        """
        try:
            checked = self._checked(**arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()]
            return Result(f"Error: {'; '.join(problems)}", True)
        return typing.cast(Result, await answer(caller, source, function, partial(function, **checked), arguments))


class Toolbox:
    """The tools that a config names.

    Attributes:
        functions: The user's functions by name.
        tools: Their signatures.
        descriptions: What the chat template is told of each.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.functions = {name: TOOLS.require(name, key=KEY) for name in names}
        for name, function in self.functions.items():
            if isinstance(function, type):
                raise ConfigError(
                    f"{KEY}: '{name}' is the class {name_of(function)}. Register it in ENVIRONMENTS, and name it in "
                    "train.rollout.environment, which makes its methods tools."
                )
        self.tools = {name: Tool(name, function) for name, function in self.functions.items()}
        self.descriptions = [tool.description for tool in self.tools.values()]


async def answer(
    caller: Caller,
    source: str,
    function: Callable[..., object],
    job: Callable[[], object],
    arguments: Mapping[str, object],
    may_end: bool = False,
) -> Result | None:
    """Return what the model is shown of `job`, which calls `function` with its `arguments`.

    With `may_end`, a result of None stays None.

    Raises:
        Fault: The function has failed, and the model is not to blame.
    """
    result = await caller(source, function, lambda: _written_down(job(), may_end))
    if not isinstance(result, BaseException):
        caller.outcomes.append(Outcome(source))
        return result
    if is_fault(result, arguments, getattr(function, "__self__", function)):
        raise Fault(source, result)
    try:
        text = f"Error: {type(result).__name__}: {result}"
    except ValueError:  # It quotes an integer of more digits than Python will write.
        return Result(f"Error: {type(result).__name__}", True)
    caller.outcomes.append(failure(source, result, arguments))
    return Result(text, True)


def _written_down(result: object, may_end: bool) -> Result | Awaitable[object] | None:
    """Return a result as text. This is a part of the call, since a later one may change the object."""

    async def when_ready(awaitable: Awaitable[object]) -> object:
        written = _written_down(await awaitable, may_end)
        return await written if inspect.isawaitable(written) else written

    if isinstance(result, AsyncIterator):
        result = JsonValues().of_stream(result)
    if inspect.isawaitable(result):
        return when_ready(result)
    return None if result is None and may_end else _as_text(result)


def _is_content_parts(result: object) -> TypeGuard[list[Mapping[str, Any]]]:
    """Return whether this is a list of a message's parts, as a tool for TRL may return, and not one of records."""

    def is_part(part: object) -> bool:
        if not isinstance(part, Mapping):
            return False
        kind = part.get("type")
        if kind == "text":
            return part.keys() == {"type", "text"} and isinstance(part["text"], str)
        return kind in _MEDIA and part.keys() <= {"type", kind}

    return isinstance(result, list) and bool(result) and all(map(is_part, result))


def _as_text(result: object) -> Result:
    if isinstance(result, str):
        return Result(result)
    if _is_content_parts(result):
        if other := next((part["type"] for part in result if part["type"] != "text"), None):
            raise EnvironmentFault(f"its result has a part of the type '{other}', and only text can be shown.")
        return Result("".join(part["text"] for part in result))
    try:
        values = JsonValues().of(result)
    except RecursionError:
        raise EnvironmentFault("its result contains itself, or is nested too deeply to be written down.") from None
    try:
        return Result(json.dumps(values, ensure_ascii=False))
    except ValueError:
        return Result("Error: the result has a number that is too long to write down", True)
