"""Environments, which keep the state of an episode: classes of the user's, and servers."""

from framework.rl.environments import mcp, openenv  # noqa: F401  # They register the built-in environments.
from framework.rl.environments.base import ENVIRONMENTS, EnvironmentFault
from framework.rl.environments.choice import (
    check_environments,
    environments_of,
    offered_tools,
    required_columns,
    resets,
)

__all__ = [
    "ENVIRONMENTS",
    "EnvironmentFault",
    "check_environments",
    "environments_of",
    "offered_tools",
    "required_columns",
    "resets",
]
