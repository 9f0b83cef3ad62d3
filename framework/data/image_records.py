"""How the files that a run or a command writes show the images of a row."""

import base64
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from framework.core import Tokenizer
from framework.data.example import TokenSequence
from framework.data.images.picture import Picture, PlacedImage
from framework.data.layouts.messages import IMAGE_MARK

ImageRecord = dict[str, Any]
_THUMBNAIL_SIZE = 160, 160


def record_of(image: PlacedImage) -> ImageRecord:
    """Return which image this is, and what it costs. One that its row holds has no path."""
    picture = image.picture
    width, height = picture.size
    path = picture.path and str(picture.path)
    return {"path": path, "sha256": picture.digest, "width": width, "height": height, "tokens": image.form.tokens}


def whole_record_of(image: PlacedImage) -> ImageRecord:
    """Return a record from which `recorded_picture` can read the image, even if it has no file."""
    data = image.picture.data
    return record_of(image) | ({} if data is None else {"data": data_url(data)})


def recorded_picture(record: Mapping[str, Any]) -> Picture:
    """Return the picture of a record with a `path` or with `data`. Reading it checks that the file is unchanged."""
    data = base64.b64decode(record["data"].partition(",")[2]) if "data" in record else None
    return Picture(record["sha256"], (record["width"], record["height"]), record["path"], data=data)


class ImageRecorder:
    """Names the images of the lines of one file. An image without a path gets a thumbnail where it first occurs.

    Args:
        most_thumbnails: How many it makes, or None for no limit.
    """

    def __init__(self, most_thumbnails: int | None = None) -> None:
        self._most = most_thumbnails
        self._shown: set[str] = set()

    def field(self, images: Iterable[PlacedImage]) -> dict[str, list[ImageRecord]]:
        """Return a line's field `images`, or nothing if there are none."""
        records = [record_of(image) | self._thumbnail(image.picture) for image in images]
        return {"images": records} if records else {}

    def _thumbnail(self, picture: Picture) -> ImageRecord:
        if picture.path or picture.digest in self._shown or len(self._shown) == self._most:
            return {}
        self._shown.add(picture.digest)
        return {"thumbnail": thumbnail(picture)}


def thumbnail(picture: Picture) -> str:
    """Return a small JPEG of it, as a data URL."""
    image = picture.open()
    image.thumbnail(_THUMBNAIL_SIZE)
    file = io.BytesIO()
    image.save(file, "JPEG")
    return data_url(file.getvalue())


def media_type(data: bytes) -> str | None:
    """Return the type of an image file, such as "image/png", or None for any other bytes."""
    from PIL import Image

    with suppress(Image.DecompressionBombError, OSError, ValueError):
        return Image.open(io.BytesIO(data)).get_format_mimetype()
    return None


def data_url(data: bytes) -> str:
    """Return an image file's bytes as text that JSON can hold, and a row may give."""
    return f"data:{media_type(data) or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"


def as_row_gives(picture: Picture, folder: Path) -> str:
    """Return what stands for the picture in a row of a file in `folder`. An absolute path stays one."""
    if picture.path is None:
        return data_url(picture.read())
    if os.path.isabs(os.path.expanduser(picture.name or "")):
        return str(picture.path)
    # The system follows ".." from where a link leads, and not from where it stands.
    path = picture.path.parent.resolve() / picture.path.name
    with suppress(ValueError):  # No relative path leads to another drive.
        path = Path(os.path.relpath(path, folder.resolve()))
    return path.as_posix()


def image_spans(sequence: TokenSequence) -> list[slice]:
    """Return where each image stands, from its first placeholder to its last."""
    if not sequence.images:
        return []
    places = np.flatnonzero(sequence.input_ids == sequence.images[0].form.token)
    ends = np.cumsum([image.form.placeholders for image in sequence.images])
    return [slice(int(own[0]), int(own[-1]) + 1) for own in np.split(places, ends[:-1])]


def marked_text(
    tokenizer: Tokenizer, sequence: TokenSequence, start: int = 0, stop: int | None = None, marks: Sequence[str] = ()
) -> str:
    """Decode the tokens from `start` to `stop`, with one of `marks`, or else `<image>`, in place of each image."""
    ids = sequence.input_ids[:stop].tolist()
    parts = []
    for span, mark in zip(image_spans(sequence), marks or [IMAGE_MARK] * len(sequence.images), strict=True):
        if start <= span.start < len(ids):
            parts += [tokenizer.decode(ids[start : span.start]), mark]
            start = span.stop
    return "".join([*parts, tokenizer.decode(ids[start:])])
