"""The memory estimate, what `auto` makes of it, and steps that run out of memory."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from framework import UserError
from framework.benchmark.job import SHAPES
from framework.config.lora import Lora
from framework.core import TrainingError
from framework.core.runtime.device import Runtime
from framework.core.runtime.peak_flops import peak_flops
from framework.memory.plan import GIB, Footprint, plan_memory, shortage
from framework.memory.size import ModelSize
from tests.support import oracle
from tests.support.memory import PeakMemory
from tests.support.runs import ONE_STEP, ROWS, KillBefore, Killed, chats, logged, read_log, weights
from tests.support.sentences import triples

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6}


def footprint(shape, lora=None):
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[shape]))
    return Footprint(ModelSize.of(meta_model, lora), 2, 2 if lora else 4, 2, 3 * GIB)


@pytest.mark.slow
def test_sizes_are_the_published_ones():
    assert footprint("llama-3-8b").size.parameters == 8_030_261_248
    assert footprint("llama-3-8b", Lora()).size.trained_parameters == 41_943_040
    assert footprint("qwen3-1.7b").fixed == 16 * 1_720_574_976


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("options", [{}, {"model.lora": {"r": 4}}, {"train.precision": "bf16"}])
def test_the_estimate_is_near_what_the_tensors_take(options, recompute, make, saved):
    rows = [{"text": f"{index} {'north plan ' * 12}"} for index in range(6)]
    options = {"model.name_or_path": saved(**WIDE), "train.activation_checkpointing": recompute, **options}
    trainer = make("sft", rows, {"train.max_epochs": 2, **options})
    trainer.export = lambda folder: None
    trainer.engine.load().strategy.eval()
    with PeakMemory() as memory:
        trainer.train()
    tokens, estimate = sum(row.tokens for row in trainer.data.train.examples), trainer.engine.budget.footprint
    assert 0.7 < (estimate.fixed - estimate.weights + estimate.activations(tokens, recompute)) / memory.peak < 1.5


@pytest.mark.slow
def test_auto_shrinks_micro_batches_before_it_recomputes():
    def plan(shape, lora, gib, tokens="auto"):
        found = plan_memory(footprint(shape, lora), gib * GIB, 1000, 16384, tokens, "auto")
        return found.max_tokens, found.recompute

    assert plan("qwen3-1.7b", None, 140) == (16384, False)
    assert plan("qwen3-1.7b", None, 78) == (8192, False)
    assert plan("llama-3-8b", Lora(), 78) == (4096, False)
    assert plan("llama-3-8b", Lora(), 78, 16384) == (16384, True)
    assert plan("llama-3-8b", Lora(), 31) == (8192, True)


def test_a_model_that_cannot_fit_gets_the_settings_that_would():
    message = shortage(footprint("llama-3-8b"), 78 * GIB, 1000, True)
    assert "119.7 for weights, gradients and optimizer state" in message
    assert re.findall(r"- (.*): about", message) == [
        "train.optimizer.type=AdamW8bit",
        "model.lora={}",
        "model.lora={} model.quantization=nf4",
        "parallel.type=FullyShardedDataParallel on 4 devices with this much free each",
    ]
    message = shortage(footprint("llama-3-8b", Lora()), 12 * GIB, 1000, True)
    assert re.findall(r"- (.*): about", message)[0] == "model.quantization=nf4"


@pytest.mark.slow
def test_it_is_refused_before_its_weights_load(make, monkeypatch, no_weights):
    monkeypatch.setattr(Runtime, "free_memory", lambda self: 400_000)
    with pytest.raises(UserError, match=r"does not fit\. By estimate"):
        make("sft", chats(2)).train()


def test_a_resumed_run_keeps_the_budget_that_auto_chose(make, monkeypatch):
    options = {"train.max_epochs": 2, "train.work_dir": "run", "train.activation_checkpointing": False}
    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "free_memory", lambda self: 3_000_000)
        (first := make("sft", chats(8), options)).register_hook(KillBefore(2))
        with pytest.raises(Killed):
            first.train()
    make("sft", chats(8), options).train()
    assert [line["max_tokens"] for line in read_log("run", "start")] == [256, 256]
    assert make("sft", chats(8)).engine.budget.plan.max_tokens == 1024


def short_of_memory(trainer, tokens):
    """Backward fails half-way through a micro-batch of more tokens, unless its activations were not kept."""

    def fail(gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(module, arguments, output):
        limit = tokens * (8 if trainer.engine.budget.plan.recompute else 1)
        if output.requires_grad and output.shape[1] > limit:
            output.register_hook(fail)

    trainer.engine.load().packed.model.get_input_embeddings().register_forward_hook(watch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tokens", "remedy"),
    [
        *[(kind, 150, "in micro-batches of up to") for kind in ("sft", "dpo")],
        # These steps shrink their micro-batches first.
        *[(kind, 20, "with activation checkpointing") for kind in ("sft", "kto", "embedding")],
    ],
)
def test_a_step_that_runs_out_of_memory_is_taken_again(kind, tokens, remedy, make, capsys):
    rows = triples(16) if kind == "embedding" else ROWS[kind](16)
    options = {"train.optimizer": {"type": "SGD", "lr": 0.1}}
    roomy, tight = make(kind, rows, options), make(kind, rows, options)
    short_of_memory(tight, tokens)
    roomy.train()
    tight.train()
    assert f"step 1 ran out of memory, and is taken again {remedy}" in capsys.readouterr().err
    assert logged(tight, "grad_norm") == pytest.approx(logged(roomy, "grad_norm"), rel=1e-4)
    oracle.assert_tensors_match(weights(tight.model), weights(roomy.model))


@pytest.mark.slow
def test_a_row_that_cannot_fit_ends_the_run_with_the_estimate(make):
    short_of_memory(trainer := make("sft", chats(4)), 2)
    with pytest.raises(TrainingError, match=r"step 1 ran out of memory\. By estimate"):
        trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"r": 4}])
def test_utilisation_counts_what_torch_counts(lora, make, saved, monkeypatch):
    monkeypatch.setattr(Runtime, "peak_flops", 1e9)
    trainer = make(
        "sft", [{"text": "north plan " * 3}], ONE_STEP | {"model.name_or_path": saved(**WIDE), "model.lora": lora}
    )
    trainer.train()
    (line,), (row,) = read_log(trainer.work_dir), trainer.data.train.examples
    plain, ids = oracle.load(saved(**WIDE)), torch.from_numpy(row.sequences[0].input_ids[None]).long()
    with FlopCounterMode(display=False) as counter:
        (trainer.model if lora else plain)(input_ids=ids, labels=ids).loss.backward()
    assert line["mfu"] * line["step_seconds"] * 1e9 == pytest.approx(counter.get_total_flops(), rel=0.05)
    assert line["tokens_per_second"] * line["step_seconds"] == pytest.approx(ids.numel())


def test_devices_are_known_by_whole_words():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA L40",
        "NVIDIA A100 MIG 1g.5gb",
    ]
    assert list(map(peak_flops, names)) == [989e12, 756e12, 312e12, None, None]
