"""The built-in reward functions that need no model."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from framework.config import Name
from framework.core import warn
from framework.rl.rewards.base import REWARDS, RuleReward, TextOrMessages, answer_of
from framework.rl.rewards.form import compiled_pattern

_DELIMITER = r"\$|\\boxed|\\[(\[]|\n"  # math-verify finds a formula only between these, and people write one bare.
_EXCERPT_CHARACTERS = 120


def _warn_briefly(record: logging.LogRecord) -> bool:
    """Stand in for math-verify's own warning, which quotes a whole completion with its control characters."""
    if record.levelno >= logging.WARNING:
        message = record.getMessage()
        rest = f" and {len(message) - _EXCERPT_CHARACTERS:,} more characters" * (len(message) > _EXCERPT_CHARACTERS)
        warn(f"the reward 'math' gave up on a text: {message[:_EXCERPT_CHARACTERS]!r}{rest}.")
    return False


@REWARDS.register_module(module_name="math")
class MathAnswer(RuleReward):
    """Gives 1 if the answer equals the column `solution` as math-verify judges it, and otherwise 0."""

    def __call__(self, completions: Sequence[TextOrMessages], solution: Sequence[object]) -> list[float | None]:
        logger = logging.getLogger("math_verify.parser")
        logger.addFilter(_warn_briefly)
        try:
            return list(map(self._score, completions, solution))
        finally:
            logger.removeFilter(_warn_briefly)

    def _score(self, completion: TextOrMessages, solution: object) -> float | None:
        from math_verify import parse, verify

        accepted = [one for one in map(_parsed_solution, solution if isinstance(solution, list) else [solution]) if one]
        if not accepted:
            return None
        answer = answer_of(completion)
        answer = [answer, *re.findall(r"<answer>(.*?)</answer>", answer, re.DOTALL)][-1].strip()
        is_formula = not re.search(rf"{_DELIMITER}|(?<![\\A-Za-z])[A-Za-z]{{2}}", answer)
        given = parse(f"${answer.rstrip('.')}$" if is_formula else answer)
        return float(any(verify(expected, given) for expected in accepted))


def _parsed_solution(solution: object) -> list[object]:
    from math_verify import parse

    # As text, 1e-05 would be Euler's number minus 5.
    text = f"{Decimal(repr(float(solution))):f}" if isinstance(solution, float) else str(solution).strip()
    if "####" in text and "\\boxed" not in text:  # GSM8K's worked solutions end so.
        text = text.rpartition("####")[2].strip().rstrip("!.").replace(",", "")
    is_bare = not re.search(rf"{_DELIMITER}|(?<![\\{{A-Za-z])[A-Za-z]{{3,}} ", text)
    return parse(f"${text}$" if is_bare else text) if text and solution is not None else []


@REWARDS.register_module(module_name="exact-match")
class ExactMatch(RuleReward):
    """Gives 1 if the answer is the column `solution`, or one of a list of them, and otherwise 0.

    Args:
        pattern: A regular expression whose last match, or that match's first group, is the answer.
        ignore_case: Whether capitals make no difference.
    """

    def __init__(self, pattern: Name | None = None, ignore_case: bool = False) -> None:
        self.pattern = compiled_pattern(pattern) if pattern else None
        self.ignore_case = ignore_case

    def __call__(self, completions: Sequence[TextOrMessages], solution: Sequence[object]) -> list[float | None]:
        return list(map(self._score, completions, solution))

    def _score(self, completion: TextOrMessages, solution: object) -> float | None:
        if solution is None:
            return None
        answer = answer_of(completion)
        if self.pattern:
            matches = list(self.pattern.finditer(answer))
            if not matches:
                return 0.0
            answer = matches[-1][min(1, self.pattern.groups)] or ""
        accepted = solution if isinstance(solution, list) else [solution]
        return float(any(self._is_same(answer.strip(), one) for one in accepted))

    def _is_same(self, answer: str, solution: object) -> bool:
        """A solution that is a number or a truth value has no spelling of its own."""
        if isinstance(solution, int | float) and not isinstance(solution, bool):
            with suppress(ArithmeticError):
                return Decimal(answer) == Decimal(str(solution))
        text = str(solution).strip()
        if self.ignore_case or isinstance(solution, bool):
            return answer.casefold() == text.casefold()
        return answer == text
