"""The reward for the right final answer to a problem: a number, a formula, a choice's letter or a few words."""

import functools
import re
from dataclasses import dataclass

from framework.data.tokens.replies import answer_of
from framework.rl.rewards.answers import units
from framework.rl.rewards.answers.comparison import Question, are_same, is_plain_number, is_verbatim
from framework.rl.rewards.answers.final_answer import FinalAnswer, Passage, final_answer
from framework.rl.rewards.answers.numerals import IN_WORDS
from framework.rl.rewards.answers.phrases import bare_phrase, says, word_count
from framework.rl.rewards.answers.terms import BOX, PRODUCT, Term, boxes, is_balanced, is_formula, letter_terms
from framework.rl.rewards.answers.vocabulary import COPULA, NEGATION, OR
from framework.rl.rewards.base import REWARDS
from framework.rl.rewards.solution_reward import Scalar, SolutionReward

_INTEGER = re.compile(r"-?[1-9][0-9]{0,99}|0")
_LETTER = re.compile(r"\(?([A-J])\)?\.?")
_PHRASE = re.compile(r"(?:[^\d\\^_=<>+*/|(){}\[\]$-]|(?<=[^\W\d]{2})[-/](?=[^\W\d]{2}))++")
_SPELLED = re.compile(
    rf"(?:.*{COPULA.pattern} ?)?((?:负|minus |negative )?{IN_WORDS})([^\W\d]*+)[.!。]?", re.IGNORECASE
)
_PLACEHOLDER = re.compile(r"(?:#?n/a|n\.a|(?-i:NA)|<na>|nan|null|tbd|todo|proof|not ?found|see \w+)?[-?._ —]*+", re.I)
_FINAL_NUMBER = re.compile(r"(?:\A|####) ?-?\d[\d,.]*+!*+\s*+\Z")
_LONGEST_PHRASE = 6


@dataclass(frozen=True)
class _Solution:
    """A solution as it was read. One of its fields is set."""

    terms: tuple[Term, ...] = ()
    letter: str | None = None
    phrase: str | None = None
    objection: str | None = None


@REWARDS.register_module(module_name="math")
class MathAnswer(SolutionReward):
    """Gives 1 if the final answer equals that of the column `solution`, and otherwise 0."""

    def objection_to_scalar(self, solution: Scalar) -> str | None:
        return None if _is_plainly_usable(str(solution)) else _read(str(solution)).objection

    def is_right(self, answer: str, solution: Scalar, question: str) -> bool:
        written = str(solution).strip()
        if answer == written:
            return True
        if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(written):
            return False
        expected = _read(written)
        is_factorial = any("!" in term.text for term in expected.terms)
        passage = Passage.of(answer if is_factorial else answer.rstrip("!"))
        if isinstance(solution, bool):
            return says(passage, written.casefold()) or says(passage, "yes" if solution else "no")
        if expected.phrase is not None:
            return says(passage, expected.phrase)
        if expected.letter is not None:
            return _chooses(passage, expected.letter)
        asked = Question(question, passage.text, has_written_solution=isinstance(solution, str))
        return _has_terms(_final_answer(passage, asked), expected.terms, asked)


def _is_plainly_usable(solution: str) -> bool:
    """Pass the usual solutions without reading them, since a data set may have millions."""
    if "<think>" in solution:
        return False
    if BOX in solution:
        return any(re.search(r"\d", box.text) for box in boxes(solution[solution.rfind(BOX) :]))
    is_short_formula = len(solution) < 200 and re.search(r"\d", solution) and is_formula(solution)
    return bool(_FINAL_NUMBER.search(solution[-100:]) or (is_short_formula and is_balanced(solution)))


@functools.lru_cache(maxsize=4096)
def _read(solution: str) -> _Solution:
    if is_plain_number(solution):
        return _Solution((Term(0, len(solution), solution),))
    passage = Passage.of(answer_of(solution))
    statement = passage.statement
    if not is_balanced(statement) and not _is_plainly_usable(solution):
        return _Solution(objection="has a brace without its partner")
    if _PLACEHOLDER.fullmatch(statement):
        return _Solution(objection="holds no answer")
    if letter := _LETTER.fullmatch(statement.replace(" ", "")):
        return _Solution(letter=letter[1])
    if is_verbatim(statement):
        return _Solution(phrase=bare_phrase(statement))
    answer = _final_answer(passage, Question())
    is_spelled = any(is_plain_number(term.text) for term in answer.terms)
    if _PHRASE.fullmatch(statement) and not is_spelled and not re.fullmatch(rf"[A-Za-z]|[xyz]+|{PRODUCT}", statement):
        if word_count(statement) <= _LONGEST_PHRASE:
            return _Solution(phrase=bare_phrase(statement))
    elif answer.terms and answer.is_clear:
        return _Solution(tuple(answer.terms))
    elif _is_plainly_usable(solution):
        return _Solution((Term(0, len(statement), statement),))
    return _Solution(objection=r"has no clear final answer, such as one in \boxed{} or after ####")


def _final_answer(passage: Passage, question: Question) -> FinalAnswer:
    """A number in words counts only where it is all that is stated, since "no one knows" is no answer of 1."""
    statement = passage.statement
    spelled = _SPELLED.fullmatch(statement) if len(statement) < 200 and not re.search(r"\d", statement) else None
    if spelled and not NEGATION.search(statement) and not OR.search(statement):
        return FinalAnswer([Term(*spelled.span(1), spelled[1].strip(), spelled[2])])
    return final_answer(passage, given=question.numbers)


def _chooses(passage: Passage, letter: str) -> bool:
    if passage.text.casefold().strip(" ().") == letter.casefold():
        return True
    answer = final_answer(passage, letter_terms)
    chosen = {term.text.strip(" ()").upper() for term in answer.terms}
    return answer.is_clear and chosen == {letter} and all(term.text != letter for term in answer.denied)


def _has_terms(answer: FinalAnswer, solution: tuple[Term, ...], question: Question) -> bool:
    """Several terms side by side must each be the solution, or together be the list that it is."""
    if not answer.terms or any(units.contradict(answer.terms[-1].unit, one.unit) for one in solution[-1:]):
        return False
    expected = ", ".join(term.text for term in solution)
    if any(are_same(term.text, expected, question) for term in answer.denied[:3]):
        return False
    given = list(dict.fromkeys(term.text for term in answer.terms))
    if len(given) <= 3 and all(are_same(text, expected, question) for text in given):
        return True
    return len(given) > 1 and "," in expected and are_same(", ".join(given), expected, question)
