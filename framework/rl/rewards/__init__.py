"""Reward functions, which score sampled completions. REWARDS holds them, and the built-in ones register on import."""

from framework.rl.rewards import exact_match, form, json_schema, math_answer, reward_model  # noqa: F401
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
