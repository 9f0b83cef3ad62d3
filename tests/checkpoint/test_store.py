"""Tests that checkpoints are saved atomically, pruned, and skipped when they are damaged."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import framework
from framework.checkpoint import FORMAT_VERSION, CheckpointStore
from framework.core import UserError


def store_with(*steps, keep=None):
    store = CheckpointStore(Path.cwd())
    for step in steps:
        store.save(step, {"note": step}, lambda folder: (folder / "tensors").write_bytes(b"0123"), keep)
    return store


def names(store):
    return sorted(path.name for path in store.folder.iterdir())


def test_only_the_newest_are_kept():
    store = store_with(9, 10, 11, keep=2)
    assert names(store) == ["step-00000010", "step-00000011"]
    assert store.latest().state.items() >= {"format_version": 1, "step": 11, "note": 11}.items()


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_whole_checkpoint():
    store = store_with(1)
    script = (
        "import os, pathlib, signal; from framework.checkpoint import CheckpointStore\n"
        "def write(folder): (folder / 'tensors').write_bytes(b'01'); os.kill(os.getpid(), signal.SIGKILL)\n"
        "CheckpointStore(pathlib.Path.cwd()).save(2, {}, write, keep=1)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(framework.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == -signal.SIGKILL
    assert names(store) == ["step-00000001"]
    assert store_with(2, keep=1).latest().state["step"] == 2


@pytest.mark.parametrize(
    ("file", "content"), [("tensors", b"0124"), ("tensors", None), ("state.json", b"{"), ("state.json", b"[]")]
)
def test_a_damaged_checkpoint_is_named_and_passed_over(file, content, capsys):
    store = store_with(1, 2)
    path = store.folder / "step-00000002" / file
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)
    assert store.latest().state["step"] == 1
    assert "step-00000002 is damaged" in capsys.readouterr().err


def test_a_run_does_not_start_over_on_top_of_damaged_checkpoints():
    store = store_with(1)
    (store.folder / "step-00000001/tensors").unlink()
    with pytest.raises(UserError, match="every checkpoint"):
        store.latest()


def test_a_newer_format_is_refused():
    store = store_with(1, 2)
    (store.folder / "step-00000002/state.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade Espalier"):
        store.latest()
