"""The sweep of all model types, and some cases that it has found."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from framework.models.forward import probe

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "reference" / "models.md"
pytestmark = pytest.mark.slow


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    importlib.import_module("model_sweep.trial")
    return importlib.import_module("model_sweep")


def test_the_script_agrees_with_the_table_in_the_docs(sweep, tmp_path):
    expected = {"llama": "tree", "jamba": "tree", "gemma3": "tree", "bloom": "padded", "xlnet": "refused"}
    page = Path(shutil.copy(PAGE, tmp_path))
    command = [sys.executable, ROOT / "tools" / "sweep_models.py", *expected, "--write", page]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "5 types: 3 tree, 1 padded, 1 refused" in finished.stdout
    written, documented = sweep.table.read_table(page), sweep.table.read_table(PAGE)
    assert {name: written[name].outcome for name in expected} == expected
    assert all(written[name] == documented[name] for name in expected)
    assert "FAILED" not in {result.outcome for result in documented.values()}


@pytest.mark.parametrize(
    ("model_type", "outcome", "reason"),
    [
        ("deepseek_v32", "padded", "attention layers"),
        ("deepseek_v4", "padded", "compressed_sparse_attention"),
        ("doge", "one sequence at a time", "past its budget"),
        ("ministral3", "tree", ""),  # It scales queries by their positions.
        ("zaya", "tree", "unfolded"),  # Its mixer returns three tensors.
        ("blt", "padded", "test tree"),  # Its config has no hidden size.
        ("reformer", "refused", "backward pass fails"),
        ("pi0", "refused", "no vocabulary"),
    ],
)
def test_unusual_types_are_exact_or_refused(model_type, outcome, reason, sweep, tmp_path):
    result = sweep.trial.run_trial(model_type, tmp_path)
    assert result.outcome == outcome, result.detail
    assert reason in result.reason


def test_the_sweep_finds_what_the_start_up_check_cannot_see(sweep, tmp_path, monkeypatch):
    """Without the rule on its config, Llama 4 passes the check, and its chunks are taken for a sliding window."""
    monkeypatch.setattr(probe, "why_no_tree", lambda config, longest: None)
    with pytest.raises(AssertionError, match="not close"):
        sweep.trial.run_trial("llama4_text", tmp_path)
