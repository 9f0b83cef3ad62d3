"""What keeps an accelerator busy, tested without one where that can be done."""

import threading
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from framework.data import Batch
from framework.objectives import SftObjective
from framework.ops import head_tiled
from framework.trainers import SftTrainer
from tests.support import oracle, tiny
from tests.support.memory import PeakMemory
from tests.support.runs import ONE_STEP, ROWS, chats, logged, pairs, read_log, weights
from tests.support.sentences import triples

DEVICES = [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]


def rows_of(kind, count):
    return triples(count) if kind == "embedding" else ROWS[kind](count)


def one_micro_batch(trainer, totals):
    rows = trainer.data.train.examples
    with trainer.engine.load().packed.summed(trainer.objective.criterion.is_sum_of_outputs):
        outputs = trainer.engine.load().packed(Batch(trainer.engine.workload.units(rows)))
    trainer.objective.criterion(trainer.objective.scores(outputs, Batch(rows)), totals).loss.backward()


@pytest.mark.slow_except("sft")
@pytest.mark.parametrize("kind", ["sft", "dpo", "kto", "embedding"])
def test_a_micro_batch_asks_the_device_for_no_value(kind, make):
    """A tensor on the meta device has no values, so asking for one raises."""
    trainer = make(kind, rows_of(kind, 4), {"train.loss.ld_alpha": 0.5} if kind == "dpo" else None)
    trainer.engine.load()
    trainer.reference_pass.score([trainer.data.train.examples])
    totals = trainer.objective.totals(trainer.data.train.examples, trainer.engine)
    trainer.engine.load().packed.to("meta").runtime = replace(trainer.runtime, device=torch.device("meta"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *arguments, **options: torch.enable_grad())
        patch.setattr(torch, "is_autocast_enabled", lambda kind=None: False)
        one_micro_batch(trainer, totals)
    assert all(parameter.grad.is_meta for parameter in trainer.engine.load().packed.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["sft", "dpo", "kto", "embedding"])
def test_a_micro_batch_does_not_wait_for_the_gpu(kind, make):
    trainer = make(kind, rows_of(kind, 4), {"device": "cuda", "train.precision": "bf16"})
    trainer.engine.load()
    trainer.reference_pass.score([trainer.data.train.examples])
    one_micro_batch(
        trainer, totals := trainer.objective.totals(trainer.data.train.examples, trainer.engine)
    )  # The checks wait, once.
    torch.cuda.set_sync_debug_mode("error")
    try:
        one_micro_batch(trainer, totals)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in trainer.engine.load().packed.parameters())


@pytest.mark.usefixtures("no_probe")
def test_every_step_but_an_epochs_first_is_laid_out_ahead(make, monkeypatch):
    trainer, threads = make("sft", chats(24)), []
    head = trainer.engine.load().packed.head
    indices = head.indices
    head.indices = lambda *given: threads.append(threading.current_thread()) or indices(*given)
    trainer.train()
    assert (len(threads), threads.count(threading.main_thread())) == (3, 1)


@pytest.mark.usefixtures("no_probe")
def test_sft_computes_no_logit_twice_unless_its_loss_is_changed(make, monkeypatch):
    class WeightedObjective(SftObjective):
        def scores(self, values, batch):
            return super().scores(values, batch).weighted(torch.linspace(0, 1, len(values)))

    class Weighted(SftTrainer):
        objective_class = WeightedObjective

    counts, logits = [], head_tiled.TiledHead._logits
    monkeypatch.setattr("framework.ops.head.KEPT_BYTES", 4 * 269 * 10)
    monkeypatch.setattr(
        head_tiled.TiledHead, "_logits", lambda *given: counts.append(len(out := logits(*given))) or out
    )
    trainer = make("sft", rows := [{"text": "north plan " * 9}], ONE_STEP)
    trainer.train()
    labels = trainer.data.train.examples[0].sequences[0].label_count
    assert sum(counts) == labels
    Weighted(cfg_file=trainer.cfg, train_dataset=rows, work_dir="weighted").train()
    assert sum(counts) == 3 * labels


@pytest.mark.slow
@pytest.mark.parametrize(("family", "stored"), [("llama", torch.float32), ("gpt2", torch.bfloat16)])
def test_frozen_weights_in_half_precision_change_no_bit_and_are_exported_whole(family, stored, make):
    tiny.model(family).to(stored).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    options = {
        "model.name_or_path": "model",
        "model.lora": {},
        "train.precision": "bf16",
        "train.optimizer.lr": 1e-2,
    }
    halved = make("dpo", pairs(16), options | {"evaluation.generation.max_new_tokens": 2}, eval_dataset=pairs(2))
    whole = make("dpo", pairs(16), options, model=oracle.load("model"))
    for trainer in (halved, whole):
        trainer.train()
    frozen = [p.dtype for name, p in halved.model.named_parameters() if name.endswith("base_layer.weight")]
    assert (set(frozen), halved.model.get_input_embeddings().weight.dtype) == ({torch.bfloat16}, stored)
    assert {p.dtype for p in halved.model.parameters() if p.requires_grad} == {torch.float32}
    assert logged(halved, "loss") == logged(whole, "loss")
    exports = (load_file(f"{trainer.work_dir}/output/model.safetensors") for trainer in (halved, whole))
    torch.testing.assert_close(*exports, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sharded_run_keeps_no_half_precision_copy_of_its_weights(family, make, saved):
    def one_pass(recasts):
        trainer = make("sft", chats(2), {"model.name_or_path": saved(family), "train.precision": "bf16"})
        trainer.engine.load().packed.recasts = recasts
        with PeakMemory() as memory:
            loss = trainer.engine.load().packed(Batch(list(trainer.data.train.examples))).sum()
        return sum(memory.live.values()), oracle.gradients(loss, trainer.model), trainer.engine.budget.footprint.size

    one_pass(False)  # Attention caches its masks, which would count against whichever pass came first.
    (plain, expected, size), (held, actual, _) = one_pass(False), one_pass(True)
    assert plain - held == 2 * size.multiplied
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["sft", "dpo", "kto", "embedding"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 2e-2), ("bf16", 1e-1)])
def test_a_run_on_the_device_follows_the_cpus(device, kind, precision, tolerance, make, saved):
    options = {"model.name_or_path": saved(head_dim=64), "train.optimizer": {"type": "SGD", "lr": 0.01}}
    on_cpu = make(kind, rows_of(kind, 16), options)
    there = make(kind, rows_of(kind, 16), options | {"device": device, "train.precision": precision})
    for trainer in (on_cpu, there):
        trainer.train()
    assert read_log(there.work_dir, "start")[0]["attention"] in ("flash", "efficient", "flex", "npu_fusion")
    assert logged(there, "grad_norm") == pytest.approx(logged(on_cpu, "grad_norm"), rel=tolerance)
    oracle.assert_tensors_match(weights(there.model.cpu()), weights(on_cpu.model), tolerance)
