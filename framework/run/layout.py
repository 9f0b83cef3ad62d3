"""The names of a work folder's parts, and what shows that a folder is a run's."""

import re
from pathlib import Path

LOG = "log.jsonl"
CONFIG = "config.json"
IDENTITY = "identity.json"
DROPPED = "dropped.jsonl"
PREDICTIONS = "predictions"
# The answers of evaluations that are no part of the run. They are the user's, so nothing removes them.
EVALUATIONS = "evaluations"
REFERENCE = "reference"
OUTPUT = "output"
OUTPUT_BEST = "output_best"
# The best model as of the latest checkpoint, while `OUTPUT_BEST` holds a later one.
EARLIER_BEST = ".output_best-earlier"
# The entry of the work folder's record that lists the run's exports.
EXPORTS = "exports"
# The files of predictions and of rollouts, with their step.
STEP_FILE = re.compile(r"(?:predictions/.*-|rollouts/)step-(\d{8,})\.jsonl")
# TensorBoard chooses the names of its files, apart from this ending.
EVENT_FILES = "tensorboard/events.*.espalier"
_LOG_START = b'{"mode": "start"'
_LONGEST_START_LINE = 2**16


def is_log(path: Path) -> bool:
    """Return whether the file begins as a run's log does. A kill or a full disk may have cut its first line short."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline(_LONGEST_START_LINE)
    if line.endswith(b"\n"):
        return line.startswith(_LOG_START) and b'"first_step"' in line
    return line.startswith(_LOG_START) or _LOG_START.startswith(line)
