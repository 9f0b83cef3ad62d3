"""Brings a file's first rows into the one layout that both sides read, and train alike."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from framework.benchmark.job import Job
from framework.core.errors import DataError
from framework.data import Dialogue, Row, RowError, RowParser, Texts, read_rows
from framework.data.text_pairs import classmates

Rows = list[dict[str, Any]]


def common_rows(job: Job, path: str) -> Rows:
    """Rows of a prompt and its last answers, or pairs to embed. Earlier assistant turns become part of the prompt."""
    needed = job.batch_size * job.steps
    if job.objective == "embedding":
        rows = _pairs(path)[:needed]
    else:
        parser = RowParser(job.objective)
        rows = [_convert(row, parser) for row in itertools.islice(read_rows(path, path, parser.names), needed)]
    if len(rows) < needed and (job.objective != "embedding" or math.ceil(len(rows) / job.batch_size) < job.steps):
        raise DataError(f"{path} has {len(rows)} rows, and {job.steps} steps need {needed}. Lower --steps.")
    return rows


def classed_texts(path: str) -> tuple[list[str], list[str]]:
    rows = _texts(path)
    if any(row.category is None for row in rows):
        raise DataError(f"{path}: accuracy is measured on texts that all have a class. Use another file.")
    return [row.texts[0] for row in rows], [str(row.category) for row in rows]


def _pairs(path: str) -> Rows:
    """Shuffled. A text with a class is paired with another of its class."""
    rows = _texts(path)
    is_lone = np.array([len(row.texts) == 1 for row in rows])
    partners = classmates(np.array([str(row.category) for row in rows]), is_lone, seed=0, epoch=0)
    return [
        {
            "query": rows[index].texts[0],
            "positive": rows[partners[index]].texts[-1],
            "category": rows[index].category,
        }
        for index in np.random.RandomState(0).permutation(len(rows)).tolist()
    ]


def _texts(path: str) -> list[Texts]:
    parser, rows = RowParser("embedding"), []
    for row in read_rows(path, path, parser.names):
        with _reading(row):
            texts = parser(row.fields)
            if not isinstance(texts, Texts) or len(texts.texts) > 2 or texts.score is not None:
                raise RowError("the benchmark takes texts with a class, or pairs of a query and its positive.")
            rows.append(texts)
    return rows


@contextmanager
def _reading(row: Row) -> Iterator[None]:
    try:
        if row.problem:
            raise RowError(row.problem)
        yield
    except RowError as error:
        raise DataError(f"{row.place}: {error}") from None


def _convert(row: Row, parser: RowParser) -> dict[str, Any]:
    with _reading(row):
        read = parser(row.fields)
        dialogues = [answer for answer in (read if isinstance(read, list) else []) if isinstance(answer, Dialogue)]
        answers = [dialogue.messages for dialogue in dialogues]
        if len(dialogues) > 1 and dialogues[0].desirable is not None:
            raise RowError("the KTO benchmark takes labelled answers, not pairs. Use another file.")
        if not answers or any(messages[:-1] != answers[0][:-1] for messages in answers):
            raise RowError("the benchmark takes rows of one prompt and single answers. Use another file.")
    names = ["completion"] if len(answers) == 1 else ["chosen", "rejected"]
    label = {} if dialogues[0].desirable is None else {"label": dialogues[0].desirable}
    return {
        "prompt": answers[0][:-1],
        **label,
        **{name: messages[-1:] for name, messages in zip(names, answers, strict=True)},
    }
