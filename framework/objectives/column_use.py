"""Finds out which columns of a row the reward functions and the environments read."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from framework.data import ColumnUse
from framework.rl.rewards.base import ENVIRONMENTS, GIVEN_ARGUMENTS

Function = Callable[..., object]


class _Reading(NamedTuple):
    """The keywords that a function reads by name, and whether it may read any other."""

    names: frozenset[str]
    takes_all: bool


def column_use(rewards: Iterable[Function], resets: Mapping[str | None, Function]) -> ColumnUse:
    """Return what these functions read. `resets` are by their environment's name, which is None for a single one."""
    of_rewards = list(map(_reading, rewards))
    of_resets = list(map(_reading, resets.values()))
    return ColumnUse(
        by_rewards=_names(of_rewards),
        by_reset=_names(of_resets),
        rewards_take_all=any(one.takes_all for one in of_rewards),
        reset_takes_all=any(one.takes_all for one in of_resets),
        has_environment=bool(resets),
        environments=tuple(name for name in resets if name is not None),
    )


def _names(readings: Iterable[_Reading]) -> tuple[str, ...]:
    return tuple(sorted({name for one in readings for name in one.names}.difference(GIVEN_ARGUMENTS, [ENVIRONMENTS])))


def _reading(function: Function) -> _Reading:
    options = function.keywords.keys() if isinstance(function, partial) else set()
    names: set[str] = set()
    takes_all = False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            keys, takes_all = _keys_taken(function, name)
            names |= keys
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            names.add(name)
    return _Reading(frozenset(names - options), takes_all)


def _keys_taken(function: Function, mapping: str) -> _Reading:
    """Read in the function's source what it takes from its argument `**mapping`."""
    while isinstance(function, partial):
        function = function.func
    try:
        source = inspect.getsource(function if inspect.isroutine(function) else type(function).__call__)
        tree = ast.parse(textwrap.dedent(source))
    except (OSError, SyntaxError, TypeError):  # It was typed at a prompt, or is a lambda inside a longer statement.
        return _Reading(frozenset(), takes_all=True)
    nodes = list(ast.walk(tree))
    keys = [key for node in nodes if (key := _key_looked_up(node, mapping)) is not None]
    uses = sum(isinstance(node, ast.Name) and node.id == mapping for node in nodes)
    return _Reading(frozenset(keys), takes_all=uses > len(keys))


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
