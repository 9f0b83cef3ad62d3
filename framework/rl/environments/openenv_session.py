"""One episode in a server of OpenEnv: its actions, observations and rewards."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from framework.core.private.openenv_names import ErrorReply, OneSessionClient
from framework.rl.environments.base import KEY, EnvironmentFault, Session
from framework.rl.environments.openenv_actions import (
    ActionSchema,
    Rules,
    call_outcome,
    complaints_about,
    observation_text,
)
from framework.rl.environments.remote import Json, as_rejection, as_text, talking_to

# The other types of a tool's error are the model's, as `isError` is in MCP.
_FAULTS_OF_TOOLS = "timeout", "transport_error"


class OpenEnvSession(Session):
    """An episode's own session. A reward function that names `environments` may read its attributes.

    Args:
        name: What messages call the server.
        rules: How the episode is played.
        get_schema: Returns the schema of the server's actions.
        place: Waits for a session when it is entered, and gives that up when it is left.

    Attributes:
        observation: The server's last observation, with all its fields.
        rewards: The reward of each step that had one.
    """

    _client: OneSessionClient
    _schema: ActionSchema

    def __init__(
        self,
        name: str,
        rules: Rules,
        get_schema: Callable[[], Awaitable[ActionSchema]],
        place: AbstractAsyncContextManager[OneSessionClient],
    ) -> None:
        self.observation: Json = {}
        self.rewards: list[float] = []
        self._name = name
        self._rules = rules
        self._get_schema = get_schema
        self._place = place
        self._held = AsyncExitStack()

    async def open(self) -> None:
        self._schema = await self._get_schema()
        self._client = await self._held.enter_async_context(self._place)

    async def reset(self, row: Mapping[str, object], seed: int) -> str | None:
        # A column that only some rows have is null in the others, where the server's default should hold.
        given = {name: value for name, value in row.items() if value is not None}
        with talking_to(self._name):
            try:
                result = await self._client.reset(**json.loads(json.dumps({"seed": seed, **given}, default=str)))
            except ErrorReply as error:
                raise self._fault(error) from None
        if result.done:
            raise EnvironmentFault(f"{self._name} has ended the episode in its reset, before any action.")
        self.observation = result.observation
        texts = [self._shown()]
        if self._rules.takes_text(self._schema) and self._schema.main_field is None:
            texts.append(f"Reply with a JSON object that fits this schema: {as_text(self._schema.parameters)}")
        return "".join(f"\n\n{text}" for text in texts if text) or None

    async def call(self, name: str, arguments: Mapping[str, object]) -> tuple[str, bool]:
        is_mcp = self._schema.is_mcp
        action = {"type": "call_tool", "tool_name": name, "arguments": dict(arguments)} if is_mcp else dict(arguments)
        text, is_error = await self._act(action)
        return as_rejection(text) if is_error else text, is_error

    async def step(self, message: str) -> str | None:
        if not self._rules.takes_text(self._schema):
            return None
        action = self._schema.from_reply(message)
        text, is_error = ("the reply should be a JSON object", True) if action is None else await self._act(action)
        if self.is_done:
            return None
        return as_rejection(text) if is_error else text

    def get_reward(self) -> float:
        earned = sum(self.rewards if self._rules.reward == "sum" else self.rewards[-1:], 0.0)
        return earned if self.is_done else earned + self._rules.unfinished_reward

    async def end(self) -> None:
        await self._held.aclose()

    async def _act(self, action: dict[str, Any]) -> tuple[str, bool]:
        """Take a step. Return what the model is told, and whether that is of a mistake of its own."""
        with talking_to(self._name):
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
            raise EnvironmentFault(f"a tool of {self._name} has failed: {problem.get('message')}")
        return call_outcome(self.observation)

    def _mistake(self, action: Json, error: ErrorReply) -> str:
        """Return the text of an error that the model has caused. Any other is raised as a fault."""
        if complaints := complaints_about(action, error.data.get("errors", ())):
            return complaints
        if error.code != "EXECUTION_ERROR":
            raise self._fault(error) from None
        if self._rules.step_errors == "fault":
            advice = f' If that is how it refuses an illegal action, set {KEY}.step_errors to "model".'
            raise self._fault(error, advice) from None
        return str(error.data.get("message"))

    def _fault(self, error: ErrorReply, advice: str = "") -> EnvironmentFault:
        return EnvironmentFault(f"{self._name} has answered {' '.join(str(error).split())[:200]}.{advice}")

    def _shown(self) -> str:
        return observation_text(self.observation, self._rules.observation)
