"""A class of the user's as an environment, whose public methods are tools."""

import copy
import inspect
import typing
from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType, NoneType
from typing import Any

from framework.config.signature import read_signature, union_members
from framework.core import ConfigError
from framework.data.layouts.messages import Message
from framework.rl.calling.caller import Caller
from framework.rl.environments.base import KEY
from framework.rl.environments.instances import CallingInstance, Environment, Instance, result_at_start
from framework.rl.tools import Description, Result, Tool, answer


class ClassEnvironment(Environment):
    """A class as TRL's `environment_factory` takes it, or a function that makes instances of one."""

    outlasts_episode = True
    reset: Callable[..., object]

    def __init__(self, factory: Callable[..., object], options: Mapping[str, object], timeout: float) -> None:
        self.make = lambda: factory(**copy.deepcopy(dict(options)))
        kind = factory if isinstance(factory, type) else _class_made_by(self.make, timeout)
        self.name = kind.__name__
        self.factory = factory
        self.code = factory, kind
        methods = {
            name: one if isinstance(inspect.getattr_static(kind, name), staticmethod) else MethodType(one, self)
            for name, one in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }
        if "reset" not in methods:
            raise ConfigError(f"{KEY}: {self.name} has no method 'reset'. Add 'def reset(self, **row)'.")
        self.reset = methods.pop("reset")
        self.gives_reward = methods.pop("get_reward", None) is not None
        self.has_close = "close" in methods and _takes(methods["close"], 0)
        self.step = methods.pop("step") if "step" in methods and _answers_replies(methods["step"]) else None
        if self.has_close:
            del methods["close"]
        self.tools = {name: Tool(name, method, KEY) for name, method in methods.items()}

    @property
    def descriptions(self) -> list[Description]:
        return [tool.description for tool in self.tools.values()]

    def instance(self, caller: Caller) -> Instance:
        return _ClassInstance(self, caller)


class _ClassInstance(CallingInstance):
    def __init__(self, environment: ClassEnvironment, caller: Caller) -> None:
        super().__init__(environment.name, caller)
        self.environment = environment

    async def reset(self, row: Mapping[str, object], seed: int) -> str:
        self.held = await self.checked("__init__", self.environment.factory, self.environment.make)
        signature = read_signature(self.environment.reset)
        taken = {name: value for name, value in row.items() if signature.takes_any_key or name in signature.parameters}
        job = partial(self.held.reset, **copy.deepcopy(taken))
        return self.text(await self.checked("reset", self.held.reset, job, seed))

    async def call(self, name: str, arguments: Mapping[str, object]) -> Result:
        return await self.environment.tools[name].call(
            self.caller, self.source(name), getattr(self.held, name), arguments
        )

    async def step(self, message: Message) -> Result | None:
        if self.environment.step is None:
            return None
        job = partial(self.held.step, _as_taken_by(self.environment.step, message))
        arguments = {"message": message["content"]}
        return await answer(self.caller, self.source("step"), self.held.step, job, arguments, may_end=True)

    async def reward(self) -> float | None:
        return await self.own_reward() if self.environment.gives_reward else None

    async def close(self) -> None:
        if self.held is not None and self.environment.has_close:
            await self.run("close")


class _ReplyText(str):
    """The answer of a reply, in which the fields of its message can be looked up too."""

    message: Message

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: object = None) -> object:
        """Return a field of the message."""
        return self.message.get(key, default)


def _as_taken_by(step: Callable[..., object], message: Message) -> object:
    """Return a reply in the form that the annotation of `step`'s parameter asks for."""
    annotation = next((one.annotation for one in read_signature(step).parameters.values()), Any)
    kind = typing.get_origin(annotation) or annotation
    if kind is str:
        return message["content"]
    if isinstance(kind, type) and issubclass(kind, Mapping):
        return copy.deepcopy(message)
    text = _ReplyText(message["content"])
    text.message = copy.deepcopy(message)
    return text


def _takes(method: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(method).bind(*range(count))
    except TypeError:
        return False
    return True


def _answers_replies(step: Callable[..., object]) -> bool:
    """Tell `step(message)` from a tool called `step`, which classes for TRL often have."""
    if not _takes(step, 1):
        return False
    try:
        Tool("step", step)
    except ConfigError:
        return True
    returned = typing.get_type_hints(step).get("return", NoneType)
    may_end = NoneType in union_members(returned)
    return may_end and (returned is not NoneType or "message" in inspect.signature(step).parameters)


def _class_made_by(make: Callable[[], object], timeout: float) -> type:
    instance = result_at_start(make, timeout, "making an instance")
    close = getattr(instance, "close", None)
    if callable(close) and _takes(close, 0):
        result_at_start(close, timeout, "closing an instance")
    return type(instance)
