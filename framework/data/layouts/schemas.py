"""Turns a tool's parameters, as Gemini, xLAM and others write them, into the JSON Schema that chat templates read."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_TYPES = {
    **dict.fromkeys(("string", "str"), "string"),
    **dict.fromkeys(("integer", "int"), "integer"),
    **dict.fromkeys(("number", "float"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
    **dict.fromkeys(("array", "list", "tuple", "set"), "array"),
    **dict.fromkeys(("object", "dict"), "object"),
    **dict.fromkeys(("null", "none"), "null"),
}
# The keywords that hold a schema or a list of them, and those that hold schemas by name. All others hold data.
_NESTING = frozenset(("items", "prefixItems", "additionalProperties", "anyOf", "any_of", "oneOf", "allOf", "not"))
_NAMING = frozenset(("properties", "$defs", "defs", "definitions"))
# What xLAM writes after a type, as in "int, optional, default=5".
_QUALIFIER = re.compile(r",\s*(?:optional|default\b\s*=?(?P<default>.*))", re.IGNORECASE)
_MAX_TYPE_CHARACTERS = 200


def as_json_schema(parameters: object) -> object:
    """Return a tool's parameters as JSON Schema. What is that already comes back equal, with its keys in order."""
    if isinstance(parameters, Mapping) and parameters and all(map(_describes_argument, parameters.values())):
        return _from_arguments(parameters)
    return _with_json_types(parameters)


def _describes_argument(value: object) -> bool:
    return isinstance(value, Mapping) and any(isinstance(value.get(key), str) for key in ("type", "description"))


def _from_arguments(arguments: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Build the schema of xLAM's parameters, which are the arguments by name, each with a type of Python's."""
    properties = {}
    required = []
    for name, argument in arguments.items():
        described = dict(argument)
        written = str(described.get("type", ""))[:_MAX_TYPE_CHARACTERS]
        qualifiers = list(_QUALIFIER.finditer(written))
        if qualifiers:
            described["type"] = written[: qualifiers[0].start()]
            if default := (qualifiers[-1]["default"] or "").strip():
                described.setdefault("default", _literal(default))
        is_required = not (qualifiers or "default" in described or written.startswith("Optional["))
        if isinstance(described.get("required"), bool):
            is_required = described.pop("required")
        properties[name] = _with_json_types(described)
        required += [name] * is_required
    return {"type": "object", "properties": properties, "required": required}


def _literal(text: str) -> object:
    with suppress(SyntaxError, TypeError, ValueError):
        if isinstance(value := ast.literal_eval(text), str | int | float | None):
            return value
    return text


def _with_json_types(schema: object) -> object:
    if isinstance(schema, list):
        return list(map(_with_json_types, schema))
    if not isinstance(schema, Mapping):
        return schema
    converted: dict[str, object] = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            typed = _read_type(value)
            converted |= {name: typed[name] for name in typed if name == "type" or name not in schema}
        elif key == "type" and isinstance(value, list):
            converted[key] = [_TYPES.get(str(one).lower(), one) for one in value]
        elif key in _NAMING and isinstance(value, Mapping):
            converted[key] = {name: _with_json_types(inner) for name, inner in value.items()}
        else:
            converted[key] = _with_json_types(value) if key in _NESTING else value
    return converted


def _read_type(written: str) -> dict[str, object]:
    """Return the keywords that stand for a type such as `STRING` or `List[int]`. One that JSON lacks stays as it is."""
    if written.lower() in _TYPES:
        return {"type": _TYPES[written.lower()]}
    if written == "TYPE_UNSPECIFIED":
        return {}
    with suppress(SyntaxError, ValueError):
        if len(written) <= _MAX_TYPE_CHARACTERS:
            return _schema_of(ast.parse(written.strip(), mode="eval").body) or {"type": written}
    return {"type": written}


def _schema_of(annotation: ast.expr) -> dict[str, object] | None:
    if not isinstance(annotation, ast.Subscript):
        kind = _TYPES.get(ast.unparse(annotation).lower())
        return {"type": kind} if kind else None
    outer = ast.unparse(annotation.value).lower()
    inner = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
    members = [_schema_of(one) for one in inner if ast.unparse(one) != "..."]
    distinct = [member for index, member in enumerate(members) if member not in members[:index]]
    either: dict[str, object] | None = None
    if distinct and all(distinct):
        either = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
    if outer in ("union", "optional"):
        return either
    if _TYPES.get(outer) == "array" and either:
        return {"type": "array", "items": either}
    return {"type": _TYPES[outer]} if outer in _TYPES else None
