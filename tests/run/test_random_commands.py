"""Random sequences of commands, with kills and failures among them, lose no user's file and write no secret."""

import json
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from framework import REWARDS
from framework.cli import main
from framework.core import TrainingError
from framework.core.owned import Record
from tests.support import online
from tests.support.kills import broken_at, plant
from tests.support.runs import write_jsonl

FOLDERS = "", "output", "output/adapter", "output_best", "predictions", "rollouts", "output-adapter", "checkpoints"
NAMES = "notes.txt", ".env", "model.gguf", "mine/config.json", "step-00000077.jsonl"
COMMANDS = 12


class User:
    """Types commands, and leaves files of their own in the work folder."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.files = {}
        self.secrets = []
        self.steps = 2
        self.recipe = []

    def leave_files(self):
        folders = [Path("home/run", name) for name in FOLDERS] + sorted(
            Path("home/run").glob("checkpoints/step-????????")
        )
        paths = [self.random.choice(folders) / self.random.choice(NAMES) for _ in range(3)]
        cards = sorted(Path("home").glob("*/*/README.md"))
        cards = [path for path in cards if not path.parent.name.startswith(".")]
        for path in paths + self.random.sample(cards, min(1, len(cards))):
            self.files[path] = f"private {self.random.random()}".encode()
        plant(".", self.files)

    def config(self):
        """The config and its overrides, with a key and a password that change each time."""
        key, password = (f"s3cr3t{self.random.getrandbits(64):x}" for _ in range(2))
        self.secrets += [key, password]
        reward = {"type": "judge", "api_key": key, "url": f"http://me:{password}@127.0.0.1/judge"}
        return ["job.json", f"train.rewards={json.dumps([reward])}", f"train.max_iters={self.steps}", *self.recipe]

    def command(self):
        kind = self.random.choice(["again", "extend", "extend", "overwrite", "overwrite", "export", "eval", "report"])
        if kind == "export":
            flags = self.random.choice([[], ["--last"], ["--push", "acme/tiny"]])
            return ["export", "home/run", f"home/model-{self.random.randrange(1000)}", *flags]
        if kind == "report":
            return ["report", "home/run", "--samples", "0"]
        if kind == "overwrite":
            self.recipe = [f"train.seed={self.random.randrange(9)}", f"model.lora={self.random.choice(['{}', 'null'])}"]
            self.steps = 2
            return ["train", *self.config(), "--overwrite"]
        self.steps += kind == "extend"
        return ["eval" if kind == "eval" else "train", *self.config()]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_file_is_lost_and_no_secret_written(seed, saved, hubs, capsys, monkeypatch):
    @REWARDS.register_module(module_name="judge")
    def judge(completion_ids, api_key, url, **others):
        assert api_key.startswith("s3cr3t")
        return [float(ids[0] % 3) for ids in completion_ids]

    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    every_step = {"by_epoch": False, "interval": 1}
    train = {"type": "grpo-trainer", "work_dir": "home/run", "rollout": {"num_generations": 4, "max_new_tokens": 2}}
    train["checkpoint"] = {"period": every_step, "best": {"metric_key": "reward"}}
    rows = write_jsonl("rows.jsonl", online.prompts(2))
    cfg = {"device": "cpu", "model": {"name_or_path": saved()}, "dataset": {"train": rows, "val": rows}, "train": train}
    Path("job.json").write_text(json.dumps(cfg))
    user = User(seed)
    with broken_at(-1, "home") as whole:
        assert main(["train", *user.config()]) == 0
    breaks = 0
    for _ in range(COMMANDS):
        user.leave_files()
        if user.random.random() < 0.1:
            shutil.rmtree("cache", ignore_errors=True)
        arguments = user.command()
        count = user.random.randrange(whole.changes if arguments[0] == "train" else 30)
        with broken_at(count, "home", kills=user.random.random() < 0.7) as broken, suppress(OSError, TrainingError):
            main(arguments)
        breaks += broken.happened
        assert {path: path.read_bytes() for path in user.files} == user.files, arguments
        written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
        uploaded = [content for upload in hubs.uploads.values() for content in upload["files"].values()]
        everything = b"".join([*written, *uploaded, "".join(capsys.readouterr()).encode()])
        assert [secret for secret in user.secrets if secret.encode() in everything] == []
        private = {content for path, content in user.files.items() if path.name != "README.md"}
        assert private.isdisjoint(uploaded)
    assert breaks >= 3

    # Whatever has happened, the folder still takes a run, whose export is whole and holds no earlier weights.
    assert main(["train", *user.config(), "--overwrite"]) == 0, capsys.readouterr().err
    assert {path: path.read_bytes() for path in user.files} == user.files
    export = Record.read(Path("home/run/output"))
    weights = {path.relative_to(export.folder).as_posix() for path in export.folder.rglob("*.safetensors*")}
    assert "model.safetensors" in weights <= set(export.owned())
    assert not [*Path("home/run").glob(".overwritten*"), *Path("home/run").glob(".partial-*")]
