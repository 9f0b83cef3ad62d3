"""Gives each episode its own copy of an object whose methods are tools, so that none sees what another has done."""

import copy
import inspect
import pickle
import sqlite3
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType, ModuleType

from framework.core import ConfigError
from framework.rl.calling.reach import reach_of

_MOST_COPIED_BYTES = 2**20
_CONTAINERS = list, dict, set
ADVICE = (
    "Make its class an environment, of which each episode has an instance: give it a reset method, register it in "
    "ENVIRONMENTS, and name it in train.rollout.environment."
)


class _TooLarge(Exception):
    pass


class _Scale:
    """A file that stops a pickler once it has written more than is worth copying for each episode."""

    size = 0

    def write(self, data: bytes) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MOST_COPIED_BYTES:
            raise _TooLarge


class ToolOwners:
    """The objects behind those tools that are bound methods or callable objects.

    A copy has its own of each attribute that is small and can be copied. It shares the rest, such as a client with
    its connections, or an index. An object with the attribute `is_shared = True` is not copied.
    """

    def __init__(self, functions: Mapping[str, Callable[..., object]]) -> None:
        self.functions = functions
        self.owners = {name: owner for name, one in functions.items() if (owner := _owner_of(one)) is not None}
        self._copied = {
            id(owner): {name for name, value in _attributes(owner).items() if _is_worth_copying(value)}
            for owner in self.owners.values()
        }
        self._sizes = {name: self._shared_sizes(owner) for name, owner in self.owners.items()}

    def for_episode(self) -> dict[str, Callable[..., object]]:
        """Return the functions by name, bound to new copies. Tools of one object have one copy between them."""
        memo: dict[int, object] = {}
        for owner in self.owners.values():
            if id(owner) not in memo:
                own = memo[id(owner)] = object.__new__(type(owner))
                for name, value in _attributes(owner).items():
                    is_copied = name in self._copied[id(owner)]
                    object.__setattr__(own, name, copy.deepcopy(value, memo) if is_copied else value)
        return {
            name: _rebound(function, memo[id(self.owners[name])]) if name in self.owners else function
            for name, function in self.functions.items()
        }

    def changed(self) -> list[str]:
        """Return the tools whose copies have changed a database or a container that they share."""
        return [name for name, owner in self.owners.items() if self._shared_sizes(owner) != self._sizes[name]]

    def refuse_readers(self, rewards: Mapping[str, object]) -> None:
        """Raise if a reward function reads a tool's object, which no episode changes."""
        for reward, function in rewards.items() if self.owners else ():
            reach = reach_of(function)
            for name, owner in self.owners.items():
                if (
                    id(owner) in reach.values
                    and reach.names & self._copied[id(owner)] & reach_of(self.functions[name]).names
                ):
                    raise ConfigError(
                        f"train.rollout.tools: the reward function '{reward}' reads the object of the tool '{name}', "
                        f"which cannot hold the state of all episodes. {ADVICE} A reward function that names "
                        "'environments' gets the instances. If the object keeps no episode's state, set its "
                        "attribute is_shared = True."
                    )

    def _shared_sizes(self, owner: object) -> list[int]:
        shared = [value for name, value in _attributes(owner).items() if name not in self._copied[id(owner)]]
        changes = [value.total_changes for value in shared if isinstance(value, sqlite3.Connection)]
        return changes + [len(value) for value in shared if isinstance(value, _CONTAINERS)]


def _owner_of(function: Callable[..., object]) -> object | None:
    if isinstance(function, partial):
        return _owner_of(function.func)
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
    if owner is None or isinstance(owner, type | ModuleType) or getattr(owner, "is_shared", False):
        return None
    try:
        object.__new__(type(owner))
    except TypeError:  # It is a native object, or a wrapper such as that of `lru_cache`.
        return None
    return owner


def _rebound(function: Callable[..., object], owner: object) -> Callable[..., object]:
    if isinstance(function, partial):
        return partial(_rebound(function.func, owner), *function.args, **function.keywords)
    return MethodType(getattr(function, "__func__", type(owner).__call__), owner)


def _attributes(owner: object) -> dict[str, object]:
    """Return an object's attributes, and those of its class that are containers, in which it may keep state too."""
    members = {name: inspect.getattr_static(owner, name, None) for name in dir(type(owner))}
    slots = [name for name, one in members.items() if inspect.ismemberdescriptor(one) and hasattr(owner, name)]
    own = getattr(owner, "__dict__", None)
    of_class = {name: one for name, one in members.items() if isinstance(one, _CONTAINERS) and name[:1] != "_"}
    return {**({} if own is None else of_class | own), **{name: getattr(owner, name) for name in slots}}


def _is_worth_copying(value: object) -> bool:
    try:
        pickle.Pickler(_Scale(), pickle.HIGHEST_PROTOCOL).dump(value)
    except _TooLarge:
        return False
    except Exception:  # pickle also refuses what can be copied, such as a local class or a lambda.
        try:
            copy.deepcopy(value)
        except Exception:
            return False
    return True
