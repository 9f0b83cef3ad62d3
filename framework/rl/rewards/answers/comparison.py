"""Tells whether two terms mean the same. Plain numbers are compared here, and only the rest goes to math-verify."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property

from framework.rl.rewards.answers import units
from framework.rl.rewards.answers.final_answer import Given
from framework.rl.rewards.answers.formulas import are_equivalent
from framework.rl.rewards.answers.intervals import INFINITY, Interval, solved_intervals, written_intervals
from framework.rl.rewards.answers.numerals import DIGITS, PERCENT, SCALE, Number, are_equal, read_numbers
from framework.rl.rewards.answers.scales import is_counted_in
from framework.rl.rewards.answers.spelling import plain_math
from framework.rl.rewards.answers.terms import has_variable, is_balanced
from framework.rl.rewards.answers.vocabulary import ASKED_UNIT, ASKS_FOR_SEVERAL, DECIMAL_COMMA_LANGUAGE

_LONGEST_FORMULA = 1000
_DEEPEST_FORMULA = 12
_END_OF_QUESTION = 4000
_CURRENCY = re.compile(rf"\\?([{units.CURRENCIES}]) ?")
_EQUALS = re.compile(r"(?<![<>!])=|\\approx|~")
_E_NOTATION = re.compile(r"(?<=\d)[eE]([-+]?\d++)")
_VERBATIM = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}|\d++(?:\.\d\d?){2,}|[A-Z][A-Za-z]*+\d[A-Za-z\d]*+")
_COMMAS = re.compile(r"-?\d++(?:,-?(?:0|[1-9]\d*+))++")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+")
_IN_BASE = re.compile(r"\(?([0-9A-F.]++)\)?_\{? ?(\d++) ?\}?")
_SHARE = rf"{PERCENT}|百分|процент|porcentaje|pourcentage|퍼센트"
_ROUNDED = re.compile(r"(.+?) ?\\approx ?(-?\d{1,15}\.(\d{1,15}))(?:\.\.\.|\\l?dots)?")
_ASKS_FOR_RANGE = re.compile(r"inequalit|range|interval|domain|values|[<>]|\\[lg]eq?\b|不等式|范围|区间|[义值]域", re.I)
_ASKS_FOR_POINT = re.compile(r"\b(?:point|pair|coordinate|vertex|cent(?:er|re))|坐标", re.I)
_TIME = re.compile(r"\d\d?:\d\d(?::\d\d)?")


@dataclass(frozen=True)
class Question:
    """What a problem tells about how to read an answer to it.

    Attributes:
        written: The problem's text.
        answer: The passage that answers it.
        has_written_solution: Whether the solution is text, whose signs then depend on the language too.
    """

    written: str = ""
    answer: str = ""
    has_written_solution: bool = True

    @cached_property
    def text(self) -> str:
        """The problem in the spelling of a passage."""
        return plain_math(self.written[-_END_OF_QUESTION:])

    @cached_property
    def given(self) -> Given:
        """The numbers that the problem gives, and the unit that it asks for."""
        asked = ASKED_UNIT.findall(self.text)
        return Given(frozenset(re.findall(DIGITS, self.text)), asked[-1].casefold() if asked else None)

    @cached_property
    def asks_for_several(self) -> bool:
        """Whether the answer is to be a list, such as all the roots."""
        return bool(ASKS_FOR_SEVERAL.match(self.text))

    @cached_property
    def writes_decimal_comma(self) -> bool:
        """Whether the problem itself writes 3.5 as 3,5, to judge by its numbers or else by its language."""
        if re.search(r"\d\.\d\d?(?![\d.])", self.text):
            return False
        has_one = re.search(r"(?<!\S)\d++,\d\d? [^\W\d]", self.text) and not self.asks_for_several
        return bool(has_one) or Question(answer=self.text).has_decimal_comma

    @cached_property
    def has_decimal_comma(self) -> bool:
        """Whether it or the answer is in a language that writes a thousand as 1.000."""
        signs = {sign.casefold() for sign in DECIMAL_COMMA_LANGUAGE.findall(f"{self.text} {self.answer}")}
        is_english = re.search(r"\b(?:the|how|what|is)\b", self.answer if signs else "", re.IGNORECASE)
        return bool(signs) and not is_english


def is_plain_number(text: str) -> bool:
    """Return whether a text is one number and nothing else."""
    return bool(read_numbers(text))


def is_verbatim(text: str) -> bool:
    """Return whether a text is a date, a version or a name such as CO2, which must not be worked out."""
    return bool(_VERBATIM.fullmatch(text))


def are_same(answer: str, solution: str, question: Question) -> bool:
    """Return whether the text of an answer's term means what the solution's does."""
    if _tight(answer) == _tight(solution):
        return True
    exact = _before_rounding(answer), _before_rounding(solution)
    if exact != (answer, solution) and are_same(*exact, question):
        return True
    for one, other in ((answer, solution), (solution, answer)):
        if (solved := solved_intervals(one)) and (written := written_intervals(other)):
            return _are_same_intervals(solved, written, question)
    if units.contradict(*("".join(_CURRENCY.findall(text)[-1:]) for text in (answer, solution))):
        return False
    answer = _CURRENCY.sub("", answer).strip()
    solution = _CURRENCY.sub("", solution).strip()
    in_bases = [match for text in (answer, solution) if (match := _IN_BASE.fullmatch(text))]
    if len(in_bases) == 2:
        return len({(match[1].lstrip("0"), match[2]) for match in in_bases}) == 1
    if _may_be_list(solution) and question.has_written_solution:
        if not question.writes_decimal_comma:
            solution = solution.replace(",", ", ")
        elif question.asks_for_several:  # It may be one root or two, so only its own spelling is surely right.
            return answer.rpartition("=")[2].strip() == solution
    is_listing = _is_list(solution) or question.asks_for_several
    if _may_be_list(answer) and is_listing and not question.writes_decimal_comma:
        answer = answer.replace(",", ", ")
    is_ambiguous = bool(re.search(r"\d[.,]\d{3}", f"{answer} {solution}")) and question.has_decimal_comma
    expected = _results(solution, is_ambiguous and question.has_written_solution)
    given = _results(answer, is_ambiguous)
    if (scale := re.search(rf" ?({SCALE})\Z", answer)) and is_counted_in(scale[1], question.text):
        given += _results(answer[: scale.start()], is_ambiguous)  # The problem may ask how many millions.
    if expected and not expected[0].is_percent and abs(expected[0].value) < 1 and not re.search(_SHARE, question.text):
        # The solution is a share itself, so 0.5% is not a half.
        given = [Number(one.value / 100, one.step / 100) if one.is_percent else one for one in given]
    if expected and given and not _name_other_variables(answer, solution):
        return any(itertools.starmap(are_equal, itertools.product(given, expected)))
    if _TIME.fullmatch(solution):
        return answer.lstrip("0") == solution.lstrip("0")
    if expected and not given:
        result = _EQUALS.split(answer)[-1]
        is_echo = _tight(result) in _tight(question.text) and not re.search(r"[A-Za-z]{2}", _plain_signs(result))
        if is_echo or _is_list(answer) or (has_variable(result) and "_" not in result):
            return False
        return _are_equivalent(result, _latex(expected[0], solution))
    return _are_equivalent(_latex(given[0], answer) if given and "=" not in answer else answer, solution)


def _before_rounding(text: str) -> str:
    """Return a formula without the decimal that follows it, if that really is its rounded value."""
    match = _ROUNDED.fullmatch(text) if len(text) < _LONGEST_FORMULA else None
    if match is None or not float(match[2]) or not is_balanced(match[1]):
        return text
    error = 10 ** -len(match[3]) / abs(float(match[2]))
    return match[1] if are_equivalent(_for_math_verify(_EQUALS.split(match[1])[-1]), match[2], error) else text


def _are_same_intervals(solved: list[Interval], written: list[Interval], question: Question) -> bool:
    """`(1, 3)` may be a point, so it is an interval only where the question suggests one."""
    first = written[0]
    may_be_point = len(written) == 1 and first.brackets == "()" and INFINITY not in first.low + first.high
    if may_be_point and (_ASKS_FOR_POINT.search(question.text) or not _ASKS_FOR_RANGE.search(question.text)):
        return False

    def fits(one: Interval, other: Interval) -> bool:
        ends = (one.low, other.low), (one.high, other.high)
        return one.brackets == other.brackets and all(are_same(*pair, Question()) for pair in ends)

    return len(solved) == len(written) and all(any(fits(one, other) for one in solved) for other in written)


def _plain_signs(text: str) -> str:
    return re.sub(r"\\times|\\cdot", "*", text).replace("\\div", "/")


def _tight(text: str) -> str:
    """Return a formula without the spaces that mean nothing."""
    return re.sub(r"(?<!\d)(?<!\d,) | (?!\d)", "", _plain_signs(text))


def _may_be_list(text: str) -> bool:
    """Return whether the commas of a text such as -2,1 could divide integers, and do not group thousands."""
    return bool(_COMMAS.fullmatch(text)) and not _THOUSANDS.fullmatch(text)


def _is_list(text: str) -> bool:
    return bool(re.search(r"[,;] |[,;][^\d]", text))


def _results(text: str, decimal_comma: bool) -> list[Number]:
    """Return the readings of a number, which may end a chain such as `x = 6 * 7 = 42`."""
    *steps, result = _EQUALS.split(text)
    is_equation = bool(steps) and has_variable(steps[0]) and bool(re.search(r"[-+^]|\d[a-z]", steps[0]))
    if is_equation or any(map(_is_list, steps)):
        return []
    result = result.strip()
    return read_numbers(
        result[1:-1] if result[:1] + result[-1:] == "()" and "," not in result else result, decimal_comma
    )


def _name_other_variables(answer: str, solution: str) -> bool:
    names = [text.partition("=")[0].strip() for text in (answer, solution) if "=" in text]
    return len({name for name in names if len(name) == 1}) > 1


def _latex(number: Number, written: str) -> str:
    """Return a number as math-verify reads it. Only a decimal point tells it that the number may be rounded."""
    value = number.value
    if number.is_percent:
        return _EQUALS.split(written)[-1]
    if number.step and value.denominator > 1:
        places = len(str(number.step.denominator)) - 1
        return f"{value * 10**places}.0 \\times 10^{{{-places}}}"
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _are_equivalent(answer: str, solution: str) -> bool:
    depths = itertools.accumulate((sign in "({[") - (sign in ")}]") for sign in answer)
    if len(answer) > _LONGEST_FORMULA or max(depths, default=0) > _DEEPEST_FORMULA or not is_balanced(answer):
        return False
    return are_equivalent(_for_math_verify(solution), _for_math_verify(answer))


def _for_math_verify(text: str) -> str:
    """It would read the e of 5.2e31 as Euler's number, and two numbers side by side as one."""
    text = _E_NOTATION.sub(lambda exponent: f" \\times 10^{{{int(exponent[1][:100])}}}", text)
    return re.sub(r"(?<=\d) (?=\d)", ", ", text).replace("%", "\\%").replace("°", "^\\circ").replace("\n", " ")
