"""On a simulated H100, a micro-batch stays within its budget of launches, and never makes the host wait."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.budgets.measure import WAIT_CASES
from tests.parallel.jobs import selected
from tests.simulator.launching import environment

pytestmark = pytest.mark.slow
LAUNCH_BUDGETS = {"full": 2000, "lora": 3000}
# A step reads its loss and the gradient's norm, and is timed. A few objectives first read a count or a score.
WAITS_PER_UPDATE = 3
WAITS_BEFORE_THE_PASSES = 4
# Sampling reads each of a completion's six tokens, and its entropy.
SAMPLING_WAITS = 12


def measure(folder, what, cases):
    command = [sys.executable, "-m", "tests.budgets.measure", what, "counts.json", *cases]
    variables = environment("h100") | {"ESPALIER_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(Path(folder, "counts.json").read_text())


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    return measure(tmp_path_factory.mktemp("launches"), "launches", selected(request, "kind"))


@pytest.fixture(scope="module")
def waits(request, tmp_path_factory):
    return measure(tmp_path_factory.mktemp("waits"), "waits", selected(request, "case"))


@pytest.mark.parametrize("kind", LAUNCH_BUDGETS)
def test_a_long_run_of_28_layers_compiles_by_default_and_keeps_its_budget(launches, kind):
    counts = launches[kind]
    assert counts["is_compiled"]
    assert len(counts["launches"]) > 1, "only a later micro-batch adds its gradients to others"
    assert min(counts["fused"]) >= 28 * 10, "Inductor's kernels were not counted"
    assert max(counts["launches"]) <= LAUNCH_BUDGETS[kind]
    assert counts["waits"] == 0


@pytest.mark.parametrize("case", WAIT_CASES)
def test_no_objective_waits_inside_a_micro_batch(waits, case):
    counts = waits[case]
    assert counts["passes"] >= 1
    assert counts["in_passes"] == []
    budget = WAITS_PER_UPDATE + WAITS_BEFORE_THE_PASSES
    if WAIT_CASES[case][0] == "grpo":
        budget += SAMPLING_WAITS + WAITS_PER_UPDATE
    assert 1 <= sum(counts["in_step"].values()) <= budget, counts["in_step"]
