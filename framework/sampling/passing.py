"""Decides which completions pass, and estimates pass@k."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from framework.core import UserError, suggest

TOTAL = "reward"
"""What `--pass-on` calls the weighted sum of the rewards."""
_ROUNDING = 1e-9  # Ten parts of 0.1 make a full mark.


@dataclass(frozen=True)
class PassRule:
    """A completion passes if the heaviest of the `judges` that apply to it all give `threshold` or more.

    Attributes:
        judges: The weights of the rewards that may decide, by name. Without any, nothing passes or fails.
        threshold: The least unweighted value that passes.
        alternatives: The judges that compare an answer with the same solution. The best of them counts for each.
    """

    judges: Mapping[str, float]
    threshold: float
    alternatives: Sequence[str] = ()

    @classmethod
    def choose(
        cls,
        weights: Mapping[str, float],
        unmarked: Sequence[str],
        names: Sequence[str],
        threshold: float | None,
        alternatives: Sequence[str] = (),
    ) -> "PassRule":
        """Return the rule for a config's rewards.

        Args:
            weights: The weight of every reward, by name.
            unmarked: The rewards that have no full mark, such as a length penalty.
            names: The value of `--pass-on`, which may be empty.
            threshold: The value of `--pass-at`, if it is given.
            alternatives: The rewards that judge by `solution`. Those that `--pass-on` names must each pass.
        """
        for name in names:
            if name not in (*weights, TOTAL):
                raise UserError(f"--pass-on: no reward is called '{name}'. {suggest(name, [*weights, TOTAL])}")
        judges = {name: weight for name, weight in weights.items() if weight > 0 and name not in unmarked}
        if names or (not judges and threshold is not None):
            judges = dict.fromkeys(names or [TOTAL], 1.0)
        return cls(judges, 1.0 if threshold is None else threshold, () if names else alternatives)

    def __call__(self, total: float | None, rewards: Mapping[str, float | None]) -> bool | None:
        """Return whether a completion passes, or None if no judge applies to it."""
        offered = {TOTAL: total, **rewards}
        values = {name: value for name in self.judges if (value := offered.get(name)) is not None}
        if total is None or not values:
            return None
        either = {name: value for name, value in values.items() if name in self.alternatives}
        values |= {name: max(either.values()) for name in either}
        heaviest = max(self.judges[name] for name in values)
        deciding = [value for name, value in values.items() if self.judges[name] == heaviest]
        return min(deciding) >= self.threshold - _ROUNDING

    def __str__(self) -> str:
        heaviest = max(self.judges.values())
        either = " or ".join(f"'{name}'" for name in self.judges if name in self.alternatives)
        deciding = [name for name, weight in self.judges.items() if weight == heaviest]
        names = " and ".join(dict.fromkeys(either if name in self.alternatives else f"'{name}'" for name in deciding))
        return f"{self.threshold:g} or more from {names}"


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that `k` of a row's `samples`, drawn without replacement, hold one of the `passed`."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
