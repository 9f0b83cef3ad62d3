"""Brings a file's first rows into the one layout that both sides read, and train alike."""

import itertools
from typing import Any

from framework.cli.benchmark.job import Job
from framework.core.errors import DataError
from framework.data import Dialogue, Row, RowError, RowParser, read_rows


def common_rows(job: Job, path: str) -> list[dict[str, Any]]:
    """Rows of a prompt and its last answers. Earlier assistant turns become part of the prompt."""
    needed = job.batch_size * job.steps
    parser = RowParser(job.objective)
    rows = [_convert(row, parser) for row in itertools.islice(read_rows(path, path), needed)]
    if len(rows) < needed:
        raise DataError(f"{path} has {len(rows)} rows, and {job.steps} steps need {needed}. Lower --steps.")
    return rows


def _convert(row: Row, parser: RowParser) -> dict[str, Any]:
    try:
        if row.problem:
            raise RowError(row.problem)
        dialogues = [answer for answer in parser(row.fields) if isinstance(answer, Dialogue)]
        answers = [dialogue.messages for dialogue in dialogues]
        if len(dialogues) > 1 and dialogues[0].desirable is not None:
            raise RowError("the KTO benchmark takes labelled answers, not pairs. Use another file.")
        if not answers or any(messages[:-1] != answers[0][:-1] for messages in answers):
            raise RowError("the benchmark takes rows of one prompt and single answers. Use another file.")
    except RowError as error:
        raise DataError(f"{row.place}: {error}") from None
    names = ["completion"] if len(answers) == 1 else ["chosen", "rejected"]
    label = {} if dialogues[0].desirable is None else {"label": dialogues[0].desirable}
    return {
        "prompt": answers[0][:-1],
        **label,
        **{name: messages[-1:] for name, messages in zip(names, answers, strict=True)},
    }
