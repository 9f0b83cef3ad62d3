"""`Picture`, an image that is known by its content, and `PlacedImage`, which is one among a model's tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from framework.core import DataError
from framework.data.images.pixels import decoded
from framework.ops import Tokens

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Picture:
    """An image file. Two are equal if their bytes are, wherever those lie.

    Attributes:
        digest: The SHA-256 of its bytes, in hexadecimal.
        size: Its width and height, once it is upright.
        name: Its path as the row writes it, or None if the row holds the image itself.
        folder: The absolute path of the folder from which `name` is taken.
        data: Its bytes, if it has no path.
    """

    digest: str
    size: tuple[int, int]
    name: str | None = field(default=None, compare=False)
    folder: str = field(default="", compare=False)
    data: bytes | None = field(default=None, compare=False, repr=False)

    @property
    def path(self) -> Path | None:
        """Where its file is, if it has one."""
        return None if self.name is None else path_of(self.name, self.folder)

    def read(self) -> bytes:
        """Return its bytes, or raise a DataError if its file no longer has them."""
        if self.path is None:
            assert self.data is not None
            return self.data
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise DataError(f"{self.path}: the image can no longer be read ({error.strerror}). Put it back.") from None
        if digest_of(data) != self.digest:
            raise DataError(f"{self.path}: the image has changed since its row was read. Put the earlier one back.")
        return data

    def open(self) -> "Image":
        """Return its upright RGB pixels."""
        return decoded(self.read())


@dataclass(frozen=True)
class ImageForm:
    """What a model's processor makes of any image of one size.

    Attributes:
        token: The id of the placeholder, which is the token whose embedding the image's features replace.
        placeholders: How many of them the image takes.
        tokens: How many tokens it takes in all, with those that frame it and its tiles.
        grid: The processor's `image_grid_thw`, for models whose positions have several axes.
        input_bytes: The size of the tower's inputs.
    """

    token: int
    placeholders: int
    tokens: int
    grid: tuple[tuple[int, ...], ...]
    input_bytes: int


@dataclass(frozen=True)
class PlacedImage:
    """An image of a token sequence. A sequence's placeholders belong to its images in their order."""

    picture: Picture
    form: ImageForm

    @property
    def keys(self) -> Tokens:
        """The content key of each placeholder. They are negative, unlike any id, and together spell out a hash."""
        words = hashlib.shake_128(self.picture.digest.encode()).digest(4 * self.form.placeholders)
        return np.frombuffer(words, "<i4") | np.iinfo(np.int32).min


def with_placeholders_as(ids: Tokens, images: Sequence[PlacedImage], values: Sequence[np.ndarray]) -> Tokens:
    """Return `ids` with the placeholders of each of its `images` replaced by that image's `values`."""
    if not images:
        return ids
    keys = ids.copy()
    keys[ids == images[0].form.token] = np.concatenate(values)
    return keys


def content_keys(ids: Tokens, images: Sequence[PlacedImage]) -> Tokens:
    """Return what each token stands for: its id, or for a placeholder its part of an image."""
    return with_placeholders_as(ids, images, [image.keys for image in images])


def images_kept(ids: Tokens, images: Sequence[PlacedImage], kept: slice | np.ndarray) -> tuple[PlacedImage, ...]:
    """Return the images whose placeholders are all among `ids[kept]`. Raise ValueError if one would be cut in two."""
    if not images:
        return ()
    numbers = [np.full(image.form.placeholders, -1 - number) for number, image in enumerate(images)]
    owners = -1 - with_placeholders_as(ids, images, numbers)[kept]
    counts = np.bincount(owners[owners >= 0], minlength=len(images))
    if any(count not in (0, image.form.placeholders) for count, image in zip(counts, images, strict=True)):
        raise ValueError("an image would be cut in two")
    return tuple(image for count, image in zip(counts, images, strict=True) if count)


def path_of(name: str, folder: str) -> Path:
    """Return the file that a row of a data file in `folder` means by `name`."""
    return Path(folder, Path(name).expanduser() if name.startswith("~/") else name)


def digest_of(data: bytes) -> str:
    """Return the `Picture.digest` of these bytes."""
    return hashlib.sha256(data).hexdigest()
