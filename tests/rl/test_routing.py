"""`routing_difference` against the routers of plain transformers, which reads one sequence at a time."""

import numpy as np
import pytest
import torch

from framework.generation import decoders, sampler
from framework.generation.batch_decoders import Decoder, PaddedCacheDecoder
from framework.hooks import Hook
from tests.support import online, oracle
from tests.support.runs import KillBefore, Killed, logged, read_log, weights

pytestmark = pytest.mark.slow
OPTIONS = {
    "train.rewards": online.REWARD,
    "train.rollout": online.ROLLOUT,
    "train.dataloader": {"global_batch_size": 5, "max_tokens": 64},
    "train.optimizer": {"type": "SGD", "lr": 0.01},
    "train.max_iters": 2,
    "train.export": False,
    "train.logging.tensorboard": False,
}
LAG = {"train.rollout.lag": 1}


@pytest.fixture
def trainer(make, saved):
    def build(options=None, family="mixtral", **arguments):
        options = OPTIONS | {"model.name_or_path": saved(family)} | (options or {})
        return make("grpo", online.prompts(5), options, **arguments)

    return build


class MoveRouter(Hook):
    """Changes the first router before the second step, whose episodes the first step has sampled."""

    def before_train_iter(self, trainer):
        if trainer.step == 1:
            router = next(one for name, one in trainer.model.named_parameters() if name.endswith("gate.weight"))
            router.data[0] *= -1
            self.weights = weights(trainer.model)


@torch.no_grad()
def plain_experts(model, line):
    ids = torch.tensor([line["prompt_ids"] + line["completion_ids"]])
    layers = model(ids, output_router_logits=True).router_logits
    return [set(row.topk(2).indices.tolist()) for logits in layers for row in logits[len(line["prompt_ids"]) - 1 : -1]]


@pytest.mark.parametrize("decoder", [None, PaddedCacheDecoder, Decoder])
def test_it_is_the_share_that_a_changed_router_sends_elsewhere(decoder, trainer, saved, monkeypatch):
    if decoder:
        monkeypatch.setattr(sampler, "choose_decoder", lambda packed: decoders.DecoderChoice(decoder))
    (run := trainer(LAG, callbacks=(moved := MoveRouter()))).train()
    before, after = oracle.load(saved("mixtral")), oracle.load(saved("mixtral"))
    after.load_state_dict(moved.weights)
    differs = [
        one != other
        for line in online.rollouts(run.work_dir, 2)[:16:4]
        for one, other in zip(plain_experts(before, line), plain_experts(after, line), strict=True)
    ]
    assert 0.1 < np.mean(differs) < 0.9
    assert logged(run, "routing_difference") == [0, pytest.approx(np.mean(differs))]


def test_it_is_zero_with_adapters_on_the_experts_and_changes_no_result(trainer, monkeypatch):
    lora = {"r": 4, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    options = {"model.lora": lora, "train.activation_checkpointing": True}
    (measured := trainer(options)).train()
    assert logged(measured, "routing_difference") == [0, 0]
    monkeypatch.setattr(sampler, "routed_modules", lambda model: [])
    (plain := trainer(options)).train()
    assert "routing_difference" not in read_log(plain.work_dir)[0]
    torch.testing.assert_close(weights(measured.model), weights(plain.model), rtol=0, atol=0)


def test_a_checkpoint_holds_the_routes_of_the_next_step(trainer):
    options = LAG | {"train.optimizer.lr": 3.0, "train.checkpoint.period": {"by_epoch": False, "interval": 1}}
    (whole := trainer(options)).train()
    options |= {"train.work_dir": "killed"}
    with pytest.raises(Killed):
        trainer(options, callbacks=KillBefore(2)).train()
    (resumed := trainer(options)).train()
    assert [line["first_step"] for line in read_log(resumed.work_dir, "start")] == [1, 2]
    assert logged(resumed, "routing_difference") == logged(whole, "routing_difference") != [0, 0]
