"""Finds the numbers and formulas in a text, or the letters of a multiple choice."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from framework.rl.rewards.answers.numerals import DIGITS, PERCENT, SCALE, read_numbers
from framework.rl.rewards.answers.units import UNIT, is_known
from framework.rl.rewards.answers.vocabulary import BELOW_ZERO, MINUS, OR

BOX = "\\boxed"
PRODUCT = "abcd|abc|ab|ac|bc|xyz|xy|xz|yz|pqr|pq|mn"
"""A pattern for the letters that are more often a product than a word."""
_FUNCTION = rf"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|log|ln|exp|{PRODUCT})"
_COMMAND = re.compile(rf"\\(?:begin|end|operatorname)\{{\w*+\}}|\\[A-Za-z]++|(?<![A-Za-z]){_FUNCTION}(?![A-Za-z])")
_PROSE = re.compile(r"[A-Za-z]{3}|\b(?:is|to|so|it|of)\b|[^\W\dA-Za-z_\u0370-\u03ff]")
_SYMBOL = r"\\(?!boxed|times|cdot|div|approx|neq?\b)[A-Za-z]++"
_ATOM = (
    rf"(?:{DIGITS}(?:[eE][-+]?\d++)?(?: ?{SCALE}\d*+)*+|{_SYMBOL}|(?<![A-Za-z])(?:{_FUNCTION}|[A-Za-z])"
    r"(?![A-Za-z'])|[(\[][^()\[\]\nA-Za-z\x80-\U0010ffff]{1,60}+[)\]]|[(){}^_]-?|(?<=\d):(?=\d)|!(?=[ ]?[-+*/=)}]))"
)
_CURRENCY = r"(?:\\?\$|[€£¥₹₽₩])"
_OPERATOR = r"(?:[-+*/=<>^]|[<>]=|\\(?:times|cdot|div|approx|pm|leq?|geq?|cup)(?![a-z])|x(?= \d))"
_WITHIN = rf"(?: ?{_OPERATOR} ?-?{_CURRENCY}?| (?=\\(?:pi|sqrt|frac))|(?<=\d) (?=\d++/\d))"
_RUN = rf"(?:(?<![A-Za-z0-9)])-)?(?:{_CURRENCY} ?-?)?{_ATOM}++(?: ?%)?(?:{_WITHIN}{_ATOM}++(?: ?%)?)*+(?: ?{PERCENT})?"
_DELIMITED = r"\$\$([^$]{1,1000}+)\$\$|\\\[(.{1,1000}?)\\\]|\\\((.{1,1000}?)\\\)|(?<!\\)\$([^$\n]{1,1000}+)\$(?!\d)"
_START = re.compile(rf"(?P<box>\\boxed ?\{{)|{_DELIMITED}|(?P<run>{_RUN})", re.DOTALL)
_BARE = re.compile(_RUN)
_ENUMERATOR = re.compile(r"(?:\A|(?<=\n))\d{1,2}(?=[.)] \D)")
_LETTER = re.compile(r"(?<![A-Za-z0-9\\'])(?![AI] (?!(?:or|and|is|because)\b)[a-z])[A-J](?![A-Za-z0-9'])")
_FINAL_UNIT = re.compile(r"(?:(?<=[\d}])|(?<=\\pi)(?= ))( ?)([A-Za-z]{1,2})(?:/[a-z]{1,2})?(?: ?\^\{?-?\d\}?)?\Z")
_NEXT_UNIT = re.compile(rf"\$? ?({UNIT.pattern})", re.IGNORECASE)
_BRACE = re.compile(r"\\[{}]|[{}]")


@dataclass(frozen=True)
class Term:
    """A stretch of a text that could be an answer.

    Attributes:
        start: Where it starts, with any delimiter.
        end: Where it ends, with any delimiter.
        text: What it says.
        unit: The word or sign after it.
    """

    start: int
    end: int
    text: str
    unit: str = ""
    is_boxed: bool = False


def is_formula(text: str) -> bool:
    """Return whether a text has no words of prose."""
    if text.startswith("\\begin"):  # Cases have words in them.
        return True
    bare = _COMMAND.sub(" ", text)
    return not (_PROSE.search(bare) or any(len(word[0]) > 1 for word in OR.finditer(bare)))


def unit_apart(text: str) -> tuple[str, str]:
    """Split a number from a short unit, as in 5m or 3 N. Any other text, such as 5x or 5M, has no unit."""
    match = _FINAL_UNIT.search(text, max(0, len(text) - 20))
    if match and match[0] != "M" and (is_known(match[2]) or (match[1] and match[2] not in "abcnxyz")):
        number = text[: match.start()]
        is_no_variable = len(match[2]) > 1 and is_known(match[2])
        if is_no_variable or read_numbers(number.rpartition("=")[2].strip()):
            return number, match[0].strip()
    return text, ""


def has_variable(text: str) -> bool:
    """Return whether a formula has a letter that is no constant and no part of a function's name."""
    return bool(re.search("[a-df-hj-zA-Z]", _COMMAND.sub(_unless_product, text)))


def _unless_product(command: re.Match[str]) -> str:
    return command[0] if re.fullmatch(PRODUCT, command[0]) else " "


def is_balanced(text: str) -> bool:
    """Return whether each brace of a text has its partner."""
    return _closing_brace(text + "}", 0) == len(text)


def split_list(text: str) -> list[str]:
    """Return the items between the commas and semicolons that stand in no brackets."""
    items = [""]
    depth = 0
    for sign in text:
        depth += (sign in "([{") - (sign in ")]}")
        if sign in ",;" and not depth:
            items.append("")
        else:
            items[-1] += sign
    return [item.strip() for item in items]


def boxes(text: str) -> Iterator[Term]:
    """Yield what each `\\boxed` holds. One that is never closed holds nothing."""
    end = 0
    for match in re.finditer(r"\\boxed ?\{", text):
        if match.start() >= end:
            closing = _closing_brace(text, match.end())
            end = len(text) if closing is None else closing + 1
            yield Term(match.start(), end, text[match.end() : closing or 0].strip(), _unit_at(text, end), True)


def math_terms(text: str) -> Iterator[Term]:
    """Yield the boxes, the formulas between delimiters, and the bare numbers and formulas of a text."""
    position = 0
    for box in boxes(text):
        yield from (_signed(text, term) for term in _unboxed_terms(text, position, box.start))
        yield box
        position = box.end
    yield from (_signed(text, term) for term in _unboxed_terms(text, position, len(text)))


def letter_terms(text: str) -> Iterator[Term]:
    """Yield the boxes, and outside them the capitals that stand alone and are not the words A and I."""
    boxed = list(boxes(text))
    letters = [Term(*match.span(), match[0]) for match in _LETTER.finditer(text)]
    outside = [one for one in letters if not any(box.start <= one.start < box.end for box in boxed)]
    yield from sorted([*boxed, *outside], key=lambda term: term.start)


def _unboxed_terms(text: str, position: int, end: int) -> Iterator[Term]:
    while match := _START.search(text, position, end):
        if not match["run"]:
            content = (match[match.lastindex or 0]).strip()
            if content and is_formula(content):
                position = match.end()
                content, unit = unit_apart(content)
                term = Term(*match.span(), content, unit or _unit_at(text, position))
                yield term
                position = position if unit else _after_exponent(text, term, position)
                continue
            # The dollar signs were a currency, or the formula has words in it.
            start = match.start()
            if not (match := _BARE.match(text, start, end)):
                position = start + 1
                continue
        position = match.end()
        if re.search(r"\d|\\(?:pi|frac|sqrt|infty)", match[0]) and not _ENUMERATOR.match(text, match.start()):
            term = _trimmed(text, *match.span())
            if term.text:
                yield term
                position = _after_exponent(text, term, position)


def _after_exponent(text: str, term: Term, position: int) -> int:
    """Return where the search goes on. The exponent of a unit is no term."""
    return text.index(term.unit, term.end) + len(term.unit) if "^" in term.unit else position


def _signed(text: str, term: Term) -> Term:
    """Return a term with the sign that a word gives it, as in "minus 5" or "5 degrees below zero"."""
    word = MINUS.search(text, max(0, term.start - 12), term.start)
    if term.text.startswith("-") or "=" in term.text or not (word or BELOW_ZERO.match(text, term.end)):
        return term
    return replace(term, start=word.start() if word else term.start, text=f"-{term.text}")


def _trimmed(text: str, start: int, end: int) -> Term:
    """Return a bare term without the brackets of the prose around it."""
    while start < end and text[start] == "(" and text.count("(", start, end) > text.count(")", start, end):
        start += 1
    while start < end and text[end - 1] in "()" and text.count("(", start, end) != text.count(")", start, end):
        end -= 1
    while start < end and text[end - 1] == "}" and text.count("{", start, end) < text.count("}", start, end):
        end -= 1
    number, unit = unit_apart(text[start:end])
    return Term(start, start + len(number), number, unit or _unit_at(text, end))


def _unit_at(text: str, position: int) -> str:
    match = _NEXT_UNIT.match(text, position)
    return match[1] if match else ""


def _closing_brace(text: str, position: int) -> int | None:
    depth = 1
    for match in _BRACE.finditer(text, position):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return match.start()
    return None
