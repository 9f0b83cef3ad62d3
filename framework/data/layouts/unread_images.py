"""Notices an image under a name that nothing reads. A model that sees would otherwise get the row's text alone."""

import re
import sys
from collections.abc import Iterable, Mapping

from framework.data.layouts.image_fields import ALL_IMAGE_FIELDS
from framework.data.layouts.values import as_list, peek, read_cell

_FILE_NAME = re.compile(r"[^\n]{1,2000}\.(?:avif|bmp|gif|heic|jpe?g|png|tiff?|webp)(?:\?\S*)?", re.IGNORECASE)
# JPEG, PNG, GIF and WebP, as they begin in a file and in base64.
_FILE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP", re.DOTALL)
_TEXT_START = re.compile(r"data:image/|/9j/|iVBORw0KGgo|R0lGOD|UklGR")
_NAMED = re.compile("image|img|photo|picture|screenshot", re.IGNORECASE)
_NUMBERED = re.compile(rf"(?:{_NAMED.pattern})[ _-]?\d+", re.IGNORECASE)
_NESTED_KEYS = "bytes", "path", "url"


def unread_image_field(fields: Mapping[str, object], has_images: bool) -> str | None:
    """Return the first of these fields that holds or names an image, and is not one of the usual fields for that.

    In a row that `has_images`, a file's name under a key such as `file_name` is taken to describe one of those.
    """
    for name, value in fields.items():
        counts_names = not has_images or bool(_NUMBERED.fullmatch(str(name)))
        if name not in ALL_IMAGE_FIELDS and holds_image(str(name), value, counts_names):
            return name
    return None


def holds_image(name: str, value: object, counts_names: bool = True) -> bool:
    """Return whether the field `name` holds an image or, if it `counts_names`, the name or the URL of one."""
    if counts_names and isinstance(value, str) and _NAMED.search(name) and value.startswith(("http://", "https://")):
        return True
    inner = value.items() if isinstance(value, Mapping) else ()
    if any(_NAMED.search(str(key)) and _is_image(one, counts_names) for key, one in inner):
        return True
    return any(_is_image(one, counts_names) for one in as_list(read_cell(value)))


def _is_image(value: object, counts_names: bool) -> bool:
    if isinstance(value, Mapping):
        value = next(filter(None, map(value.get, _NESTED_KEYS)), None)
    if isinstance(value, bytes):
        return bool(_FILE_START.match(value))
    if isinstance(value, str):
        return bool(_TEXT_START.match(value) or (counts_names and _FILE_NAME.fullmatch(value.strip())))
    pillow = sys.modules.get("PIL.Image")  # No image object can exist before it is loaded.
    return pillow is not None and isinstance(value, pillow.Image)


def taken_by_templates(fields: Mapping[str, object], columns: Iterable[str], written: Iterable[str]) -> set[str]:
    """Return those of the `columns` that templates use up. A text cannot stand for an image, so that stays a field."""
    if not set(ALL_IMAGE_FIELDS).isdisjoint(written):
        return set(columns)
    return {name for name in columns if not holds_image(name, peek(fields, name))}
