"""Tests that checkpoints are saved atomically, pruned, and skipped when they are damaged."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import framework
from framework.checkpoint import FORMAT_VERSION, CheckpointStore, tensors
from framework.checkpoint.state import TrainingState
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


@pytest.mark.parametrize("edit", [{"step": 1}, {"note": 7}, {"checksum": None}])
def test_an_edited_state_counts_as_damaged(edit, capsys):
    store = store_with(1, 2)
    path = store.folder / "step-00000002/state.json"
    state = json.loads(path.read_text()) | edit
    path.write_text(json.dumps({key: value for key, value in state.items() if value is not None}))
    assert store.latest().state["note"] == 1
    assert "state.json has changed" in capsys.readouterr().err


def test_pruning_leaves_the_users_files():
    store = store_with(1)
    (store.folder / "step-00000001/mine.safetensors").write_text("mine")
    assert store.latest().state["step"] == 1
    store_with(2, keep=1)
    assert [path.name for path in (store.folder / "step-00000001").iterdir()] == ["mine.safetensors"]
    assert [path.name for path in store.paths()] == ["step-00000002"]


@pytest.mark.parametrize(("keep", "expected"), [(3, [1, 3, 6]), (None, [1, 3, 5, 6])])
def test_interim_checkpoints_displace_no_others_and_do_not_pile_up(keep, expected):
    store = CheckpointStore(Path.cwd())
    for step in range(1, 7):
        store.save(step, {}, lambda folder: None, keep, is_interim=step not in (1, 3))
    assert [int(name[5:]) for name in names(store)] == expected


@pytest.fixture
def linear():
    """A layer, and the folder of a checkpoint of it that has a file for each tensor."""
    layer = torch.nn.Linear(2, 2)
    named = dict(layer.named_parameters())

    def write(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensors, "MAX_FILE_BYTES", 1)
            tensors.save_tensors(folder, TrainingState(named, named))

    previous = os.umask(0o027)
    try:
        return layer, CheckpointStore(Path.cwd()).save(1, {}, write, None)
    finally:
        os.umask(previous)


def test_a_checkpoints_files_follow_the_umask(linear):
    assert {path.stat().st_mode & 0o777 for path in linear[1].iterdir()} == {0o640}


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda folder: (folder / "model-1.safetensors").unlink(),
        lambda folder: save_file({}, folder / "model-1.safetensors"),
    ],
    ids=["folder", "file", "tensor"],
)
def test_what_vanishes_after_a_checkpoint_was_verified_is_an_error(damage, linear):
    layer, folder = linear
    damage(folder)
    with pytest.raises(UserError, match="removed or changed while it was read"):
        tensors.overwrite_weights(folder, layer)
