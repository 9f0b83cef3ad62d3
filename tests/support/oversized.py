"""Small files that stand for more than a limit allows. Each function writes one, and returns its name."""

import bz2
import gzip
import io
import lzma
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet

MIB = 2**20
_COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}
_COMPRESSORS["zst"] = partial(pa.compress, codec="zstd", asbytes=True)
HEADER = '<row r="1"><c r="A1" t="inlineStr"><is><t>text</t></is></c></row>'


def repeated(name, start, unit, times, end=b""):
    """Write `unit` many times, compressed as the name says. Joining compressed parts takes no time."""
    compress = _COMPRESSORS[name.rpartition(".")[2]]
    Path(name).write_bytes(compress(start) + compress(unit) * times + compress(end))
    return name


def workbook(*pieces, part="xl/worksheets/sheet1.xml"):
    """Write a workbook whose sheet's rows, or else whose formats, hold these pieces of XML."""
    openpyxl.Workbook().save(empty := io.BytesIO())
    with zipfile.ZipFile(empty) as source, zipfile.ZipFile("rows.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in set(source.namelist()) - {part}:
            archive.writestr(name, source.read(name))
        marker = b"</sheetData>" if "sheet1" in part else b"</cellXfs>"
        before, _, after = source.read(part).replace(b"<sheetData/>", b"<sheetData></sheetData>").partition(marker)
        with archive.open(part, "w") as stream:
            for piece in (before, *pieces, marker, after):
                stream.write(piece.encode() if isinstance(piece, str) else piece)
    return "rows.xlsx"


def cell(reference, text):
    return f'<c r="{reference}" t="inlineStr"><is><t>{text}</t></is></c>'


def long_cell(mebibytes):
    text = [b"a" * MIB] * mebibytes
    return workbook(HEADER, '<row r="2"><c r="A2" t="inlineStr"><is><t>', *text, "</t></is></c></row>")


def texts(count, mebibytes):
    """A column of texts of NULs, which take no memory until they are touched."""
    offsets = np.arange(count + 1) * mebibytes * MIB
    data = pa.py_buffer(np.zeros(offsets[-1], np.uint8))
    return pa.Array.from_buffers(pa.large_string(), count, [None, pa.py_buffer(offsets), data])


def nulls_in_a_list(count):
    return pa.LargeListArray.from_arrays([0, count], pa.Array.from_buffers(pa.null(), count, [None]))


def arrow(column, new=pa.ipc.new_file, batches=1):
    table = pa.table({"text": column})
    with new("rows.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for _ in range(batches):
            writer.write(table)
    return "rows.arrow"


def parquet(column):
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    pyarrow.parquet.write_table(pa.table({"text": column}), "rows.parquet", **options)
    return "rows.parquet"


def script(text):
    Path("job.sh").write_text(f"{text}\nswift sft --model model --dataset rows.jsonl\n")
    return "job.sh"


_EXPANDS = "over 500 times its size"
_LONG = "over 16,777,216 characters"
_MANY = "over 1,048,576 values"
_XML = "64 MiB or 1,048,576 XML tags"
_NUMBERS = b"1.5," * (MIB // 4)
# Each file of rows, and what its refusal says.
ROW_FILES = {
    "last-row": (lambda: workbook(HEADER, f'<row r="2000000000">{cell("A2", "a")}</row>'), "1,048,576 rows"),
    "last-column": (lambda: workbook(HEADER, f'<row r="2">{cell("ZZZ2", "a")}</row>'), "16,384 columns"),
    "cell-of-1100-mib": (lambda: long_cell(1100), _EXPANDS),
    "cell-of-70-mib": (lambda: long_cell(70), _XML),
    "cell-of-20-mib": (lambda: long_cell(20), _LONG),
    "many-cells": (lambda: workbook(HEADER, '<row r="2">', "<c/>" * 2 * MIB, "</row>"), _XML),
    "deep-xml": (lambda: workbook(HEADER, "<a>" * MIB, "</a>" * MIB), _XML),
    "many-formats": (lambda: workbook("<xf/>" * 2 * MIB, part="xl/styles.xml"), _XML),
    "parquet-in-zstd": (lambda: repeated("rows.parquet.zst", b"PAR1", bytes(MIB), 3300, b"PAR1"), _EXPANDS),
    "parquet-pages": (lambda: parquet(texts(1, 300)), _EXPANDS),
    "parquet-list": (lambda: parquet(nulls_in_a_list(2 * MIB)), _MANY),
    "arrow-file": (lambda: arrow(texts(1, 600)), _EXPANDS),
    "arrow-stream": (lambda: arrow(texts(1, 10), pa.ipc.new_stream, batches=30), _EXPANDS),
    "arrow-dictionary": (lambda: arrow(pa.DictionaryArray.from_arrays([0], texts(1, 300))), _EXPANDS),
    "arrow-nulls": (lambda: arrow(nulls_in_a_list(2**31 - 1)), _EXPANDS),
    "arrow-shared-text": (
        lambda: arrow(pa.ListArray.from_arrays([0, 9000], pa.DictionaryArray.from_arrays([0] * 9000, texts(1, 1)))),
        _LONG,
    ),
    **{
        f"line-in-{kind}": (partial(repeated, f"rows.jsonl.{kind}", b'{"text": "', b"a" * 4 * MIB, 5000), _EXPANDS)
        for kind in _COMPRESSORS
    },
    "rows-in-zstd": (lambda: repeated("rows.jsonl.zst", b"", b'{"text": "a"}\n' * MIB, 300), _EXPANDS),
    "line-of-200-mib": (lambda: repeated("rows.jsonl.zst", b'{"text": "a"}\n{"text": "', b"a" * MIB, 200), _LONG),
    "json-numbers": (lambda: repeated("rows.jsonl.zst", b"", b'{"text": [' + _NUMBERS * 15 + b"1]}\n", 12), _MANY),
    "json-texts": (lambda: repeated("rows.jsonl.zst", b"", b'{"text": [' + b'"",' * 5 * MIB + b"1]}\n", 12), _MANY),
    "json-list": (lambda: repeated("rows.json.zst", b'[{"text": [', _NUMBERS, 100, b"1]}]"), _MANY),
    "json-depth": (lambda: repeated("rows.jsonl.zst", b'{"text": ', b"[" * 1000, 500), "64 levels"),
    "csv-line": (lambda: repeated("rows.csv.zst", b"text\n", b"a" * MIB, 200), _LONG),
    "csv-header": (lambda: repeated("rows.csv.zst", b"text", b",a" * MIB, 7, b"\na"), "16,384 columns"),
    "csv-commas": (lambda: repeated("rows.csv.zst", b"text,id\n", b"," * 15 * MIB + b"\n", 12), _MANY),
    "csv-quoted-lines": (lambda: repeated("rows.csv.zst", b"text,id\n", b'"a\n",' * MIB, 40), "1,048,576 lines"),
}
SCRIPTS = {
    "repeated-variable": (lambda: script(f"A={'a' * 60_000}\nB={'$A' * 30_000}"), "characters in one value"),
    "doubled-variable": (lambda: script("A=ab\n" + "A=$A$A\n" * 60), "characters in one value"),
    "many-uses": (lambda: script(f"A={'a' * 60_000}\necho{' $A' * 30_000}"), "characters with its variables"),
    "many-short-words": (lambda: script(f"A='{'a ' * 30_000}'\necho{' $A' * 30}"), "words with its variables"),
    "many-commands": (lambda: script("".join(f"A{n}=1\n" for n in range(250)) + "a\n" * 400_000), "16,384 words"),
    "many-variables": (lambda: script("".join(f"A{n}=1\na\n" for n in range(50_000))), "256 variables"),
    "deep-blocks": (lambda: script("if a\n" * 50_000), "64 levels"),
    "open-sums": (lambda: script("A=" + "$((" * 300_000), "characters in one value"),
    "open-defaults": (lambda: script(("echo " + "${A-" * 15_000 + "\n") * 15 + "'"), "not closed"),
    "escaped-quotes": (lambda: script(("echo " + '\\"' * 30_000 + "\n") * 15 + "'"), "not closed"),
}
