"""The registry of environments, and the interface of those that live in a server."""

from collections.abc import Mapping
from typing import ClassVar

from framework.core import Registry
from framework.rl.calling.faults import EnvironmentFault
from framework.rl.tools import Description

__all__ = ["ENVIRONMENTS", "KEY", "EnvironmentFault", "Server", "Session"]

ENVIRONMENTS = Registry("ENVIRONMENTS")
KEY = "train.rollout.environment"


class Session:
    """One episode's use of a server. Its coroutines run on one event loop, each in a task of its own.

    Any exception from them is a fault, and never the model's. A lost connection is `EnvironmentFault(..., retry=True)`.

    Attributes:
        is_done: Whether the server has ended the episode, which then has no further call or turn.
    """

    is_done = False

    async def open(self) -> None:
        """Wait for a place on the server. This alone has no time limit."""

    async def reset(self, row: Mapping[str, object], seed: int) -> str | None:
        """Start the episode, and return any text for its prompt. The episodes of a group have the same `seed`."""
        return None

    async def call(self, name: str, arguments: Mapping[str, object]) -> tuple[str, bool]:
        """Return the result of one of the server's tools, and whether that reports a mistake of the model's."""
        raise NotImplementedError

    async def step(self, message: str) -> str | None:
        """Return the answer to a reply that has no call, or None to end the episode."""
        return None

    def get_reward(self) -> float | None:
        """Return the episode's reward, if the server gives any."""
        return None

    async def end(self) -> None:
        """Give up the place. It is called as soon as the episode is over, for whatever reason, even in `open`."""


class Server:
    """The base of an environment whose tools only a server knows. Its options are the arguments of its constructor.

    A process has one for all its episodes. The constructor contacts nothing.

    Attributes:
        gives_reward: Whether its sessions have rewards, so that `train.rewards` may be left out.
        reads_rows: Whether its sessions use the row's columns.
        timeout: The config's `train.rollout.timeout`, which is set before any method is called.
    """

    gives_reward: ClassVar[bool] = False
    reads_rows: ClassVar[bool] = True
    timeout = 300.0

    async def describe(self) -> list[Description]:
        """Return the tools, as a chat template takes them. It is called before any weights load."""
        return []

    def session(self) -> Session:
        """Return a new episode's session, which has not been opened."""
        raise NotImplementedError
