"""The registry of the functions that a model may call, and the answering of its calls."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pydantic

from framework.core import ConfigError, Registry, first_line
from framework.core.user_calls import call_all

TOOLS = Registry("TOOLS")
KEY = "train.rollout.tools"


class Toolbox:
    """The tools of a run. A call can only choose one of them, and its arguments must fit that function's types.

    Attributes:
        descriptions: What the chat template is told of each, from its annotations and its docstring.
    """

    def __init__(self, names: Sequence[str], timeout: float) -> None:
        from transformers.utils import get_json_schema

        self.functions = {name: TOOLS.require(name, key=KEY) for name in names}
        self.timeout = timeout
        self.descriptions = []
        self._checked = {}
        for name, function in self.functions.items():
            try:
                description = get_json_schema(function)
                self._checked[name] = pydantic.validate_call(function)
            except Exception as error:  # Each library has exceptions of its own for what it cannot describe.
                raise ConfigError(
                    f"{KEY}: '{name}' cannot be described to the model ({first_line(error)}). Annotate every "
                    "parameter, and describe each under 'Args:' in the docstring."
                ) from None
            description["function"]["name"] = name
            self.descriptions.append(description)

    def __call__(self, calls: Sequence[Mapping[str, Any]]) -> list[tuple[str, bool]]:
        """Return the text for each call, which has a `name` and `arguments`, and whether that reports an error."""
        return list(map(_as_text, call_all([partial(self._call, call) for call in calls], self.timeout)))

    def _call(self, call: Mapping[str, Any]) -> object:
        if call["name"] not in self._checked:
            raise LookupError(f"there is no tool '{call['name']}'. The tools are: {', '.join(self.functions)}")
        if not isinstance(call["arguments"], Mapping):
            raise TypeError("the arguments should be an object")
        return self._checked[call["name"]](**call["arguments"])


def _as_text(result: object) -> tuple[str, bool]:
    if isinstance(result, pydantic.ValidationError):
        problems = [f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in result.errors()]
        return f"Error: {'; '.join(problems)}", True
    if isinstance(result, BaseException):
        return f"Error: {type(result).__name__}: {result}", True
    try:
        return (result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)), False
    except (TypeError, ValueError):
        return str(result), False
