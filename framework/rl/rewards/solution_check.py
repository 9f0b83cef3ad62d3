"""Finds the rows whose solution could not be earned, before any weights load."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from framework.rl.rewards.base import applies_to, build_reward
from framework.rl.rewards.solution_reward import SolutionReward

_SHOWN_CHARACTERS = 50
_ADVICE = "Put the final answer in 'solution', name its column with dataset.columns.solution, or remove the row."
_ADVICE_FOR_TASKS = (
    ' If the reward is for other rows, name those by a column in its section, such as "rows": {"task": "math"}.'
)


class SolutionCheck:
    """Tells what is wrong with a row's `solution`, for the rewards that compare answers with it.

    In data of several tasks, it is enough that one of them can judge a solution. A row to which none of them
    applies, by their `rows` or for lack of a solution, needs another judge. The user's functions are never called.

    Args:
        sections: The checked `train.rewards`.
        has_environment: Whether an environment may give a reward too.
    """

    def __init__(self, sections: Sequence[Mapping[str, Any]], has_environment: bool = False) -> None:
        weighted = {section["name"]: build_reward(section) for section in sections if section["weight"]}
        self.rewards = {name: one for name, one in weighted.items() if isinstance(one, SolutionReward)}
        self.judges = [name for name, one in weighted.items() if not getattr(one, "only_shapes", False)]
        self.has_environment = has_environment
        self._sections = {section["name"]: section for section in sections if section["weight"]}

    def settings(self) -> object:
        """Return all that the verdicts depend on, as JSON values."""
        rows = [self._sections[name].get("rows") for name in self.judges]
        own = [dict(self._sections[name]) for name in self.rewards]
        return [own, rows, self.has_environment] if own or any(rows) else None

    def __call__(self, columns: Mapping[str, object]) -> str | None:
        """Return the problem of a row and its fix, or None."""
        judges = [name for name in self.judges if applies_to(self._sections[name], columns)]
        if self.judges and not judges and not self.has_environment:
            values = {column: columns.get(column) for name in self.judges for column in self._sections[name]["rows"]}
            return f"no reward judges a row with {_shown(values)}. Add it to a reward's 'rows', or remove the row."
        names = [name for name in judges if name in self.rewards]
        has_other_judge = self.has_environment or len(judges) > len(names)
        problem = self._problem(columns.get("solution"), names, has_other_judge)
        return problem and f"{problem} {_ADVICE}{_ADVICE_FOR_TASKS * has_other_judge}"

    def _problem(self, solution: object, names: Sequence[str], has_other_judge: bool) -> str | None:
        if solution is None:
            return None if has_other_judge or not names else "field 'solution' is null, so no reward judges the answer."
        problem = None
        for name in names:
            if (objection := self.rewards[name].objection(solution)) is None:
                return None
            problem = problem or f"the reward '{name}' cannot use the solution {_shown(solution)}: it {objection}."
        return problem


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
