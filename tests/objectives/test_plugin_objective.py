"""The objective in docs/guides/extending.md, as a user would save and run it."""

import math
import re
from pathlib import Path

import pytest
import torch

from framework.core import DataError
from tests.parallel.jobs import launch_jobs
from tests.support import oracle, tiny
from tests.support.runs import (
    ONE_STEP,
    KillBefore,
    Killed,
    assert_step_matches,
    chats,
    logged,
    read_log,
    weights,
    write_jsonl,
)

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "extending.md").read_text()
(PLUGIN,) = (code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if "RewardWeights" in code)
ROWS = [{"messages": row["messages"][-2:], "reward": index % 3 - 1} for index, row in enumerate(chats(6))]


@pytest.fixture
def options():
    Path("plugin.py").write_text(PLUGIN)
    return {"plugins": [str(Path("plugin.py").resolve())], "train.loss.temperature": 2}


def expected_loss(model):
    logps = [oracle.last_turn_logps(model, tiny.tokenizer(), row["messages"]) for row in ROWS]
    factors = [torch.full_like(one, math.exp(row["reward"] / 2)) for one, row in zip(logps, ROWS, strict=True)]
    return -(torch.cat(factors) * torch.cat(logps)).sum() / torch.cat(factors).sum()


@pytest.mark.parametrize("max_tokens", [1, 4096])
def test_its_loss_and_gradients_are_the_formulas(max_tokens, options, make, saved):
    trainer = make("reward-weighted", ROWS, options | ONE_STEP | {"train.dataloader.max_tokens": max_tokens})
    loss = expected_loss(model := oracle.load(saved()))
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, model)))
    assert logged(trainer, "mean_weight") == pytest.approx([(math.exp(-0.5) + 1 + math.exp(0.5)) / 3])


def test_it_evaluates(options, make, saved):
    results = make("reward-weighted", ROWS, options, eval_dataset=ROWS).evaluate()
    assert results["loss"] == pytest.approx(expected_loss(oracle.load(saved())).item(), rel=1e-5)
    assert list(results) == ["loss", "mean_weight", "ppl"]


@pytest.mark.slow
def test_it_resumes_and_notices_another_reward(options, make):
    def trainer(rows, work_dir):
        given = {"dataset.train": write_jsonl("rows.jsonl", rows), "train.max_epochs": 2, "train.work_dir": work_dir}
        return make("reward-weighted", None, options | given)

    (unbroken := trainer(ROWS, "unbroken")).train()
    (killed := trainer(ROWS, "run")).register_hook(KillBefore(2))
    with pytest.raises(Killed):
        killed.train()
    with pytest.raises(Exception, match=r"dataset\.train: its content differs"):
        trainer([ROWS[0] | {"reward": 9}, *ROWS[1:]], "run").train()
    (resumed := trainer(ROWS, "run")).train()
    torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), rtol=0, atol=0)


def test_a_row_without_the_field_is_named(options, make, no_weights):
    with pytest.raises(DataError, match=r"row 2: .*'reward'"):
        make("reward-weighted", [ROWS[0], {"messages": ROWS[1]["messages"]}], options)


@pytest.mark.slow
def test_two_processes_give_the_same_loss(options, saved, tmp_path):
    options |= {"model.name_or_path": saved(), "device": "cpu", "train.type": "reward-weighted-trainer"}
    options |= {"train.precision": "fp32", "parallel.type": "FullyShardedDataParallel"}
    assert launch_jobs(2, {"fsdp": {"options": options, "rows": ROWS, "val": None}}, tmp_path) == {}
    assert read_log(tmp_path / "fsdp")[0]["loss"] == pytest.approx(expected_loss(oracle.load(saved())).item(), rel=1e-5)


@pytest.mark.parametrize("reward", [None, "high", [1], 1e9])
def test_a_row_with_an_unusable_reward_is_named(reward, options, make, no_weights):
    with pytest.raises(DataError, match=r"row 2: the reward gives no weight"):
        make("reward-weighted", [ROWS[0], ROWS[1] | {"reward": reward}], options)
