"""A kill or a full disk at any change to a work folder leaves its run whole for the next claim."""

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from framework import Config
from framework.core import TrainingError, UserError
from framework.core.owned import staged_folder
from framework.run.work_folder import WorkFolder
from tests.support.kills import broken_at, contents, plant

MINE = {"output/notes.txt": b"mine"}


def start(folder, seed):
    folder.begin({"config": {"train": {"seed": seed, "logging": {"report_to": []}}}}, None, [])
    folder.log.write("start", first_step=1)


def export(folder, step):
    with folder.exports.writing("output"), staged_folder(folder.output, folder.path, {"step": step}) as stage:
        plant(stage, {"config.json": b"%d" % step, "model.safetensors": b"%d" % step})


def replace_export(folder):
    with folder.claim():
        export(folder, 2)


def begin_to_overwrite(folder):
    with folder.claim(Config({})):
        start(folder, seed=2)


@pytest.mark.slow
@pytest.mark.parametrize("kills", [True, False])
@pytest.mark.parametrize(("change", "steps"), [(replace_export, {1, 2}), (begin_to_overwrite, {1})])
def test_the_next_claim_finds_a_whole_run(change, steps, kills, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with (first := WorkFolder("first")).claim():
        start(first, seed=1)
        export(first, 1)
    plant("first", MINE)
    seen = set()
    for count in itertools.count():
        shutil.copytree("first", "run")
        with broken_at(count, "run", kills) as broken, suppress(OSError, TrainingError, UserError):
            change(WorkFolder("run"))
        with (folder := WorkFolder("run")).claim():
            seen.add(step := folder.exports.step_of("output"))
        model = {f"output/{name}": b"%d" % step for name in ("config.json", "model.safetensors")}
        assert contents("run") == contents("first") | model, count
        assert not [path for path in Path("run").glob(".*") if path.is_dir()]
        shutil.rmtree("run")
        if not broken.happened:
            break
    assert seen == steps
