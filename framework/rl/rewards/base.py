"""The registry of reward functions, and the checks of `train.rewards`."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from framework.config import Checker, parameter_names
from framework.config.checker import with_declared_secrets
from framework.config.rollout import AnyReward
from framework.config.signature import read_signature
from framework.core import Registry
from framework.data.layouts.messages import Message
from framework.engine import Companion

REWARDS = Registry("REWARDS")
KEY = "train.rewards"
GIVEN_ARGUMENTS = "prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"
"""What every function is offered besides the rows' columns."""
TextOrMessages = str | list[Message]


class Reward(Companion):
    """An optional base for a reward that has options, which are the arguments of its constructor.

    An instance is called as a plain reward function is: by keyword, with `prompts`, `completions`, `completion_ids`
    and a list for each column. It returns a number or None for each completion. One that has weights overrides
    `resident_bytes` and `load`.

    Attributes:
        scores_each_alone: Whether a completion's score depends on no other. All ranks then share the work, which
            rank 0 otherwise does alone.
        file_content: The JSON that it has read from a file, if any. A resume is refused if that has changed.
    """

    scores_each_alone = False
    file_content: object = None


def text_of(completion: TextOrMessages) -> str:
    """Return a completion's text, or if it is a list of messages that of the last."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def build_reward(section: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the function of one checked item. Its options go to a class's constructor, or to each call."""
    component = REWARDS.get(section["type"])
    options = {key: value for key, value in section.items() if key not in ("type", *parameter_names(AnyReward))}
    if isinstance(component, type):
        return component(**options)
    return partial(component, **options) if options else component


def check_rewards(checker: Checker, given: object) -> list[dict[str, Any]]:
    """Check `train.rewards`, and return its sections with their defaults filled in."""
    if not given and checker.is_valid(KEY):
        checker.add(KEY, f"missing. Register a function in a plug-in, or use: {', '.join(REWARDS.modules['default'])}.")
    sections: list[dict[str, Any]] = []
    items: list[Any] = given if isinstance(given, list) else list(filter(None, [given]))
    for index, item in enumerate(items):
        key = f"{KEY}[{index}]"
        item = {"type": item} if isinstance(item, str) else item
        component = REWARDS.get(str(item.get("type"))) if isinstance(item, Mapping) else None
        if component is None or isinstance(component, type):
            section = checker.component(REWARDS, item, key, shared=AnyReward)
        else:  # A function's parameters are its options where the config gives them, and otherwise columns.
            shared = parameter_names(AnyReward)
            checker.unknown_keys(item, {"type", *shared, *parameter_names(component)}.difference(GIVEN_ARGUMENTS), key)
            common = checker.section(AnyReward, {name: item[name] for name in shared & item.keys()}, key)
            section = {**with_declared_secrets(component, item), **common}
        if checker.is_valid(key):
            with checker.at(key):
                build_reward(section)
            section["name"] = section["name"] or section["type"]
            if any(other["name"] == section["name"] for other in sections):
                checker.add(key, f"an earlier reward is called '{section['name']}' too. Give one of them a 'name'.")
            if checker.is_valid(key):
                sections.append(section)
    if sections and checker.is_valid(KEY) and not any(section["weight"] for section in sections):
        checker.add(KEY, "every weight is 0, so nothing would be learnt. Give one of them a weight.")
    return sections


def required_columns(sections: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """Return the columns that the functions need: parameters without a default, and keys taken from `**kwargs`."""
    names = []
    for function in map(build_reward, sections):
        parameters = read_signature(function).parameters
        names += [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        rest = inspect.getfullargspec(function).varkw
        with suppress(OSError, TypeError):  # A function that was typed at a prompt has no source.
            source = inspect.getsource(getattr(function, "func", function)) if rest else ""
            keys = re.findall(rf"""\b{rest}\[["'](\w+)["']\]""", source)
            # A key that is also named in any other way may have been tested for.
            names += [key for key in keys if len(re.findall(rf"""["']{key}["']""", source)) == keys.count(key)]
    return tuple(name for name in dict.fromkeys(names) if name not in GIVEN_ARGUMENTS)
