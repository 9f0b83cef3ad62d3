"""The flags of `espalier infer` for images, and the messages that show them."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.core import UserError

if TYPE_CHECKING:
    from framework.data.images.picture import Picture


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", action="append", default=[], type=Path, metavar="FILE", help="show the model this; may be repeated"
    )
    parser.add_argument("--image-options", type=_options, metavar="JSON", help="as preprocessor.image")
    parser.add_argument("--image-folder", type=Path, metavar="FOLDER", help="where --input's paths of images start")
    parser.add_argument("--fetch-images", action="store_true", help="download the images that --input names by URL")
    parser.add_argument("--ignore-images", action="store_true", help="run --input without its columns of images")


def read_picture(path: Path, setting: str) -> "Picture":
    """Return the image in a file that the user has named after `setting`."""
    from framework.data import RowError
    from framework.data.images.finder import ImageFinder

    path = path.expanduser()
    if not path.is_file():
        raise UserError(f"{setting}: there is no file '{path}'. Give the path of an image.")
    try:
        return ImageFinder().picture(path.absolute(), 1)
    except RowError as error:
        raise UserError(f"{setting}: {error}") from None


def content_with(text: str, pictures: Sequence["Picture"]) -> str | list[dict[str, Any]]:
    """Return a message's content. As in a row, the pictures stand at its marks, or else before it."""
    from framework.data.layouts.messages import IMAGE_MARK

    if not pictures:
        return text
    first, *rest = (text if IMAGE_MARK in text else IMAGE_MARK * len(pictures) + text).split(IMAGE_MARK)
    if len(rest) != len(pictures):
        raise UserError(f"the text has {IMAGE_MARK} {len(rest)} times for {len(pictures)} images. Mark all, or none.")
    parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
    for picture, after in zip(pictures, rest, strict=True):
        parts += [{"type": "image", "image": picture}, {"type": "text", "text": after}]
    return parts


def _options(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError("""expected JSON such as '{"do_image_splitting": false}'""")
