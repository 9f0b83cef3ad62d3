"""What online training needs besides the engine: episodes, tools, environments, rewards and vLLM."""

from framework.rl.environments import ENVIRONMENTS, EnvironmentFault
from framework.rl.rewards import REWARDS
from framework.rl.tools import TOOLS

__all__ = ["ENVIRONMENTS", "REWARDS", "TOOLS", "EnvironmentFault"]
