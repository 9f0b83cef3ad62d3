"""The reward for the right final answer to a problem: a number, a formula, a choice's letter or a few words."""

import functools
import re
from dataclasses import dataclass

from framework.data.tokens.replies import answer_of
from framework.rl.rewards.answers import units
from framework.rl.rewards.answers.choices import (
    chosen_letters,
    labelled,
    names_letter,
    option_of,
    options_in,
    several_letters,
)
from framework.rl.rewards.answers.comparison import Question, are_same, is_plain_number, is_verbatim
from framework.rl.rewards.answers.copies import is_copied
from framework.rl.rewards.answers.final_answer import FinalAnswer, Passage, final_answer
from framework.rl.rewards.answers.numerals import IN_WORDS
from framework.rl.rewards.answers.parts import boxed_results, has_numbered_boxes, results_for
from framework.rl.rewards.answers.phrases import bare_phrase, says, word_count
from framework.rl.rewards.answers.terms import BOX, PRODUCT, Term, boxes, is_balanced, is_formula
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
_NAME = re.compile(r"(?:[A-ZÀ-Þ\u0410-\u042f][^\W\d]++[ -]){1,4}\d++[A-Z]?")
_BEFORE_AMOUNT = re.compile(r"(?:about|approx\w*|around|exactly|only|total|answer|minus|negative|rs|inr|rmb)\b", re.I)
_ATTACHED_LETTER = re.compile(r"\d([a-z])[}$.]*+\Z")
_OPENS_WITH_LETTER = re.compile(r"\(?[A-J](?:[.):]|\Z)")
_LONGEST_PHRASE = 6


@dataclass(frozen=True)
class _Solution:
    """A solution as it was read. One of its fields is set."""

    terms: tuple[Term, ...] = ()
    letter: str | None = None
    phrase: str | None = None
    objection: str | None = None
    parts: tuple[str, ...] = ()
    choice: tuple[str, str] | None = None


@REWARDS.register_module(module_name="math")
class MathAnswer(SolutionReward):
    """Gives 1 if the final answer equals that of the column `solution`, and otherwise 0."""

    def objection_to_scalar(self, solution: Scalar) -> str | None:
        text = str(solution)
        return None if text.count(BOX) < 2 and _is_plainly_usable(text) else _read(text).objection

    def is_right(self, answer: str, solution: Scalar, question: str) -> bool:
        written = str(solution).strip()
        if answer == written:
            return True
        expected = _read(written)
        if expected.parts:
            results = results_for(answer, expected.parts)
            pairs = zip(results, expected.parts, strict=True)
            return bool(results) and all(self._says(_boxed(one), _boxed(part), question) for one, part in pairs)
        options = options_in(question)
        given = labelled(Passage.of(answer).statement) if options or expected.choice else None
        if given and given[1] != options.get(given[0]) and given[1] in options.values():
            return False  # It has one option's letter and another's text.
        if expected.choice and expected.choice[0] not in options and f"({expected.choice[0]})" not in written:
            return labelled(Passage.of(answer).statement) == expected.choice  # The A of "A: 5" may be a name.
        if expected.choice:
            return self._makes_choice(answer, *expected.choice, question)
        if options and BOX in written and len(expected.terms) < 2:
            statement = expected.letter or Passage.of(answer_of(written)).statement
            solution = statement if option_of(statement, question) else solution
        return self._is_option_or_says(answer, solution, question)

    def _makes_choice(self, answer: str, letter: str, text: str, question: str) -> bool:
        """Judge an answer to a solution that has both the letter and the text of an option."""
        passage = Passage.of(answer)
        if letter in options_in(question):
            is_said = not names_letter(passage, question) and self._says(answer, _boxed(text), question)
            return is_said or self._is_option_or_says(answer, letter, question)
        if given := labelled(passage.statement):
            return given[0] == letter and self._says(_boxed(given[1]), _boxed(text), question)
        return self._says(answer, _boxed(text), question)

    def _is_option_or_says(self, answer: str, solution: Scalar, question: str) -> bool:
        option = option_of(str(solution).strip(), question)
        if option is None:
            return self._says(answer, solution, question)
        letter, text = option
        passage = Passage.of(answer)
        chosen = chosen_letters(passage)
        is_choice = str(solution).strip() == letter or _OPENS_WITH_LETTER.match(passage.statement)
        if is_choice and chosen & options_in(question).keys():
            return chosen == {letter}
        if str(solution).strip() != letter:
            return self._says(answer, solution, question)
        is_usable = not (names_letter(passage, question) or self.objection(text))
        # Options such as "5 cats" and "5 dogs" may be read alike, and then the text chooses neither.
        said = (key for key, one in options_in(question).items() if self._says(answer, one, question))
        return answer == text or (is_usable and list(said) == [letter])

    def _says(self, answer: str, solution: Scalar, question: str) -> bool:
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
        if (letters := several_letters(written)) and chosen_letters(passage, len(letters)) == letters:
            return True
        if expected.choice is not None:
            return labelled(passage.statement) == expected.choice
        if expected.phrase is not None:
            return says(passage, expected.phrase)
        if expected.letter is not None:
            return chosen_letters(passage) == {expected.letter}
        asked = Question(question, passage.text, has_written_solution=isinstance(solution, str))
        final = _final_answer(passage, asked)
        return _has_terms(final, expected.terms, asked) and not _drops_variable(final, written, asked)


def _boxed(text: str) -> str:
    return f"{BOX}{{{text}}}"


def _has_unread_box(solution: str, read: _Solution) -> bool:
    """Return whether a solution boxes a result that is no part of what was read as its final answer."""
    *earlier, last = [_bare_result(one) for one in boxed_results(solution)] or [""]
    known = {last, *(_bare_result(text) for text in (*(term.text for term in read.terms), *(read.choice or ())))}
    return any(one not in known and not are_same(one, last, Question()) for one in earlier)


def _bare_result(text: str) -> str:
    choice = labelled(text)
    return (choice[1] if choice else text).rpartition("=")[2].strip("(). ")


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
    if solution.count(BOX) < 2:
        return _read_final_answer(solution)
    text = answer_of(solution)
    read = _read_final_answer(solution)
    if not _has_unread_box(text, read) and len(read.terms) < 2:
        return read
    if has_numbered_boxes(text):
        return _Solution(parts=tuple(boxed_results(text)))
    if _has_unread_box(text, read):
        return _Solution(objection="has several different boxes, and does not show which of them the answer needs")
    return read


def _read_final_answer(solution: str) -> _Solution:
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
    if (choice := labelled(statement)) and (statement.startswith("(") or re.search(r"\d", statement)):
        return _Solution(choice=choice)  # "J. Smith" is a name.
    if is_verbatim(statement) or _is_name(statement):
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
    return final_answer(passage, given=question.given)


def _is_name(text: str) -> bool:
    """Return whether a text is a name with a number in it, such as Route 66, and no amount, such as About 66."""
    return bool(_NAME.fullmatch(text)) and not (_BEFORE_AMOUNT.match(text) or units.is_known(text.split()[0]))


def _drops_variable(answer: FinalAnswer, written: str, question: Question) -> bool:
    """The m of the solution 2m may be left out only where the question shows that it is a unit."""
    attached = _ATTACHED_LETTER.search(written)
    if attached is None or not answer.terms or not units.is_known(attached[1]):
        return False
    last = answer.terms[-1]
    is_kept = attached[1] in last.text or units.is_known(last.unit)
    return not (is_kept or units.is_named_in(attached[1], question.text))


def _has_terms(answer: FinalAnswer, solution: tuple[Term, ...], question: Question) -> bool:
    """Several terms side by side must each be the solution, or together be the list that it is."""
    if (
        not answer.terms
        or not solution
        or any(units.contradict(answer.terms[-1].unit, one.unit) for one in solution[-1:])
    ):
        return False
    expected = ", ".join(term.text for term in solution)
    if any(are_same(term.text, expected, question) for term in answer.denied[:3]):
        return False
    given = list(dict.fromkeys(term.text for term in answer.terms))
    if len(given) <= 3 and all(are_same(text, expected, question) for text in given):
        return not all(is_copied(text, expected, question) for text in given)
    return len(given) > 1 and "," in expected and are_same(", ".join(given), expected, question)
