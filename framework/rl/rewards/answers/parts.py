"""Reads the results of a problem with several parts, each of which has a box of its own."""

import re

from framework.rl.rewards.answers.spelling import plain_math
from framework.rl.rewards.answers.terms import boxes, split_list

_NUMBERING = r"\((?:\d|[a-f]|[ivIV]{1,3})\)"
_PART = re.compile(rf"(?<![A-Za-z\d\\}}]){_NUMBERING}|\bPart \w\b|^(?:\d\.|[a-f\d]\)) ", re.MULTILINE)
_NAME = re.compile(r"(?<![\w\\^+*/-])([A-Za-z]) ?= ?\$?\Z")


def boxed_results(written: str) -> list[str]:
    """Return what each box holds, after the name that stands before it, as in `a=2`."""
    text = plain_math(written)
    named = ((box.text, _NAME.search(text, max(0, box.start - 8), box.start)) for box in boxes(text) if box.text)
    return [f"{name[1]}={result}" if name and "=" not in result else result for result, name in named]


def has_numbered_boxes(written: str) -> bool:
    """Return whether there are several boxes, and each follows another label, such as (1) or (b)."""
    text = plain_math(written)
    found = list(boxes(text))
    starts = [0, *(box.end for box in found)]
    labels = [_PART.search(text, start, box.start) for start, box in zip(starts, found, strict=False)]
    return len({label[0] for label in labels if label}) == len(found) > 1


def results_for(answer: str, parts: tuple[str, ...]) -> list[str]:
    """Return an answer's result for each part, from a list in its last box or from its boxes, or else none."""
    results = boxed_results(answer)
    listed = split_list(results[-1]) if results else []
    if len(listed) == len(parts):
        results = [re.sub(rf"\A{_NUMBERING} ", "", one) for one in listed]
    elif results[: len(parts)] == results[len(parts) :]:  # A summary repeats them.
        results = results[: len(parts)]
    if len(results) != len(parts):
        return []
    by_name = {_name(one): one for one in results}
    is_named = len(by_name) == len(parts) and by_name.keys() == set(map(_name, parts))
    return [by_name[_name(part)] for part in parts] if is_named else results


def _name(result: str) -> str:
    return result.rpartition("=")[0].strip()
