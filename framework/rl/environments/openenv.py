"""The environment `openenv`: a running server of OpenEnv, with a session for each episode."""

import re
from typing import Annotated, Literal

import pydantic

from framework.config.checker import Count, Name, Positive
from framework.core import ConfigError, suggest
from framework.core.loop_clock import free_timeout
from framework.core.secret import Secret, scrubbed
from framework.rl.environments import remote
from framework.rl.environments.base import ENVIRONMENTS, KEY, Server, Session
from framework.rl.environments.openenv_actions import ActionSchema, Rules
from framework.rl.environments.remote import Json, talking_to
from framework.rl.tools import Description

Names = Annotated[list[Name], pydantic.Field(min_length=1)]
_MAX_WAIT_AT_START = 60.0


@ENVIRONMENTS.register_module(module_name="openenv")
class OpenEnvServer(Server):
    """Lets the model act in a server of OpenEnv, which gives the rewards and ends the episode.

    Args:
        url: The server's address.
        headers: The HTTP headers to send.
        actions: Whether a reply's `text` is the action, or the model calls a `tool`. With `auto`, it is the text if
            one field makes an action. A server with MCP tools offers those.
        observation: The fields of an observation that the model is shown. The default is all but `metadata`.
        tools: The names of the MCP tools to offer. The default is all.
        reward: Whether an episode earns the `sum` of its steps' rewards, or the `last`.
        unfinished_reward: What is added if an episode ends before the server says `done`.
        step_errors: Whose an exception in the server's `step` is: a `fault`, or a mistake of the `model`.
        max_sessions: The most sessions that a training process has at once. The default is as many as it gets.
        max_wait: The seconds that a process waits while other clients hold all the server's sessions.
    """

    gives_reward = True

    def __init__(
        self,
        url: Annotated[str, pydantic.Field(pattern=r"^(https?|wss?)://[^/?#][^?#]*$")],
        headers: dict[str, Secret] | None = None,
        actions: Literal["auto", "text", "tool"] = "auto",
        observation: Names | None = None,
        tools: Names | None = None,
        reward: Literal["sum", "last"] = "sum",
        unfinished_reward: float = 0.0,
        step_errors: Literal["fault", "model"] = "fault",
        max_sessions: Count | None = None,
        max_wait: Positive = 1800,
    ) -> None:
        remote.import_client("framework.rl.environments.openenv_queue", "openenv")
        from framework.rl.environments.openenv_queue import SessionQueue

        self.url = re.sub("^ws", "http", url).rstrip("/").removesuffix("/ws")
        self.name = f"the OpenEnv server at {scrubbed(url)}"
        self.headers = headers or {}
        self.rules = Rules(actions, observation, reward, unfinished_reward, step_errors)
        self.tools = tools
        self.max_wait = max_wait
        self.queue = SessionQueue(self.name, self.url, self.headers, max_sessions)
        self._schema: ActionSchema | None = None

    async def schema(self) -> ActionSchema:
        """Return the schema of the server's actions, for which it is asked once."""
        if self._schema is None:
            with talking_to(self.name):
                async with free_timeout(self.timeout), remote.http_client(self.url, self.headers) as client:
                    response = await client.get(f"{self.url}/schema")
                schemas = response.raise_for_status().json()
                schema = ActionSchema(schemas["action"])
            self._check_options(schema, [schemas.get(name) or {} for name in ("observation", "reset_observation")])
            self._schema = schema
        return self._schema

    async def describe(self) -> list[Description]:
        schema = await self.schema()
        # Every server is asked for a session, so that one which has none to give is found before weights load.
        async with self.queue.session(self.timeout, min(_MAX_WAIT_AT_START, self.timeout / 2)) as client:
            if not schema.is_mcp:
                return [] if self.rules.takes_text(schema) else [schema.as_tool()]
            with talking_to(self.name):
                listed = (await client.step({"type": "list_tools"})).observation.get("tools", ())
        tools = [remote.tool_description(one["name"], one["description"], one["input_schema"]) for one in listed]
        return remote.chosen_tools(tools, self.tools, self.name)

    def session(self) -> Session:
        from framework.rl.environments.openenv_session import OpenEnvSession

        return OpenEnvSession(self.name, self.rules, self.schema, self.queue.session(self.timeout, self.max_wait))

    def _check_options(self, schema: ActionSchema, observations: list[Json]) -> None:
        if schema.is_mcp and self.rules.actions == "text":
            raise ConfigError(f"{KEY}.actions: {self.name} has MCP tools, and takes no text. Remove this key.")
        if self.tools and not schema.is_mcp:
            raise ConfigError(f"{KEY}.tools: {self.name} has no MCP tools to choose from. Remove this key.")
        fields = {name for observation in observations for name in observation.get("properties", ())}
        for name in self.rules.observation or ():
            if name not in fields:
                raise ConfigError(f"{KEY}.observation: {self.name} has no field '{name}'. {suggest(name, fields)}")
