"""The registry of reward functions, and the checks of `train.rewards`."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from framework.config import Checker, parameter_names
from framework.config.checker import with_declared_secrets
from framework.config.rollout import AnyReward
from framework.config.signature import read_signature
from framework.core import Registry
from framework.core.used_code import mentions
from framework.data import Example
from framework.data.layouts.image_fields import IMAGE_FIELDS
from framework.data.layouts.messages import Message
from framework.engine import Companion

REWARDS = Registry("REWARDS")
KEY = "train.rewards"
ENVIRONMENTS = "environments"
PICTURES = "prompt_pictures"
"""The argument under which a reward model is given the images of each prompt, not yet decoded."""
GIVEN_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
    ENVIRONMENTS,
    PICTURES,
)
"""What a function is offered besides the rows' columns."""
TextOrMessages = str | list[Message]


class Reward(Companion):
    """An optional base for a reward that has options, which are the arguments of its constructor.

    An instance is called as a plain reward function is: by keyword, with `prompts`, `completions`, `completion_ids`
    and a list for each column. It returns a number or None for each completion. One that has weights overrides
    `resident_bytes` and `load`.

    Attributes:
        scores_each_alone: Whether a completion's score depends on no other. All ranks then share the work, which
            rank 0 otherwise does alone.
        needs_answer: Whether a completion that has given no answer, such as a truncated one, is passed as empty.
        only_shapes: Whether it judges the form of any answer, and so cannot tell a right one from a wrong one.
        file_content: The JSON that it has read from a file, if any. A resume is refused if that has changed.
    """

    scores_each_alone = False
    needs_answer = False
    only_shapes = False
    file_content: object = None

    def check_prompts(self, examples: Sequence[Example], max_new_tokens: int) -> None:
        """Raise a UserError if the completions of these rows could not be scored. No weights are loaded yet."""


class RuleReward(Reward):
    """A reward that follows from one completion and its row."""

    scores_each_alone = True


def build_reward(section: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the function of one checked item. Its options go to a class's constructor, or to each call."""
    component = REWARDS.get(section["type"])
    options = {key: value for key, value in section.items() if key not in ("type", *parameter_names(AnyReward))}
    if isinstance(component, type):
        return component(**options)
    return partial(component, **options) if options else component


def check_rewards(checker: Checker, given: object, has_environment: bool = False) -> list[dict[str, Any]]:
    """Check `train.rewards`, and return its sections with their defaults filled in. An environment needs none."""
    if not given and not has_environment and checker.is_valid(KEY):
        checker.add(KEY, f"missing. Register a function in a plug-in, or use: {', '.join(REWARDS.modules['default'])}.")
    sections: list[dict[str, Any]] = []
    items: list[Any] = given if isinstance(given, list) else list(filter(None, [given]))
    for index, item in enumerate(items):
        taken = [one["name"] for one in sections]
        if section := check_reward(checker, item, f"{KEY}[{index}]", taken, has_environment):
            sections.append(section)
    is_weighted = has_environment or any(section["weight"] for section in sections)
    if sections and checker.is_valid(KEY) and not is_weighted:
        checker.add(KEY, "every weight is 0, so nothing would be learnt. Give one of them a weight.")
    return sections


def check_reward(
    checker: Checker, item: Any, key: str, taken: Collection[str], has_environment: bool = False
) -> dict[str, Any] | None:
    """Check one reward, whose name must not be `taken`. Return its filled-in section, or None if it has a problem."""
    item = {"type": item} if isinstance(item, str) else item
    component = REWARDS.get(str(item.get("type"))) if isinstance(item, Mapping) else None
    if component is None or isinstance(component, type):
        section = checker.component(REWARDS, item, key, shared=AnyReward)
    else:  # A function's parameters are its options where the config gives them, and otherwise columns.
        shared = parameter_names(AnyReward)
        checker.unknown_keys(item, {"type", *shared, *parameter_names(component)}.difference(GIVEN_ARGUMENTS), key)
        common = checker.section(AnyReward, {name: item[name] for name in shared & item.keys()}, key)
        section = {**with_declared_secrets(component, item), **common}
    if not checker.is_valid(key):
        return None
    with checker.at(key):
        if ENVIRONMENTS in _required_arguments(build_reward(section)) and not has_environment:
            checker.add(key, f"it takes '{ENVIRONMENTS}', and there are none. Set train.rollout.environment.")
    section["name"] = section["name"] or section["type"]
    if not section["rows"]:
        del section["rows"]  # The stored config of a run that has begun may lack the key.
    if section["name"] in taken:
        checker.add(key, f"an earlier reward is called '{section['name']}' too. Give one of them a 'name'.")
    return section if checker.is_valid(key) else None


def required_columns(sections: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """Return the columns that the functions need."""
    required = (name for section in sections for name in _required_arguments(build_reward(section)))
    names = [name for name in required if name not in IMAGE_FIELDS]  # These come from a prompt in any form.
    names += [name for section in sections for name in section.get("rows") or ()]
    return tuple(name for name in dict.fromkeys(names) if name not in GIVEN_ARGUMENTS)


def applies_to(section: Mapping[str, Any], columns: Mapping[str, object]) -> bool:
    """Return whether a row is among a reward's `rows`."""
    wanted = section.get("rows") or {}
    return all(columns.get(name) in (one if isinstance(one, list | tuple) else [one]) for name, one in wanted.items())


def reads_environments(function: Callable[..., object]) -> bool:
    """Return whether a function names `environments`: as a parameter, or as a key of its `**kwargs`."""
    signature = read_signature(function)
    return ENVIRONMENTS in signature.parameters or (signature.takes_any_key and mentions(function, ENVIRONMENTS))


def _required_arguments(function: Callable[..., object]) -> list[str]:
    """Return the parameters without a default, and the keys that are taken from `**kwargs`."""
    parameters = read_signature(function).parameters
    names = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    rest = inspect.getfullargspec(function).varkw
    with suppress(OSError, TypeError):  # A function that was typed at a prompt has no source.
        source = inspect.getsource(getattr(function, "func", function)) if rest else ""
        keys = re.findall(rf"""\b{rest}\[["'](\w+)["']\]""", source)
        # A key that is also named in any other way may have been tested for.
        names += [key for key in keys if len(re.findall(rf"""["']{key}["']""", source)) == keys.count(key)]
    return names
