"""The short form of `tools/kills.py`: real kills, which fall into saving, exporting and the rest of a run."""

import re
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT


@pytest.mark.slow
def test_kills_change_no_final_bit():
    command = [sys.executable, ROOT / "tools/kills.py", "--kills", "3", "kto-ddp"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^3 kills .* No final bit changed", done.stdout, re.MULTILINE)
