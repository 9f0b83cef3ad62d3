"""Notices an image under a name that nothing reads. A model that sees would otherwise get the row's text alone."""

import re
import sys
from collections.abc import Mapping

from framework.data.layouts.image_fields import ALL_IMAGE_FIELDS
from framework.data.layouts.values import as_list, read_cell

_FILE_NAME = re.compile(r"[^\n]{1,2000}\.(?:avif|bmp|gif|heic|jpe?g|png|tiff?|webp)(?:\?\S*)?", re.IGNORECASE)
# JPEG, PNG, GIF and WebP, as they begin in a file and in base64.
_FILE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP", re.DOTALL)
_TEXT_START = re.compile(r"data:image/|/9j/|iVBORw0KGgo|R0lGOD|UklGR")
_NUMBERED = re.compile(r"(?:image|img|photo|picture)[ _-]?\d+", re.IGNORECASE)
_NESTED_KEYS = "bytes", "path", "url"


def unread_image_field(fields: Mapping[str, object], has_images: bool) -> str | None:
    """Return the first of these fields that holds or names an image, and is not one of the usual fields for that.

    In a row that `has_images`, a file's name under a key such as `file_name` is taken to describe one of those.
    """
    for name, value in fields.items():
        counts_names = not has_images or bool(_NUMBERED.fullmatch(str(name)))
        if name not in ALL_IMAGE_FIELDS and any(_is_image(one, counts_names) for one in as_list(read_cell(value))):
            return name
    return None


def _is_image(value: object, counts_names: bool) -> bool:
    if isinstance(value, Mapping):
        value = next(filter(None, map(value.get, _NESTED_KEYS)), None)
    if isinstance(value, bytes):
        return bool(_FILE_START.match(value))
    if isinstance(value, str):
        return bool(_TEXT_START.match(value) or (counts_names and _FILE_NAME.fullmatch(value.strip())))
    pillow = sys.modules.get("PIL.Image")  # No image object can exist before it is loaded.
    return pillow is not None and isinstance(value, pillow.Image)
