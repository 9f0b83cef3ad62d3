"""Calls the reward functions on a global batch's completions, and checks what they return."""

import copy
import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from framework.config.signature import read_signature
from framework.core import StepNotTaken, bullets
from framework.core.runtime import distributed
from framework.core.user_calls import call_all, describe_failure
from framework.data.images.picture import Picture
from framework.data.layouts.image_fields import IMAGE_FIELDS
from framework.data.solutions import SOLUTION
from framework.data.tokens.replies import answer_of, text_with_reasoning
from framework.rl.rewards.base import (
    ENVIRONMENTS,
    PICTURES,
    TextOrMessages,
    applies_to,
    build_reward,
    reads_environments,
)
from framework.rl.rewards.expectations import Expectations
from framework.rl.rewards.form import LengthPenalty
from framework.rl.rewards.keywords import Function, keywords_read
from framework.rl.rewards.reward_model import RewardModel
from framework.rl.rewards.solution_reward import SolutionReward

_LARGEST_TOTAL = 1e30
_ADVICE = "No step is lost. If you correct the function, go on with train.resume_despite=code."
_GOT_STRINGS = (
    "It got each prompt and completion as a string, since the rows are plain text. If it expects messages, make each "
    'completion one in its first line: completions = [[{"role": "assistant", "content": one}] for one in completions]. '
)


@dataclass(frozen=True)
class Completion:
    """What reward functions are told of one completion. Its `prompt` and `text` are both strings or both messages.

    Attributes:
        environment: The episode's own instance, on the rank that ran it, and None on the others.
        own_reward: What the environment's `get_reward` gave. It is the same on all ranks.
        environment_name: The name under which `own_reward` is logged.
        has_answer: False if a limit ended it, or its last turn is a call that cannot be read.
        group: The number of its group in the batch. Without one, neighbours of one `place` are a group.
        final_answer: What the built-in rewards take for `solution`, if that is not the column.
        pictures: The images of its prompt.
    """

    place: str
    prompt: TextOrMessages
    text: TextOrMessages
    ids: list[int]
    columns: Mapping[str, Any]
    environment: object | None = None
    own_reward: float | None = None
    environment_name: str = "environment"
    has_answer: bool = True
    group: int | None = None
    final_answer: object = None
    pictures: tuple[Picture, ...] = ()


@dataclass
class Scores:
    """The rewards of some completions.

    Attributes:
        by_name: Each function's results and each environment's own, with NaN where it gave None.
        total: Their weighted sum. It is NaN for a completion that nothing has judged, which is not trained.
        metrics: What the functions passed to `log_metric`.
        columns: What they passed to `log_extra`.
    """

    by_name: dict[str, np.ndarray]
    total: np.ndarray
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


@dataclass
class _Call:
    """One call of a function: the indices of the completions that it gets, and what it returns and logs."""

    name: str
    indices: Sequence[int]
    values: list[float] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class RewardScorer:
    """Scores completions with the functions of `train.rewards`. All ranks call it together, and get the same scores.

    A function may compare completions or keep a state, so rank 0 calls it with all, unless it `scores_each_alone`.
    One that names `environments` is called once for each group, on the rank that holds the group's instances.
    """

    def __init__(self, sections: Sequence[Mapping[str, Any]], timeout: float) -> None:
        self.functions: dict[str, Any] = {section["name"]: build_reward(section) for section in sections}
        self.weights: dict[str, float] = {section["name"]: section["weight"] for section in sections}
        self.sections = {section["name"]: section for section in sections}
        self.by_group = {name for name, function in self.functions.items() if reads_environments(function)}
        self.expectations = {name: Expectations.of(function) for name, function in self.functions.items()}
        self.timeout = timeout
        self._image_names = {name: keywords_read(one).names & set(IMAGE_FIELDS) for name, one in self.functions.items()}

    def __call__(self, completions: Sequence[Completion], trainer_state: object) -> Scores:
        """Return the scores of a global batch. `trainer_state` is passed on to the functions that take it."""
        own_calls = self._own_calls(completions)
        parts = distributed.run_on_all_ranks(lambda: self._run(own_calls, completions, trainer_state))
        calls = sorted(itertools.chain(*parts), key=lambda call: call.indices[0])
        by_name = {name: np.full(len(completions), np.nan) for name in self.functions}
        for call in calls:
            by_name[call.name][list(call.indices)] = call.values
        for index, one in enumerate(completions):
            if one.own_reward is not None:
                prefix = "environment/" if one.environment_name in self.functions else ""
                values = by_name.setdefault(prefix + one.environment_name, np.full(len(completions), np.nan))
                values[index] = one.own_reward
        with np.errstate(over="ignore", invalid="ignore"):
            total = self._total(by_name, completions)
        if too_large := [one for one, value in zip(completions, total, strict=True) if abs(value) > _LARGEST_TOTAL]:
            problem = f"the rewards add up to more than {_LARGEST_TOTAL:g}, which training cannot hold"
            raise StepNotTaken(f"{problem},{_on_rows(too_large)}{_ADVICE}")
        logging = [call for name in self.functions if not self._is_spread(name) for call in calls if call.name == name]
        return Scores(by_name, total, *_logged(logging, len(completions)))

    def _is_spread(self, name: str) -> bool:
        return name not in self.by_group and _declares(self.functions[name], "scores_each_alone")

    def _own_calls(self, completions: Sequence[Completion]) -> list[_Call]:
        """Return the calls that this rank makes."""
        own_groups = _own_groups(completions) if self.by_group else []
        calls = []
        for name in self.functions:
            judged = np.flatnonzero(self._applies(name, completions)).tolist()
            if name in self.by_group:
                calls += [_Call(name, group) for group in own_groups if group[0] in judged]
            elif self._is_spread(name):
                calls.append(_Call(name, judged[distributed.rank() :: distributed.world_size()]))
            elif distributed.is_main():
                calls.append(_Call(name, judged))
        return [call for call in calls if call.indices]

    def _applies(self, name: str, completions: Sequence[Completion]) -> np.ndarray:
        return np.array([applies_to(self.sections[name], one.columns) for one in completions], bool)

    def _total(self, by_name: Mapping[str, np.ndarray], completions: Sequence[Completion]) -> np.ndarray:
        """Return the weighted sums. A length penalty that is left alone would teach silence, so it gives NaN."""
        weighted = {name: values * weight for name, values in by_name.items() if (weight := self.weights.get(name, 1))}
        table = np.array(list(weighted.values())).reshape(len(weighted), len(completions))
        functions = [self.functions.get(name) for name in weighted]
        judges = np.array([not isinstance(function, LengthPenalty) for function in functions], bool)
        is_unjudged = np.isnan(table[judges] if judges.any() else table).all(0)
        for name, values in weighted.items():
            if isinstance(self.functions.get(name), RewardModel):
                is_unjudged |= np.isnan(values) & self._applies(name, completions)
        return np.where(is_unjudged, np.nan, np.nansum(table, 0))

    def _run(self, calls: list[_Call], completions: Sequence[Completion], state: object) -> list[_Call]:
        """Make the calls, and return them with their results."""
        for call, result in zip(calls, self._results(calls, completions, state), strict=True):
            if isinstance(result, BaseException):
                culprits = self._failing_completions(call, completions, state)
                expected = self.expectations[call.name].completion(culprits[0].text)
                may_want_messages = isinstance(result, TypeError | AttributeError) and isinstance(expected, str)
                hint = _GOT_STRINGS * may_want_messages
                raise _failure(call.name, f"raised {describe_failure(result)}", culprits, hint)
            call.values = _checked(call.name, result, [completions[index] for index in call.indices])
        return calls

    def _results(self, calls: Sequence[_Call], completions: Sequence[Completion], state: object) -> list[object]:
        return call_all([self._bound(call, completions, state) for call in calls], self.timeout)

    def _bound(self, call: _Call, everything: Sequence[Completion], state: object) -> Callable[[], object]:
        """Return a call of the function with copies of the arguments that it takes, since it may change them."""
        function = self.functions[call.name]
        completions = [everything[index] for index in call.indices]
        needs_answer = _declares(function, "needs_answer")
        column_names = dict.fromkeys(column for one in everything for column in one.columns)
        arguments = {column: [one.columns.get(column) for one in completions] for column in column_names}
        if isinstance(function, SolutionReward):
            arguments[SOLUTION] = list(map(_final_answer, completions))
        expected = self.expectations[call.name]
        arguments |= {
            "prompts": [expected.prompt(one.prompt) for one in completions],
            "completions": [expected.completion(_answered(one) if needs_answer else one.text) for one in completions],
            "completion_ids": [one.ids for one in completions],
        }
        context = {
            "trainer_state": state,
            "log_metric": lambda name, value: call.metrics.append((name, float(value))),
            "log_extra": lambda column, values: call.columns.setdefault(column, []).extend(map(_plain, values)),
        }
        if call.name in self.by_group and any(one.environment is not None for one in completions):
            context[ENVIRONMENTS] = [one.environment for one in completions]
        if any(one.pictures for one in everything):
            context |= _image_arguments(function, completions)
        elif named := self._image_names[call.name].difference(column_names):
            context |= {name: value for name, value in _image_arguments(function, completions).items() if name in named}
        signature = read_signature(function)
        options = function.keywords if isinstance(function, partial) else {}

        def is_taken(key: str) -> bool:
            return key not in options and (signature.takes_any_key or key in signature.parameters)

        copies = {key: list(map(copy.deepcopy, values)) for key, values in arguments.items() if is_taken(key)}
        return partial(function, **copies | {key: value for key, value in context.items() if is_taken(key)})

    def _failing_completions(self, call: _Call, completions: Sequence[Completion], state: object) -> list[Completion]:
        """Return the completions of the first row on which the function fails by itself, or else all of the call."""
        groups = _groups(completions, call.indices)
        if len(groups) > 1:
            for group in groups:
                if isinstance(self._results([_Call(call.name, group)], completions, state)[0], BaseException):
                    return [completions[index] for index in group]
        return [completions[index] for index in call.indices]


def _groups(completions: Sequence[Completion], indices: Sequence[int]) -> list[list[int]]:
    runs = itertools.groupby(indices, lambda index: (completions[index].group, completions[index].place))
    return [list(run) for _, run in runs]


def _own_groups(completions: Sequence[Completion]) -> list[list[int]]:
    """Return the groups whose environments this rank holds. Rank 0 also gets those that have none."""
    groups = _groups(completions, range(len(completions)))
    held = distributed.gather([any(completions[index].environment is not None for index in one) for one in groups])
    holders = np.argmax(held, 0) if groups else ()
    return [group for group, holder in zip(groups, holders, strict=True) if holder == distributed.rank()]


def _declares(function: object, attribute: str) -> bool:
    return bool(getattr(function, attribute, False) or getattr(getattr(function, "func", None), attribute, False))


def _image_arguments(function: Function, completions: Sequence[Completion]) -> dict[str, Any]:
    """Return those arguments with the prompts' images that the function reads, since decoding them takes time."""
    names, takes_all = keywords_read(function)
    if PICTURES in names:
        return {PICTURES: [one.pictures for one in completions]}
    if not takes_all and names.isdisjoint(IMAGE_FIELDS):
        return {}
    opened = {picture: picture.open() for picture in {picture for one in completions for picture in one.pictures}}
    images = [[opened[picture] for picture in one.pictures] for one in completions]
    return {"images": images, "image": [next(iter(own), None) for own in images]}


def _final_answer(completion: Completion) -> object:
    return completion.columns.get(SOLUTION) if completion.final_answer is None else completion.final_answer


def _only_reasons(text: TextOrMessages) -> bool:
    """Return whether the last turn has reasoning, and neither an answer nor a call."""
    has_call = not isinstance(text, str) and any(one["role"] != "assistant" or "tool_calls" in one for one in text[-1:])
    return not (has_call or answer_of(text)) and bool(text_with_reasoning(text).strip())


def _answered(completion: Completion) -> TextOrMessages:
    """Return the completion's text, or an empty one if it has given no answer."""
    if completion.has_answer and not _only_reasons(completion.text):
        return completion.text
    return "" if isinstance(completion.text, str) else [{"role": "assistant", "content": ""}]


def _logged(calls: Sequence[_Call], count: int) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Return the mean of each logged metric, and each column that has a value for every completion of a call."""
    metrics: dict[str, list[float]] = {}
    columns: dict[str, list[Any]] = {}
    for call in calls:
        for name, value in call.metrics:
            metrics.setdefault(name, []).append(value)
        for name, values in call.columns.items():
            if len(values) == len(call.indices):
                for index, entry in zip(call.indices, values, strict=True):
                    columns.setdefault(name, [None] * count)[index] = entry
    return {name: fmean(values) for name, values in metrics.items()}, columns


def _plain(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite_number(value: object) -> bool:
    try:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    except OverflowError:  # The integer is too large for a float.
        return False


def _checked(name: str, result: object, completions: Sequence[Completion]) -> list[float]:
    values = _plain(result)
    if not isinstance(values, list | tuple) or len(values) != len(completions):
        found = f"{len(values)} rewards" if isinstance(values, list | tuple) else f"{values!r:.60}"
        raise _failure(
            name, f"returned {found}, and not a list of {len(completions)}: one for each completion", completions
        )
    values = list(map(_plain, values))
    for value, completion in zip(values, completions, strict=True):
        if value is not None and not (_is_finite_number(value)):
            shown = "a huge integer" if isinstance(value, int) else f"{value!r:.60}"
            raise _failure(name, f"returned {shown}, which is neither a finite number nor None", [completion])
    return [math.nan if value is None else float(value) for value in values]


def _failure(name: str, problem: str, completions: Sequence[Completion], hint: str = "") -> StepNotTaken:
    return StepNotTaken(f"the reward function '{name}' {problem},{_on_rows(completions)}{hint}{_ADVICE}")


def _on_rows(completions: Sequence[Completion]) -> str:
    places = list(dict.fromkeys(completion.place for completion in completions))
    return f" on {places[0]}. " if len(places) == 1 else f" on these rows:\n{bullets(places, 8)}\n"
