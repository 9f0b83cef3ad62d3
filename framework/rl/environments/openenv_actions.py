"""Turns what a model writes into the actions of an OpenEnv server, and the server's answers into text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.rl.environments.remote import Json, as_text, result_text, tool_description

TOOL = "act"
# Every action and observation has this field. It is for programs, and may hold the solution.
_METADATA = "metadata"


@dataclass(frozen=True)
class ActionSchema:
    """The JSON Schema of a server's action class."""

    schema: Json

    @property
    def fields(self) -> dict[str, Json]:
        return {name: field for name, field in self.schema.get("properties", {}).items() if name != _METADATA}

    @property
    def is_mcp(self) -> bool:
        """Whether the server has MCP tools: its class is `CallToolAction`, `ListToolsAction` or the bare `Action`."""
        kind = self.fields.get("type", {}).get("default")
        return not self.fields or kind in ("call_tool", "list_tools")

    @property
    def main_field(self) -> str | None:
        """The one field that makes an action, if there is no other that must be given."""
        names = self.schema.get("required") or list(self.fields)
        return names[0] if len(names) == 1 else None

    @property
    def parameters(self) -> dict[str, Any]:
        """The schema as the model is shown it."""
        kept = {key: self.schema[key] for key in ("required", "$defs") if key in self.schema}
        return {"type": "object", "properties": self.fields, **kept}

    def as_tool(self) -> dict[str, Any]:
        return tool_description(TOOL, self.schema.get("description") or "Takes an action.", self.parameters)

    def from_reply(self, reply: str) -> dict[str, Any] | None:
        """Return the action that a reply spells: the value of the main field, or a JSON object. None if neither."""
        text = reply.strip()
        try:
            value = json.loads(text.removeprefix("```json").strip("`"), parse_constant=str)
        except (ValueError, RecursionError):
            value = text
        name = self.main_field
        if isinstance(value, dict) and (name is None or name in value):
            return value
        if name is None:
            return None
        return {name: text if self._takes_text(self.fields[name]) else value}

    def _takes_text(self, field: Json) -> bool:
        if "$ref" in field:
            field = self.schema.get("$defs", {}).get(field["$ref"].rpartition("/")[2], {})
        return field.get("type") == "string" or any(map(self._takes_text, field.get("anyOf", ())))


@dataclass(frozen=True)
class Rules:
    """The options of `OpenEnvServer` that say how an episode is played."""

    actions: str
    observation: Sequence[str] | None
    reward: str
    unfinished_reward: float
    step_errors: str

    def takes_text(self, schema: ActionSchema) -> bool:
        """Return whether the text of a reply is the action."""
        if self.actions == "auto":
            return not schema.is_mcp and schema.main_field is not None
        return self.actions == "text"


def complaints_about(action: Json, errors: Sequence[Json]) -> str | None:
    """Return pydantic's errors as text if they are about this action.

    The server reports in the same way that its own code has built an invalid observation, which gives None.
    """
    if not errors or not all(_is_about(action, error) for error in errors):
        return None
    return "; ".join(f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors)


def _is_about(action: Json, error: Json) -> bool:
    place = error["loc"]
    if error.get("input") == action:
        return True
    return bool(place) and place[0] in action and (len(place) > 1 or error.get("input") == action[place[0]])


def observation_text(observation: Json, names: Sequence[str] | None) -> str:
    """Return these fields, or all but the metadata: a single one as it is, and several as a JSON object."""
    shown = {name: value for name, value in observation.items() if (name in names if names else name != _METADATA)}
    if len(shown) == 1:
        (value,) = shown.values()
        return "" if value is None else as_text(value)
    return as_text(shown) if shown else ""


def call_outcome(observation: Json) -> tuple[str, bool]:
    """Return the text of a `CallToolObservation`, and whether it reports an error."""
    if error := observation.get("error"):
        return as_text(error.get("message") if isinstance(error, Mapping) else error), True
    result = observation.get("result")
    if isinstance(result, Mapping) and isinstance(result.get("content"), list) and "is_error" in result:
        return result_text(result["content"], result.get("structured_content")), bool(result["is_error"])
    return as_text(result), False
