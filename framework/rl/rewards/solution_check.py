"""Finds the rows whose solution could not be earned, before any weights load."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from framework.rl.rewards.base import build_reward
from framework.rl.rewards.solution_reward import SolutionReward

_SHOWN_CHARACTERS = 50


class SolutionCheck:
    """Tells what is wrong with a row's `solution`, for the rewards that compare answers with it.

    In data of several tasks, it is enough that one of them can judge a solution. A null says that none of them
    applies, which is fine if something else can judge the row. The user's functions are never called.

    Args:
        sections: The checked `train.rewards`.
        has_environment: Whether an environment may give a reward too.
    """

    def __init__(self, sections: Sequence[Mapping[str, Any]], has_environment: bool = False) -> None:
        weighted = {section["name"]: build_reward(section) for section in sections if section["weight"]}
        self.rewards = {name: one for name, one in weighted.items() if isinstance(one, SolutionReward)}
        others = [one for name, one in weighted.items() if name not in self.rewards]
        self.has_other_judge = has_environment or not all(getattr(one, "only_shapes", False) for one in others)
        self._sections = [dict(section) for section in sections if section["name"] in self.rewards]

    def settings(self) -> object:
        """Return all that the verdicts depend on, as JSON values."""
        return [self._sections, self.has_other_judge] if self.rewards else None

    def __call__(self, columns: Mapping[str, object]) -> str | None:
        """Return the problem of a row and its fix, or None."""
        problem = self._problem(columns.get("solution"))
        return f"{problem} {self._advice()}" if problem else None

    def _problem(self, solution: object) -> str | None:
        if solution is None:
            is_judged = self.has_other_judge or not self.rewards
            return None if is_judged else "field 'solution' is null, so no reward judges the answer."
        problem = None
        for name, reward in self.rewards.items():
            if (objection := reward.objection(solution)) is None:
                return None
            shown = json.dumps(solution, ensure_ascii=False)
            shown = shown if len(shown) <= _SHOWN_CHARACTERS else f"{shown[:_SHOWN_CHARACTERS]}..."
            problem = problem or f"the reward '{name}' cannot use the solution {shown}: it {objection}."
        return problem

    def _advice(self) -> str:
        advice = "Put the final answer in 'solution', name its column with dataset.columns.solution, or remove the row."
        return advice + " Where only another reward applies, set 'solution' to null." * self.has_other_judge
