"""Calls functions as a module is imported, so that the simulator imports nothing that the command would not."""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType

_before = defaultdict(list)
_after = defaultdict(list)


def before_import(name: str, function: Callable[[], None]) -> None:
    """Call `function` just before the module `name` runs."""
    if name in sys.modules:
        raise RuntimeError(f"{name} has been imported already.")
    _before[name].append(function)


def after_import(name: str, function: Callable[[ModuleType], None]) -> None:
    """Call `function` with the module `name` once that has run, or now if it has."""
    if name in sys.modules:
        function(sys.modules[name])
    else:
        _after[name].append(function)


class _Loader:
    def __init__(self, loader):
        self._loader = loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        for function in _before.pop(module.__name__, []):
            function()
        self._loader.exec_module(module)
        for function in _after.pop(module.__name__, []):
            function(module)


class _Finder:
    def __init__(self):
        self._searching = set()

    def find_spec(self, name, path=None, target=None):
        if name in self._searching or (name not in _before and name not in _after):
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None:
            spec.loader = _Loader(spec.loader)
        return spec


sys.meta_path.insert(0, _Finder())
