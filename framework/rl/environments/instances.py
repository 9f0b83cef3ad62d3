"""The interface through which an episode uses its environment, be that a class of the user's or a server."""

import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from framework.core import ConfigError, UserError
from framework.core.user_calls import call_all, describe_failure
from framework.data.layouts.messages import Message
from framework.rl.calling.caller import Caller
from framework.rl.calling.faults import EnvironmentFault, Fault
from framework.rl.environments.base import KEY
from framework.rl.tools import Description, Result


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


class CallingInstance(Instance):
    """An instance that calls the methods of the object which it holds."""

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
        return "".join(str(part["text"]) for part in parts)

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


def result_at_start(function: Callable[[], object], timeout: float, doing: str) -> Any:
    """Return what a function gives before any episode. A failure is a ConfigError, which quotes `doing`."""
    (result,) = call_all([function], timeout)
    if isinstance(result, UserError):
        raise result
    if isinstance(result, EnvironmentFault):
        raise ConfigError(f"{KEY}: {result}")
    if isinstance(result, BaseException):
        raise ConfigError(f"{KEY}: {doing} raised {describe_failure(result)}.")
    return result
