"""Lets Python code give a reward, a tool or an environment itself, where a config has its name.

Each is replaced by a `GivenName`, so the checked config is JSON like any other, and no registry is changed. Two
trainers in one process can therefore have different functions of one name, as when a notebook defines one again.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from framework.config.checker import Checker, json_problem, parameter_names
from framework.config.rollout import AnyReward
from framework.config.signature import read_signature
from framework.core.registry import DEFAULT_GROUP, GivenName, Registry

Code = Callable[..., object]
_REWARDS = "train.rewards"
_TOOLS = "train.rollout.tools"
_ENVIRONMENT = "train.rollout.environment"
_OPTION_TYPES = bool, int, float, str


def with_names(checker: Checker, given: Mapping[str, Any], registries: Mapping[str, Registry]) -> Mapping[str, Any]:
    """Return a config that has a name for each function or class among its rewards, tools and environments.

    Args:
        checker: Collects the problems.
        given: The config, which is not changed.
        registries: REWARDS, TOOLS and ENVIRONMENTS, by name. What one of them holds keeps its registered name.
    """
    evaluation = given.get("evaluation")
    if isinstance(evaluation, Mapping) and "metrics" in evaluation:
        metrics = _rewards(checker, evaluation["metrics"], registries.get("REWARDS"), "evaluation.metrics")
        given = {**given, "evaluation": {**evaluation, "metrics": metrics}}
    if not isinstance(given.get("train"), Mapping):
        return given
    train = dict(given["train"])
    if "rewards" in train:
        train["rewards"] = _rewards(checker, train["rewards"], registries.get("REWARDS"))
    if isinstance(train.get("rollout"), Mapping):
        rollout = train["rollout"] = dict(train["rollout"])
        if "tools" in rollout:
            rollout["tools"] = _tools(checker, rollout["tools"], registries.get("TOOLS"))
        if "environment" in rollout:
            rollout["environment"] = _environments(checker, rollout["environment"], registries.get("ENVIRONMENTS"))
    return {**given, "train": train}


def _rewards(checker: Checker, given: object, registry: Registry | None, key: str = _REWARDS) -> object:
    items = list(given) if isinstance(given, list) else [given]
    sections = {at: _as_section(item) for at, item in enumerate(items) if _is_reward(_as_section(item).get("type"))}
    if not sections:
        return given
    others = [_as_section(item) for at, item in enumerate(items) if at not in sections]
    taken = [one.get("name") or one.get("type") for one in others] + [one.get("name") for one in sections.values()]
    for at, section in sections.items():
        if hasattr(section["type"], "save_pretrained"):
            checker.add(
                f"{key}[{at}]",
                'it is a loaded model. Save it, and write {"type": "reward-model", "name_or_path": FOLDER}.',
            )
        section = _with_options(section, parameter_names(AnyReward))
        code = section["type"]
        if isinstance(code, partial) and isinstance(code.func, type):
            with checker.at(f"{key}[{at}]"):
                code = code()
        section["type"] = name = _name(code, registry)
        if not section.get("name"):  # Lambdas, and partials of one function, have the same name.
            numbered = (f"{name}-{number}" for number in itertools.count(2))
            section["name"] = next(one for one in itertools.chain([name.as_text()], numbered) if one not in taken)
            taken.append(section["name"])
        items[at] = section
    return items


def _is_reward(code: object) -> bool:
    is_metric = hasattr(code, "add") and hasattr(code, "evaluate")
    return callable(code) and not is_metric


def _tools(checker: Checker, given: object, registry: Registry | None) -> object:
    items = [given] if callable(given) else given
    if not isinstance(items, list):
        return given
    names: list[object] = []
    for at, item in enumerate(items):
        key = f"{_TOOLS}[{at}]"
        if not callable(item):
            names.append(item)
        elif isinstance(_innermost(item), type):
            checker.add(key, f"it is a class. For its methods to be tools, give it as {_ENVIRONMENT}.")
        elif _own_name(item) == "lambda":
            checker.add(key, "a lambda has no name, types or docstring to show the model. Write it with def.")
        else:
            name = _registered_name(item, registry) or _own_name(item)
            if name in (*names, *items[at + 1 :]):
                checker.add(key, f"another tool is called '{name}' too. Wrap one in a function of another name.")
            else:
                names.append(GivenName(name, _as_tool(item)))
    return names


def _environments(checker: Checker, given: object, registry: Registry | None) -> object:
    def named(item: object, key: str) -> object:
        section = _as_section(item)
        code = section.get("type")
        if hasattr(code, "reset") and not isinstance(code, type):
            checker.add(key, f"it is an instance, and each episode needs its own. Give {type(code).__name__} itself.")
            return type(code).__name__
        if not callable(code):
            return item
        section = _with_options(section, set())
        return {**section, "type": _name(section["type"], registry)}

    if isinstance(given, Mapping) and "type" not in given:
        return {name: named(item, f"{_ENVIRONMENT}.{name}") for name, item in given.items()}
    return named(given, _ENVIRONMENT)


def _as_section(item: object) -> dict[str, Any]:
    return dict(item) if isinstance(item, Mapping) else {"type": item}


def _with_options(section: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """Make a partial's numbers and texts options of its section, where they are stored and compared on resuming."""
    code = section["type"]
    if not isinstance(code, partial) or code.__dict__:  # Its attributes, such as a name, would be lost.
        return section
    free = parameter_names(code.func) - reserved - {"type"}
    options = {
        name: value
        for name, value in code.keywords.items()
        if name in free and type(value) in _OPTION_TYPES and not json_problem(value)
    }
    rest = {name: value for name, value in code.keywords.items() if name not in options}
    return {**options, **section, "type": partial(code.func, *code.args, **rest) if rest or code.args else code.func}


def _name(code: Code, registry: Registry | None) -> GivenName:
    name = _registered_name(code, registry)
    if name is None:
        name = _own_name(code)
        # A stored config must not turn into the built-in one when it is read again.
        if registry and getattr(registry.get(name), "__module__", "").startswith("framework."):
            name = f"own-{name}"
    return GivenName(name, code)


def _registered_name(code: Code, registry: Registry | None) -> str | None:
    registered = registry.modules[DEFAULT_GROUP] if registry else {}
    return next((name for name, component in registered.items() if component is code), None)


def _own_name(code: Code) -> str:
    name = getattr(code, "__name__", None)
    if not isinstance(name, str):
        return _own_name(code.func) if isinstance(code, partial) else type(code).__name__
    return name.strip("<>")


def _innermost(code: Code) -> Code:
    return _innermost(code.func) if isinstance(code, partial) else code


def _as_tool(code: Code) -> Code:
    """Give a partial or a callable object what a function has. The model neither sees nor sets a bound argument."""
    if inspect.isroutine(code):
        return code
    bound = code if isinstance(code, partial) else partial(code)
    function = bound.func if inspect.isroutine(bound.func) else bound.func.__call__  # type: ignore[operator]
    tool: Any = partial(function, *bound.args, **bound.keywords)
    annotations = {name: parameter.annotation for name, parameter in read_signature(function).parameters.items()}
    shown = [one for one in inspect.signature(tool).parameters.values() if one.name not in bound.keywords]
    tool.__dict__.update(bound.__dict__)
    tool.__name__ = _own_name(code)
    tool.__doc__ = bound.__dict__.get("__doc__") or function.__doc__ or bound.func.__doc__
    tool.__signature__ = inspect.Signature(shown)
    tool.__annotations__ = {one.name: annotations[one.name] for one in shown if one.annotation is not one.empty}
    return tool
