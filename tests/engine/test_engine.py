"""What objectives may count on: a head's extras, one `prepare_step` for each step, and the weights by name."""

from dataclasses import replace

import pytest
import torch

from framework import TRAINERS
from framework.losses import LossOutput
from framework.models import ModelOutput
from framework.models.forward.heads import LinearLabelHead
from framework.objectives import SftObjective
from framework.trainers import EpochBasedTrainer
from tests.support import oracle, tiny
from tests.support.runs import ONE_STEP, assert_step_matches, chats

ROWS = [{"messages": row["messages"][-2:]} for row in chats(5)]


class HeadWithNorms(LinearLabelHead):
    extra_names = ("norm",)

    def outputs(self, states, indices, split, is_summed):
        norms = states[indices["predictors"]].norm(dim=1)[indices["repeats"]]
        return ModelOutput(super().outputs(states, indices, split, is_summed).values, {"norm": norms})


class NormObjective(SftObjective):
    """Its loss is the mean of log-probability times norm, or, if it couples rows, the square of that."""

    couples_rows = False

    def pack(self, model):
        packed = super().pack(model)
        packed.head = HeadWithNorms(packed.head.layer)
        return packed

    def prepare_step(self, rows, engine):
        return replace(super().prepare_step(rows, engine), couples_rows=self.couples_rows)

    def loss(self, output, batch, step):
        mean = (output.values * output.extras["norm"]).sum() / step.totals.labels[0]
        return LossOutput(mean.square() if self.couples_rows else mean)


def register(objective):
    TRAINERS.register_module(module_name="own-trainer")(
        type("Own", (EpochBasedTrainer,), {"objective_class": objective})
    )


def plain_mean(model):
    terms = []
    for row in ROWS:
        logps = oracle.last_turn_logps(model, tiny.tokenizer(), row["messages"])
        ids = torch.tensor([tiny.tokenizer().apply_chat_template(row["messages"])["input_ids"]])
        terms.append(logps * model.model(input_ids=ids).last_hidden_state[0, -len(logps) - 1 : -1].norm(dim=1))
    return torch.cat(terms).mean()


@pytest.mark.slow_except("True-1")
@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("couples_rows", [False, True])
def test_a_heads_extras_reach_the_loss_with_their_gradients(couples_rows, max_tokens, make, saved):
    register(type("Objective", (NormObjective,), {"couples_rows": couples_rows}))
    trainer = make("own", ROWS, ONE_STEP | {"train.dataloader.max_tokens": max_tokens}, eval_dataset=ROWS)
    loss = plain_mean(model := oracle.load(saved())) ** (2 if couples_rows else 1)
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, model)))
    assert trainer.baseline_values["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.slow
def test_a_step_is_prepared_once_however_often_it_is_retried(make, capsys):
    prepared = []

    class Counting(SftObjective):
        def prepare_step(self, rows, engine):
            prepared.append(len(rows))
            return super().prepare_step(rows, engine)

        def loss(self, output, batch, step):
            if len(batch.examples) > 1:
                raise torch.OutOfMemoryError("out of memory")
            return super().loss(output, batch, step)

    register(Counting)
    make("own", ROWS).train()
    assert prepared == [5]
    assert "step 1 ran out of memory" in capsys.readouterr().err


def test_named_weights_are_the_trained_ones(make):
    trainer = make("sft", ROWS, {"model.lora": {"r": 2}})
    trainer.train()
    trained = {name: parameter for name, parameter in trainer.model.named_parameters() if "lora_" in name}
    torch.testing.assert_close(dict(trainer.engine.named_weights()), trained, rtol=0, atol=0)


def test_reading_the_model_neither_wraps_nor_rounds_it(make):
    trainer = make("sft", ROWS, {"model.lora": {}, "train.precision": "bf16"})
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32}
    trainer.engine.load()
    assert {parameter.dtype for parameter in trainer.model.parameters()} == {torch.float32, torch.bfloat16}


def test_the_trainer_is_one_class():
    assert EpochBasedTrainer.__bases__ == (object,)
