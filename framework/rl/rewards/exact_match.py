"""The reward for an answer that is the solution's very text."""

import itertools
import re

from framework.config import Name
from framework.rl.rewards.answers.choices import option_of, options_in
from framework.rl.rewards.answers.numerals import are_equal, read_numbers
from framework.rl.rewards.answers.spelling import plain_characters, without_emphasis
from framework.rl.rewards.base import REWARDS
from framework.rl.rewards.form import compiled_pattern
from framework.rl.rewards.solution_reward import Scalar, SolutionReward

_WRAPPED = re.compile(r"\$?\\boxed\{(.*)\}\$?|<answer>(.*)</answer>", re.DOTALL)
_TYPESET = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf|it)|mbox)\{([^{}]*+)\}")
_FULL_STOP = re.compile("[.。।॥\N{ARABIC FULL STOP}\N{ARMENIAN FULL STOP}።။។]\\Z")
_TURKISH_CAPITALS = str.maketrans({"I": "\N{LATIN SMALL LETTER DOTLESS I}", "İ": "i"})
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*+|[1-9]\d{0,2}(?:,\d{3})++))(?:\.0++)?")
_NUMERAL = re.compile(r"[-+\d.,' eE]++")
_FORMS = "{}", " {}", "{}.", "{}.0", "**{}**", "\\boxed{{{}}}", "<answer>{}</answer>"
_PATTERN_TOKEN = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<opening>(?P<capturing>\((?!\?)|\(\?P<\w+>)|\()|\)", re.S
)
_FINAL_LINE = re.compile(r"\n#### ?([^\n]++)\Z")


@REWARDS.register_module(module_name="exact-match")
class ExactMatch(SolutionReward):
    """Gives 1 if the answer is the column `solution`, or one of a list of them, and otherwise 0.

    Emphasis, a box or a full stop around the answer makes no difference, nor do full-width forms or a script's digits.

    Args:
        pattern: A regular expression whose last match, or that match's first group, is the answer.
        ignore_case: Whether capitals make no difference.
    """

    def __init__(self, pattern: Name | None = None, ignore_case: bool = False) -> None:
        self.pattern = compiled_pattern(pattern) if pattern else None
        self.captured = _captured_by(self.pattern) if self.pattern else None
        self.ignore_case = ignore_case

    def part_to_judge(self, answer: str) -> str:
        if self.pattern is None:
            return answer
        matches = list(self.pattern.finditer(answer))
        return (matches[-1][min(1, self.pattern.groups)] or "").strip() if matches else ""

    def objection_to_scalar(self, solution: Scalar) -> str | None:
        text = str(solution)
        if "<think>" in text or "</think>" in text:
            return "has reasoning, which is no part of an answer"
        accepted = _accepted(text)
        if not all(accepted):
            return "is empty"
        forms = (
            form.format(one) for written in (text, *accepted) for one in (written, _key(written)) for form in _FORMS
        )
        if self.captured and not text.startswith(("{", "[")) and not any(map(self.captured.fullmatch, forms)):
            return "is nothing that the reward's 'pattern' can match"
        return None

    def is_right(self, answer: str, solution: Scalar, question: str) -> bool:
        spellings = _spellings(answer)
        if not isinstance(solution, str | bool):  # A number has no spelling of its own.
            given = [number for text in filter(_NUMERAL.fullmatch, spellings) for number in read_numbers(text)]
            pairs = itertools.product(given, read_numbers(str(solution)))
            return str(solution) in spellings or any(itertools.starmap(are_equal, pairs))
        ignores_case = self.ignore_case or isinstance(solution, bool)
        accepted = _accepted(str(solution))
        if option := option_of(str(solution).strip(), question):
            letter, text = option
            names = letter, f"{letter}. {text}", *([] if text in options_in(question) else [text])
            accepted += map(plain_characters, names)
        for capitals in ({}, _TURKISH_CAPITALS) if ignores_case else ({},):
            keys = {_key(one.translate(capitals), ignores_case) for one in accepted}
            if any(_key(one.translate(capitals), ignores_case) in keys for one in spellings):
                return True
        return False


def _captured_by(pattern: re.Pattern[str]) -> re.Pattern[str] | None:
    """Return the pattern of the part that becomes the answer, or None if that depends on the text around it."""
    source = pattern.pattern
    opened: list[int] = []
    for token in _PATTERN_TOKEN.finditer(source):
        if token["opening"]:
            is_first = bool(token["capturing"]) and not any(opened)
            opened.append(token.end() * is_first)
        elif token[0] == ")" and opened and (start := opened.pop()):
            source = source[start : token.start()]
            break
    if pattern.flags & re.VERBOSE or re.search(r"\(\?(?:[=!(#]|<[=!]|P=)|\\[1-9bB]", source):
        return None
    return re.compile(source, pattern.flags | re.IGNORECASE)


def _accepted(solution: str) -> list[str]:
    text = plain_characters(solution).strip()
    final_line = _FINAL_LINE.search(text)  # GSM8K's worked solutions end so.
    return [text, final_line[1].rstrip("!.")] if final_line else [text]


def _spellings(answer: str) -> list[str]:
    """Return the answer as it is, and with each of its wrappings taken off."""
    spellings = [plain_characters(answer).strip()]
    spellings.append(without_emphasis(spellings[-1])[0].strip())
    spellings.append(_FULL_STOP.sub("", spellings[-1]))
    if wrapped := _WRAPPED.fullmatch(spellings[-1]):
        spellings.append((wrapped[1] or wrapped[2] or "").strip())
        spellings.append(_TYPESET.sub(r"\1", spellings[-1]).strip())
    return spellings


def _key(text: str, ignores_case: bool = False) -> str:
    """A table may write 2500 as 2500.0 or 2,500. Other texts, such as 007 and 3.10, may be names."""
    if number := _WHOLE_NUMBER.fullmatch(text):
        return number[1].replace(",", "")
    return text.casefold().replace("i\N{COMBINING DOT ABOVE}", "i") if ignores_case else text
