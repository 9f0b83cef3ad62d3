"""The built-in reward functions that need no model."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.config import Count, Name, Natural
from framework.core import warn
from framework.core.files import read_json_file
from framework.rl.rewards.base import REWARDS, Reward, TextOrMessages, text_of

if TYPE_CHECKING:
    from referencing import Resource

_CODE_BLOCK = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_DELIMITER = r"\$|\\boxed|\\[(\[]|\n"  # math-verify finds a formula only between these, and people write one bare.
_EXCERPT_CHARACTERS = 120


def _warn_briefly(record: logging.LogRecord) -> bool:
    """Stand in for math-verify's own warning, which quotes a whole completion with its control characters."""
    if record.levelno >= logging.WARNING:
        message = record.getMessage()
        rest = f" and {len(message) - _EXCERPT_CHARACTERS:,} more characters" * (len(message) > _EXCERPT_CHARACTERS)
        warn(f"the reward 'math' gave up on a text: {message[:_EXCERPT_CHARACTERS]!r}{rest}.")
    return False


def _answer_of(completion: TextOrMessages) -> str:
    """Return what follows any reasoning. Reasoning that has not ended holds no answer."""
    return text_of(completion).rpartition("</think>")[2].partition("<think>")[0].strip()


def _with_reasoning(completion: TextOrMessages) -> str:
    """In a run with tools, the parser has moved the reasoning out of the content."""
    reasoning = None if isinstance(completion, str) else completion[-1].get("reasoning_content")
    return text_of(completion) if reasoning is None else f"<think>\n{reasoning}\n</think>\n\n{text_of(completion)}"


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise ValueError(f"'pattern' is not a regular expression ({error}).") from None


class _RuleReward(Reward):
    scores_each_alone = True


@REWARDS.register_module(module_name="math")
class MathAnswer(_RuleReward):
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
        answer = _answer_of(completion)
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
class ExactMatch(_RuleReward):
    """Gives 1 if the answer is the column `solution`, or one of a list of them, and otherwise 0.

    Args:
        pattern: A regular expression whose last match, or that match's first group, is the answer.
        ignore_case: Whether capitals make no difference.
    """

    def __init__(self, pattern: Name | None = None, ignore_case: bool = False) -> None:
        self.pattern = _compiled(pattern) if pattern else None
        self.ignore_case = ignore_case

    def __call__(self, completions: Sequence[TextOrMessages], solution: Sequence[object]) -> list[float | None]:
        return list(map(self._score, completions, solution))

    def _score(self, completion: TextOrMessages, solution: object) -> float | None:
        if solution is None:
            return None
        answer = _answer_of(completion)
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


@REWARDS.register_module(module_name="regex")
class Regex(_RuleReward):
    """Gives 1 if `pattern` is found in the completion, reasoning included, and otherwise 0. A dot matches a newline."""

    def __init__(self, pattern: Name) -> None:
        self.pattern = _compiled(pattern)

    def __call__(self, completions: Sequence[TextOrMessages]) -> list[float]:
        return [float(self.pattern.search(_with_reasoning(completion)) is not None) for completion in completions]


@REWARDS.register_module(module_name="json-schema")
class JsonSchema(_RuleReward):
    """Gives 1 if the answer, bare or as one code block, is JSON that fits `schema`, which is an object or a file."""

    def __init__(self, schema: dict[str, Any] | Name) -> None:
        import jsonschema
        import referencing.jsonschema

        document = read_json_file(Path(schema).expanduser()) if isinstance(schema, str) else schema
        self.file_content = document if isinstance(schema, str) else None
        validator = jsonschema.validators.validator_for(document)
        try:
            validator.check_schema(document)
        except jsonschema.SchemaError as error:
            raise ValueError(f"'schema' is no JSON Schema: {error.message}.") from None
        if not (isinstance(document, dict) and document.keys() & validator.VALIDATORS.keys()):
            raise ValueError("'schema' has no keyword such as 'type', so all JSON would fit. Give the schema itself.")
        registry = referencing.Registry[Any]()  # An empty one fetches no reference.
        root = referencing.Resource.from_contents(document, referencing.jsonschema.DRAFT202012)
        for reference in _dangling_references(root, registry.resolver_with_root(root)):
            raise ValueError(f"'schema' has no part '{reference}', and nothing is fetched. Put it under '$defs'.")
        self.validator = validator(_exact_json(json.dumps(document)), registry=registry)

    def __call__(self, completions: Sequence[TextOrMessages]) -> list[float]:
        return [float(self._fits(_answer_of(completion))) for completion in completions]

    def _fits(self, text: str) -> bool:
        block = _CODE_BLOCK.fullmatch(text)
        try:
            return self.validator.is_valid(_exact_json(block[1] if block else text))
        except (ArithmeticError, RecursionError, ValueError):
            return False


def _exact_json(text: str) -> object:
    """Read fractions as decimals, so that 0.07 is a multiple of 0.01. `int` refuses NaN, which is not JSON."""

    def number(written: str) -> int | Decimal:
        return int(float(written)) if float(written).is_integer() else Decimal(written)

    return json.loads(text, parse_float=number, parse_constant=int)


def _dangling_references(part: "Resource[Any]", resolver: Any) -> Iterator[str]:
    from referencing.exceptions import Unresolvable

    if isinstance(part.contents, dict) and (reference := part.contents.get("$ref")):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            yield reference
    for child in part.subresources():
        yield from _dangling_references(child, resolver.in_subresource(child))


@REWARDS.register_module(module_name="length-penalty")
class LengthPenalty(_RuleReward):
    """Gives 0 up to `free_tokens` tokens, and falls evenly to -1 at `max_tokens`."""

    def __init__(self, max_tokens: Count, free_tokens: Natural = 0) -> None:
        if free_tokens >= max_tokens:
            raise ValueError("'free_tokens' should be less than 'max_tokens'.")
        self.free_tokens = free_tokens
        self.span = max_tokens - free_tokens

    def __call__(self, completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [max(-1.0, min(0.0, (self.free_tokens - len(ids)) / self.span)) for ids in completion_ids]
