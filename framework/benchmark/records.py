"""Converts a data file's rows to records in the one layout that Espalier and its peers all read and train alike."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from framework.benchmark.job import Job, Record
from framework.core import DataError
from framework.data import Dialogue, PromptParser, RowError, RowParser, Texts, read_rows
from framework.data.readers.row import FieldNames
from framework.data.text_pairs import classmates

T = TypeVar("T")
_LAYOUTS = {"grpo": "prompt", "episodes": "prompt", "distill-online": "prompt", "distill": "sft", "reward": "dpo"}


def read_records(job: Job, path: str) -> list[Record]:
    """Read as many records as the job's steps need.

    A record is a prompt with its final answers, or else a pair of texts to embed. Earlier assistant turns become part
    of the prompt.
    """
    needed = job.batch_size * job.steps
    if job.objective == "embedding":
        records = _shuffled_pairs(path)[:needed]
        has_enough = math.ceil(len(records) / job.batch_size) >= job.steps  # The last batch may be short.
    elif job.objective == "classification":
        records = _shuffled_texts(path, needed)
        has_enough = True
    else:
        group = _LAYOUTS.get(job.objective, job.objective)
        parser = PromptParser(group) if group == "prompt" else RowParser(group)
        to_record = {"prompt": _prompt_record, "reranker": _ranking_record}.get(group, dialogue_record)
        records = _read(path, parser, to_record, needed)
        has_enough = len(records) >= needed
        if len({len(record.get("negatives", ())) for record in records}) > 1:
            raise DataError(f"{path}: the benchmark takes rows with one number of negatives. Use another file.")
    if not has_enough:
        raise DataError(f"{path} has {len(records)} rows, and {job.steps} steps need {needed}. Lower --steps.")
    return records


def read_pairs(path: str) -> list[Record]:
    """Read all of a file's preference pairs."""
    pairs = _read(path, RowParser("dpo"), dialogue_record)
    if not pairs:
        raise DataError(f"{path} has no rows. Add some.")
    return pairs


def read_classified_texts(path: str) -> tuple[list[str], list[str]]:
    """Return the first text of each row of the file, and the class of each row."""
    rows = _read(path, RowParser("embedding"), _texts_to_embed)
    if any(row.category is None for row in rows):
        raise DataError(f"{path}: accuracy is measured on texts that all have a class. Use another file.")
    return [row.texts[0] for row in rows], [str(row.category) for row in rows]


def _shuffled_texts(path: str, count: int) -> list[Record]:
    """Return `count` texts with their classes. Each pass over the file has an order of its own."""
    texts, classes = read_classified_texts(path)
    if not texts:
        raise DataError(f"{path} has no rows. Add some.")
    passes = (np.random.RandomState(number).permutation(len(texts)).tolist() for number in itertools.count())
    order = itertools.islice(itertools.chain.from_iterable(passes), count)
    return [{"text": texts[index], "label": classes[index]} for index in order]


def _shuffled_pairs(path: str) -> list[Record]:
    """Return the file's pairs of a query and its positive. A single text is paired with another of its class."""
    rows = _read(path, RowParser("embedding"), _texts_to_embed)
    is_single = np.array([len(row.texts) == 1 for row in rows])
    partners = classmates(np.array([str(row.category) for row in rows]), is_single, seed=0, epoch=0)
    return [
        {
            "query": rows[index].texts[0],
            "positive": rows[partners[index]].texts[-1],
            "category": rows[index].category,
        }
        for index in np.random.RandomState(0).permutation(len(rows)).tolist()
    ]


def converted_rows(path: str, names: FieldNames, convert: Callable[[object], T]) -> Iterator[T]:
    """Convert the fields of each of the file's rows. A problem raises a `DataError` with the row's place."""
    for row in read_rows(path, path, names):
        try:
            if row.problem:
                raise RowError(row.problem)
            yield convert(row.fields)
        except RowError as error:
            raise DataError(f"{row.place}: {error}") from None


def _read(path: str, parser: RowParser, convert: Callable[[object], T], limit: int | None = None) -> list[T]:
    """Parse the file's first `limit` rows and convert each."""
    return list(itertools.islice(converted_rows(path, parser.names, lambda fields: convert(parser(fields))), limit))


def _texts_to_embed(parsed: object) -> Texts:
    if not isinstance(parsed, Texts) or len(parsed.texts) > 2 or parsed.score is not None:
        raise RowError("the benchmark takes texts with a class, or pairs of a query and its positive.")
    return parsed


def _ranking_record(parsed: object) -> Record:
    if not isinstance(parsed, Texts) or len(parsed.texts) < 3 or parsed.labels:
        raise RowError("the benchmark takes a query, a positive and negatives, as `espalier mine` writes them.")
    return {"query": parsed.texts[0], "positive": parsed.texts[1], "negatives": parsed.texts[2:]}


def _prompt_record(parsed: object) -> Record:
    assert isinstance(parsed, list)
    return {"prompt": parsed[0].messages}


def dialogue_record(parsed: object) -> Record:
    """Return the prompt and the final answers of a parsed row."""
    dialogues = [item for item in parsed if isinstance(item, Dialogue)] if isinstance(parsed, list) else []
    if len(dialogues) > 1 and dialogues[0].desirable is not None:
        raise RowError("the KTO benchmark takes labelled answers, not pairs. Use another file.")
    if not dialogues or any(dialogue.messages[:-1] != dialogues[0].messages[:-1] for dialogue in dialogues):
        raise RowError("the benchmark takes rows of one prompt and single answers. Use another file.")
    record: Record = {"prompt": dialogues[0].messages[:-1]}
    if dialogues[0].desirable is not None:
        record["label"] = dialogues[0].desirable
    answer_fields = ["completion"] if len(dialogues) == 1 else ["chosen", "rejected"]
    return record | {name: dialogue.messages[-1:] for name, dialogue in zip(answer_fields, dialogues, strict=True)}
