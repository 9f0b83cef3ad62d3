"""Reads the runs, collects their sample answers, and writes the report's file."""

import os
from collections.abc import Sequence
from pathlib import Path

from framework.config.plugins import import_plugins
from framework.core import UserError
from framework.core.files import write_text
from framework.report.page import GENERATOR_TAG, render
from framework.report.runs import read_runs
from framework.report.samples import collect_samples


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
        output: The file to write, by default `report.html` in the last work folder. Only a report is overwritten.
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
        if file.exists() and GENERATOR_TAG.encode() not in file.read_bytes()[:1000]:
            raise UserError(f"'{file}' exists, and is no report. Name another file with --output.")
        file.parent.mkdir(parents=True, exist_ok=True)
        import_plugins(list(plugins))
        write_text(file, render(runs, [collect_samples(run, samples, trust_remote_code) for run in runs]))
    except OSError as error:
        raise UserError(f"cannot write '{file}' ({error.strerror}). Name another file with --output.") from None
    return file
