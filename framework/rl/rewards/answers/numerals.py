"""Reads plain numbers exactly, with any grouping, decimal sign, exponent or word of scale, and compares them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from framework.rl.rewards.answers.scales import SCALES, one_of

RELATIVE_ERROR = Fraction(1, 10**5)
"""How far a rounded number may lie from the one that it stands for."""
_FLOAT_NOISE = Fraction(1, 10**14)
_LARGEST_EXACT_FLOAT = 2**53
_LONGEST = 1000

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {
    **{word: value for value, word in enumerate(f"{_ONES} seventeen eighteen nineteen".split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
    **{word: value for value, word in enumerate("零一二三四五六七八九")},
    "两": 2,
}


DIGITS = r"(?:\d{1,3}(?:[ ']\d{3}(?!\d))++(?:[.,]\d++)?|\d++(?:[.,]\d++)*+|(?<![\w.])\.\d++)"
"""A pattern for a number's digits with the signs between them."""
SCALE = one_of(SCALES)
PERCENT = r"(?:%|(?i:percent|per cent|prozent|pour cent|por ciento)|パーセント)"
_EXPONENT = r"[eE]([-+]?\d{1,3})| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?[{(]?([-+]?\d{1,3})[})]?"
_DECIMAL = re.compile(rf"({DIGITS})\.?(?:{_EXPONENT})?")
_FRACTION = re.compile(r"(?:(\d+) )?(\d+) ?/ ?(\d+)|(\d+)? ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_REPEATING = re.compile(r"(\d*)\.(\d*) ?\\overline\{(\d+)\}")
_PARTS = re.compile(r"(\w+?)分[之の](\w+)")
_WORD = re.compile(rf"(?:({SCALE})|({one_of(_SMALL)})|(\d++(?:[.,]\d++)?))(?: and |[ -])?")
IN_WORDS = rf"(?:(?:{SCALE}|{one_of(_SMALL)})(?: and |[ -]|分[之の])?)+"
_SIGNED = re.compile(rf"(\+|-|负|(?i:minus|negative))? ?(.+?) ?({PERCENT})?")
_GROUPED = {sign: re.compile(rf"[1-9]\d{{0,2}}(?:[{sign}]\d\d)*(?:[{sign}]\d{{3}})+") for sign in ".,"}


@dataclass(frozen=True)
class Number:
    """One reading of a written number.

    Attributes:
        step: The value of its last written place, or 0 if it is exact.
        is_percent: Whether it is followed by a percent sign, which `value` leaves out.
    """

    value: Fraction
    step: Fraction = Fraction(0)
    is_percent: bool = False

    def times(self, factor: Fraction | int) -> "Number":
        """Return the multiple of this number."""
        return replace(self, value=self.value * factor, step=abs(self.step * factor))


def read_numbers(text: str, decimal_comma: bool = False) -> list[Number]:
    """Return what a text may mean if it is one number, and otherwise nothing.

    With `decimal_comma`, 2.500 and 2,500 each have two readings, since models mix the styles in such languages.
    """
    match = _SIGNED.fullmatch(text) if len(text) <= _LONGEST else None
    if match is None:
        return []
    sign = 1 if match[1] in (None, "+") else -1
    return [
        replace(one.times(sign), is_percent=one.is_percent or bool(match[3]))
        for one in _unsigned(match[2], decimal_comma)
    ]


def are_equal(answer: Number, solution: Number) -> bool:
    """Return whether an answer is the solution. Beside a bare number, 50% is both 50 and 0.5."""
    pairs = [(answer, solution)]
    if answer.is_percent != solution.is_percent:
        hundredth = Fraction(1, 100)
        pairs += [(answer.times(hundredth), solution) if answer.is_percent else (answer, solution.times(hundredth))]
    return any(_are_close(*pair) for pair in pairs)


def _are_close(answer: Number, solution: Number) -> bool:
    """An integer must be met exactly. Otherwise one may be the other rounded, within `RELATIVE_ERROR`."""
    distance = abs(answer.value - solution.value)
    size = abs(solution.value)
    is_integer = size.denominator == 1 and (not solution.step or size <= _LARGEST_EXACT_FLOAT)
    step = max(answer.step, solution.step)
    if is_integer or not step:
        return not distance
    return distance <= size * _FLOAT_NOISE or (distance < step and distance <= size * RELATIVE_ERROR)


def _unsigned(text: str, decimal_comma: bool) -> Iterator[Number]:
    if match := _DECIMAL.fullmatch(text):
        exponent = match[2] or match[3]
        for number in _decimals(match[1], decimal_comma):
            if exponent:
                number = replace(number, step=number.step or Fraction(1)).times(Fraction(10) ** int(exponent))
            yield number
    elif match := _FRACTION.fullmatch(text):
        *whole, numerator, denominator = (int(part) for part in match.groups() if part)
        if denominator:
            yield Number(sum(whole) + Fraction(numerator, denominator))
    elif match := _REPEATING.fullmatch(text):
        whole_part, places, period = match.groups()
        unshifted = int(whole_part + places or 0) + Fraction(int(period), 10 ** len(period) - 1)
        yield Number(unshifted / 10 ** len(places))
    elif match := _PARTS.fullmatch(text):  # 三分之一 is a third, and 百分之五 is 5%.
        if (parts := _in_words(match[1])) and (taken := _in_words(match[2])) is not None:
            yield Number(taken, is_percent=True) if match[1] == "百" else Number(taken / parts)
    elif (value := _in_words(text)) is not None:
        yield Number(value)


def _decimals(digits: str, decimal_comma: bool) -> list[Number]:
    digits = digits.replace(" ", "").replace("'", "")
    readings = []
    for point, separator in (".,", ",."):
        whole, _, places = digits.partition(point)
        if (not whole or whole.isdigit() or _GROUPED[separator].fullmatch(whole)) and (not places or places.isdigit()):
            step = Fraction(1, 10 ** len(places))
            readings.append(Number(int(whole.replace(separator, "") + places) * step, step * bool(places)))
    return list(dict.fromkeys(readings)) if decimal_comma else readings[:1]


def _in_words(text: str) -> Fraction | None:
    """Read a number such as forty-two, 2.5 million, 四十二 or 3万5千."""
    words = list(_WORD.finditer(text))
    if not words or sum(len(word[0]) for word in words) != len(text):
        return None
    terms: list[Fraction] = []
    room: Fraction | None = None  # What the next term must stay below, so that "one two" is no number.
    for scale, small, digits in (word.groups() for word in words):
        if not digits and (scale or small).casefold() not in SCALES.keys() | _SMALL.keys():
            return None  # A pattern that ignores case takes a dotless i for an i.
        if scale:
            factor = SCALES[scale.casefold()]
            smaller = [term for term in terms if term < factor]
            terms = [term for term in terms if term >= factor] + [Fraction(sum(smaller) or 1) * factor]
            room = Fraction(factor)
            continue
        value = Fraction(_SMALL[small.casefold()]) if small else _decimals(digits, False)[0].value
        if room is not None and value >= room:
            return None
        terms.append(value)
        if small != "零":
            room = Fraction(10 if small and value >= 20 else 0)
    return Fraction(sum(terms))
