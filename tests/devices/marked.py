"""Runs the tests that are marked `cuda` or `npu` on a simulated card, in a pytest of their own."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.simulator.cards import CARDS
from tests.simulator.launching import environment

TESTS = Path(__file__).parents[1]
LEFT_TO_HARDWARE = (
    # On the simulator, it would test the stand-in for the compiler.
    "tests/engine/test_compile.py::test_compiled_layers_on_a_gpu",
    # It is there for its size, which takes a CPU many seconds. The smaller shapes run.
    "tests/ops/test_kto.py::test_loss_sums_and_gradients[(8, 128",
    # The test file of each card makes this comparison in half precision, for every objective.
    "tests/engine/test_devices.py::test_a_run_on_the_device_follows_the_cpus[bf16",
    "tests/engine/test_devices.py::test_a_run_on_the_device_follows_the_cpus[fp16",
)


def files_with(marker):
    """Return the test files that use the marker, by their paths below `tests/`."""
    files = (path for path in sorted(TESTS.rglob("test_*.py")) if f"pytest.mark.{marker}" in path.read_text())
    return [path.relative_to(TESTS) for path in files]


def run(card, files):
    """Fail unless all tests of `files` that are marked for the card's kind of device pass on it, and none skips."""
    report = Path("report.xml").absolute()
    command = [sys.executable, "-m", "pytest", "-q", "-m", CARDS[card].kind, "-p", "no:cacheprovider"]
    command += [f"--junitxml={report}", f"--basetemp={report.with_name('tmp')}"]
    command += [f"--deselect={prefix}" for prefix in LEFT_TO_HARDWARE]
    command += [str("tests" / file) for file in files]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables = environment(card, inherited) | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=TESTS.parent, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ElementTree.parse(report).find("testsuite").get("skipped") == "0", result.stdout
