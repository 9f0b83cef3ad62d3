"""Makes the records of the benchmark on images, from a file's rows or from a seed. No two share an image."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from framework.benchmark.job import Record
from framework.benchmark.records import converted_rows, dialogue_record
from framework.core import DataError
from framework.data import Dialogue, RowError, RowParser
from framework.data.images.finder import ImageFinder
from framework.data.images.picture import Picture
from framework.data.layouts.messages import IMAGE_MARK, Message

_RANDOM_SIZE = 640, 480
_COLOURS = "red", "green", "blue"
_NO_ANSWER = [{"role": "assistant", "content": "I cannot tell from this image."}]


def read_image_rows(path: str, count: int, folder: Path) -> list[Record]:
    """Return the first `count` chats or pairs whose images no earlier one has. Those are copied into `folder`."""
    rows = list(itertools.islice(_rows_with_new_images(path, folder), count))
    if len(rows) < count:
        raise DataError(
            f"{path} has {len(rows)} rows with images of their own, and the steps need {count}. Lower --steps or "
            "--batch-size."
        )
    return rows


def random_image_rows(count: int, folder: Path) -> list[Record]:
    """Return chats of one question and a short answer, each on a JPEG of smooth noise that is written into `folder`."""
    from PIL import Image

    rng = np.random.RandomState(0)
    rows = []
    for index in range(count):
        pixels = rng.randint(0, 256, (12, 16, 3), np.uint8)
        path = folder / f"{index}.jpg"
        Image.fromarray(pixels).resize(_RANDOM_SIZE).save(path)
        prompt = [{"role": "user", "content": f"{IMAGE_MARK}Which colour is the strongest in this picture?"}]
        answer = [{"role": "assistant", "content": f"It is {_COLOURS[pixels.sum((0, 1)).argmax()]}."}]
        rows.append({"prompt": prompt, "completion": answer, "images": [str(path)]})
    return rows


def records_for(objective: str, rows: Sequence[Record]) -> list[Record]:
    """Return the objective's record of each chat or pair. A chat's rejected answer is the next that differs."""
    answers = [row.get("completion") or row["chosen"] for row in rows]
    records = []
    for index, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        fields = {"prompt": row["prompt"]}
        if objective == "sft":
            fields["completion"] = answer
        elif objective == "dpo":
            others = (other for other in answers[index:] + answers[:index] if other != answer)
            fields |= {"chosen": answer, "rejected": row.get("rejected") or next(others, _NO_ANSWER)}
        record = {name: list(map(_in_parts, messages)) for name, messages in fields.items()}
        records.append(record | {"images": row["images"]})
    return records


def _rows_with_new_images(path: str, folder: Path) -> Iterator[Record]:
    finder = ImageFinder(str(Path(path).parent))
    chats, pairs = RowParser("sft"), RowParser("dpo")

    def convert(fields: object) -> tuple[Record, list[Picture]]:
        parsed: Any = None
        with suppress(RowError):
            parsed = pairs(fields)
        parsed = parsed or chats(fields)
        record = dialogue_record(parsed)
        dialogues: list[Dialogue] = parsed
        first, *others = ([finder.picture(image, n) for n, image in enumerate(one.images, 1)] for one in dialogues)
        if any(pictures != first for pictures in others):
            raise RowError("TRL takes pairs whose answers have the same images. Use another file.")
        return record, first

    seen: set[Picture] = set()
    for record, pictures in converted_rows(path, chats.names, convert):
        if pictures and seen.isdisjoint(pictures):
            seen.update(pictures)
            for picture in pictures:
                (folder / picture.digest).write_bytes(picture.read())
            yield record | {"images": [str(folder / picture.digest) for picture in pictures]}


def _in_parts(message: Message) -> Message:
    """Return a message whose marks have become image parts, since TRL reads no marks."""
    first, *rest = [message["content"]] if message["role"] == "assistant" else message["content"].split(IMAGE_MARK)
    parts = [{"type": "text", "text": first}]
    for text in rest:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return {"role": message["role"], "content": [part for part in parts if part.get("text") != ""]}
