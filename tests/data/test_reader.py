import gzip
import json
import re
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from framework import UserError
from framework.data import RowParser, read_rows

# U+2028 ends a line for `str.splitlines`, but not in JSON Lines.
ROWS = [{"prompt": "你好\u2028吗", "completion": "很好"}, {"prompt": "a\nb", "completion": "é"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines": LINES,
    "blank lines": "\n" + LINES.replace("}\n", "}\n \n"),
    "joined files": LINES.replace("}\n{", "}\n\ufeff{"),
    "list": json.dumps(ROWS),
    "indented list": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


def read(content, name="rows.jsonl"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(name, "dataset.train"))


@pytest.mark.parametrize("form", FORMS)
def test_content_decides_over_extension_encoding_and_line_ends(form):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for newline in ("\n", "\r\n"):
            content = FORMS[form].replace("\n", newline).encode(encoding)
            assert [row.fields for row in read(content, "rows.json")] == ROWS
            assert [row.fields for row in read(gzip.compress(content), "rows.jsonl")] == ROWS


@pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "bz2"])
def test_every_format_reads_alike_under_every_compression(suffix):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "plain")
    files = {
        "rows.jsonl": (LINES.encode("utf-16"), ROWS),
        "rows.parquet": (Path("plain").read_bytes(), ROWS),
        "rows.tsv": (b"prompt\tcompletion\na\tb\n", [{"prompt": "a", "completion": "b"}]),
        "Book.TXT": (b"Once\nupon\n", [{"text": "Once"}, {"text": "upon"}]),
    }
    for name, (content, expected) in files.items():
        path = Path(f"{name}.{suffix}")
        with xopen(path, "wb", threads=0) as file:
            file.write(content)
        Path(name).write_bytes(path.read_bytes())
        for given in (path, name):
            assert [row.fields for row in read_rows(given, "set", RowParser("sft").names)] == expected
        path.write_bytes(path.read_bytes()[:-12])
        with pytest.raises(UserError, match=f"{path}: the compressed data is damaged"):
            list(read_rows(path, "set", RowParser("sft").names))


def test_a_binary_file_is_named_whatever_its_extension():
    with zipfile.ZipFile("zip", "w") as archive:
        archive.writestr("[Content_Types].xml", "")  # This makes it a workbook.
        archive.writestr("rows.jsonl", LINES)
    old_workbook, pdf = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(16), b"%PDF-1.4\n1 0 obj\n"
    for content in (Path("zip").read_bytes(), old_workbook, pdf):
        for stored in (content, gzip.compress(content)):
            with pytest.raises(UserError, match=r"rows\.txt: .* binary file.* Save its rows as CSV"):
                read(stored, "rows.txt")


def test_rows_know_where_they_stood():
    assert [row.place for row in read(FORMS["blank lines"])] == ["rows.jsonl, line 2", "rows.jsonl, line 4"]
    assert read(FORMS["indented list"])[1].place == "rows.jsonl, row 2 (line 6)"


@pytest.mark.parametrize("broken", ['{"prompt": "cut', '{"a": 1, "a": 2}', '{"a": ' + "[" * 100_000])
def test_a_broken_line_costs_no_other(broken):
    rows = read(f"{broken}\n{LINES}{broken}")
    assert [row.problem is None for row in rows] == [False, True, True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "rows.jsonl: the file is empty"),
        ("prompt,completion\na,b\n", "rows.jsonl: this is not JSON"),
        ('[\n{"a": 1}\n{"a": 2}]', "rows.jsonl, line 3: not valid JSON"),
        ('[\n{"a": 1},\n{"a": 2}', "rows.jsonl, line 3: not valid JSON"),
        ('[\n// note\n{"a": 1}]', "at '// note'"),
        ('[{"a": 1}]\n[{"a": 2}]', "More follows the list"),
        (LINES.encode() + '{"a": "é"}'.encode("latin-1"), "rows.jsonl: this is not UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "rows.jsonl: the compressed data is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content)


def test_patterns_and_lists():
    for name in ("b.jsonl", "a.jsonl", "[c].json"):
        read(json.dumps({"name": name}), name)
    rows = read_rows(["[c].json", "*.jsonl"], "dataset.train")
    assert [row.fields["name"] for row in rows] == ["[c].json", "a.jsonl", "b.jsonl"]
    with pytest.raises(UserError, match=r"no file matches 'a\.json'\. Did you mean 'a\.jsonl'"):
        list(read_rows("a.json", "dataset.train"))


@pytest.mark.parametrize("member", ["a.jsonl", "the_rows_of_our_training_set.jsonl"])
def test_an_archive_is_to_be_unpacked(member):
    Path(member).write_text(LINES, encoding="utf-8")
    for name, mode in (("rows.tar", "w"), ("rows.tar.gz", "w:gz")):
        with tarfile.open(name, mode) as archive:
            archive.add(member)
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.write(member)
    for suffix in ("gz", "zst", "xz", "bz2"):
        with xopen(f"once.{suffix}", "wb", threads=0) as file:
            file.write(LINES.encode())
        with pytest.raises(UserError, match=r"rows\.jsonl: this is compressed twice\. Unpack it"):
            read(gzip.compress(Path(f"once.{suffix}").read_bytes()))
    for name, kind in (("rows.tar", "tar"), ("rows.tar.gz", "tar"), ("rows.zip", "zip")):
        with pytest.raises(UserError, match=rf"{name}: this is a {kind} archive\. Unpack it"):
            list(read_rows(name, "dataset.train"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_truncated_unicode_file_is_not_blamed_on_its_encoding(encoding):
    with pytest.raises(UserError, match=rf"not valid {encoding.upper()} text .* cut short\. Copy or save it again\.$"):
        read(LINES.encode(encoding)[:-1])
