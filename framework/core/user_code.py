"""Hashes the user's own definitions behind a component, so that a run notices when one has been edited.

A function counts by its source, and a class by its methods and attributes. Comments, docstrings, layout, and
all else in the file do not count, and `used_code.py` finds the helpers and constants that a definition uses.
"""

import ast
import functools
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType

from torch import nn

from framework.core.private.torch_names import forward_hooks

SCHEME = 2
"""The version of this way of hashing. A run's identity records it, since hashes of two ways cannot be compared."""

_LIBRARIES = {"framework", "torch", "transformers", "peft", *sys.stdlib_module_names} - {"__main__"}
INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# These members evaluate, report, save or spread a run, which may all change when it resumes.
_EVALUATING = "evaluate", "evaluation_step", "eval_outputs", "build_metric"
_NOT_SHAPING = {
    *(*_EVALUATING, "evaluate_baseline", "get_metrics", "report"),
    *("export", "save", "save_checkpoint", "rebuild_config", "to_parallel"),
}
_PLAIN_VALUES = bool, int, float, str


def describe_code(*components: object) -> dict[str, str]:
    """Return a hash for each of the user's definitions in these classes, functions, methods or objects, by its name."""
    texts: dict[str, set[str]] = {}
    for component in components:
        for name, text in _texts_of(component):
            texts.setdefault(name, set()).add(text)
    return {name: hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:16] for name, found in texts.items()}


def describe_model_code(model: nn.Module) -> dict[str, str]:
    """Do the same for a model's modules and forward hooks, except for those of installed packages."""
    parts: list[object] = []
    for module in model.modules():
        parts += [type(module), module.forward, *forward_hooks(module)]
    return describe_code(*(part for part in parts if not is_installed(definition_of(part))))


def describe_evaluation_code(*components: object) -> dict[str, str]:
    """Do the same for the objects' methods that evaluate, which `describe_code` leaves out."""
    return describe_code(*(getattr(type(component), name, None) for component in components for name in _EVALUATING))


def describe_helpers(*components: object) -> dict[str, str]:
    """Do the same for the user's global functions that the components call, however indirectly."""
    waiting = [function for component in components for function in functions_of(definition_of(component))]
    helpers: set[FunctionType] = set()
    while waiting:
        function = waiting.pop()
        for name in names_in(function.__code__):
            value = function.__globals__.get(name)
            if isinstance(value, FunctionType) and not is_installed(value) and value not in helpers:
                helpers.add(value)
                waiting.append(value)
    return describe_code(*helpers)


def functions_of(definition: type | FunctionType) -> list[FunctionType]:
    """Return the user's function itself, or the methods and properties that the user has written in a class."""
    if not isinstance(definition, type):
        return [definition] if _is_users(definition) else []
    members = [
        _function_of(member) for base in filter(_is_users, definition.__mro__) for member in base.__dict__.values()
    ]
    unwrapped = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [function for function in unwrapped if isinstance(function, FunctionType)]


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that some code names, with those of the functions inside it."""
    for part in codes_in(code):
        yield from part.co_names


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def is_users(component: object) -> bool:
    """Return whether a class, function, method or object is defined outside Espalier and the libraries below it."""
    return _is_users(definition_of(component))


def _texts_of(component: object) -> Iterator[tuple[str, str]]:
    """Yield the qualified name and the text of each definition."""
    if isinstance(component, functools.partial):
        numbers = [one for one in (*component.args, *component.keywords.values()) if isinstance(one, int | float)]
        yield from ((name, f"{text} {numbers}") for name, text in _texts_of(component.func))
        return
    definition = definition_of(component)
    if isinstance(definition, type):
        for base in filter(_is_users, definition.__mro__):
            yield from _members_of(base)
    elif _is_users(definition):
        yield definition.__qualname__, _source_of(definition)
        if inspect.ismethod(component):  # It may call any other method of its object.
            yield from _texts_of(component.__self__)


def _members_of(cls: type) -> Iterator[tuple[str, str]]:
    with suppress(OSError, SyntaxError, TypeError):  # A class from a notebook or a prompt has no source.
        for statement in ast.iter_child_nodes(ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]):
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                yield cls.__qualname__, ast.unparse(statement)
    for name, member in vars(cls).items():
        member = _function_of(member)
        if isinstance(member, FunctionType) and name not in _NOT_SHAPING:
            yield from _texts_of(member)
        elif _is_plain(member) and not name.startswith("__"):
            yield cls.__qualname__, f"{name} = {member!r}"


def _function_of(member: object) -> object:
    """Return the function behind a static or class method or a property, or else the member itself."""
    for attribute in ("__func__", "fget", "func"):
        with suppress(Exception):  # pydantic's placeholders raise errors of their own for any attribute.
            member = getattr(member, attribute, member)
    return member


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN_VALUES)


def definition_of(component: object) -> type | FunctionType:
    """Return the function or class that holds a component's code."""
    while isinstance(component, functools.partial) or inspect.ismethod(component):
        component = component.func if isinstance(component, functools.partial) else component.__func__
    if callable(component) and "__wrapped__" in getattr(component, "__dict__", ()):
        component = inspect.unwrap(component)
    return component if isinstance(component, type | FunctionType) else type(component)


def _is_users(definition: type | FunctionType) -> bool:
    return (definition.__module__ or "").split(".")[0] not in _LIBRARIES


def is_installed(definition: type | FunctionType) -> bool:
    """Return whether a definition belongs to Python or to an installed package."""
    path = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    return not _is_users(definition) or path.startswith(INSTALLED) or "site-packages" in path


def _source_of(function: FunctionType) -> str:
    """Return a function's source in one spelling, without decorators and docstring."""
    code = function.__code__
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except (OSError, SyntaxError):  # It was typed at a prompt, or made by `exec`.
        return repr([code.co_code, code.co_names, *filter(_is_plain, code.co_consts)])
    texts = []
    for node in nodes:
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            texts.append(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(one.lineno for one in (node, *node.decorator_list))
            if node.name == code.co_name and first_line == code.co_firstlineno:
                body = node.body if ast.get_docstring(node) is None else node.body[1:]
                texts += map(ast.unparse, (node.args, *body))
    return "\n".join(texts)
