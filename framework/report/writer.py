"""Reads the runs, collects their sample answers, and writes the report's file."""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from framework.config.plugins import import_plugins
from framework.core import UserError
from framework.core.files import write_text
from framework.report.page import GENERATOR_TAG, render
from framework.report.runs import read_runs
from framework.report.samples import collect_samples

# A report may lie anywhere, so it is its own record: this comment holds the checksum of the rest.
_CHECKSUM = re.compile(rb"<!-- checksum ([0-9a-f]{8}) -->")


def write_report(
    work_dirs: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str] | None = None,
    *,
    samples: int = 4,
    trust_remote_code: bool = False,
    plugins: Sequence[str] = (),
) -> Path:
    """Write the report of one run, or a comparison of several. `espalier report` calls this.

    Args:
        work_dirs: The work folder of each run. A run may still be going.
        output: The file to write, by default `report.html` in the last work folder. Only a report that has
            not been edited is overwritten.
        samples: How many answers from before and after training to show. Unless a run's evaluations have generated
            them, this loads both of its models.
        trust_remote_code: Whether a model's own code may run. A run's saved config never decides this.
        plugins: Files or modules to import before any model is loaded.

    Returns:
        The file that was written.

    Raises:
        UserError: A folder holds no run, or `output` is another kind of file or cannot be written.
    """
    runs = read_runs([Path(work_dir) for work_dir in work_dirs])
    file = runs[-1].path / "report.html" if output is None else Path(output)
    try:
        if file.exists():
            _require_report(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        import_plugins(list(plugins))
        page = render(runs, [collect_samples(run, samples, trust_remote_code) for run in runs])
        comment = f"<!-- checksum {_checksum(page.encode())} -->"
        write_text(file, page.replace(GENERATOR_TAG, GENERATOR_TAG + comment, 1))
    except OSError as error:
        raise UserError(f"cannot write '{file}' ({error.strerror}). Name another file with --output.") from None
    return file


def _require_report(file: Path) -> None:
    content = file.read_bytes()
    if GENERATOR_TAG.encode() not in content[:1000]:
        raise UserError(f"'{file}' exists, and is no report. Name another file with --output.")
    found = _CHECKSUM.search(content)  # The reports of earlier releases have none.
    if found and found[1].decode() != _checksum(content.replace(found[0], b"", 1)):
        raise UserError(f"'{file}' has been edited since it was written. Remove it, or name another with --output.")


def _checksum(content: bytes) -> str:
    return format(zlib.crc32(content.replace(b"\r", b"")), "08x")  # Windows writes other line endings.
