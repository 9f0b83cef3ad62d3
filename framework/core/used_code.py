"""Follows the user's reward functions, tools and environments to the user's other code that they use."""

import ast
import dis
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType

from framework.core.user_code import codes_in, definition_of, describe_code, functions_of, is_installed, names_in


def describe_used_code(*components: object) -> dict[str, str]:
    """Return a hash for each function, class and constant in capitals that the components use, however indirectly.

    A constant counts by the statements that assign it, so its value may change while the program runs. Installed
    packages are not followed.
    """
    definitions = _used_definitions(components)
    functions = {function for definition in definitions for function in functions_of(definition)}
    statements: dict[str, set[str]] = {}
    for function in functions:
        for name, statement in _constants_of(function):
            statements.setdefault(name, set()).add(statement)
    constants = {name: hashlib.sha256(repr(sorted(one)).encode()).hexdigest()[:16] for name, one in statements.items()}
    return constants | describe_code(*definitions, *functions)


def mentions(component: object, text: str) -> bool:
    """Return whether the code behind a component, or the user's code that it uses, has this string literal."""
    definitions = {definition_of(component), *_used_definitions([component])}
    functions = [function for definition in definitions for function in functions_of(definition)]
    return any(text in code.co_consts for function in functions for code in codes_in(function.__code__))


def _used_definitions(components: Iterable[object]) -> set[type | FunctionType]:
    waiting = list(components)
    found: set[type | FunctionType] = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, partial):
            waiting += [*value.args, *value.keywords.values()]
        if isinstance(value, MethodType):
            waiting.append(value.__self__)
        definition = definition_of(value)
        if definition not in found and not is_installed(definition):
            found.add(definition)
            waiting += [used for function in functions_of(definition) for used in _values_in(function)]
    return found


def _global_names(function: FunctionType) -> set[str]:
    instructions = (one for code in codes_in(function.__code__) for one in dis.get_instructions(code))
    return {one.argval for one in instructions if one.opname == "LOAD_GLOBAL"}


def _values_in(function: FunctionType) -> Iterator[object]:
    """Yield what a function names: globals, defaults, enclosed functions, and the members of modules and tables."""
    values = [function.__globals__.get(name) for name in _global_names(function)]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values += [cell.cell_contents] * isinstance(cell.cell_contents, FunctionType)
    for value in values:
        if isinstance(value, ModuleType):
            yield from (vars(value).get(name) for name in names_in(function.__code__))
        elif isinstance(value, dict | list | tuple):
            yield from filter(callable, value.values() if isinstance(value, dict) else value)
        else:
            yield value


def _constants_of(function: FunctionType) -> Iterator[tuple[str, str]]:
    """Yield the name of each global in capitals that a function reads, with each statement that assigns it."""
    names = set(filter(str.isupper, _global_names(function)))
    with suppress(OSError, SyntaxError):  # It was typed at a prompt, or made by `exec`.
        for statement in ast.parse("".join(inspect.findsource(function.__code__)[0])).body if names else ():
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                assigned = {
                    node.id
                    for node in ast.walk(statement)
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
                }
                yield from ((name, ast.unparse(statement)) for name in names & assigned)
