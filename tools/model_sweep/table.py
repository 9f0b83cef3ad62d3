"""The result of one type's trial, and the table of all results in the docs."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

OUTCOMES = "tree", "padded", "one sequence at a time", "refused", "no tiny model", "not tried", "FAILED"
TREE, PADDED, SINGLE, REFUSED, NO_MODEL, NOT_TRIED, FAILED = OUTCOMES
ON_TEXT = "<!-- Written by tools/sweep_models.py -->"
ON_IMAGES = "<!-- Written by tools/sweep_models.py with images -->"
_END = "<!-- End of the sweep's table -->"


class Result(NamedTuple):
    """One of `OUTCOMES`, a reason that many types may share, and the whole message or error behind it."""

    outcome: str
    reason: str
    detail: str = ""


def summary(results: Mapping[str, Result]) -> str:
    """Return how many types had each outcome."""
    counts = Counter(result.outcome for result in results.values())
    return f"{len(results)} types: " + ", ".join(f"{counts[name]} {name}" for name in OUTCOMES if counts[name])


def write_table(page: Path, results: Mapping[str, Result], version: str, start: str = ON_TEXT) -> None:
    """Replace the table after `start` in `page` with one that has a row for each outcome and reason."""
    groups = defaultdict(list)
    for model_type, result in sorted(results.items()):
        groups[OUTCOMES.index(result.outcome), result.reason].append(f"`{model_type}`")
    rows = [f"| {OUTCOMES[place]} | {why} | {', '.join(types)} |" for (place, why), types in sorted(groups.items())]
    lines = [f"transformers {version} has {summary(results)}.", "", "| Outcome | Why | Types |", "|---|---|---|", *rows]
    before, rest = page.read_text(encoding="utf-8").split(start)
    page.write_text("\n".join([before + start, "", *lines, "", _END + rest.partition(_END)[2]]), encoding="utf-8")


def read_table(page: Path, start: str = ON_TEXT) -> dict[str, Result]:
    """Return the results that the table after `start` in `page` holds. They have no details."""
    table = page.read_text(encoding="utf-8").split(start)[1].split(_END)[0]
    rows = re.findall(r"^\| (.*) \| (.*) \| (`.*`) \|$", table, re.MULTILINE)
    return {name: Result(outcome, why) for outcome, why, types in rows for name in re.findall(r"`(.+?)`", types)}
