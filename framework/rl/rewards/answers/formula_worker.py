"""The process in which math-verify compares formulas. It is run as a script, and imports nothing of Espalier.

It reads a JSON list on each line, of a solution, an answer and the allowed relative error, and prints 1 or 0 for each.
"""

import faulthandler
import json
import logging
import signal
import sys
from dataclasses import replace
from typing import Any

CPU_SECONDS = 2
_LAST_RESORT_SECONDS = 30
_LARGEST_OPERAND = 100_000
_DIGITS = 50


class _TimeIsUp(BaseException):
    """It is no `Exception`, so that the libraries' handlers let it pass."""


def _parsed(latex: str) -> Any:
    """Return a formula as sympy holds it. The reader of plain expressions is left out, since it uses `eval`."""
    from math_verify import LatexExtractionConfig, parse

    config = LatexExtractionConfig()
    # Units have been taken off already, and math-verify would take the ab of 2ab for one.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    found = parse(f"\\boxed{{{latex}}}", [config], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _is_vast(formula: Any) -> bool:
    """Return whether working it out would take a power or a factorial with millions of digits."""
    import sympy  # type: ignore[import-untyped]

    for part in sympy.postorder_traversal(formula):
        if isinstance(part, sympy.Pow | sympy.factorial | sympy.binomial | sympy.gamma):
            size = abs(part.args[-1].evalf(5))
            if size.is_Float and size > _LARGEST_OPERAND:
                return True
    return False


def _are_equal(solution: str, answer: str, relative_error: float) -> bool:
    import sympy
    from math_verify import verify

    formulas = [_parsed(solution), _parsed(answer)]
    if any(one is None for one in formulas):
        return False
    formulas = [one.as_immutable() if isinstance(one, sympy.MatrixBase) else one for one in formulas]
    if any(map(_is_vast, formulas)):
        return bool(formulas[0] == formulas[1])
    floats = {number for one in formulas for number in one.atoms(sympy.Float)}
    exact = [one.xreplace({number: sympy.Rational(str(number)) for number in floats}) for one in formulas]
    if all(_is_number(one) for one in formulas):
        expected, given = (one.evalf(_DIGITS, chop=False) for one in exact)
        if expected.is_finite and given.is_finite and expected != 0:
            error = abs((given - expected) / expected).evalf(_DIGITS)
            if floats and not exact[0].is_Integer:
                return bool(error <= relative_error)
            if error > 10.0 ** (10 - _DIGITS):
                return False
            return bool(verify(*exact, numeric_precision=1000, timeout_seconds=None))
    # math-verify rounds to six places, which would make all tiny numbers equal.
    sizes = [abs(part.evalf(5)) for one in formulas for part in sympy.preorder_traversal(one) if _is_number(part)]
    if any(size.is_Float and 0 < size < 0.01 for size in sizes):
        return bool(verify(*exact, numeric_precision=1000, timeout_seconds=None))
    return bool(verify(*formulas, timeout_seconds=None))


def _is_number(formula: Any) -> bool:
    import sympy

    return isinstance(formula, sympy.Expr) and bool(formula.is_number) and not formula.has(sympy.UnevaluatedExpr)


def _interrupt(number: int, frame: object) -> None:
    raise _TimeIsUp


def _limit(seconds: float) -> None:
    """Limit the processor's time and not the clock's, so that a busy machine changes no reward."""
    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, _interrupt)
        signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)


def _verdict(line: str) -> bool:
    faulthandler.dump_traceback_later(_LAST_RESORT_SECONDS, exit=True)
    try:
        try:
            _limit(CPU_SECONDS)
            return _are_equal(*json.loads(line))
        finally:
            _limit(0)
            faulthandler.cancel_dump_traceback_later()
    except (Exception, _TimeIsUp):  # sympy raises errors of any class for a formula that makes no sense.
        return False


def main() -> None:
    """Print 1 once the libraries have loaded and work, and then answer until the input ends."""
    logging.disable()
    print(int(_are_equal(r"\frac{x}{\sqrt{4}}", "0.5x", 0)), flush=True)
    for line in sys.stdin:
        print(int(_verdict(line)), flush=True)


if __name__ == "__main__":
    main()
