"""Turns the images that a run's files name into small JPEGs, which the page holds itself."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from framework.core import UserError
from framework.core.log import Line

MAX_THUMBNAILS = 100
MAX_THUMBNAILS_OF_ROW = 6
_JPEG = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]{1,65536}")


class Thumbnail(NamedTuple):
    """An image's name and size, and its data URL if it can be shown."""

    caption: str
    url: str | None


class Thumbnails:
    """Returns the thumbnails of a line, for one run's part of the page. Past the limits, they have only captions.

    Args:
        lines: Lines in which the run may have stored the thumbnails of images that have no file.
    """

    def __init__(self, lines: Iterable[Line]) -> None:
        records = (record for line in lines for record in _records(line))
        self._stored = {one["sha256"]: one["thumbnail"] for one in records if "thumbnail" in one}
        self._count = 0

    def __call__(self, line: Line) -> list[Thumbnail]:
        thumbnails = []
        for index, record in enumerate(_records(line)):
            url = self._url(record) if index < MAX_THUMBNAILS_OF_ROW and self._count < MAX_THUMBNAILS else None
            self._count += url is not None
            name = Path(record["path"]).name if record["path"] else f"image {index + 1}"
            thumbnails.append(Thumbnail(f"{name}, {record['width']} x {record['height']}", url))
        return thumbnails

    def _url(self, record: Mapping[str, Any]) -> str | None:
        if record["path"] or "data" in record:
            from framework.data.image_records import recorded_picture, thumbnail

            with suppress(UserError):  # The file is gone, or holds another image now.
                return thumbnail(recorded_picture(record))
        stored = self._stored.get(record["sha256"], "")
        return stored if _JPEG.fullmatch(stored) else None


def _records(line: Line) -> list[Mapping[str, Any]]:
    """In an earlier release's run, `images` may be anything that a reward has logged."""
    images = line.get("images")
    return [one for one in images if isinstance(one, Mapping) and "sha256" in one] if isinstance(images, list) else []
