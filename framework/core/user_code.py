"""Hashes the user's own code behind a component, so that a run notices when that has been edited.

It follows a class or function to the helpers and constants that it names. Comments, docstrings, layout, the file's
name and the file's other definitions do not count. A constant counts by the statement that sets it, not by its value.
"""

import ast
import functools
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = {"framework", "torch", "transformers", "peft", *sys.stdlib_module_names} - {"__main__"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# These members evaluate, report, save or spread a run, which may all change when it resumes.
_NOT_SHAPING = {
    *("evaluate", "evaluate_baseline", "evaluation_step", "eval_outputs", "build_metric", "metric_names", "report"),
    *("export", "save", "save_checkpoint", "write_model", "rebuild_config", "to_parallel"),
}
_PLAIN_VALUES = bool, int, float, str, tuple


def describe_code(*components: Any) -> dict[str, str]:
    """Return a hash for each definition of the user's that these classes, functions, methods or objects consist of."""
    walk = _Walk()
    for component in components:
        walk.add(component, package=_package_of(component))
    return {name: hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:16] for name, texts in walk.found.items()}


def describe_model_code(model: Any) -> dict[str, str]:
    """Do the same for a model's modules and forward hooks, except for those of installed packages."""
    parts: list[Any] = []
    for module in model.modules():
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        parts += [type(module), vars(module).get("forward"), *hooks]
    return describe_code(*(part for part in parts if _is_users(_definition_of(part), None)))


def _definition_of(component: Any) -> Any:
    """Return the function or class that holds a component's code."""
    while isinstance(component, functools.partial) or inspect.ismethod(component):
        component = component.func if isinstance(component, functools.partial) else component.__func__
    if isinstance(component, type):
        return component
    unwrapped = inspect.unwrap(component) if "__wrapped__" in getattr(component, "__dict__", ()) else component
    return unwrapped if isinstance(unwrapped, FunctionType | ModuleType) else type(component)


def _package_of(component: Any) -> str:
    definition = _definition_of(component)
    return (definition.__name__ if isinstance(definition, ModuleType) else definition.__module__ or "").split(".")[0]


def _is_users(definition: Any, package: str | None) -> bool:
    """Return whether it is no library's. Of installed packages, only the component's own `package` counts."""
    module = definition if isinstance(definition, ModuleType) else sys.modules.get(definition.__module__)
    own_package, path = _package_of(definition), getattr(module, "__file__", None) or ""
    return own_package not in _LIBRARIES and (own_package == package or not _is_installed(path))


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or "site-packages" in path


class _Walk:
    """Collects in `found` the normalised text of each definition, by its qualified name."""

    def __init__(self) -> None:
        self.found: dict[str, set[str]] = {}
        self._seen: set[Any] = set()

    def add(self, component: Any, package: str) -> None:
        definition = _definition_of(component)
        if not _is_users(definition, package):
            return
        if isinstance(component, functools.partial):
            given = [
                value for value in (*component.args, *component.keywords.values()) if isinstance(value, int | float)
            ]
            self.found.setdefault(definition.__qualname__, set()).add(repr(given))
        if definition in self._seen:
            return
        self._seen.add(definition)
        if inspect.ismethod(component):  # It may call any other method of its object.
            self.add(component.__self__, package)
        if isinstance(definition, type):
            self._add_class(definition, package)
        elif isinstance(definition, FunctionType):
            self._add_function(definition, package)

    def _add_class(self, cls: type, package: str) -> None:
        for base in cls.__bases__:
            self.add(base, package)
        for name, member in vars(cls).items():
            for attribute in ("__func__", "fget", "func"):  # Static and class methods, and properties.
                member = getattr(member, attribute, member)
            if name not in _NOT_SHAPING and isinstance(member, FunctionType):
                self.add(member, package)
        if (tree := _parsed(cls)) is not None:
            namespace = vars(sys.modules[cls.__module__])
            self._add_names({cls.__name__}, namespace, package)  # Its attributes may be set after it.
            for statement in tree.body[0].body:
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    self._add_statement(cls.__qualname__, statement, namespace, package)

    def _add_function(self, function: FunctionType, package: str) -> None:
        tree = None if function.__name__ == "<lambda>" else _parsed(function)
        text = ast.unparse(tree) if tree is not None else repr(list(_instructions(function.__code__)))
        self.found.setdefault(function.__qualname__, set()).add(text)
        names = set(_names(function.__code__)) if tree is None else set(_names_in(tree))
        self._add_names(names, function.__globals__, package)
        for module, imported in _imports_in(tree, function.__globals__.get("__package__")):
            self._add_names(imported | _attributes(names), vars(module), package)
        for cell in function.__closure__ or ():
            try:
                if isinstance(cell.cell_contents, FunctionType):
                    self.add(cell.cell_contents, package)
            except ValueError:  # The variable has not been set yet.
                continue

    def _add_statement(self, name: str, statement: ast.stmt, namespace: dict[str, Any], package: str) -> None:
        if (text := ast.unparse(statement)) not in self.found.setdefault(name, set()):
            self.found[name].add(text)
            self._add_names(set(_names_in(statement)), namespace, package)

    def _add_names(self, names: set[str], namespace: dict[str, Any], package: str) -> None:
        for name in sorted(names & namespace.keys()):
            value = namespace[name]
            if isinstance(value, ModuleType):
                if _is_users(value, package) and (marker := (value, *sorted(names))) not in self._seen:
                    self._seen.add(marker)
                    self._add_names(_attributes(names), vars(value), package)
                continue
            self.add(value, package)
            statements = _assignments(sys.modules.get(namespace.get("__name__", ""))).get(name, [])
            for statement in statements:
                self._add_statement(name, statement, namespace, package)
            if not statements and isinstance(value, _PLAIN_VALUES) and not name.startswith("__"):
                self.found.setdefault(name, set()).add(repr(value))  # It was imported, or set in a notebook.


def _parsed(definition: Any) -> Any:
    """Return the syntax tree of a definition without its docstrings, or None if it has no source file."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
    except (OSError, SyntaxError, TypeError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            is_docstring = ast.get_docstring(node) is not None
            node.body = (node.body[1:] if is_docstring else node.body) or [ast.Pass()]
    return tree


def _assignments(module: ModuleType | None) -> dict[str, list[ast.stmt]]:
    """Return the statements outside functions and classes that set each global or its parts, and their `if`s."""
    tree = None if module is None else _parsed(module)
    found: dict[str, list[ast.stmt]] = {}
    waiting: list[tuple[ast.AST, list[ast.stmt]]] = [] if tree is None else [(tree, [])]
    while waiting:
        node, conditions = waiting.pop()
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name in (part.id for part in ast.walk(target) if isinstance(part, ast.Name)):
                    found.setdefault(name, []).extend([node, *conditions])
        elif not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            if isinstance(node, ast.If):
                conditions = [*conditions, ast.Expr(node.test)]
            waiting += [(child, conditions) for child in ast.iter_child_nodes(node)]
    return found


def _imports_in(tree: ast.AST | None, package: str | None) -> Iterator[tuple[ModuleType, set[str]]]:
    """Import the user's own modules that a function imports when it runs, and yield each with the names it takes."""
    for node in ast.walk(tree) if tree is not None else ():
        if isinstance(node, ast.ImportFrom):
            wanted = {"." * node.level + (node.module or ""): {alias.name for alias in node.names}}
        elif isinstance(node, ast.Import):
            wanted = {alias.name: set() for alias in node.names}
        else:
            continue
        for name, names in wanted.items():
            with suppress(Exception):  # The function will report that itself, if it ever gets there.
                top = importlib.util.resolve_name(name, package).split(".")[0]
                spec = None if top in _LIBRARIES else importlib.util.find_spec(top)
                if spec is not None and not _is_installed(spec.origin or ""):
                    yield importlib.import_module(name, package), names


def _attributes(names: set[str]) -> set[str]:
    """Return the attributes among `names`, each also as a name that may be looked up in a module."""
    return {form for name in names if name.startswith(".") for form in (name, name[1:])}


def _names_in(tree: ast.AST) -> Iterator[str]:
    """Yield the names and attributes that are read, but for those that are also set here, and so are local."""
    nodes = list(ast.walk(tree))
    local = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    yield from (node.id for node in nodes if isinstance(node, ast.Name) and node.id not in local)
    yield from (f".{node.attr}" for node in nodes if isinstance(node, ast.Attribute))


def _names(code: CodeType) -> Iterator[str]:
    for name in code.co_names:
        yield from (name, f".{name}")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _instructions(code: CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
