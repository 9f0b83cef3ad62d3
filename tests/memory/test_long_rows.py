"""Runs whose rows need offloaded checkpoints and MLPs in tiles."""

import functools
import re
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, AutoModelForCausalLM

from framework import UserError
from framework.benchmark.job import SHAPES
from framework.config.lora import Lora
from framework.memory import estimate
from framework.memory.activations import measure_activations
from framework.memory.plan import GIB, Footprint, MemoryPlan, Savings, plan_memory, shortage
from framework.memory.size import ModelSize, as_trained
from framework.models.forward import compile as compiled_layers
from framework.models.forward import offload, tiles
from framework.ops import head, head_cuda
from tests.support import oracle
from tests.support.runs import ROWS, KillBefore, Killed, chats, logged, pairs, read_log, weights

STEPS = {"train.dataloader.global_batch_size": 2, "train.optimizer": {"type": "SGD", "lr": 0.01}}
BOTH = Savings(offload=True, tiles=True)


@pytest.fixture
def used(monkeypatch):
    """The savings that a pass has really used."""
    seen, host_buffer, split = set(), offload.host_buffer, tiles._split
    monkeypatch.setattr(offload, "host_buffer", lambda like: seen.add("offload") or host_buffer(like))
    monkeypatch.setattr(tiles, "_split", lambda *arguments: seen.add("tiles") or split(*arguments))
    return seen


def with_savings(trainer, long_tokens=0):
    trainer.engine.budget.plan = MemoryPlan(1024, True, "", BOTH, long_tokens)
    return trainer


def assert_same_run(trainer, plain):
    for one in (trainer, plain):
        one.train()
    for name in ("loss", "grad_norm"):
        assert logged(trainer, name) == pytest.approx(logged(plain, name), rel=1e-4)
    oracle.assert_tensors_match(weights(trainer.model), weights(plain.model))


def test_the_key_offloads_every_micro_batch_and_changes_nothing(make, used):
    offloading, plain = (make("sft", chats(4), STEPS | {"train.activation_offload": on}) for on in (True, False))
    for trainer in (offloading, plain):
        trainer.train()
    (start,) = read_log(offloading.work_dir, "start")
    assert (start["activation_checkpointing"], start["activation_offload"], used) == (True, True, {"offload"})
    torch.testing.assert_close(weights(offloading.model), weights(plain.model), rtol=0, atol=0)


def test_offloading_without_checkpoints_is_refused(make):
    with pytest.raises(UserError, match=r"train\.activation_offload.*train\.activation_checkpointing is false"):
        make("sft", chats(2), {"train.activation_offload": True, "train.activation_checkpointing": False})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("sft", {"dropout": 0.2}), ("dpo", None)])
def test_a_run_with_both_savings_is_the_plain_run(kind, lora, make, used):
    saving, plain = (make(kind, ROWS[kind](4), STEPS | {"model.lora": lora}) for _ in range(2))
    assert_same_run(with_savings(saving), plain)
    assert used == {"offload", "tiles"}


@pytest.mark.slow
def test_a_resumed_run_keeps_the_savings_and_repeats_bit_for_bit(make, used):
    options = STEPS | {"model.lora": {"dropout": 0.2}, "train.checkpoint.period": {"by_epoch": False, "interval": 1}}
    with_savings(whole := make("sft", chats(6), options)).train()
    interrupted, resumed = (make("sft", chats(6), options | {"train.work_dir": "parts"}) for _ in range(2))
    interrupted.register_hook(KillBefore(2))
    with pytest.raises(Killed):
        with_savings(interrupted).train()
    used.clear()
    resumed.train()
    assert used == {"offload", "tiles"}
    assert logged(resumed, "loss") == logged(whole, "loss")
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_layers_are_offloaded_and_take_turns_with_tiles(make, used, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "compiled")
    monkeypatch.setattr(compiled_layers, "BACKEND", counter := CompileCounterWithBackend("aot_eager"))
    rows, options = pairs(6), STEPS | {"train.dataloader.global_batch_size": 1, "model.lora": {}}
    compiled = make("dpo", rows, options | {"train.compile": True, "train.activation_offload": True})
    lengths = sorted(row.tokens for row in compiled.data.train.examples)
    assert_same_run(with_savings(compiled, lengths[3]), make("dpo", rows, options))
    assert read_log(compiled.work_dir, "start")[0]["compile"]
    assert (used, counter.frame_count) == ({"offload", "tiles"}, 1)


@pytest.mark.slow
def test_a_step_that_runs_out_of_memory_is_offloaded_and_then_tiled(make, monkeypatch, capsys):
    def fail(module, arguments):
        if tight.engine.budget.plan.savings != BOTH and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(estimate, "host_room", lambda device_type: GIB)
    tight, roomy = (make("sft", chats(2), STEPS | {"train.dataloader.global_batch_size": 1}) for _ in range(2))
    tight.engine.load().packed.model.get_input_embeddings().register_forward_pre_hook(fail)
    assert_same_run(tight, roomy)
    remedies = re.findall(r"taken again with (.*)\.", capsys.readouterr().err)
    assert remedies == ["activation checkpointing", "checkpoints in host memory", "MLPs in tiles"]


@pytest.fixture(scope="module")
def qlora():
    """Llama 3.1 8B with QLoRA in bf16 on an accelerator, whose host can spare 48 GiB."""
    with torch.device("meta"):
        model = as_trained(AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["llama-3-8b"])), Lora())
    measure = functools.cache(functools.partial(measure_activations, model, torch.bfloat16, True, False))
    logits = head.ACCELERATOR_KEPT_BYTES + head_cuda.RUN_BYTES
    return Footprint(ModelSize.of(model, Lora()), 2, 2, 2, logits, 48 * GIB, measure=measure, quantization="nf4")


@pytest.mark.slow
def test_llama_8b_with_qlora_takes_a_row_of_80000_tokens_in_24_gb(qlora):
    assert None not in (qlora.measure(tiles=False), qlora.measure(tiles=True))
    plan = plan_memory(qlora, 24 * 10**9, 80_000, 16384, "auto", "auto")
    assert (plan.recompute, plan.savings) == (True, BOTH)
    assert qlora.fixed + qlora.activations(80_000, True, BOTH) < 24 * 10**9


@pytest.mark.slow
def test_auto_saves_no_more_than_the_longest_row_needs(qlora):
    plans = [plan_memory(qlora, 24 * 10**9, row, 16384, "auto", "auto") for row in (8000, 30_000)]
    assert [plan.savings for plan in plans] == [Savings(), Savings(offload=True)]


@pytest.mark.slow
def test_the_message_offers_offloading_if_the_host_has_room(qlora):
    message = shortage(qlora, 24 * 10**9, 80_000, True, Savings(tiles=True), offload=False)
    assert re.search(r"- train\.activation_offload=true: about .* GiB of checkpoints in host memory", message)
    message = shortage(replace(qlora, host_room=GIB), 24 * 10**9, 80_000, True, Savings(tiles=True))
    assert "The host cannot spare" in message
    assert "activation_offload=true" not in message
