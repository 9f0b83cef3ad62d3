"""A `Server` as an environment, whose instances are its sessions."""

from collections.abc import Mapping
from functools import cached_property, partial

from framework.data.layouts.messages import Message
from framework.rl.calling.caller import Caller
from framework.rl.environments.base import Server, Session
from framework.rl.environments.instances import CallingInstance, Environment, Instance, result_at_start
from framework.rl.tools import Description, Result

_NO_TIME_LIMIT = 1e7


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
        return result_at_start(self.server.describe, self.server.timeout, f"asking '{self.name}' for its tools")

    @property
    def descriptions(self) -> list[Description]:
        return self._described

    def instance(self, caller: Caller) -> Instance:
        return _ServerInstance(self.name, self.server.session(), caller)


class _ServerInstance(CallingInstance):
    held: Session

    def __init__(self, name: str, session: Session, caller: Caller) -> None:
        super().__init__(name, caller)
        self.held = session

    @property
    def is_done(self) -> bool:
        return self.held.is_done

    async def reset(self, row: Mapping[str, object], seed: int) -> str:
        await self.run("open", timeout=_NO_TIME_LIMIT)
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


def _reading_all_columns(**row: object) -> object:
    return row


def _reading_no_column() -> None:
    return None
