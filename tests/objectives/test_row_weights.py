"""Weights on rows, messages and parts, the held-out split, and `dataset.max_rows`."""

import json
from pathlib import Path

import pytest
import torch

from framework import UserError
from tests.support import oracle, tiny
from tests.support.runs import (
    ONE_STEP,
    ROWS,
    assert_step_matches,
    assistant,
    chats,
    first_step,
    pairs,
    user,
    write_jsonl,
)


@pytest.mark.parametrize("max_tokens", [30, 1000])
def test_the_loss_is_the_weighted_mean_over_tokens(max_tokens, make, saved):
    parts = [{"type": "text", "text": "ABC", "weight": 0.25}, {"type": "text", "text": "DE", "weight": 3}]
    rows = [
        {"messages": [user("Q"), assistant(parts)], "weight": 0.5},
        {"messages": [user("R"), assistant("FG") | {"loss_scale": 1.5}, user("S"), assistant("H")]},
    ]
    turns = [
        ([user("Q"), assistant("ABCDE")], [0.125] * 3 + [1.5] * 4),
        ([user("R"), assistant("FG")], [1.5] * 4),
        ([user("R"), assistant("FG"), user("S"), assistant("H")], [1] * 3),
    ]
    model = oracle.load(saved())
    logps = torch.cat([oracle.last_turn_logps(model, tiny.tokenizer(), messages) for messages, _ in turns])
    weights = torch.tensor([weight for _, of_turn in turns for weight in of_turn])
    loss = -(logps * weights).sum() / weights.sum()
    trainer = make("sft", rows, ONE_STEP | {"train.dataloader.max_tokens": max_tokens})
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, model)))


@pytest.mark.slow_except("sft-loss0")
@pytest.mark.parametrize(
    ("kind", "loss"),
    [("sft", {}), ("dpo", {"rpo_alpha": 0.5}), ("dpo", {"type": "orpo"}), ("kto", {"type": "apo_zero_unpaired"})],
)
def test_a_row_of_weight_three_is_that_row_three_times(kind, loss, make):
    rows, options = ROWS[kind](4), ONE_STEP | {"train.loss": loss, "evaluation.dataloader.global_batch_size": 3}
    weighted = [row | {"weight": weight / 2} for row, weight in zip(rows, (3, 1, 2, 1), strict=True)]
    repeated = [*rows, rows[0], rows[0], rows[2]]
    one, other = (
        make(kind, given, options | {"train.dataloader.max_tokens": size}, eval_dataset=given)
        for given, size in ((weighted, 150), (repeated, 999))
    )
    assert_step_matches(one, first_step(other))
    assert one.metric_values == pytest.approx(other.metric_values, rel=1e-3, abs=1e-5)


def test_a_weight_within_an_answer_scales_its_log_probability_in_dpo(make, saved):
    rows, model = pairs(2), oracle.load(saved())
    before = oracle.pair_logps(model, tiny.tokenizer(), rows).detach()
    chosen, rejected = (oracle.pair_logps(model, tiny.tokenizer(), rows) - before).unbind(1)
    loss = -torch.nn.functional.logsigmoid(0.1 * (2 * chosen - rejected)).mean()
    weighted = [row | {"chosen": [row["chosen"][0] | {"weight": 2}]} for row in rows]
    assert_step_matches(make("dpo", weighted, ONE_STEP), (loss.item(), oracle.gradients(loss, model)))


def test_a_loss_that_compares_rows_refuses_their_weights(make):
    with pytest.raises(UserError, match="row 1: the row has a weight, and this loss compares rows"):
        make("dpo", [row | {"weight": 2} for row in pairs(2)], {"train.loss.type": "aot"})


FOUR_PER_PROMPT = [row | {"rejected": [assistant(f"no {number}")]} for number in range(4) for row in pairs(10)]


def prompts(data):
    return {(row.row - 1) % 10 for row in data.examples}


def test_rows_with_one_prompt_are_held_out_together(make):
    data = make("dpo", FOUR_PER_PROMPT, {"dataset.val_ratio": 0.2}).data
    assert (len(data.val[""].examples), len(prompts(data.val[""])), len(prompts(data.train))) == (8, 2, 8)


@pytest.mark.slow
def test_a_run_that_began_with_a_split_by_row_keeps_it(make):
    options = {"dataset.val_ratio": 0.2, "train.work_dir": "run"}
    begun = make("dpo", FOUR_PER_PROMPT, options | {"dataset.val_split": "row", "train.max_iters": 1})
    begun.train()
    assert prompts(begun.data.val[""]) <= prompts(begun.data.train)
    config = json.loads(Path("run/config.json").read_text())
    del config["dataset"]["val_split"]  # Release 0.1.0 had no such key.
    Path("run/config.json").write_text(json.dumps(config))
    for steps in (2, 3):
        resumed = make("dpo", FOUR_PER_PROMPT, options | {"train.max_iters": steps})
        resumed.train()
        assert resumed.data.train.fingerprint() == begun.data.train.fingerprint()


def test_max_rows_can_take_the_first_rows_of_each_file(make):
    files = [write_jsonl("a.jsonl", chats(12)), write_jsonl("b.jsonl", chats(4, seed=1))]
    rows = make("sft", files, {"dataset.max_rows": 4, "dataset.sample": "first"}).data.train.examples
    assert [row.place for row in rows] == [*(f"a.jsonl, line {line}" for line in (1, 2, 3)), "b.jsonl, line 1"]


def test_evaluation_holds_one_batch_of_rows_at_a_time(make):
    trainer = make("sft", chats(2), {"evaluation.dataloader.global_batch_size": 4}, eval_dataset=chats(10))
    sizes, loss = [], trainer.objective.loss
    trainer.objective.loss = lambda output, batch, step: sizes.append(len(batch.examples)) or loss(output, batch, step)
    result = trainer.evaluate()
    assert sizes == [4, 4, 2]
    expected = oracle.sft_loss(trainer.model, tiny.tokenizer(), chats(10))
    assert result["loss"] == pytest.approx(expected.item(), rel=1e-5)
