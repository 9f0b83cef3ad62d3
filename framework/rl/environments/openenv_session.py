"""One episode in a server of OpenEnv: its actions, observations and rewards."""

import json
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from framework.core.private.openenv_names import ErrorReply, OneSessionClient
from framework.rl.environments.base import KEY, EnvironmentFault, Session
from framework.rl.environments.openenv_actions import ActionSchema, call_outcome, complaints_about, observation_text
from framework.rl.environments.remote import Json, as_rejection, as_text, talking_to

if TYPE_CHECKING:
    from framework.rl.environments.openenv import OpenEnvServer

# The other types of a tool's error are the model's, as `isError` is in MCP.
_FAULTS_OF_TOOLS = "timeout", "transport_error"


class OpenEnvSession(Session):
    """An episode's own session. A reward function that names `environments` may read its attributes.

    Attributes:
        observation: The server's last observation, with all its fields.
        rewards: The reward of each step that had one.
    """

    _client: OneSessionClient
    _schema: ActionSchema

    def __init__(self, server: "OpenEnvServer") -> None:
        self.observation: Json = {}
        self.rewards: list[float] = []
        self._server = server
        self._held = AsyncExitStack()

    async def open(self) -> None:
        server = self._server
        self._schema = await server.schema()
        self._client = await self._held.enter_async_context(server.queue.session(server.timeout, server.max_wait))

    async def reset(self, row: Mapping[str, object], seed: int) -> str | None:
        # A column that only some rows have is null in the others, where the server's default should hold.
        given = {name: value for name, value in row.items() if value is not None}
        with talking_to(self._server.name):
            try:
                result = await self._client.reset(**json.loads(json.dumps({"seed": seed, **given}, default=str)))
            except ErrorReply as error:
                raise self._fault(error) from None
        if result.done:
            raise EnvironmentFault(f"{self._server.name} has ended the episode in its reset, before any action.")
        self.observation = result.observation
        texts = [self._shown()]
        if self._server.takes_text(self._schema) and self._schema.main_field is None:
            texts.append(f"Reply with a JSON object that fits this schema: {as_text(self._schema.parameters)}")
        return "".join(f"\n\n{text}" for text in texts if text) or None

    async def call(self, name: str, arguments: Mapping[str, object]) -> tuple[str, bool]:
        is_mcp = self._schema.is_mcp
        action = {"type": "call_tool", "tool_name": name, "arguments": dict(arguments)} if is_mcp else dict(arguments)
        text, is_error = await self._act(action)
        return as_rejection(text) if is_error else text, is_error

    async def step(self, message: str) -> str | None:
        if not self._server.takes_text(self._schema):
            return None
        action = self._schema.from_reply(message)
        text, is_error = ("the reply should be a JSON object", True) if action is None else await self._act(action)
        if self.is_done:
            return None
        return as_rejection(text) if is_error else text

    def get_reward(self) -> float:
        earned = sum(self.rewards if self._server.reward == "sum" else self.rewards[-1:], 0.0)
        return earned if self.is_done else earned + self._server.unfinished_reward

    async def end(self) -> None:
        await self._held.aclose()

    async def _act(self, action: dict[str, Any]) -> tuple[str, bool]:
        """Take a step. Return what the model is told, and whether that is of a mistake of its own."""
        with talking_to(self._server.name):
            try:
                result = await self._client.step(action)
            except ErrorReply as error:
                return self._mistake(action, error), True
        self.observation = result.observation
        self.is_done = bool(result.done)
        if result.reward is not None:
            self.rewards.append(float(result.reward))
        if not self._schema.is_mcp or not {"result", "error"} & self.observation.keys():
            return self._shown(), False
        problem = self.observation.get("error")
        if isinstance(problem, Mapping) and problem.get("error_type") in _FAULTS_OF_TOOLS:
            raise EnvironmentFault(f"a tool of {self._server.name} has failed: {problem.get('message')}")
        return call_outcome(self.observation)

    def _mistake(self, action: Json, error: ErrorReply) -> str:
        """Return the text of an error that the model has caused. Any other is raised as a fault."""
        if complaints := complaints_about(action, error.data.get("errors", ())):
            return complaints
        if error.code != "EXECUTION_ERROR":
            raise self._fault(error) from None
        if self._server.step_errors == "fault":
            advice = f' If that is how it refuses an illegal action, set {KEY}.step_errors to "model".'
            raise self._fault(error, advice) from None
        return str(error.data.get("message"))

    def _fault(self, error: ErrorReply, advice: str = "") -> EnvironmentFault:
        return EnvironmentFault(f"{self._server.name} has answered {' '.join(str(error).split())[:200]}.{advice}")

    def _shown(self) -> str:
        return observation_text(self.observation, self._server.observation)
