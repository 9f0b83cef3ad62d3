"""Turns the bytes of an image file into the RGB pixels that a viewer would show."""

import functools
import io
from typing import TYPE_CHECKING

import numpy as np

from framework.core import first_line
from framework.core.limits import MAX_IMAGE_PIXELS

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow hands these to other programs.
_UNREAD_FORMATS = "EPS", "WMF"
# A phone's JPEG holds its depth map or its preview as a further frame.
_STILL_FORMATS = "MPO", "PSD"
# Pillow gives these 32-bit integers for 16 bits. In any other format, such integers have no agreed white.
_SIXTEEN_BIT_FORMATS = "PNG", "PPM"
_PHOTOMETRIC_TAG = 262
_LFS_POINTER = b"version https://git-lfs"
_TOO_LARGE = f"has over {MAX_IMAGE_PIXELS:,} pixels, which is the limit. Scale it down."


class BadImage(Exception):
    """An image cannot be used. The message completes a sentence about it, and gives the fix."""


def decoded(data: bytes) -> "Image":
    """Return the upright RGB image that a file of these bytes holds, or raise `BadImage`."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise BadImage(_TOO_LARGE)
        if getattr(image, "is_animated", False) and image.format not in _STILL_FORMATS:
            raise BadImage("has several frames or pages. Save the one that is meant, or each as an image of its own.")
        return as_shown(image)
    except Image.DecompressionBombError:
        raise BadImage(_TOO_LARGE) from None
    except UnidentifiedImageError:
        if not data or data.startswith(_LFS_POINTER):
            raise BadImage("is empty, or is only a pointer of Git LFS. Download it again.") from None
        raise BadImage("is not in a format that Pillow reads. Save it as JPEG, PNG or WebP.") from None
    except (EOFError, OSError, SyntaxError, ValueError) as error:
        raise BadImage(f"is damaged ({first_line(error).rstrip('.')}). Copy it again, or save it anew.") from None


def encoded(image: "Image") -> bytes:
    """Return a file's bytes for an image in memory, from which `decoded` gives what `as_shown` does."""
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise BadImage(_TOO_LARGE)
    file = io.BytesIO()
    try:
        as_shown(image).save(file, "PNG", compress_level=1)
    except AssertionError:  # This is how Pillow fails on an image whose file was closed before it was read.
        raise BadImage("has been closed. Give its path, or call its load() while its file is open.") from None
    except (OSError, SystemError, ValueError) as error:
        raise BadImage(f"cannot be read ({first_line(error).rstrip('.')}). Give its file instead.") from None
    return file.getvalue()


def as_shown(image: "Image") -> "Image":
    """Return an RGB copy without metadata, which is rotated as its EXIF says, and white where it was transparent."""
    from PIL import Image, ImageOps

    if image.mode == "I" and image.format not in _SIXTEEN_BIT_FORMATS:
        raise BadImage("has signed or 32-bit values, so its brightness is unknown. Save it with 8 or 16 bits.")
    is_zero_white = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == 0  # Pillow heeds this only up to 8 bits.
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = ImageOps.invert(_with_eight_bits(image)) if is_zero_white else _with_eight_bits(image)
    elif image.mode == "LAB" or (image.mode == "CMYK" and image.info.get("icc_profile")):
        image = _in_srgb(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _with_eight_bits(image: "Image") -> "Image":
    """Scale a deep grey image. Pillow's own conversion clips it, which leaves nearly all of it white."""
    from PIL import Image

    values = np.asarray(image)
    white = 1 if image.mode == "F" else 2**16 - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise BadImage(f"has values outside 0 to {white:,}, so its brightness is unknown. Save it with 8 or 16 bits.")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    grey[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _in_srgb(image: "Image") -> "Image":
    from PIL import ImageCms

    try:
        profile = ImageCms.createProfile("LAB") if image.mode == "LAB" else io.BytesIO(image.info["icc_profile"])
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except ImageCms.PyCMSError as error:
        raise BadImage(f"has a colour profile that cannot be applied ({error}). Save it in RGB.") from None


@functools.cache
def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in Image.ID if name not in _UNREAD_FORMATS]
