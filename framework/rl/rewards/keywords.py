"""Finds out which keyword arguments a reward function or an environment's `reset` reads."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

Function = Callable[..., object]


class Reading(NamedTuple):
    """The keywords that a function reads by name, and whether it may read any other."""

    names: frozenset[str]
    takes_all: bool


def keywords_read(function: Function) -> Reading:
    """Return what the function names in its signature, or looks up in its `**kwargs`."""
    options = function.keywords.keys() if isinstance(function, partial) else set()
    names: set[str] = set()
    takes_all = False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keys, takes_all = _keys_taken(function, name)
            names |= keys
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.add(name)
    return Reading(frozenset(names - options), takes_all)


def _keys_taken(function: Function, mapping: str) -> Reading:
    """Read in the function's source what it takes from its argument `**mapping`."""
    while isinstance(function, partial):
        function = function.func
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)
        tree = ast.parse(textwrap.dedent(source))
    except (OSError, SyntaxError, TypeError):  # It was typed at a prompt, or is a lambda inside a longer statement.
        return Reading(frozenset(), takes_all=True)
    nodes = list(ast.walk(tree))
    keys = [key for node in nodes if (key := _key_looked_up(node, mapping)) is not None]
    uses = sum(isinstance(node, ast.Name) and node.id == mapping for node in nodes)
    return Reading(frozenset(keys), takes_all=uses > len(keys))


def _key_looked_up(node: ast.AST, mapping: str) -> str | None:
    """Return the key, if the node is `mapping["key"]`, `mapping.get("key")` or `"key" in mapping`."""
    match node:
        case (
            ast.Subscript(ast.Name(name), ast.Constant(str(key)))
            | ast.Call(ast.Attribute(ast.Name(name), "get" | "pop"), [ast.Constant(str(key)), *_])
            | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [ast.Name(name)])
        ) if name == mapping:
            return key
    return None
