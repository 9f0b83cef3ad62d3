"""Only recorded files are replaced or removed, and only by whole ones."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from framework.core.owned import RECORD, Record, clear_up, remove_folder, staged_folder
from tests.support.kills import broken_at, contents, plant

OLD = {
    "config.json": b"old",
    "generation_config.json": b"same",
    "README.md": b"old card",
    "model-00001-of-00002.safetensors": b"1",
    "model.safetensors.index.json": b"index",
    "adapter/adapter_config.json": b"old",
}
NEW = {"config.json": b"new", "generation_config.json": b"same", "README.md": b"card", "model.safetensors": b"new"}


def write(files, target="work/output"):
    with staged_folder(Path(target), Path("work")) as stage:
        plant(stage, files)


@pytest.mark.parametrize(
    ("name", "ends_as"),
    [
        ("model.gguf", "model.gguf"),
        ("adapter/deep/notes.txt", "adapter/deep/notes.txt"),
        ("backup/model.safetensors", "backup/model.safetensors"),
        ("README.md", "README.md"),
        ("generation_config.json", "generation_config.json"),
        ("config.json", "config.json.kept"),
        ("model.safetensors", "model.safetensors.kept"),
        ("model-00001-of-00002.safetensors", "model-00001-of-00002.safetensors.kept"),
        ("adapter_config.json", "adapter_config.json.kept"),
    ],
)
def test_a_users_file_stays_but_never_loads_with_another_model(name, ends_as):
    write(OLD)
    plant("work/output", {name: b"mine"})
    for _ in range(2):
        write(NEW)
        assert contents("work/output") == NEW | {ends_as: b"mine"}
    remove_folder(Path("work/output"), Path("work"))
    assert contents("work") == {f"output/{ends_as}": b"mine"}


def test_an_edit_of_the_same_size_and_a_link_are_the_users():
    write(NEW)
    plant("work", {"output/README.md": b"Card", "elsewhere": b"new"})
    Path("work/output/config.json").unlink()
    Path("work/output/config.json").symlink_to("../elsewhere")
    remove_folder(Path("work/output"), Path("work"))
    assert contents("work") == {"output/README.md": b"Card", "output/config.json": b"new", "elsewhere": b"new"}


@pytest.mark.parametrize("record", ["{", "[]", json.dumps({"about": {}, "files": {"../mine": [], "": []}})])
def test_a_damaged_record_owns_nothing(record):
    plant("work", {"mine": b"1", "output/config.json": b"2", f"output/{RECORD}": record.encode()})
    remove_folder(Path("work/output"), Path("work"))
    assert contents("work") == {"mine": b"1", "output/config.json": b"2"}


def test_a_kill_at_any_moment_leaves_the_old_files_or_the_new(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    mine = {"README.md": b"mine", "adapter/notes.txt": b"mine"}
    outcomes = []
    for count in itertools.count():
        shutil.rmtree("work", ignore_errors=True)
        write(OLD)
        plant("work/output", mine)
        with broken_at(count, "work") as kill:
            write(NEW)
        if not kill.happened:
            break
        seen = contents("work/output")
        assert seen in (OLD | mine, NEW | mine) or "config.json" not in seen or b"new" not in seen.values()
        clear_up(Path("work"))
        outcomes.append([OLD | mine, NEW | mine].index(contents("work/output")))
        assert os.listdir("work") == ["output"]
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_clearing_up_spares_a_live_stage_and_a_users_folder():
    plant("work", {".partial-results/a": b"1", f".partial-{'0' * 32}/a": b"1"})
    with staged_folder(Path("work/one"), Path("work")) as stage:
        plant(stage, NEW)
        write(OLD, "work/two")
    assert (contents("work/one"), sorted(os.listdir("work"))) == (NEW, [".partial-results", "one", "two"])


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
def test_files_follow_the_umask(umask, mode):
    before = os.umask(umask)
    try:
        with staged_folder(Path("work/output"), Path("work")) as stage:
            save_file({"a": torch.zeros(1)}, stage / "model.safetensors")
    finally:
        os.umask(before)
    assert Path("work/output/model.safetensors").stat().st_mode & 0o777 == mode


def test_a_single_file_that_was_edited_is_not_overwritten():
    for text in ("one", "two"):
        Record.read(Path("work")).write("predictions/a", text)
    plant("work", {"predictions/a": b"two, annotated"})
    Record.read(Path("work")).write("predictions/a", "two")
    assert contents("work") == {"predictions/a": b"two, annotated"}
    Record.read(Path("work")).write("predictions/a", "three")
    assert contents("work") == {"predictions/a": b"three", "predictions/a.kept": b"two, annotated"}
