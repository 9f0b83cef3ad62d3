"""`espalier sample` with a model: training's draws, other models, several ranks, and the output's safety."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from framework import REWARDS
from framework.core.partial_output import PartialOutput
from tests.sampling.test_replies import END, ROWS
from tests.support import online
from tests.support.ranks import ROOT, free_port, rank_environment
from tests.support.runs import Killed, read_log

OPTIONS = {"train.rewards": online.REWARD, "train.rollout": online.ROLLOUT, "train.dataloader.global_batch_size": 2}
KILLING = """
import os, random, signal
from framework import REWARDS

@REWARDS.register_module(module_name="counting")
class Counting:
    calls = 0

    def __call__(self, completions):
        self.calls += 1
        if self.calls == 2 and os.path.exists("kill"):
            os.killpg(0, signal.SIGKILL)
        return [self.calls + random.random() for _ in completions]

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state
"""


@pytest.mark.slow
def test_the_draws_are_those_of_training_from_any_form_of_its_model(sample, espalier):
    rows = online.prompts(6)
    steps = {"train.max_iters": 1, "train.dataloader.shuffle": False, "train.optimizer.lr": 0.05, "model.lora": {}}
    options = {**OPTIONS, **steps, "dataset.val_ratio": 0.5, "train.rollout.num_generations_eval": 4}
    _, lines, _ = sample(rows, options=options)
    assert not Path("run").exists()
    assert espalier("train", "job.json")[0] == 0
    for line, trained in zip(lines[:8], online.rollouts("run"), strict=True):
        assert all(line[key] == trained[key] for key in ("row", "messages", "reward", "rewards", "truncated"))

    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    validate = partial(sample, rows, "--split", "val", "--overwrite", options=options)
    _, untrained, _ = validate()
    summary, expected, _ = validate("--model", "run/checkpoints/step-00000001", "model.lora=null")
    assert summary["reward"] == pytest.approx(read_log("run", "eval")[-1]["reward"])
    assert expected != untrained
    for model in ("run", "run/output"):
        assert validate("--model", model)[1] == expected
    assert validate("train.resume_from=run", "train.work_dir=next")[1] == expected
    assert "trained rows could count as held out" in validate("--model", "run", "train.seed=1", status=2)
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == files


@pytest.mark.slow
def test_two_ranks_are_killed_and_one_process_goes_on_to_the_same_bytes(sample):
    Path("killing.py").write_text(KILLING)
    options = {**OPTIONS, "plugins": "killing.py", "train.rewards": "counting"}
    rows = online.prompts(5)
    expected, _, _ = sample(rows, options=options, output="whole.jsonl")
    Path("kill").touch()
    command = [sys.executable, ROOT / "tools/sample.py", "job.json", "--output", "out.jsonl"]
    port = free_port()
    start = partial(subprocess.Popen, command, stderr=subprocess.DEVNULL)
    first = start(env=os.environ | rank_environment(0, 2, port), process_group=0)
    second = start(env=os.environ | rank_environment(1, 2, port), process_group=first.pid)
    assert [rank.wait(300) for rank in (first, second)] == [-9, -9]
    Path("kill").unlink()
    assert not Path("out.jsonl").exists()
    with Path("out.jsonl.partial").open("a") as file:
        file.write('{"row": 3, "half a li')
    summary, _, errors = sample(rows, options=options)
    assert "going on after 2 rows" in errors
    assert (summary, Path("out.jsonl").read_bytes()) == (expected, Path("whole.jsonl").read_bytes())


@pytest.fixture
def interrupted(sample):
    """Leaves a partial output of two rows, and returns what runs the command again."""
    is_broken = [True]

    @REWARDS.register_module(module_name="flaky")
    def flaky(completions, solution):
        assert not (is_broken and "3" in solution)
        return [1.0] * len(completions)

    def run(*arguments, rows=ROWS, **changes):
        replies = {row: [f"1{END}"] for row in range(1, 5)}
        return sample(
            rows, *arguments, **{"options": {**OPTIONS, "train.rewards": "flaky"}, "replies": replies, **changes}
        )

    run(status=1)
    is_broken.clear()
    return run


@pytest.mark.slow
def test_a_partial_output_is_not_mixed_with_another_job(interrupted):
    before = Path("out.jsonl.partial").read_bytes()
    assert "--as: was" in interrupted("--as", "sft", status=2)
    assert "train.rollout.temperature: was" in interrupted("train.rollout.temperature=0.5", status=2)
    assert "--replies: was" in interrupted(replies={1: [f"2{END}"]}, status=2)
    assert "the rows' hash: was" in interrupted(rows=ROWS[::-1], status=2)
    assert (Path("out.jsonl.partial").read_bytes(), Path("out.jsonl").exists()) == (before, False)
    _, lines, errors = interrupted("--as", "prompts", "--overwrite")
    assert ([line["pass_rate"] for line in lines], "going on" in errors) == ([1] * 4, False)


@pytest.mark.slow
def test_a_partial_output_is_not_continued_by_other_weights(sample, saved, monkeypatch):
    def kill(output):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(PartialOutput, "finish", kill)
        with pytest.raises(Killed):
            sample(ROWS[:1], options=OPTIONS)
    assert "model.name_or_path: its content differs" in sample(
        ROWS[:1], "--model", saved(seed=1), options=OPTIONS, status=2
    )
    os.rename("out.jsonl.partial", "out.jsonl")  # As a kill before the record is removed leaves it.
    assert sample(ROWS[:1], options=OPTIONS)[0]["completions"] == 4


def test_an_edited_partial_output_is_refused(interrupted):
    Path("out.jsonl.partial").write_text(Path("out.jsonl.partial").read_text().replace("1.0", "0.0"))
    assert "has changed since it was written" in interrupted(status=2)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.partial"])
def test_another_file_is_replaced_only_on_request(sample, name):
    Path(name).write_text("mine")
    assert f"'{name}' exists" in sample(ROWS, replies={1: ["1"]}, status=2)
    assert Path(name).read_text() == "mine"
    assert len(sample(ROWS, "--overwrite", replies={1: ["1"]})[1]) == 1


@pytest.mark.parametrize("name", ["rows.jsonl", "replies.jsonl", "job.json", "link.jsonl"])
def test_an_input_is_never_replaced(sample, name):
    Path("link.jsonl").symlink_to("rows.jsonl")
    errors = sample(ROWS, "--overwrite", replies={1: ["1"]}, options={"dataset.train": "r?ws.*"}, output=name, status=2)
    assert "among the files that this command reads" in errors
    assert json.loads(Path("rows.jsonl").read_text().splitlines()[0]) == ROWS[0]


def test_two_commands_do_not_write_one_output(sample):
    with PartialOutput(Path("out.jsonl"), may_overwrite=False, command="sample").claimed():
        assert "another process is writing" in sample(ROWS, status=2)
