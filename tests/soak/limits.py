"""Measures the commands on inputs past a limit, and on ten times the usual input: `python -m tests.soak.limits`.

Each command is forked after the imports, with its data capped at 2 GB. Times are those of the CPU. It exits with
status 1 if a refusal takes over 5 seconds, or a command's time or memory grows much faster than its input.
"""

import argparse
import csv
import gc
import gzip
import json
import os
import resource
import shutil
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import torch

from framework.cli import main
from framework.data import RowParser, read_rows
from tests.support import oversized, sentences, tiny
from tests.support.runs import write_jsonl

CAP_BYTES = 2 * 10**9
MOST_SECONDS = 5
MOST_GROWTH = 15  # For ten times the input. Timings on a shared machine vary by half.


def forked(function):
    """Return the function's result as an exit status, its CPU seconds, its peak memory in MB, and its output."""
    if not (process := os.fork()):
        status = 70
        try:
            output = os.open("output.txt", os.O_WRONLY | os.O_TRUNC | os.O_CREAT, 0o666)
            for stream in (1, 2):
                os.dup2(output, stream)
            status = function()
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)
    _, status, usage = os.wait4(process, 0)
    seconds = usage.ru_utime + usage.ru_stime
    return os.waitstatus_to_exitcode(status), seconds, usage.ru_maxrss / 1000, Path("output.txt").read_text()


def capped(function):
    def run():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (900, 900))
        return function()

    return forked(run)


def written(write):
    """Write a file in another process, whose memory then does not count, and return its name."""
    status, _, _, output = forked(lambda: print(write()) or 0)
    assert status == 0, output
    return output.split()[-1]


def command(name, file):
    arguments = {
        "preview": ["job.json", f"dataset.train={file}"],
        "infer": ["model", "--input", file],
        "mine": ["encoder", "--input", file, "--output", "mined.jsonl"],
        "convert": [file],
    }
    Path("mined.jsonl").unlink(missing_ok=True)
    shutil.rmtree("cache", ignore_errors=True)
    return main([name, *arguments[name]])


def refusals(wanted):
    """Yield whether each input past a limit is refused in time."""
    for names, cases in ((("preview", "infer", "mine"), oversized.ROW_FILES), (("convert",), oversized.SCRIPTS)):
        for case, (write, message) in cases.items():
            if not fnmatch(case, wanted):
                continue
            file = written(write)
            for name in names:
                status, seconds, memory, output = capped(partial(command, name, file))
                is_right = status == 2 and message in output and seconds <= MOST_SECONDS
                print(f"{case:20} {name:8} {seconds:5.1f} s {memory:6.0f} MB", "" if is_right else output[-600:])
                yield is_right


def _rows(count):
    return [{"text": f"{at} {text} " * 4, "label": f"class {at % 2}"} for at, text in enumerate(sentences.texts(count))]


def _write_rows(name, count):
    rows = _rows(count)
    if name.endswith(".jsonl"):
        write_jsonl(name, rows)
    elif name.endswith(".json.gz"):
        Path(name).write_bytes(gzip.compress(json.dumps(rows).encode(), 1))
    elif name.endswith(".csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), name)
    elif name.endswith(".arrow"):
        return oversized.arrow(pa.array([row["text"] for row in rows]))
    elif name == "wide.xlsx":
        cells = (
            f'<row r="{n}">{oversized.cell(f"A{n}", n)}{oversized.cell(f"XFD{n}", n)}</row>' for n in range(2, count)
        )
        return oversized.workbook(oversized.HEADER, *cells)
    else:
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for cells in [rows[0], *(row.values() for row in rows)]:
            sheet.append(list(cells))
        book.save(name)
    return name


def _write_script(count):
    return oversized.script("A=2\n" + "echo $A $((A * 3)) 'some words'\n" * count)


def _read(file):
    return int(any(row.problem for row in read_rows(file, "", RowParser("sft").names)))


def growth(wanted):
    """Yield whether each command's cost grows no faster than its input."""
    tables = "rows.jsonl", "rows.json.gz", "rows.csv", "rows.parquet", "rows.arrow"
    jobs = [
        *((f"read {name}", partial(_write_rows, name), _read, 100_000) for name in tables),
        *((f"read {name}", partial(_write_rows, name), _read, 10_000) for name in ("rows.xlsx", "wide.xlsx")),
        ("preview", partial(_write_rows, "rows.jsonl"), partial(command, "preview"), 10_000),
        ("mine", partial(_write_rows, "rows.jsonl"), partial(command, "mine"), 2000),
        ("convert", _write_script, partial(command, "convert"), 400),
    ]
    for name, write, run, count in (job for job in jobs if fnmatch(job[0], wanted)):
        small, large = (capped(partial(run, written(partial(write, size)))) for size in (count, 10 * count))
        is_right = small[0] == large[0] == 0 and all(large[at] <= MOST_GROWTH * small[at] for at in (1, 2))
        figures = f"{small[1]:5.1f} s {small[2]:5.0f} MB, and for ten times that {large[1]:5.1f} s {large[2]:5.0f} MB"
        print(f"{name:18} {count:7,}: {figures}", "" if is_right else f"TOO MUCH {large[3][-600:]}")
        yield is_right


def soak(wanted):
    job = {"device": "cpu", "model": {"name_or_path": tiny.save("model")}, "train": {"type": "sft-trainer"}}
    Path("job.json").write_text(json.dumps(job))
    sentences.save("encoder")
    for name in ("preview", "infer", "mine"):  # This imports what they need.
        command(name, write_jsonl("first.jsonl", _rows(2)))
    gc.freeze()
    print(f"a forked process begins with {forked(lambda: 0)[2]:.0f} MB")
    results = [is_right for part in (refusals, growth) for is_right in part(wanted)]
    print(f"{sum(results)} of {len(results)} are within their bounds")
    gc.unfreeze()
    return not all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="measure only the lines whose names match it")
    pattern = parser.parse_args().pattern
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["ESPALIER_CACHE"] = "cache"
        sys.exit(soak(pattern))
