"""Gives a class of the user's and a server one interface, through which an episode uses its own instance."""

import copy
import inspect
import math
import numbers
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import MethodType, NoneType
from typing import Any

from framework.config.signature import read_signature, union_members
from framework.core import ConfigError, UserError
from framework.core.user_calls import call_all, describe_failure
from framework.data.layouts.messages import Message
from framework.rl.calling.caller import Caller
from framework.rl.calling.faults import EnvironmentFault, Fault
from framework.rl.environments.base import KEY, Server, Session
from framework.rl.tools import Description, Result, Tool, as_error, written_down

_NEVER = 1e7


class Instance:
    """An episode's environment. This base is that of an episode without one. Each coroutine may raise a `Fault`.

    Attributes:
        held: What a reward function that names `environments` is given.
        is_done: Whether the environment has ended the episode.
    """

    held: Any = None

    @property
    def is_done(self) -> bool:
        return False

    async def reset(self, row: Mapping[str, object], seed: int) -> str:
        """Start the episode, and return the text to add to its prompt. A group's episodes have the same `seed`."""
        return ""

    async def call(self, name: str, arguments: Mapping[str, object]) -> Result:
        """Answer a call of one of the environment's tools."""
        raise NotImplementedError

    async def step(self, message: Message) -> Result | None:
        """Answer a reply that has no call. None ends the episode."""
        return None

    async def reward(self) -> float | None:
        """Return the environment's own reward."""
        return None

    async def close(self) -> None:
        """Free what the instance holds."""


class Environment:
    """One of a run's environments. This base stands for none.

    Attributes:
        name: What the log calls its reward.
        gives_reward: Whether it has rewards of its own.
        outlasts_episode: Whether an instance is closed only after the reward functions that take it have returned.
        reset: The `reset` function whose parameters name the columns that it reads.
        code: The user's code behind it.
    """

    name = "environment"
    gives_reward = False
    outlasts_episode = False
    reset: Callable[..., object] | None = None
    code: tuple[object, ...] = ()

    @property
    def descriptions(self) -> list[Description]:
        """What the chat template is told of its tools."""
        return []

    def instance(self, caller: Caller) -> Instance:
        """Return a new episode's instance."""
        return Instance()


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


class ServerEnvironment(Environment):
    """A `Server`, under the name of its type."""

    def __init__(self, name: str, server: Server, timeout: float) -> None:
        server.timeout = timeout
        self.server = server
        self.name = str(name)
        self.gives_reward = server.gives_reward
        self.reset = _reading_all_columns if server.reads_rows else _reading_no_column
        self.code = (server,)

    @cached_property
    def _described(self) -> list[Description]:
        return _made(self.server.describe, self.server.timeout, f"asking '{self.name}' for its tools")

    @property
    def descriptions(self) -> list[Description]:
        return self._described

    def instance(self, caller: Caller) -> Instance:
        return _ServerInstance(self.name, self.server.session(), caller)


class _CallingInstance(Instance):
    def __init__(self, name: str, caller: Caller) -> None:
        self.name = name
        self.caller = caller

    def source(self, method: str) -> str:
        """Return what messages call a method."""
        return f"'{method}' of the environment {self.name}"

    async def run(
        self, method: str, *arguments: object, seed: int | None = None, timeout: float | None = None, **keys: object
    ) -> Any:
        """Call a method whose every exception is a fault."""
        function = getattr(self.held, method)
        return await self.checked(method, function, partial(function, *arguments, **keys), seed, timeout)

    async def checked(
        self,
        method: str,
        function: Callable[..., object],
        job: Callable[[], object],
        seed: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Return the result of `job`, which calls `function`."""
        result = await self.caller(self.source(method), function, job, seed, timeout)
        if isinstance(result, BaseException):
            raise Fault(self.source(method), result)
        return result

    def text(self, observation: object) -> str:
        """Return what `reset` has returned as text. TRL also takes a list of a message's parts."""
        parts = observation if isinstance(observation, list) else [{"text": "" if observation is None else observation}]
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
            raise Fault(self.source("reset"), f"returned a {type(observation).__name__}, and not text or None")
        return "".join(part["text"] for part in parts)

    async def own_reward(self) -> float | None:
        """Return what `get_reward` gives."""
        reward = await self.run("get_reward")
        if reward is None:
            return None
        reward = reward.tolist() if hasattr(reward, "tolist") else reward
        with suppress(OverflowError):
            if isinstance(reward, numbers.Real) and math.isfinite(reward):
                return float(reward)
        shown = "a huge integer" if isinstance(reward, int) else f"{reward!r:.60}"
        raise Fault(self.source("get_reward"), f"returned {shown}, which is neither a finite number nor None")


class _ClassInstance(_CallingInstance):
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
        answer = await self.caller(self.source("step"), self.held.step, job)
        if isinstance(answer, BaseException):
            return as_error(answer, self.source("step"), {"message": message["content"]})
        return None if answer is None else typing.cast(Result, written_down(answer))

    async def reward(self) -> float | None:
        return await self.own_reward() if self.environment.gives_reward else None

    async def close(self) -> None:
        if self.held is not None and self.environment.has_close:
            await self.run("close")


class _ServerInstance(_CallingInstance):
    held: Session

    def __init__(self, name: str, session: Session, caller: Caller) -> None:
        super().__init__(name, caller)
        self.held = session

    @property
    def is_done(self) -> bool:
        return self.held.is_done

    async def reset(self, row: Mapping[str, object], seed: int) -> str:
        await self.run("open", timeout=_NEVER)
        return self.text(await self.run("reset", row, seed))

    async def call(self, name: str, arguments: Mapping[str, object]) -> Result:
        return Result(*await self.checked(name, self.held.call, partial(self.held.call, name, arguments)))

    async def step(self, message: Message) -> Result | None:
        answer = await self.run("step", message["content"])
        return None if answer is None else Result(answer)

    async def reward(self) -> float | None:
        return await self.own_reward()

    async def close(self) -> None:
        await self.run("end")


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


def _reading_all_columns(**row: object) -> object:
    return row


def _reading_no_column() -> None:
    return None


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
    instance = _made(make, timeout, "making an instance")
    close = getattr(instance, "close", None)
    if callable(close) and _takes(close, 0):
        _made(close, timeout, "closing an instance")
    return type(instance)


def _made(function: Callable[[], object], timeout: float, doing: str) -> Any:
    (result,) = call_all([function], timeout)
    if isinstance(result, UserError):
        raise result
    if isinstance(result, EnvironmentFault):
        raise ConfigError(f"{KEY}: {result}")
    if isinstance(result, BaseException):
        raise ConfigError(f"{KEY}: {doing} raised {describe_failure(result)}.")
    return result
