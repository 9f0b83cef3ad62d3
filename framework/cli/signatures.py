"""Stand-ins for the built-in components, read from their source, since importing them means waiting for torch.

A stand-in has its component's bases, constructor signature and plain class attributes, and does nothing.
"""

import ast
import inspect
import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from framework.core.config import checker, schema
from framework.core.registry import Registry

_PACKAGES = "hooks", "losses", "metrics", "models", "objectives", "optim", "parallel", "trainers"
_NAMES = "HOOKS", "LOSSES", "LR_SCHEDULERS", "METRICS", "MODELS", "OPTIMIZERS", "PARALLEL", "TRAINERS"
_UNKNOWN = object()
# All that annotations, defaults and attributes may use. What needs more is left to the real check.
_KNOWN = {
    "__builtins__": {kind.__name__: kind for kind in (bool, dict, float, int, list, str, tuple)},
    **{name: value for module in (checker, schema) for name, value in vars(module).items() if name[:1].isupper()},
    **{"Annotated": Annotated, "Literal": Literal, "Tensor": type("Tensor", (), {}), "pydantic": pydantic},
}


class _Reader:
    """A file is parsed when one of its classes is first needed."""

    def __init__(self, files: Iterable[Path]) -> None:
        texts = [file.read_text(encoding="utf-8") for file in sorted(files)]
        self.homes = {name: text for text in texts for name in re.findall(r"\nclass (\w+)", text)}
        self.nodes: dict[str, ast.ClassDef] = {}
        self.names: dict[str, Any] = dict(_KNOWN)
        self.classes: dict[str, type] = {}

    def classes_beside(self, words: str) -> list[ast.ClassDef]:
        """Those of every file that has these `words`."""
        return [self.node(name) for name, text in self.homes.items() if words in text]

    def node(self, name: str) -> ast.ClassDef:
        for node in [] if name in self.nodes else ast.parse(self.homes[name]).body:
            if isinstance(node, ast.ClassDef):
                self.nodes[node.name] = node
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.BinOp):  # An alias.
                self.names.setdefault(ast.unparse(node.targets[0]), self.value(node.value))
        return self.nodes[name]

    def value(self, node: ast.expr | None) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in self.homes:
            fields = {word.arg: self.value(word.value) for word in node.keywords if word.arg}
            return type("Instance", (self.stand_in(ast.unparse(node.func)),), fields)
        try:
            return eval(compile(ast.Expression(node), "", "eval"), self.names) if node else _UNKNOWN
        except (AttributeError, NameError, TypeError):
            return _UNKNOWN

    def stand_in(self, name: str) -> type:
        if name not in self.classes:
            node, members = self.node(name), {}
            for item in node.body:
                if isinstance(item, ast.FunctionDef) and item.name == "__init__":
                    members[item.name] = self._constructor(item.args)
                elif isinstance(item, ast.Assign | ast.AnnAssign) and (value := self.value(item.value)) is not _UNKNOWN:
                    members[ast.unparse(item.target if isinstance(item, ast.AnnAssign) else item.targets[0])] = value
            bases = [self.stand_in(base) for base in map(ast.unparse, node.bases) if base in self.homes]
            self.classes[name] = type(name, tuple(bases), members)
        return self.classes[name]

    def _constructor(self, arguments: ast.arguments) -> Any:
        def constructor() -> None: ...

        given = [*arguments.args, *arguments.kwonlyargs]
        defaults = [
            *[None] * (len(arguments.args) - len(arguments.defaults)),
            *arguments.defaults,
            *arguments.kw_defaults,
        ]
        parameters = [
            inspect.Parameter(
                argument.arg,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if default is None else self.value(default),
                annotation=Any if (annotation := self.value(argument.annotation)) is _UNKNOWN else annotation,
            )
            for argument, default in zip(given, defaults, strict=True)
        ]
        rest = [inspect.Parameter(arguments.kwarg.arg, inspect.Parameter.VAR_KEYWORD)] if arguments.kwarg else []
        vars(constructor)["__signature__"] = inspect.Signature(parameters + rest)
        return constructor


def stand_in_registries() -> dict[str, Registry]:
    package, torch = Path(__file__).parents[1], find_spec("torch")
    assert torch is not None
    assert torch.origin is not None
    optim = Path(torch.origin).parent / "optim"
    ours = _Reader(file for room in _PACKAGES for file in (package / room).rglob("*.py"))
    theirs = _Reader(file for file in optim.glob("*.py") if file.stem not in ("optimizer", "swa_utils"))
    registries = {name: Registry(name) for name in _NAMES}
    for node in ours.classes_beside(".register_module("):
        for call in (decorator for decorator in node.decorator_list if isinstance(decorator, ast.Call)):
            if registry := registries.get(ast.unparse(call.func).removesuffix(".register_module")):
                named = {word.arg: ours.value(word.value) for word in call.keywords}
                registry.register_module(module_name=named.get("module_name"), module_cls=ours.stand_in(node.name))
    for name in theirs.homes.keys() - schema.SCHEDULERS_THAT_NEED_CODE:
        ancestors = {
            ast.unparse(base)
            for kind in theirs.stand_in(name).__mro__[:-1]
            for base in theirs.node(kind.__name__).bases
        }
        for registry_name, base in (("OPTIMIZERS", "Optimizer"), ("LR_SCHEDULERS", "LRScheduler")):
            if base in ancestors and not name.startswith("_"):
                registries[registry_name].register_module(module_cls=theirs.stand_in(name))
    return registries
