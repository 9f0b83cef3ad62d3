"""Finds out which columns of a row the reward functions and the environments read."""

from collections.abc import Iterable, Mapping

from framework.data import ColumnUse
from framework.rl.rewards.base import ENVIRONMENTS, GIVEN_ARGUMENTS
from framework.rl.rewards.keywords import Function, Reading, keywords_read


def column_use(rewards: Iterable[Function], resets: Mapping[str | None, Function]) -> ColumnUse:
    """Return what these functions read. `resets` are by their environment's name, which is None for a single one."""
    of_rewards = list(map(keywords_read, rewards))
    of_resets = list(map(keywords_read, resets.values()))
    return ColumnUse(
        by_rewards=_names(of_rewards),
        by_reset=_names(of_resets),
        rewards_take_all=any(one.takes_all for one in of_rewards),
        reset_takes_all=any(one.takes_all for one in of_resets),
        has_environment=bool(resets),
        environments=tuple(name for name in resets if name is not None),
    )


def _names(readings: Iterable[Reading]) -> tuple[str, ...]:
    return tuple(sorted({name for one in readings for name in one.names}.difference(GIVEN_ARGUMENTS, [ENVIRONMENTS])))
