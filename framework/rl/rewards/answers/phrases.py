"""Judges an answer whose solution is a word or a few."""

import re

from framework.rl.rewards.answers import vocabulary as words
from framework.rl.rewards.answers.final_answer import Passage
from framework.rl.rewards.answers.terms import BOX, Term, boxes

_PUNCTUATION = " \n.,;:!?。'\"“”„«»「」『』()[]$\\"
_CLAUSE_END = re.compile(r"[,;:!?。\n]|\.(?!\S)| - |\N{EM DASH}")
_ARTICLE_OR_ENDING = re.compile(r"\Athe |(?:です|である|입니다|(?<=\A是)的)\Z")


def bare_phrase(text: str) -> str:
    """Return a phrase without capitals, and without the punctuation around it."""
    return _ARTICLE_OR_ENDING.sub("", " ".join(text.strip(_PUNCTUATION).casefold().split()))


def word_count(text: str) -> int:
    """Return about how many words a text has, also in scripts without spaces."""
    return len(re.findall(r"[\u3040-\u9fff]{1,3}|[^\W\u3040-\u9fff]+", text))


def says(passage: Passage, phrase: str) -> bool:
    """Return whether a passage gives this `bare_phrase` as its answer, and neither denies it nor offers another."""
    if BOX in passage.text:
        return _boxes_say(passage, phrase)
    statement = passage.statement
    if bare_phrase(statement) == phrase:
        return True
    clauses = [clause for clause in map(bare_phrase, _CLAUSE_END.split(statement)) if clause]
    if not clauses or any(words.OR.match(clause) for clause in clauses):
        return False
    others = [clause for clause in clauses if clause != phrase]
    if any(words.CORRECTION.search(clause) for clause in others) and clauses[-1] != phrase:
        return False
    # Beside an answer there may be an explanation, but no other short phrase that could be an answer too.
    is_alone = all(word_count(clause) > 1 and not words.YES_OR_NO.fullmatch(clause) for clause in others)
    sentences = [one for one in words.SENTENCE_END.split(statement) if bare_phrase(one)]
    if clauses[0] == phrase and (passage.marked is not None or words.YES_OR_NO.fullmatch(phrase)):
        return is_alone
    if phrase in map(bare_phrase, sentences[:1] + sentences[-1:]):
        return all(word_count(clause) > 3 for clause in others)
    conclusion = sentences[-1] if sentences else ""
    rest = conclusion.casefold().replace(phrase, " ")
    if phrase not in conclusion.casefold() or words.NEGATION.search(rest) or words.OR.search(rest):
        return False
    if {bare_phrase(one) for one in passage.emphasized if one in conclusion} == {phrase}:
        return True
    subject, *predicates = words.COPULA.split(conclusion)
    if len(predicates) == 1 and re.match(r" (?:the \w+|correct|right)\b", predicates[0]):  # "Paris is the capital."
        return phrase in (bare_phrase(subject), bare_phrase(predicates[0]))
    return bool(predicates) and bare_phrase(predicates[-1]) == phrase


def _boxes_say(passage: Passage, phrase: str) -> bool:
    text = passage.text
    *earlier, last = list(boxes(text)) or [Term(0, 0, "")]
    if words.DENIAL_BEFORE.search(text[: last.start][-60:]) or words.DENIAL_AFTER.match(text, last.end):
        return False
    if words.OR.match(text[last.end :].lstrip(_PUNCTUATION)) or any(bare_phrase(box.text) != phrase for box in earlier):
        return False
    return says(Passage.of(last.text.replace(BOX, "").strip("{}")), phrase)
