"""Reward functions, which score sampled completions. REWARDS holds them."""

from framework.rl.rewards import built_in, form, json_schema, reward_model  # noqa: F401  (They register themselves.)
from framework.rl.rewards.base import REWARDS, Reward, check_rewards, required_columns
from framework.rl.rewards.scoring import Completion, RewardScorer, Scores
from framework.rl.rewards.solution_check import SolutionCheck

__all__ = [
    "REWARDS",
    "Completion",
    "Reward",
    "RewardScorer",
    "Scores",
    "SolutionCheck",
    "check_rewards",
    "required_columns",
]
