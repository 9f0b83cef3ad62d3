"""Reads the options of a multiple-choice question, and the letters that an answer chooses."""

import functools
import re
import string
from collections.abc import Iterator
from dataclasses import replace

from framework.rl.rewards.answers import vocabulary as words
from framework.rl.rewards.answers.final_answer import Passage, final_answer
from framework.rl.rewards.answers.spelling import plain_math
from framework.rl.rewards.answers.terms import BOX, Term, letter_terms

_LABEL = re.compile(r"(?<!\S)\(?([A-Z])[.):] ")
_LABELLED = re.compile(r"(?:\( ?([A-J]) ?\)[ ~:]*+(?![-+*/^=] |[(^])|([A-J])[.):] )(.+)")
_SEVERAL = re.compile(r"[A-J](?:(?:, ?| |,? and |和)?[A-J])+")
_SMALL = re.compile(r"\(?[a-j](?:, ?[a-j])*(?:\).*|\.?)(?=\n|\Z)")
_GROUP = re.compile(r"(?<![\w\\'])(?![AI] (?!(?:or|and|is)\b)[a-z])[A-J](?:(?:,|,? and|,? or) [A-J])*(?![\w'])")
_OPENING = re.compile(r"(?:Option )?\(?([A-J])(?:\)?\.?|[.)] [^\n]++)\n")
_PREDICATE = re.compile(r"\)? (?:is|are|was|would|has|have|gives?|does|do|ist|sind|est|es)(?:n't)?\b")
_PRAISE = re.compile(r"\)? (?:\w+ ){1,2}?(?:also )?(?:the )?(?:correct|right|best|better|answer|richtig|correcta)\b")


@functools.lru_cache(maxsize=64)
def options_in(question: str) -> dict[str, str]:
    """Return the text of each option by its letter, from the last list in a question that runs A, B and so on."""
    if options := _listed_options(question):
        return options
    typeset = plain_math(question).replace("$", " ").replace("~", " ")
    return _listed_options(re.sub(r"\( ?([A-Z]) ?\)", r"(\1) ", typeset)) if "\\" in question else {}


def labelled(statement: str) -> tuple[str, str] | None:
    """Return the letter and the text of a choice that is written with both, such as `(B) 5`."""
    match = _LABELLED.fullmatch(statement.strip("$ "))
    text = match[3].strip("$. ") if match else ""
    is_another_letter = re.fullmatch(r"(?:,|or|and)? ?\(?[A-J]\)?", text) or _LABEL.search(f"{text} ")
    return (match[1] or match[2], text) if match and text and not is_another_letter else None


def _listed_options(question: str) -> dict[str, str]:
    labels: list[re.Match[str]] = []
    for label in _LABEL.finditer(question):
        if label[1] == "A":
            labels = [label]
        elif string.ascii_uppercase.index(label[1]) == len(labels):
            labels.append(label)
    if len(labels) < 2:
        return {}
    ends = [label.start() for label in labels[1:]] + [len(question)]
    texts = (question[label.end() : end].partition("\n")[0].strip() for label, end in zip(labels, ends, strict=True))
    return {label[1]: text for label, text in zip(labels, texts, strict=True)}


def option_of(solution: str, question: str) -> tuple[str, str] | None:
    """Return the letter and the text of the option that a solution names by either."""
    options = options_in(question)
    letters = [solution] if solution in options else [key for key, text in options.items() if text == solution]
    return (letters[0], options[letters[0]]) if len(letters) == 1 else None


def several_letters(text: str) -> frozenset[str]:
    """Return the letters of a choice of several, such as AC or "A, C", and for any other text none."""
    letters = re.findall("[A-J]", text) if _SEVERAL.fullmatch(text) else []
    return frozenset(letters if letters == sorted(set(letters)) else ())


def chosen_letters(passage: Passage, count: int = 1) -> frozenset[str]:
    """Return the letters that a passage chooses. With a `count` of one, a run of capitals is a word."""
    statement = passage.statement
    if small := _SMALL.fullmatch(statement) or (passage.marked is not None and _SMALL.match(statement)):
        rest = statement[small.end() :]
        if not (words.CORRECTION.search(rest) or words.OR.search(statement)):
            return frozenset(re.findall("[A-J]", small[0].partition(")")[0].upper()))
    if BOX not in passage.text and passage.marked is None and (verdict := _verdict(passage.text)):
        return verdict
    answer = final_answer(passage, letter_terms if count == 1 else _letter_runs)
    texts = [term.text.strip(" ()") for term in answer.terms]
    chosen = frozenset(letter for text in texts for letter in several_letters(text) or [text.upper()])
    is_hedged = count > 1 and words.OR.search(statement)
    is_denied = any(term.text in chosen for term in answer.denied)
    return chosen if answer.is_clear and not (is_hedged or is_denied) else frozenset()


def names_letter(passage: Passage, question: str) -> bool:
    """Return whether a passage mentions the letter of one of the question's options."""
    return any(term.text in options_in(question) for term in letter_terms(passage.text.replace(BOX, " ")))


def _letter_runs(text: str) -> Iterator[Term]:
    terms = list(letter_terms(text))
    for run in re.finditer(r"(?<![A-Za-z0-9])[A-J]{2,}+(?![A-Za-z0-9])", text):
        if not any(term.start <= run.start() < term.end for term in terms):
            terms.append(Term(*run.span(), run[0]))
    return (replace(term, unit="") for term in sorted(terms, key=lambda term: term.start))


def _verdict(text: str) -> frozenset[str]:
    """Return the letters that open a text or are called right, if it only explains the others."""
    opening = _OPENING.match(text)
    chosen = set(opening[1] if opening else ())
    if words.CORRECTION.search(text):
        return frozenset()
    denied = set()
    for group in _GROUP.finditer(text, opening.end(1) if opening else 0):
        letters = set(re.findall("[A-J]", group[0]))
        before = text[max(0, group.start() - 40) : group.start()]
        praise = _PRAISE.match(text, group.end())
        if words.DENIAL_AFTER.match(text, group.end()) or words.DENIAL_BEFORE.search(before):
            denied |= letters
        elif words.ALTERNATIVE.search(before) or " or " in group[0]:
            return frozenset()
        elif praise and not words.NEGATION.search(praise[0]):
            chosen |= letters
        elif not (_PREDICATE.match(text, group.end()) or letters <= chosen):
            return frozenset()
    return frozenset(() if chosen & denied else chosen)
