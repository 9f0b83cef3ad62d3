"""Photos as people have them give the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from framework.data.images.pixels import BadImage, decoded, encoded

UPRIGHT = np.random.RandomState(0).randint(0, 256, (4, 6, 3), np.uint8)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(data):
    """The same from a file, and from the image that Pillow opens for it."""
    direct = np.asarray(decoded(data))
    assert np.array_equal(direct, decoded(encoded(Image.open(io.BytesIO(data)))))
    return direct


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, UPRIGHT[:, ::-1]),
        (3, UPRIGHT[::-1, ::-1]),
        (5, UPRIGHT.swapaxes(0, 1)),
        (6, np.rot90(UPRIGHT)),
        (8, np.rot90(UPRIGHT, -1)),
    ],
    ids=lambda value: str(value)[0],
)
def test_exif_turns_a_photo_upright_once(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(pixels(saved(Image.fromarray(stored), exif=exif)), UPRIGHT)


def test_cmyk_is_not_inverted():
    red = pixels(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100))
    assert np.abs(red.astype(int) - [255, 0, 0]).max() <= 2


def test_lab_keeps_its_colour():
    to_lab = ImageCms.buildTransform(ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), "RGB", "LAB")
    lab = ImageCms.applyTransform(Image.new("RGB", (4, 4), (200, 60, 40)), to_lab)
    assert np.abs(pixels(saved(lab, "TIFF")).astype(int) - [200, 60, 40]).max() <= 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparent_is_black_on_white(mode):
    alpha = np.array([[0, 255]], np.uint8)
    if mode == "P":
        image = Image.fromarray(alpha // 255, "L").convert("P")
        image.putpalette([0, 0, 0] * 2)
        data = saved(image, transparency=0)
    else:
        data = saved(Image.merge(mode, [Image.new("L", (2, 1))] * (len(mode) - 1) + [Image.fromarray(alpha)]))
    assert pixels(data).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(("dtype", "white", "kind"), [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("f4", 1, "TIFF")])
def test_deep_grey_is_scaled_and_not_clipped(dtype, white, kind):
    values = (np.array([[0, 0.2, 1]]) * white).astype(dtype)
    assert pixels(saved(Image.fromarray(values), kind))[0, :, 0].tolist() == [0, 51, 255]


def huge_png():
    small = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(Image.fromarray(UPRIGHT).resize((300, 200)), "JPEG")[:-900], "is damaged"),
        (b"<html>404</html>", "is not in a format"),
        (b"", "is empty"),
        (saved(Image.fromarray(UPRIGHT), "EPS"), "is not in a format"),
        (huge_png(), "over 80,000,000 pixels"),
        (
            saved(Image.fromarray(UPRIGHT), "GIF", save_all=True, append_images=[Image.new("RGB", (6, 4))]),
            "several frames",
        ),
        (saved(Image.fromarray(np.array([[0, 300]], "f4")), "TIFF"), "brightness is unknown"),
    ],
    ids=["truncated", "page", "empty", "postscript", "huge", "animated", "unscaled"],
)
def test_what_cannot_be_shown_is_refused(data, message):
    with pytest.raises(BadImage, match=message):
        decoded(data)


def test_a_deep_scan_whose_zero_is_white_is_not_a_negative():
    grey = UPRIGHT[..., 0]
    scan = saved(Image.fromarray((255 - grey).astype(np.uint16) * 257), "TIFF", tiffinfo={262: 0})
    assert np.array_equal(pixels(scan)[..., 0], grey)


def test_integers_of_32_bits_have_no_known_brightness():
    with pytest.raises(BadImage, match="its brightness is unknown"):
        decoded(saved(Image.fromarray(UPRIGHT[..., 0].astype(np.int32)), "TIFF"))
