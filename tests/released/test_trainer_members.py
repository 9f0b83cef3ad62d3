"""Subclasses that were written against the trainer of release 0.1.0 still have the effect that they had."""

import math
from dataclasses import replace

import pytest
import torch

import framework.models
from framework import TRAINERS
from framework.losses import LossOutput
from framework.trainers import DpoTrainer, KtoTrainer, SftTrainer
from tests.support import oracle, tiny
from tests.support.runs import chats, judged, logged, pairs, read_log


def test_overridden_rows_totals_and_scores_decide_the_loss(make, saved):
    @TRAINERS.register_module(module_name="old-trainer")
    class Old(SftTrainer):
        def prepare_rows(self, examples):
            return super().prepare_rows(examples)[:2]

        def totals(self, examples):
            totals = super().totals(examples)
            return replace(totals, labels=(2 * totals.labels[0],))

        def scores(self, token_logps, batch):
            return SftTrainer.scores(self, 3 * token_logps, batch)

        @property
        def default_max_tokens(self):
            return super().default_max_tokens // 2

    (trainer := make("old", chats(4))).train()
    expected = 1.5 * oracle.sft_loss(oracle.load(saved()), tiny.tokenizer(), chats(2)).item()
    assert logged(trainer, "loss") == pytest.approx([expected], rel=1e-5)
    assert read_log(trainer.work_dir, "start")[0]["max_tokens"] == trainer.max_tokens == 512


def test_overridden_partners_lend_their_answers(make):
    @TRAINERS.register_module(module_name="old-trainer")
    class Old(KtoTrainer):
        def partners(self, examples):
            return [2, 0, 1]

    rows = make("old", judged(3)).data.train.examples
    lender = rows[2].sequences[-1]
    assert rows[0].borrowed.input_ids.tolist() == lender.input_ids[lender.last_answer :].tolist()


def test_a_replaced_objective_record_gives_its_defaults(make):
    from framework.trainers.objective import Objective

    @TRAINERS.register_module(module_name="old-trainer")
    class Old(DpoTrainer):
        objective = replace(DpoTrainer.objective, loss="hinge", lr=0.25, dropout=True)

    assert isinstance(Old.objective, Objective)
    (trainer := make("old", pairs(2))).train()
    assert (logged(trainer, "loss"), logged(trainer, "lr")) == ([1.0], [0.25])
    assert (trainer.objective.rows, trainer.objective.lr, trainer.strategy.training) == ("dpo", 0.25, True)


def test_moved_attributes_are_read_and_written(make):
    trainer = make("dpo", pairs(2))
    trainer.max_tokens, trainer.loss = 1, type(trainer.loss)(beta=0.5)
    assert (trainer.engine.budget.plan.max_tokens, trainer.objective.criterion.beta) == (1, 0.5)
    trainer.fill_reference([rows := list(trainer.data.train.examples)])
    scores = trainer.scores(trainer.outputs(rows, 64), framework.data.Batch(rows))
    assert trainer.loss(scores, trainer.totals(rows)).loss.item() == pytest.approx(math.log(2), abs=1e-5)


def test_a_loss_may_return_its_metrics_as_figures():
    output = LossOutput(torch.zeros(()), figures={"a": torch.ones(())})
    assert list(output.figures) == list(output.metrics) == list(output.detached().metrics) == ["a"]


def test_an_old_module_path_is_the_moved_module_and_hides_nothing():
    import framework.core.device
    from framework.models.fingerprint import fingerprint

    assert framework.core.device is framework.core.runtime.device
    assert framework.models.fingerprint is fingerprint
