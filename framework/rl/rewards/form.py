"""The rewards for a completion's form: a pattern in it, and its length."""

import re
from collections.abc import Sequence

from framework.config import Count, Name, Natural
from framework.data.tokens.replies import text_with_reasoning
from framework.rl.rewards.base import REWARDS, RuleReward, TextOrMessages


def compiled_pattern(pattern: str) -> re.Pattern[str]:
    """Compile the option `pattern`, in which a dot matches a newline."""
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"'pattern' is not a regular expression ({error}).") from None


@REWARDS.register_module(module_name="regex")
class Regex(RuleReward):
    """Gives 1 if `pattern` is found in the completion, reasoning included, and otherwise 0. A dot matches a newline."""

    only_shapes = True

    def __init__(self, pattern: Name) -> None:
        self.pattern = compiled_pattern(pattern)

    def __call__(self, completions: Sequence[TextOrMessages]) -> list[float]:
        return [float(self.pattern.search(text_with_reasoning(completion)) is not None) for completion in completions]


@REWARDS.register_module(module_name="length-penalty")
class LengthPenalty(RuleReward):
    """Gives 0 up to `free_tokens` tokens, and falls evenly to -1 at `max_tokens`."""

    only_shapes = True

    def __init__(self, max_tokens: Count, free_tokens: Natural = 0) -> None:
        if free_tokens >= max_tokens:
            raise ValueError("'free_tokens' should be less than 'max_tokens'.")
        self.free_tokens = free_tokens
        self.span = max_tokens - free_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [max(-1.0, min(0.0, (self.free_tokens - len(ids)) / self.span)) for ids in completion_ids]
