"""Reads tool descriptions and tool calls, in any provider's form, into OpenAI's, which chat templates expect."""

from collections.abc import Iterator, Mapping
from typing import Any

from framework.data.layouts.accounting import note_unused, remark
from framework.data.layouts.rules import present_rules
from framework.data.layouts.schemas import as_json_schema
from framework.data.layouts.values import (
    WEIGHT_KEYS,
    RowError,
    as_list,
    first_filled,
    is_filled,
    read_cell,
    read_json,
    read_text_or_json,
    read_weight,
)

Call = dict[str, Any]
"""`{"type": "function", "function": {"name": ..., "arguments": ...}}`, with an "id" if the row gives one."""

_ARGUMENT_KEYS = "arguments", "args", "input", "parameters", "params"
_ID_KEYS = "call_id", "id", "toolUseId", "tool_call_id"
_SCHEMA_KEYS = "input_schema", "inputSchema", "parametersJsonSchema"
_DESCRIBED = "parameters", "response"  # The keys of a function that hold a schema.
_CALL_KEYS = frozenset(("type", "function", "name", *_ID_KEYS, *WEIGHT_KEYS))


def read_tools(value: object, name: str) -> list[Any] | None:
    """Read a list of tool descriptions. Return None if there are none."""
    tools = read_json(read_cell(value), name) if value else None
    if not tools:
        return None
    if isinstance(tools, list | Mapping):
        tools = [read_json(tool, f"{name}[{index}]") for index, tool in enumerate(as_list(tools))]
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError(f"field '{name}' should be a list of tool descriptions, each an object.")
    return [described for tool in tools for described in _descriptions(tool)]


def _descriptions(tool: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if key := first_filled(tool, ("functionDeclarations", "function_declarations", "toolSpec")):  # Gemini, Bedrock
        for function in as_list(tool[key]):
            yield {"type": "function", "function": _function(function)}
    elif "function" in tool:
        yield {**tool, "function": _function(tool["function"])}
    elif tool.get("type") in (None, "function", "custom"):
        yield {"type": "function", "function": _function({key: tool[key] for key in tool if key != "type"})}
    else:
        yield tool  # A provider's own tool, such as its web search.


def _function(function: object) -> object:
    if not isinstance(function, Mapping):
        return function
    is_converted = present_rules().reads_native_forms
    if schema_key := first_filled(
        function, (*_SCHEMA_KEYS, "parameters_json_schema") if is_converted else _SCHEMA_KEYS
    ):
        function = {"parameters" if key == schema_key else key: value for key, value in function.items()}
        if isinstance(function["parameters"], Mapping) and list(function["parameters"]) == ["json"]:
            function["parameters"] = function["parameters"]["json"]
    properties = _properties(function)
    if properties is not None and None in properties.values():  # A table has padded it with the other tools'.
        declared = {key: value for key, value in properties.items() if value is not None}
        function = {**function, "parameters": {**function["parameters"], "properties": declared}}
    if is_converted:
        function = {key: as_json_schema(value) if key in _DESCRIBED else value for key, value in function.items()}
    return function


def _properties(function: Mapping[str, Any]) -> Mapping[str, Any] | None:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    return properties if isinstance(properties, Mapping) else None


def read_calls(value: object, name: str) -> list[tuple[Call, float | None]]:
    """Read one call or a list of them, perhaps as JSON text. Return each with its own weight, if it has one."""
    value = read_json(read_cell(value), name)
    if not isinstance(value, list):
        return [_read_call(value, name)]
    return [_read_call(read_json(call, name), f"{name}[{index}]") for index, call in enumerate(value)]


def _read_call(call: object, name: str) -> tuple[Call, float | None]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RowError(f"field '{name}' should hold tool calls, each with a 'name' and 'arguments'.")
    key = first_filled(function, _ARGUMENT_KEYS) or next((key for key in _ARGUMENT_KEYS if key in function), None)
    if key is None or not is_filled(function[key]):
        _refuse_hidden_arguments(call, function, name)
    if key is None:
        remark("have a call with no 'arguments', which is trained as a call without any")
    arguments = read_json(function[key], f"{name}.{key}") if key and is_filled(function[key]) else {}
    read_text_or_json([arguments], f"{name}.{key}")  # This refuses what a template could not write as JSON.
    if function is call:
        note_unused(call, name, _CALL_KEYS | {key}, is_answer=True)
    else:
        note_unused(call, name, _CALL_KEYS - {"name"}, is_answer=True)
        note_unused(function, f"{name}.function", ("name", key))
    read = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if id_key := first_filled(call, _ID_KEYS):
        read = {"id": call[id_key], **read}
    return read, read_weight(call, name)


def _refuse_hidden_arguments(call: Mapping[str, Any], function: Mapping[str, Any], name: str) -> None:
    """Raise `RowError` if a call without arguments has an unknown key, which may be meant as them."""
    for key, value in (*call.items(), *function.items()):
        if key not in _CALL_KEYS and key not in ("index", "status") and is_filled(value):
            raise RowError(
                f"field '{name}' is a call that has '{key}' and no arguments under its name. Put them in an object "
                "called 'arguments', beside 'name'."
            )


def without_padding(message: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
    """Return the message without the null arguments that a table has added to its calls, which no tool declares."""
    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": [_declared_only(call, tools) for call in message["tool_calls"]]}


def _declared_only(call: Call, tools: list[Any]) -> Call:
    function = call["function"]
    if not isinstance(function["arguments"], Mapping) or None not in function["arguments"].values():
        return call
    for tool in tools:
        described = tool.get("function")
        is_called = isinstance(described, Mapping) and described.get("name") == function["name"]
        if is_called and (declared := _properties(described)) is not None:
            kept = {key: value for key, value in function["arguments"].items() if value is not None or key in declared}
            return {**call, "function": {**function, "arguments": kept}}
    return call
