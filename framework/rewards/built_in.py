"""The built-in reward functions that need no model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework.core.config.checker import Count, Name, Natural
from framework.core.files import read_json_file
from framework.rewards.base import REWARDS, Reward, text_of

_CODE_BLOCK = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def _answer_of(completion: Any) -> str:
    """Return what follows any reasoning. Reasoning that has not ended holds no answer."""
    return text_of(completion).rpartition("</think>")[2].partition("<think>")[0].strip()


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"'pattern' is not a regular expression ({error}).") from None


@REWARDS.register_module(module_name="math")
class MathAnswer(Reward):
    """Gives 1 if the answer equals the column `solution` as math-verify judges it, and otherwise 0."""

    scores_each_alone = True

    def __call__(self, completions: Sequence[Any], solution: Sequence[Any]) -> list[float | None]:
        return list(map(self._score, completions, solution))

    def _score(self, completion: Any, solution: Any) -> float | None:
        from math_verify import parse, verify

        text = "" if solution is None else str(solution).strip()
        if "####" in text:  # GSM8K's worked solutions end so.
            text = text.rpartition("####")[2].strip().rstrip("!.").replace(",", "")
        # Data sets give a formula bare, and math-verify finds one only between delimiters.
        is_bare = not re.search(r"\$|\\boxed|\\[(\[]|\n|(?<![\\{A-Za-z])[A-Za-z]{3,} ", text)
        expected = parse(f"${text}$" if is_bare else text) if text else []
        return float(verify(expected, parse(_answer_of(completion)))) if expected else None


@REWARDS.register_module(module_name="exact-match")
class ExactMatch(Reward):
    """Gives 1 if the answer is the column `solution`, or one of a list of them, and otherwise 0.

    Args:
        pattern: A regular expression whose last match, or that match's first group, is the answer.
        ignore_case: Whether capitals make no difference.
    """

    scores_each_alone = True

    def __init__(self, pattern: Name | None = None, ignore_case: bool = False) -> None:
        self.pattern, self.ignore_case = pattern and _compiled(pattern), ignore_case

    def __call__(self, completions: Sequence[Any], solution: Sequence[Any]) -> list[float | None]:
        return list(map(self._score, completions, solution))

    def _score(self, completion: Any, solution: Any) -> float | None:
        if solution is None:
            return None
        answer = _answer_of(completion)
        if self.pattern:
            if not (matches := list(self.pattern.finditer(answer))):
                return 0.0
            answer = matches[-1][min(1, self.pattern.groups)] or ""
        texts = [str(one).strip() for one in (answer, *(solution if isinstance(solution, list) else [solution]))]
        answer, *accepted = (text.casefold() if self.ignore_case else text for text in texts)
        return float(answer in accepted)


@REWARDS.register_module(module_name="regex")
class Regex(Reward):
    """Gives 1 if `pattern` is found in the completion, reasoning included, and otherwise 0. A dot matches a newline."""

    scores_each_alone = True

    def __init__(self, pattern: Name) -> None:
        self.pattern = _compiled(pattern)

    def __call__(self, completions: Sequence[Any]) -> list[float]:
        return [float(self.pattern.search(text_of(completion)) is not None) for completion in completions]


@REWARDS.register_module(module_name="json-schema")
class JsonSchema(Reward):
    """Gives 1 if the answer, bare or as one code block, is JSON that fits `schema`, which is an object or a file."""

    scores_each_alone = True

    def __init__(self, schema: dict[str, Any] | Name) -> None:
        import jsonschema
        import referencing

        document = read_json_file(Path(schema).expanduser()) if isinstance(schema, str) else schema
        validator = jsonschema.validators.validator_for(document)
        try:
            validator.check_schema(document)
        except jsonschema.SchemaError as error:
            raise ValueError(f"'schema' is no JSON Schema: {error.message}.") from None
        self.validator = validator(document, registry=referencing.Registry())  # An empty one fetches no reference.

    def __call__(self, completions: Sequence[Any]) -> list[float]:
        return [float(self._fits(_answer_of(completion))) for completion in completions]

    def _fits(self, text: str) -> bool:
        block = _CODE_BLOCK.fullmatch(text)
        try:  # `int` refuses NaN and Infinity, which are not JSON.
            return self.validator.is_valid(json.loads(block[1] if block else text, parse_constant=int))
        except (RecursionError, ValueError):
            return False


@REWARDS.register_module(module_name="length-penalty")
class LengthPenalty(Reward):
    """Gives 0 up to `free_tokens` tokens, and falls evenly to -1 at `max_tokens`."""

    scores_each_alone = True

    def __init__(self, max_tokens: Count, free_tokens: Natural = 0) -> None:
        if free_tokens >= max_tokens:
            raise ValueError("'free_tokens' should be less than 'max_tokens'.")
        self.max_tokens, self.free_tokens = max_tokens, free_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        span = self.max_tokens - self.free_tokens
        return [max(-1.0, min(0.0, (self.free_tokens - len(ids)) / span)) for ids in completion_ids]
