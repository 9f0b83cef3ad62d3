"""One half-precision copy of the weights for each step, and how the memory plan settles it and FSDP's shard size."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from framework.hooks import Hook
from framework.memory.budget import MemoryBudget
from framework.memory.estimate import estimate_footprint
from framework.memory.plan import USABLE
from framework.models.forward import compile as compiled_layers
from tests.support import tiny
from tests.support.runs import ROWS, chats, logged, pairs, weights

BF16 = {"train.precision": "bf16", "train.optimizer.lr": 1e-2, "train.dataloader.max_tokens": 100}


class Casts(TorchDispatchMode):
    """Counts how often each of a model's matrices is cast."""

    def __init__(self, model):
        super().__init__()
        self.counts = {p.data_ptr(): 0 for name, p in model.named_parameters() if "proj" in name or "lm_head" in name}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._to_copy.default and args[0].data_ptr() in self.counts:
            self.counts[args[0].data_ptr()] += 1
        return operation(*args, **(kwargs or {}))


class Shrinking(Hook):
    def before_train_iter(self, trainer):
        for parameter in trainer.model.parameters():
            parameter.data.mul_(0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family", "recompute"),
    [("sft", "gpt2", False), pytest.param("dpo", "gpt_oss", True, marks=pytest.mark.slow)],
)
def test_copies_change_no_bit_though_a_hook_changes_the_weights(kind, family, recompute, make, saved):
    options = BF16 | {"model.name_or_path": saved(family), "train.activation_checkpointing": recompute}
    options["train.dataloader.global_batch_size"] = 3
    copying, plain = make(kind, ROWS[kind](6), options), make(kind, ROWS[kind](6), options)
    plain.engine.budget.footprint = replace(plain.engine.budget.footprint, copies_weights=False)
    for trainer in (copying, plain):
        trainer.register_hook(Shrinking())
        trainer.train()
    assert [trainer.engine.loaded.packed.weight_copies is None for trainer in (copying, plain)] == [False, True]
    assert logged(copying, "loss") == logged(plain, "loss")
    torch.testing.assert_close(weights(copying.model), weights(plain.model), rtol=0, atol=0)


@pytest.mark.slow
def test_a_step_casts_each_matrix_once_and_drops_its_copies_if_memory_runs_out(make, capsys):
    options = BF16 | {"train.activation_checkpointing": True, "train.dataloader.global_batch_size": 3}
    trainer, counts = make("sft", chats(6), options), []
    train_step = trainer.train_step

    def run_out(*given):
        hook.remove()
        raise torch.OutOfMemoryError

    def counted(*given):
        nonlocal hook
        if counts:
            hook = trainer.model.register_forward_pre_hook(run_out)
        with Casts(trainer.model) as casts:
            train_step(*given)
        counts.append(set(casts.counts.values()))

    hook, trainer.train_step = None, counted
    trainer.train()
    assert counts[0] == {1}
    assert min(counts[1]) > 2
    assert "taken again without copies of the weights" in "".join(capsys.readouterr())
    assert trainer.engine.budget.plan.max_tokens == 100


def budget_with(free, engine, ideal, **traits):
    setup = engine.setup
    traits = replace(setup.traits, **traits)
    optimizer = engine.cfg.train.optimizer
    footprint = estimate_footprint(setup.outline, setup.source, engine.runtime, traits, optimizer, False, False)
    return MemoryBudget(engine.cfg, engine.runtime, traits, footprint, int(free), 50, ideal)


def test_copies_are_made_only_where_they_fit(make):
    engine = make("sft", chats(2), BF16 | {"train.activation_checkpointing": True}).engine
    footprint = budget_with(2**40, engine, 1024).footprint
    needed = footprint.fixed + footprint.activations(100, True) / USABLE
    without = replace(footprint, copies_weights=False)
    copied = sum(p.numel() for name, p in tiny.model().named_parameters() if p.ndim == 2 and "embed" not in name)
    assert footprint.activations(100, True) - without.activations(100, True) == 2 * copied
    for free, expected in ((needed + 8, True), (needed - 8, False)):
        assert budget_with(free, engine, 1024).footprint.copies_weights == expected


def test_fsdp_shards_within_a_machine_only_if_that_costs_the_plan_nothing(make):
    engine = make("sft", chats(2)).engine
    sharded = {"shards": True, "zero_stage": 3, "shard_sizes": (2, 8)}
    footprint = budget_with(2**40, engine, 256, **sharded).footprint
    needed = footprint.fixed + footprint.activations(256, False) / USABLE
    budgets = [budget_with(free, engine, 256, **sharded) for free in (needed + 8, needed - 8)]
    assert [(budget.footprint.replicas, budget.plan.max_tokens) for budget in budgets] == [(2, 256), (8, 256)]
    budgets[0].load_state_dict(budgets[1].state_dict())
    assert budgets[0].footprint.replicas == 8


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_compiled_layers_read_each_steps_copies_without_compiling_again(family, make, saved, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "compiled")
    options = BF16 | {"model.name_or_path": saved(family), "train.compile": True}
    options["train.dataloader.global_batch_size"] = 3
    copying, plain = (make("dpo", pairs(6), options, eval_dataset=pairs(2, 1)) for _ in range(2))
    plain.engine.budget.footprint = replace(plain.engine.budget.footprint, copies_weights=False)
    graphs = []
    for trainer in (copying, plain):
        torch._dynamo.reset()
        monkeypatch.setattr(compiled_layers, "BACKEND", counter := CompileCounterWithBackend("aot_eager"))
        trainer.train()
        assert trainer.engine.loaded.is_compiled
        graphs.append(counter.graphs)
    # gpt-oss has a graph for its sliding layers and one for the others.
    assert len(graphs[0]) == len(graphs[1]) == (2 if family == "gpt_oss" else 1)
    assert ["half_precision_copies" in graph.code for graph, *_ in graphs] == [True, False]
    assert logged(copying, "loss") == logged(plain, "loss")
    torch.testing.assert_close(weights(copying.model), weights(plain.model), rtol=0, atol=0)
