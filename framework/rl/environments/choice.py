"""Checks `train.rollout.environment`, and finds the environment and the tools of each row."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from framework.config import Checker, Rollout
from framework.config.frozen import as_json
from framework.config.signature import read_signature
from framework.core import ConfigError, DataError, suggest
from framework.rl.environments.base import ENVIRONMENTS, KEY, Server
from framework.rl.environments.from_class import ClassEnvironment
from framework.rl.environments.from_server import ServerEnvironment
from framework.rl.environments.instances import Environment
from framework.rl.tools import Description, Toolbox

COLUMN = "environment"
"""The column by which a row chooses among several environments."""


class Environments:
    """The environments and the plain tools of a run.

    Attributes:
        by_name: Each environment under the name by which rows choose it. A single one is under None.
    """

    def __init__(self, rollout: Rollout) -> None:
        self.toolbox = Toolbox(rollout.tools)
        self.by_name = {name: _build(one, rollout.timeout) for name, one in _sections(rollout.environment).items()}

    def of(self, columns: Mapping[str, object], place: str = "a row") -> Environment:
        """Return the environment of the row that has these columns."""
        if not self.by_name or None in self.by_name:
            return self.by_name.get(None, Environment())
        name = str(columns.get(COLUMN))
        if name not in self.by_name:
            raise DataError(
                f"{place}: its '{COLUMN}' is {name!r}, which {KEY} lacks. {suggest(name, map(str, self.by_name))}"
            )
        return self.by_name[name]

    def offered(self, environment: Environment) -> list[Description]:
        """Return the tools that the prompts of an environment offer."""
        descriptions = [*self.toolbox.descriptions, *environment.descriptions]
        for name, count in Counter(one["function"]["name"] for one in descriptions).items():
            if count > 1:
                raise ConfigError(
                    f"{KEY}: two tools are called '{name}'. Rename one, or remove it from train.rollout.tools."
                )
        return descriptions


_BUILT: dict[int, Environments] = {}


def environments_of(rollout: Rollout) -> Environments:
    """Return the environments of a checked section. They are kept, so that a server is asked for its tools once."""
    if id(rollout) not in _BUILT:
        _BUILT[id(rollout)] = Environments(rollout)
        weakref.finalize(rollout, _BUILT.pop, id(rollout))
    return _BUILT[id(rollout)]


def offered_tools(rollout: Rollout, columns: Mapping[str, object]) -> list[Description]:
    """Return the tools that the prompt of a row with these columns offers."""
    environments = environments_of(rollout)
    return environments.offered(environments.of(columns))


def resets(rollout: Rollout) -> dict[str | None, Callable[..., object]]:
    """Return each environment's `reset`, without its `self`, by the name with which rows choose it."""
    return {name: one.reset for name, one in environments_of(rollout).by_name.items() if one.reset is not None}


def required_columns(rollout: Rollout) -> tuple[str, ...]:
    """Return the columns that every row needs: those that each `reset` requires, and any that chooses one."""
    functions = resets(rollout)
    if not functions:
        return ()
    required = [
        {name for name, parameter in read_signature(reset).parameters.items() if parameter.default is parameter.empty}
        for reset in functions.values()
    ]
    return (*sorted(set.intersection(*required) - {"prompt"}), *([] if None in functions else [COLUMN]))


def check_environments(checker: Checker, rollout: dict[str, Any]) -> bool:
    """Check the section's `environment`, and fill in its defaults. Return whether every one has its own rewards."""
    checked: dict[str | None, dict[str, Any]] = {}
    give_rewards = []
    for name, given in _sections(rollout["environment"]).items():
        key = KEY if name is None else f"{KEY}.{name}"
        checked[name] = checker.component(ENVIRONMENTS, given, key)
        if checker.is_valid(key):
            with checker.at(key):
                give_rewards.append(_build(checked[name], rollout["timeout"]).gives_reward)
    rollout["environment"] = checked.get(None, checked) or None
    return all(give_rewards) if checked else not checker.is_valid(KEY)


def _sections(given: object) -> dict[str | None, Any]:
    if not given:
        return {}
    return {**given} if isinstance(given, Mapping) and "type" not in given else {None: given}


def _build(section: str | Mapping[str, Any], timeout: float) -> Environment:
    options: Any = {"type": section} if isinstance(section, str) else as_json(section)
    name = options.pop("type")
    component = ENVIRONMENTS.require(name, key=KEY)
    if isinstance(component, type) and issubclass(component, Server):
        return ServerEnvironment(name, component(**options), timeout)
    return ClassEnvironment(component, options, timeout)
