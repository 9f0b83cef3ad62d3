"""Reads an answer that is JSON, and compares it with a solution that is an object or a list."""

import json
from decimal import Decimal


def read_json(text: str) -> object:
    """Read JSON that is bare or one code block, or raise a ValueError.

    Fractions become decimals, so that 0.07 is a multiple of 0.01. `int` refuses NaN, which is not JSON.
    """

    def number(written: str) -> int | Decimal:
        return int(float(written)) if float(written).is_integer() else Decimal(written)

    if text.startswith("```") and text.endswith("```"):
        text = text[3:-3]
        text = text[4:] if text[:4].lower() == "json" else text
    try:
        return json.loads(text, parse_float=number, parse_constant=int)
    except (ArithmeticError, RecursionError) as error:
        raise ValueError("the JSON is too large") from error


def is_json_of(answer: str, solution: object) -> bool:
    """Return whether an answer is JSON with the solution's value, in any layout and order of keys."""
    try:
        return _are_same(read_json(answer), read_json(json.dumps(solution)))
    except ValueError:
        return False


def _are_same(answer: object, solution: object) -> bool:
    if isinstance(answer, dict) and isinstance(solution, dict):
        # A key whose value is null may be left out, since Parquet gives each row the keys of all the others.
        return answer.keys() <= solution.keys() and all(_are_same(answer.get(key), solution[key]) for key in solution)
    if isinstance(answer, list) and isinstance(solution, list):
        return len(answer) == len(solution) and all(map(_are_same, answer, solution))
    return answer == solution and isinstance(answer, bool) == isinstance(solution, bool)
