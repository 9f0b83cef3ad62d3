import re
from pathlib import Path

import pytest
from xopen import xopen

from framework.core import UserError
from framework.core.files import COMPRESSION_SUFFIXES, open_bytes, open_text

TEXT = "".join(f"row {number}: café\n" for number in range(200))


def compressed(content, suffix):
    path = Path(f"scratch{suffix}")
    with xopen(path, "wb", threads=0) as file:
        file.write(content)
    return path.read_bytes()


def read(content, name="rows.txt", **options):
    Path(name).write_bytes(content)
    with open_text(Path(name), **options) as file:
        return file.read()


@pytest.mark.parametrize("suffix", ["", *COMPRESSION_SUFFIXES])
def test_the_content_decides_the_compression_and_the_encoding(suffix):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"):
        for name in ("rows.txt", "rows.gz", "rows.zst"):
            assert read(compressed(TEXT.encode(encoding), suffix), name) == TEXT
    with open_bytes(Path("rows.txt")) as stream:
        assert stream.seekable() == (suffix == "")
    assert read(compressed(b"", suffix)) == ""


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_joined_files_are_read_to_the_end(suffix):
    content = TEXT.encode("utf-16")
    assert read(compressed(content[:1], suffix) + compressed(content[1:], suffix)) == TEXT


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_damaged_data_is_named(suffix):
    content = compressed(TEXT.encode(), suffix)
    for damaged in (content[:-12], content[:12] + b"\xff" * 40 + content[52:]):
        with pytest.raises(UserError, match=r"^rows\.txt: the compressed data is damaged \(.+\)\. Copy or compress"):
            read(damaged)


def test_a_legacy_encoding_gives_way_to_a_byte_order_mark():
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        assert read(TEXT.encode(encoding), legacy="cp1252") == TEXT


def test_undecodable_text_is_shown_with_the_fix():
    message = r"rows.txt: this is not UTF-8 or UTF-16 text (invalid continuation byte, at b'caf\xe9 au lait'). Do so."
    with pytest.raises(UserError, match=re.escape(message)):
        read("café au lait".encode("cp1252"), fix="Do so.")
