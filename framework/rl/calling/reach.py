"""Finds what a function of the user's may use, from the names in its code and in that of the helpers which it names."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType

from framework.core.user_code import INSTALLED, is_users, names_in


@dataclass
class Reach:
    """What some code may use.

    Attributes:
        names: The globals and attributes that it names, and the true names and packages of the modules and functions.
        values: The objects that those names stand for, where that is known without running it, by their `id`.
    """

    names: set[str] = field(default_factory=set)
    values: dict[int, object] = field(default_factory=dict)


def reach_of(*components: object) -> Reach:
    """Return the reach of functions, methods or callable objects. Installed packages that they call are not read."""
    reach = Reach()
    functions: list[FunctionType] = []
    holders: list[object] = []

    def visit(value: object, is_root: bool = False) -> None:
        if id(value) in reach.values:
            return
        reach.values[id(value)] = value
        if isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                visit(part, is_root)
        elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
            visit(value.__func__, is_root)
            visit(getattr(value, "__self__", None), is_root)
        elif isinstance(value, ModuleType):
            reach.names.add(value.__name__.partition(".")[0])
            if not (getattr(value, "__file__", None) or INSTALLED[0]).startswith(INSTALLED):
                holders.append(value)
        elif inspect.isroutine(value) or isinstance(value, type):
            reach.names |= {getattr(value, "__name__", ""), (getattr(value, "__module__", "") or "").partition(".")[0]}
            if isinstance(value, FunctionType):
                visit(getattr(value, "__wrapped__", None), is_root)
                if is_users(value) and (is_root or not value.__code__.co_filename.startswith(INSTALLED)):
                    functions.append(value)
            elif isinstance(value, type) and is_users(value):
                holders.append(value)
                visit(inspect.getattr_static(value, "__init__"))
        else:
            reach.names.add(type(value).__module__.partition(".")[0])
            if is_users(type(value)):
                holders.append(value)
                visit(inspect.getattr_static(value, "__call__", None), is_root)

    for component in components:
        visit(component, is_root=True)
    named: set[str] = set()
    while functions:
        while functions:
            function = functions.pop()
            names = set(names_in(function.__code__))
            named |= names
            for name in names & function.__globals__.keys():
                visit(function.__globals__[name])
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    visit(cell.cell_contents)
        for holder in holders:
            for name in named:
                visit(inspect.getattr_static(holder, name, None))
    reach.names |= named
    return reach
