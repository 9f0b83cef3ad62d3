"""What online training needs besides the engine: episodes, tools, reward functions and the vLLM client."""

from framework.rl.rewards import REWARDS
from framework.rl.tools import TOOLS

__all__ = ["REWARDS", "TOOLS"]
