"""Finds the final answer of a text. The solution has no say in that, so naming many answers gains nothing."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from framework.rl.rewards.answers import vocabulary as words
from framework.rl.rewards.answers.spelling import plain_math, without_emphasis
from framework.rl.rewards.answers.terms import BOX, Term, boxes, is_balanced, is_formula, math_terms, unit_apart

_WINDOW = 2500
"""The characters that are read on each side of the last box or marker, or else before the end."""
_NEAR = 60
_TAGS = re.compile(r"<answer>((?:[^<]++|<(?!/?answer>))*+)</answer>")
_ARITHMETIC = re.compile(r"[^\W\d]*+ ?(?:[-+*/=]|\\times|\\cdot|\\div|\\approx) ?\$?")
_ASIDE = re.compile(r"\([^()]*+\Z|\b(?:because|since|weil|car|porque)\b[^,]*+\Z")
_RETRACTION = re.compile(
    r"\W*+(?:wait|oops|no|actually)\W++(?:no\W++)?(?:(?:that|this|it)(?:'s| is| was) )?(?:wrong|incorrect)\b", re.I
)
_LEAD_IN = re.compile(r"(?:\W|\b(?:so|thus|therefore|hence|no|hmm|the|my|final|correct)\b|所以|因此|最终)*+", re.I)
_VALUE = re.compile(r"[\s:$]*+(?:\\[(\[] ?)?(?:(?P<letter>\(?[A-J]\)?\.?\s*\Z)|[-(\[]*+[\d\\])")
FindTerms = Callable[[str], Iterable[Term]]


@dataclass(frozen=True)
class Passage:
    """The part of a text that holds its final answer, in one spelling.

    Attributes:
        text: It has nothing from outside any `<answer>` tags.
        marked: The position after the last phrase such as "The answer is", if there is one.
        emphasized: The phrases that Markdown has stressed.
    """

    text: str
    marked: int | None
    emphasized: Sequence[str]

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def of(written: str) -> "Passage":
        """Return the passage of a text as it was written."""
        text, emphasized = without_emphasis(plain_math(written))
        text = _without_withdrawn_boxes(within_tags(text).replace("**", "^")).strip()
        if (offer := words.CLOSING_OFFER.search(text)) and not words.MARKER.search(offer[0]):
            text = text[: offer.start()].strip()
        markers = [match.end() for match in words.MARKER.finditer(text)]
        centre = text.rfind(BOX) if BOX in text else markers[-1] if markers else len(text)
        start = max(0, centre - _WINDOW)
        marked = markers[-1] - start if markers and 0 <= markers[-1] - start <= 2 * _WINDOW else None
        return Passage(text[start : centre + _WINDOW], marked, emphasized[-20:])

    @property
    def statement(self) -> str:
        """The content of the last box, or what follows the marker, or else the whole text."""
        boxed = [box.text for box in boxes(self.text)]
        return boxed[-1] if boxed else self.text[self.marked or 0 :].strip()


@dataclass(frozen=True)
class Given:
    """What a question tells about the numbers in its answer.

    Attributes:
        numbers: Its own, which a sentence may repeat beside its answer.
        unit: The word after "how many".
    """

    numbers: frozenset[str] = frozenset()
    unit: str | None = None


_NOTHING_GIVEN = Given()


@dataclass(frozen=True)
class FinalAnswer:
    """What a passage asserts.

    Attributes:
        terms: The answer, or all that are offered side by side.
        denied: What is later said not to be the answer.
        is_clear: False if it is only the last of several, with nothing that marks it.
    """

    terms: list[Term] = field(default_factory=list)
    denied: list[Term] = field(default_factory=list)
    is_clear: bool = True


def final_answer(
    passage: Passage, find: FindTerms = math_terms, given: Given = _NOTHING_GIVEN, depth: int = 2
) -> FinalAnswer:
    """Return the last box, or the term after the marker, or else the result in the last sentence that has a term.

    Args:
        passage: The text.
        find: Yields the terms of a text.
        given: What the question tells.
        depth: How many boxes within boxes are opened.
    """
    text = passage.text
    statement = passage.statement.rstrip(".。")
    if find is math_terms and BOX not in text and _is_one_formula(statement):
        return FinalAnswer([Term(0, len(statement), *unit_apart(statement))])
    terms = list(find(text))
    denied = [term for term in terms if _is_denied(text, term)]
    terms = [term for term in terms if term not in denied]
    if not terms or (any(term.is_boxed for term in denied) and not any(term.is_boxed for term in terms)):
        return FinalAnswer()
    candidates, is_marked = _chosen(passage, terms, given)
    if not candidates:
        return FinalAnswer()
    index = candidates[-1]
    first = index
    last = index
    while first > 0 and _are_joined(text, terms[first - 1], terms[first], given):
        first -= 1
    while last + 1 < len(terms) and _are_joined(text, terms[last], terms[last + 1], given):
        last += 1
    rivals = [terms[other] for other in candidates if other < first and terms[other].text != terms[index].text]
    offered = [inner for term in (*rivals, *terms[first : last + 1]) for inner in _opened(term, find, given, depth)]
    is_clear = not rivals and (is_marked or len({term.text for term in terms}) <= last + 1 - first)
    return FinalAnswer(offered, [term for term in denied if term.start > terms[index].start], is_clear)


def within_tags(text: str) -> str:
    """Return what the last `<answer>` tags hold. Other tags just before them offer an alternative."""
    tags = list(_TAGS.finditer(text))[-2:]
    if len(tags) == 2 and tags[0][1].strip() != tags[1][1].strip():
        gap = text[tags[0].end() : tags[1].start()]
        if len(gap) <= _NEAR and not words.CORRECTION.search(gap):
            return f"{tags[0][1].strip()} or {tags[1][1].strip()}"
    return tags[-1][1] if tags else text


def _without_withdrawn_boxes(text: str) -> str:
    """Return what follows the last box, if that takes the box back or goes on to state a final answer of its kind."""
    box = next(boxes(text[text.rfind(BOX) :]), None) if BOX in text else None
    if box is None:
        return text
    rest = text[text.rfind(BOX) + box.end :]
    if retraction := _RETRACTION.match(rest):
        return rest[retraction.end() :].lstrip(".!,")
    for marker in list(words.MARKER.finditer(rest))[-1:]:
        before = rest[: marker.start()]
        *earlier, lead_in = words.SENTENCE_END.split(before)
        value = _VALUE.match(rest, marker.end())
        is_letter = bool(re.match(r"\(?[A-J](?:[.):]|\Z)", box.text))
        is_of_its_kind = value and bool(value["letter"]) == is_letter
        if is_of_its_kind and (words.CORRECTION.search(before) or (earlier and _LEAD_IN.fullmatch(lead_in))):
            return rest[marker.start() :]
    return text


def _is_one_formula(text: str) -> bool:
    """A sum of money, a formula between delimiters and several statements are left to be found as terms."""
    is_whole = bool(text) and is_formula(text) and is_balanced(text)
    return is_whole and not re.search(r"[$€£¥₹₽₩°\n]|\\[(\[]|[.:] |!!", text)


def _opened(term: Term, find: FindTerms, given: Given, depth: int) -> list[Term]:
    """Return the answers in a box, which may hold a unit or a whole sentence."""
    if not (term.is_boxed and depth) or "\\begin" in term.text:
        return [term]
    inner = final_answer(Passage.of(term.text), find, given, depth - 1).terms
    return [replace(one, unit=one.unit or term.unit) for one in inner] or [term]


def _is_denied(text: str, term: Term) -> bool:
    before = text[max(0, term.start - _NEAR) : term.start]
    return bool(words.DENIAL_BEFORE.search(before) or words.DENIAL_AFTER.match(text, term.end, term.end + _NEAR))


def _chosen(passage: Passage, terms: Sequence[Term], given: Given) -> tuple[list[int], bool]:
    """Return the indices of the terms that may be the answer, and whether something marks them as that."""
    text = passage.text
    if boxed := [index for index, term in enumerate(terms) if term.is_boxed]:
        return boxed[-1:], True
    if passage.marked is not None and not words.CORRECTION.search(text, passage.marked, terms[-1].start):
        after = [index for index, term in enumerate(terms) if term.start >= passage.marked]
        if not after:
            return [], True
        index = after[0]
        goes_on = words.SENTENCE_END.search(text[passage.marked : terms[-1].start].lstrip())
        is_working = goes_on and re.match(r"\d.*=", terms[index].text)  # "Answer:" may stand before all the steps.
        if not is_working and not re.search(
            r"[^\W\d]+\W+[^\W\d]|[^\W\d]{15}", text[passage.marked : terms[index].start]
        ):
            while index + 1 < len(terms) and _ARITHMETIC.fullmatch(_between(text, terms[index], terms[index + 1])):
                index += 1
            return [index], True
        if not goes_on:
            return _result_of_last_sentence(passage, terms, given), True
    return _result_of_last_sentence(passage, terms, given), False


def _result_of_last_sentence(passage: Passage, terms: Sequence[Term], given: Given) -> list[int]:
    text = passage.text
    start = max((end.end() for end in words.SENTENCE_END.finditer(text, 0, terms[-1].start)), default=0)
    indices = [index for index, term in enumerate(terms) if term.start >= start]
    stressed = {term.text for phrase in passage.emphasized for term in math_terms(phrase)}
    conclusion = max((word.start() for word in words.CONCLUSION.finditer(text, start, terms[-1].end)), default=0)
    preferences: list[Callable[[Term], bool]] = [
        lambda term: not _ASIDE.search(text[max(start, term.start - _NEAR) : term.start]),
        lambda term: term.text in stressed,
        lambda term: term.text != "\\pi" and term.unit not in ("st", "nd", "rd", "th"),
        lambda term: _as_written(text, term) not in given.numbers or text[: term.start].rstrip().endswith("="),
        lambda term: term.end > conclusion,
        lambda term: term.unit.casefold() == given.unit,
        lambda term: not words.CIRCUMSTANCE.search(text[max(start, term.start - _NEAR) : term.start]),
    ]
    for is_preferred in preferences:
        indices = [index for index in indices if is_preferred(terms[index])] or indices
    return indices


def _as_written(text: str, term: Term) -> str:
    """Return a term without its currency, or a sign that is a word: "9 pens minus 8" repeats the question's 8."""
    return (term.text if "-" in text[term.start : term.end] else term.text.removeprefix("-")).lstrip("\\$")


def _between(text: str, first: Term, second: Term) -> str:
    return text[first.end : second.start].strip(" ")


def _are_joined(text: str, first: Term, second: Term, given: Given) -> bool:
    """Return whether two neighbours are offered side by side: as alternatives, in a list or as a range."""
    gap = _between(text, first, second)
    if len(gap) > _NEAR or words.CORRECTION.search(gap):
        return False
    if words.ALTERNATIVE.search(gap):
        return True
    if first.is_boxed and second.is_boxed:
        return len(re.findall(r"[A-Za-z]{2,}|[^\W\dA-Za-z]", gap)) <= 1
    if first.is_boxed or second.is_boxed or ":" in gap or "(" in gap or second.text.startswith("("):
        return False
    if first.unit == second.unit:
        gap = gap.removeprefix(first.unit)
    if "=" in first.text + second.text and (words.SENTENCE_END.search(f"{gap} ") or first.text[0].isdigit()):
        return False  # They are steps of a calculation.
    is_clause = gap == "," and bool(second.unit) and second.unit != first.unit  # As in "On day 3, 42 pears remain".
    is_repeated = (first.text in given.numbers) != (second.text in given.numbers) and bool(gap.strip(" ,;\n"))
    return not (is_clause or is_repeated) and bool(words.LIST.fullmatch(gap))
