"""The load-balancing loss, against transformers' own on the whole global batch."""

import functools

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from framework.core.errors import ConfigError
from tests.support import families, oracle, tiny
from tests.support.runs import ONE_STEP, ROWS, assert_step_matches, chats, logged

KEY = "train.router_loss_coefficient"
SMALL = {"train.dataloader.max_tokens": 100}
RECOMPUTED = {"train.activation_checkpointing": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, saved):
    of_family = functools.cache(lambda family: families.save(tmp_path_factory.mktemp(family), family))
    return lambda family: of_family(family) if family in families.FAMILIES else saved(family)


def load(folder, family):
    return families.load(folder(family), family)


def router_loss(model, trainer):
    rows = trainer.data.train.examples
    sequences = [torch.tensor(sequence.input_ids).long() for row in rows for sequence in row.sequences]
    ids, mask = (pad_sequence(part, batch_first=True) for part in (sequences, list(map(torch.ones_like, sequences))))
    return model(input_ids=ids, attention_mask=mask, output_router_logits=True, use_cache=False).aux_loss


@pytest.mark.slow_except("mixtral-sft-options0-*")
@pytest.mark.parametrize(
    ("family", "kind", "options", "packing"),
    [
        ("mixtral", "sft", SMALL, "tree"),
        ("mixtral", "dpo", {}, "tree"),
        ("mixtral", "dpo", {"train.dataloader.max_tokens": 300}, "padded"),
        ("mixtral", "dpo", {}, "single"),
        ("gpt_oss", "dpo", SMALL | RECOMPUTED, "tree"),
        ("qwen3_next", "sft", RECOMPUTED, "tree"),
        ("qwen3_5_moe", "sft", SMALL, "tree"),
        ("granitemoehybrid", "dpo", SMALL, "tree"),
    ],
)
def test_loss_and_gradients_are_those_of_one_padded_batch(family, kind, options, packing, make, folder):
    rows, plain = ROWS[kind](4), load(folder, family)
    trainer = make(kind, rows, ONE_STEP | options | {"model.name_or_path": folder(family), KEY: 2.0})
    trainer.engine.load().packed.packing = packing
    if kind == "sft":
        loss = oracle.sft_loss(plain, tiny.tokenizer(), rows)
    else:
        loss = oracle.dpo_loss(plain, plain, tiny.tokenizer(), rows)
    balance = router_loss(plain, trainer)
    loss = loss + 2.0 * balance
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, plain)))
    assert logged(trainer, "router_loss") == pytest.approx([balance.item()], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"), [("kto", {}), ("dpo", {"train.loss.type": "aot"}), ("sft", {"model.lora": {"r": 2}})]
)
def test_it_is_added_to_any_loss_at_any_micro_batch_size(kind, options, make, folder):
    options = ONE_STEP | options | {"model.name_or_path": folder("mixtral")}
    without, whole, split = (make(kind, ROWS[kind](4), options | more) for more in ({}, {KEY: 2}, SMALL | {KEY: 2}))
    for trainer in (without, whole, split):
        trainer.train()
    balance = router_loss(load(folder, "mixtral"), whole).item()
    for trainer in (whole, split):
        assert logged(trainer, "loss")[0] == pytest.approx(logged(without, "loss")[0] + 2 * balance, rel=1e-5)
    assert logged(split, "grad_norm") == pytest.approx(logged(whole, "grad_norm"), rel=1e-4)
    assert logged(whole, "grad_norm") != pytest.approx(logged(without, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {}, "this model is not a mixture of experts"),
        ("deepseek_v3", {}, "this model's routers are balanced by a bias"),
        ("mixtral", {"train.compile": True}, "it cannot read the routers of compiled layers"),
        ("mixtral", {"megatron.pipeline_model_parallel_size": 2}, "it needs all layers and tokens"),
    ],
)
def test_it_is_refused_where_it_would_be_wrong(family, options, reason, make, folder, no_weights):
    with pytest.raises(ConfigError, match=f"{KEY}: {reason}"):
        make("sft", chats(2), options | {"model.name_or_path": folder(family), KEY: 0.1})
