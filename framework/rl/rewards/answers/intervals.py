"""Reads a set of real numbers that is written as intervals, or as inequalities in one variable."""

import re
from typing import NamedTuple

from framework.rl.rewards.answers.terms import split_list

INFINITY = "\\infty"
_RELATION = re.compile(r"(<=|>=|<|>|\\[lg]e(?:q(?:slant)?)?(?![a-z])|\\[lg]t(?![a-z]))")
_VARIABLE = re.compile(r"[A-Za-z]|\\(?:alpha|beta|theta|lambda|omega|varphi|phi|mu)")
_MEMBER = re.compile(rf"\A(?:{_VARIABLE.pattern}) ?\\in(?![a-z])")


class Interval(NamedTuple):
    """Two ends as they were written, and their brackets, such as `[)`."""

    low: str
    high: str
    brackets: str


def written_intervals(text: str) -> list[Interval]:
    """Return the parts of a union such as `(-\\infty, 1) \\cup [2, 3]`, and for any other text none."""
    found = []
    for part in map(str.strip, _MEMBER.sub("", text).split("\\cup")):
        ends = split_list(part[1:-1])
        if len(ends) != 2 or part[0] not in "([" or part[-1] not in ")]":
            return []
        found.append(Interval(ends[0].replace(" ", ""), ends[1].lstrip("+ "), part[0] + part[-1]))
    return found


def solved_intervals(text: str) -> list[Interval]:
    """Return the interval of each inequality in a list such as `x < 1, 2 \\le x \\le 3`, and for any other none."""
    read = [_solved(part) for part in split_list(text)]
    found = [one for one in read if one]
    is_whole = len(found) == len(read) and len({variable for variable, _ in found}) == 1
    return [interval for _, interval in found] if is_whole else []


def _solved(inequality: str) -> tuple[str, Interval] | None:
    pieces = [piece.strip() for piece in _RELATION.split(inequality)]
    sides = pieces[::2]
    signs = pieces[1::2]
    directions = {sign.startswith(("<", "\\l")) for sign in signs}
    if len(directions) != 1 or len(sides) > 3 or not all(sides):
        return None
    closed = ["=" in sign or "e" in sign for sign in signs]
    if directions == {False}:
        sides.reverse()
        closed.reverse()
    if len(sides) == 2:
        is_variable = [bool(_VARIABLE.fullmatch(side)) and side != "e" for side in sides]
        if is_variable == [True, False]:
            sides.insert(0, f"-{INFINITY}")
            closed.insert(0, False)
        elif is_variable == [False, True]:
            sides.append(INFINITY)
            closed.append(False)
        else:
            return None
    low, variable, high = sides
    interval = Interval(low, high.lstrip("+ "), "(["[closed[0]] + ")]"[closed[1]])
    return (variable, interval) if _VARIABLE.fullmatch(variable) else None
