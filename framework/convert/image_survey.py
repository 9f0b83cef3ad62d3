"""Finds the images of a job's rows, and reads from their headers what a peer's way with them depends on."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_PARTS = "image", "image_url"
_NESTED_KEYS = "bytes", "image_url", "image", "url", "path"
_OTHER_MEDIA = "video", "videos", "audio", "audios"
_SIZE_OPTIONS = {"min_pixels", "max_pixels", "resized_height", "resized_width"}
_EXIF_ORIENTATION = 0x0112


@dataclass
class ImageSurvey:
    """What the images of some rows have.

    Attributes:
        count: The number of images.
        folders: The folders in which their relative paths were found.
        sizes: Their widths and heights.
        unread: The first image that could not be read, as an error would name it.
        traits: Which of these occur: `url`, `turned` by EXIF, `transparent`, a `mark` in a text, a row's `own_size`,
            and `other_media`, which are video and audio.
    """

    count: int = 0
    folders: set[str] = field(default_factory=set)
    sizes: set[tuple[int, int]] = field(default_factory=set)
    unread: str | None = None
    traits: set[str] = field(default_factory=set)

    def include(self, other: "ImageSurvey") -> None:
        """Add the images of another survey."""
        self.count += other.count
        self.folders |= other.folders
        self.sizes |= other.sizes
        self.unread = self.unread or other.unread
        self.traits |= other.traits

    def add(self, row: Mapping[str, Any], messages: Sequence[Mapping[str, Any]], folders: Sequence[str]) -> None:
        """Add one row's images. A relative path is taken from the first of the `folders` that has it."""
        from framework.data.layouts.image_fields import ALL_IMAGE_FIELDS
        from framework.data.layouts.values import as_list, holds_anything, read_cell

        parts = list(_parts(messages))
        kinds = {str(part.get("type")).removesuffix("_url") for part in parts}
        if any(holds_anything(row.get(name)) or name in kinds for name in _OTHER_MEDIA):
            self.traits.add("other_media")
        cells = [read_cell(row[name]) for name in ALL_IMAGE_FIELDS if holds_anything(row.get(name))]
        images = [image for cell in cells for image in as_list(cell)]
        images += [part for part in parts if part.get("type") in _IMAGE_PARTS]
        for image in map(_unwrapped, images):
            if image is not None:
                self._add_image(image, folders)
        if images and any("<image>" in str(message.get("content")) for message in messages):
            self.traits.add("mark")
        if isinstance(options := row.get("chat_template_kwargs"), Mapping) and any(map(options.get, _SIZE_OPTIONS)):
            self.traits.add("own_size")

    def _add_image(self, given: object, folders: Sequence[str]) -> None:
        from PIL import Image

        from framework.data.layouts.values import RowError

        self.count += 1
        if isinstance(given, Image.Image):
            self._look_at(given)
        elif isinstance(given, str) and re.match("https?://", given):
            self.traits.add("url")
        else:
            try:
                with self._opened(given, folders) as file, Image.open(file) as image:
                    self._look_at(image)
            except (Image.DecompressionBombError, OSError, RowError, SyntaxError, ValueError):
                self.unread = self.unread or (f"the image {given!r:.100}" if isinstance(given, str) else "an image")

    def _opened(self, given: object, folders: Sequence[str]) -> BinaryIO:
        from framework.data.images.finder import ImageFinder

        if isinstance(given, bytes):
            return io.BytesIO(given)
        for folder in folders:
            if isinstance(given, str) and os.path.isfile(path := Path(folder, given)):
                if not os.path.isabs(given):
                    self.folders.add(folder)
                return path.open("rb")
        return io.BytesIO(ImageFinder().picture(given, 1).read())

    def _look_at(self, image: "Image") -> None:
        self.sizes.add(image.size)
        if "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in range(2, 9):
            self.traits.add("turned")
        may_be_first = image.has_transparency_data and "transparent" not in self.traits
        if may_be_first and image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
            self.traits.add("transparent")


def _parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    for message in messages:
        if isinstance(message.get("content"), list):
            yield from (part for part in message["content"] if isinstance(part, Mapping))


def _unwrapped(given: object) -> object:
    """Return the image inside an object of `datasets` or a part of a message, or None if it only marks a place."""
    while isinstance(given, Mapping):
        given = next((given[key] for key in _NESTED_KEYS if given.get(key)), None)
    return given
