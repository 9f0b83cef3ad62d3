"""Finds and checks the images that rows name or hold, and remembers which files that has depended on."""

import base64
import binascii
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from framework.core import first_line
from framework.core.limits import MAX_IMAGE_BYTES
from framework.data.images.picture import Picture, digest_of, path_of
from framework.data.images.pixels import BadImage, decoded, encoded
from framework.data.layouts.values import RowError, first_filled, kind_of

# The keys under which `datasets`, OpenAI, Anthropic, Gemini and Bedrock nest an image. Its bytes come before its path.
_NESTED_KEYS = "bytes", "data", "base64", "source", "url", "image_url", "image", "path", "fileUri", "file_uri"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]{1,9}://")
# JPEG, PNG, GIF and WebP, as they begin in base64.
_BARE_BASE64 = re.compile(r"(/9j/|_9j_|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/_=\s-]{32,}")
_TOO_LARGE = f"has over {MAX_IMAGE_BYTES // 2**20} MiB, which is the limit. Scale it down."
_FETCH_SECONDS = 60
_LONGEST_NAME_SHOWN = 200

FileRecord = tuple[str, list[int]] | None
"""The digest of a file's bytes and its stamp, or None if it could not be read."""


@dataclass
class ImageFinder:
    """Turns what a row gives as an image into a `Picture`.

    Attributes:
        folder: The folder from which relative paths are taken.
        may_fetch: Whether an http or https URL is downloaded.
        fetch_advice: The sentence that says how to allow that, if there is a way.
        folder_setting: How errors name the setting that gives another `folder`.
        files: What was found under each path that a row has named.
    """

    folder: str = ""
    may_fetch: bool = False
    fetch_advice: str = ""
    folder_setting: str = ""
    files: dict[str, FileRecord] = field(default_factory=dict)
    _known: dict[object, Picture] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.folder = os.path.abspath(Path(self.folder).expanduser())

    def picture(self, given: object, number: int) -> Picture:
        """Return the row's image of this `number`, from 1. It is decoded once, so that any damage shows now."""
        if isinstance(given, Picture):
            return given
        while isinstance(given, Mapping) and (key := first_filled(given, _NESTED_KEYS)):
            given = given[key]
        if isinstance(given, os.PathLike):
            given = os.fspath(given)
        is_named = isinstance(given, str) and not _is_base64(given)
        try:
            if not isinstance(given, str | bytes):
                return self._found(given)
            if given not in self._known:
                self._known[given] = self._found(given)
            return self._known[given]
        except BadImage as error:
            if isinstance(given, str) and _URL.match(given):
                given = _without_credentials(given)
            name = f"the image {given!r:.{_LONGEST_NAME_SHOWN}}" if is_named else f"image {number}"
            raise RowError(f"{name} {error}") from None

    def _found(self, given: object) -> Picture:
        from PIL.Image import Image

        if isinstance(given, Image):
            return _held(encoded(given))
        if isinstance(given, bytes | bytearray | memoryview):
            return _held(bytes(given))
        if not isinstance(given, str):
            raise BadImage(f"is {kind_of(given)}. It should be a path, bytes, a data URL or a PIL image.")
        if _is_base64(given):
            return _held(_from_base64(given))
        if given.startswith("file://"):
            return self._in_file(url2pathname(urlsplit(given).path))
        return _held(self._fetched(given)) if _URL.match(given) else self._in_file(given)

    def _in_file(self, name: str) -> Picture:
        self.files[name] = None
        path = path_of(name, self.folder)
        try:
            stamp, data = _read(path)
        except FileNotFoundError:
            fix = f", or name the right folder in {self.folder_setting}" if self.folder_setting else ""
            raise BadImage(f"does not exist. A relative path is taken from '{self.folder}'. Correct it{fix}.") from None
        except (OSError, ValueError) as error:
            raise BadImage(f"cannot be read ({getattr(error, 'strerror', error)}). Check its path.") from None
        digest = digest_of(data)
        self.files[name] = digest, stamp
        return Picture(digest, decoded(data).size, name, self.folder)

    def _fetched(self, url: str) -> bytes:
        import requests

        is_web = url.lower().startswith(("http://", "https://"))
        if not (self.may_fetch and is_web):
            advice = self.fetch_advice if is_web else ""
            raise BadImage(f"is a URL, which is not fetched. Download it, and give its path. {advice}".rstrip())
        data = bytearray()
        try:
            with requests.get(url, stream=True, timeout=_FETCH_SECONDS) as response:
                response.raise_for_status()
                for block in response.iter_content(2**20):
                    data += block
                    if len(data) > MAX_IMAGE_BYTES:
                        raise BadImage(_TOO_LARGE)
        except requests.RequestException as error:
            # The error's own text repeats the URL.
            cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
            raise BadImage(f"cannot be fetched ({cause}). Check the URL.") from None
        return bytes(data)


def are_unchanged(files: Mapping[str, FileRecord], folder: str) -> bool:
    """Return whether the `files` of a finder would be found alike. Only a file with another stamp is read."""

    def is_unchanged(path: Path, record: FileRecord) -> bool:
        try:
            if record is not None and _stamp(path.stat()) == record[1]:
                return True
            _, data = _read(path)
        except (BadImage, OSError, ValueError):
            return record is None
        return record is not None and digest_of(data) == record[0]

    return all(is_unchanged(path_of(name, folder), record) for name, record in files.items())


_FINDER: ContextVar[ImageFinder | None] = ContextVar("image_finder", default=None)


def present_finder() -> ImageFinder:
    """Return the finder of the rows that are being read. Outside `finding_with`, paths start at the working folder."""
    return _FINDER.get() or ImageFinder()


@contextmanager
def finding_with(finder: ImageFinder) -> Iterator[ImageFinder]:
    """Make this the `present_finder` inside the block."""
    token = _FINDER.set(finder)
    try:
        yield finder
    finally:
        _FINDER.reset(token)


def _without_credentials(url: str) -> str:
    """Leave out the parts that may be secret: a user with a password, and a query, which may sign the URL."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url, flags=re.DOTALL)


def _held(data: bytes) -> Picture:
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImage(_TOO_LARGE)
    return Picture(digest_of(data), decoded(data).size, data=data)


def _is_base64(text: str) -> bool:
    return bool(_DATA_URL.match(text) or _BARE_BASE64.fullmatch(text))


def _from_base64(text: str) -> bytes:
    try:
        # This reads both alphabets. Some writers leave the padding out.
        return base64.urlsafe_b64decode(_DATA_URL.sub("", text, count=1) + "==")
    except (binascii.Error, ValueError) as error:
        raise BadImage(f"is not valid base64 ({first_line(error)}). Encode it again.") from None


def _read(path: Path) -> tuple[list[int], bytes]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise BadImage("is not a file. Give the path of one image.")
    if status.st_size > MAX_IMAGE_BYTES:
        raise BadImage(_TOO_LARGE)
    return _stamp(status), path.read_bytes()


def _stamp(status: os.stat_result) -> list[int]:
    """Return what any write changes. Unlike the time of modification, that of the change cannot be set back."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
