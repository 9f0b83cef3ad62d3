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
from framework.rl.rewards.base import TextOrMessages, build_reward

_ADVICE = "No step is lost. If you correct the function, go on with train.resume_despite=code."


@dataclass(frozen=True)
class Completion:
    """What reward functions are told of one completion. Its `prompt` and `text` are both strings or both messages."""

    place: str
    prompt: TextOrMessages
    text: TextOrMessages
    ids: list[int]
    columns: Mapping[str, Any]


@dataclass
class Scores:
    """The rewards of some completions.

    Attributes:
        by_name: Each function's results, with NaN where it gave None.
        total: Their weighted sum. It is NaN for a completion to which all gave None.
        metrics: What the functions passed to `log_metric`.
        columns: What they passed to `log_extra`.
    """

    by_name: dict[str, np.ndarray]
    total: np.ndarray
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class RewardScorer:
    """Scores completions with the functions of `train.rewards`. All ranks call it together, and get the same scores.

    A function may compare completions or keep a state, so rank 0 calls it with all, unless it `scores_each_alone`.
    """

    def __init__(self, sections: Sequence[Mapping[str, Any]], timeout: float) -> None:
        self.functions: dict[str, Any] = {section["name"]: build_reward(section) for section in sections}
        self.weights = [section["weight"] for section in sections]
        self.timeout = timeout

    def __call__(self, completions: Sequence[Completion], trainer_state: object) -> Scores:
        """Return the scores of a global batch. `trainer_state` is passed on to the functions that take it."""
        shared = [name for name, function in self.functions.items() if getattr(function, "scores_each_alone", False)]
        whole = [name for name in self.functions if name not in shared]
        by_name, metrics, columns = distributed.run_on_main(lambda: self._run(whole, completions, trainer_state))
        for name in shared:
            by_name[name] = distributed.map_across_ranks(partial(self._run_one, name, trainer_state), completions)
        table = np.array([by_name[name] for name in self.functions])
        total = np.where(np.isnan(table).all(0), np.nan, np.nansum(table * np.array(self.weights)[:, None], 0))
        return Scores(dict(zip(self.functions, table, strict=True)), total, metrics, columns)

    def _run_one(self, name: str, state: object, completions: Sequence[Completion]) -> list[float]:
        return self._run([name], completions, state)[0][name] if completions else []

    def _run(
        self, names: Sequence[str], completions: Sequence[Completion], state: object
    ) -> tuple[dict[str, list[float]], dict[str, float], dict[str, list[Any]]]:
        logged: dict[str, list[float]] = {}
        columns: dict[str, list[Any]] = {}
        context = {
            "trainer_state": state,
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda column, values: columns.setdefault(column, []).extend(map(_plain, values)),
        }
        results = call_all([self._bound(name, completions, context) for name in names], self.timeout)
        by_name = {}
        for name, result in zip(names, results, strict=True):
            if isinstance(result, BaseException):
                culprits = self._failing_completions(name, completions, context)
                raise _failure(name, f"raised {describe_failure(result)}", culprits)
            by_name[name] = _checked(name, result, completions)
        return by_name, {name: fmean(values) for name, values in logged.items()}, columns

    def _bound(
        self, name: str, completions: Sequence[Completion], context: Mapping[str, object]
    ) -> Callable[[], object]:
        """Return a call of the function with copies of the arguments that it takes, since it may change them."""
        function = self.functions[name]
        column_names = dict.fromkeys(column for one in completions for column in one.columns)
        arguments = {column: [one.columns.get(column) for one in completions] for column in column_names}
        arguments |= {
            "prompts": [one.prompt for one in completions],
            "completions": [one.text for one in completions],
            "completion_ids": [one.ids for one in completions],
        }
        offered = {key: [copy.deepcopy(value) for value in values] for key, values in arguments.items()} | dict(context)
        signature = read_signature(function)
        taken = offered.keys() if signature.takes_any_key else offered.keys() & signature.parameters.keys()
        options = function.keywords if isinstance(function, partial) else {}
        return partial(function, **{key: offered[key] for key in offered if key in taken and key not in options})

    def _failing_completions(
        self, name: str, completions: Sequence[Completion], context: Mapping[str, object]
    ) -> Sequence[Completion]:
        """Return the completions of the first row on which the function fails by itself, or else all of them."""
        groups = [list(group) for _, group in itertools.groupby(completions, lambda one: one.place)]
        if len(groups) > 1:
            for group in groups:
                if isinstance(call_all([self._bound(name, group, context)], self.timeout)[0], BaseException):
                    return group
        return completions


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


def _failure(name: str, problem: str, completions: Sequence[Completion]) -> StepNotTaken:
    places = list(dict.fromkeys(completion.place for completion in completions))
    rows = f" on {places[0]}. " if len(places) == 1 else f" on these rows:\n{bullets(places, 8)}\n"
    return StepNotTaken(f"the reward function '{name}' {problem},{rows}{_ADVICE}")
