"""What is refused before any process group exists."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from framework import Config, UserError
from framework.core.runtime import distributed
from framework.data import Example, TokenSequence, deal_rows
from framework.parallel import PARALLEL, DeepSpeed, ParallelLayout, Strategy
from framework.parallel.section import strategy_traits
from framework.parallel.strategy import StrategyTraits
from framework.parallel.zero_config import zero_config
from framework.trainers import SftTrainer
from framework.trainers.resolve import GivenObjects, resolve_config
from tests.parallel.jobs import megatron


@pytest.fixture
def resolve(saved, monkeypatch):
    def resolved(processes, options, family="llama"):
        # An earlier test may have left a process group, which the environment would not override.
        monkeypatch.setattr(distributed, "world_size", lambda: processes)
        cfg = Config({"model": {"name_or_path": saved(family)}})
        cfg.merge_from_dict(options)
        return resolve_config(cfg, SftTrainer.objective_class, GivenObjects(train_rows=[]), [], resumes=False).cfg

    return resolved


@pytest.mark.parametrize(
    ("processes", "options", "message"),
    [
        (3, megatron(tensor=2), r"multiply to 2, and the run has 3.*context: 1 x 1 x 1\.$"),
        (
            4,
            megatron(tensor=4),
            "2 key-value heads.*: 1 x 1 x 1, 2 x 1 x 1, 1 x 2 x 1, 2 x 2 x 1, "
            "1 x 1 x 2, 2 x 1 x 2, 1 x 2 x 2, 1 x 1 x 4",
        ),
        (8, megatron(tensor=2, context=4), "4 does not divide a rank's 2 attention heads"),
        (2, megatron(pipeline=2, virtual=2), "4 stages need as many layers, and the model has 2"),
        (2, megatron(virtual=2), "needs a pipeline_model_parallel_size above 1"),
        (2, {"megatron.world_size": 4}, "it is 4, and the run has 2"),
        (2, megatron(tensor=2) | {"parallel.type": "DistributedDataParallel"}, "does not use its sizes"),
        (2, {"parallel.type": "FullyShardedDataParallel", "train.optimizer": {"type": "Adafactor", "lr": 1}}, "whole"),
        (2, {"parallel": {"type": "DeepSpeed", "config": "none.json"}}, "parallel.config: none.json: cannot read"),
        (2, {"parallel.type": "DeepSpeed", "train.compile": True}, "not supported under DeepSpeed"),
        (2, megatron(tensor=2) | {"train.compile": True}, "not supported under Megatron"),
        (2, {"parallel": {"type": "DeepSpeed", "stage": 4}}, "parallel.stage"),
        (2, {"parallel": {"type": "DistributedDataParallel", "find_unused": True}}, "Did you mean 'find_unused_param"),
    ],
)
def test_an_impossible_layout_is_refused(processes, options, message, resolve):
    with pytest.raises(UserError, match=message):
        resolve(processes, options)


def test_a_broken_deepspeed_config_hides_no_other_problem(resolve):
    with pytest.raises(UserError, match=r"(?s)none\.json: cannot read.*not supported under DeepSpeed"):
        resolve(2, {"parallel": {"type": "DeepSpeed", "config": "none.json"}, "train.compile": True})


def test_a_model_without_a_plan_is_not_split(resolve):
    with pytest.raises(UserError, match="no tensor-parallel plan"):
        resolve(2, megatron(tensor=2), "bloom")


UNSHARDED = StrategyTraits(
    shards=False,
    zero_stage=0,
    offloads=False,
    layout=ParallelLayout(),
    allows_half_precision_storage=True,
    supports_tiles=True,
    supports_compile=True,
    supports_quantization=True,
)
LIMITED = dict.fromkeys(("supports_tiles", "supports_compile", "supports_quantization"), False)
ZERO = LIMITED | {"shards": True, "allows_half_precision_storage": False}
OFFLOADING = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}


@pytest.mark.parametrize(
    ("options", "differences"),
    [
        ({}, {}),
        ({"parallel.type": "FullyShardedDataParallel"}, {"shards": True, "zero_stage": 3, "shard_sizes": (2,)}),
        ({"parallel.type": "DeepSpeed"}, ZERO | {"zero_stage": 2}),
        ({"parallel": {"type": "DeepSpeed", "config": OFFLOADING}}, ZERO | {"zero_stage": 3, "offloads": True}),
        (megatron(tensor=2), LIMITED | {"shards": True, "supports_images": False, "layout": ParallelLayout(2)}),
    ],
)
def test_the_traits_of_each_strategy(options, differences, resolve):
    assert strategy_traits(resolve(2, options)) == dataclasses.replace(UNSHARDED, **differences)


def build_wrapper(module):
    return nn.Sequential(module)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()


class CustomStrategy(Strategy):
    pass


@pytest.mark.parametrize("component", [build_wrapper, Wrapper, CustomStrategy])
def test_a_users_component_gets_the_defaults_and_may_read_the_megatron_section(component, resolve, monkeypatch):
    monkeypatch.setitem(PARALLEL.modules["default"], "Custom", component)
    assert strategy_traits(resolve(2, megatron(tensor=2) | {"parallel.type": "Custom"})) == UNSHARDED


def test_a_subclass_inherits_its_strategys_checks(resolve, monkeypatch):
    monkeypatch.setitem(PARALLEL.modules["default"], "Custom", type("Custom", (DeepSpeed,), {}))
    with pytest.raises(UserError, match="clips by the 2-norm only"):
        resolve(2, {"parallel.type": "Custom", "train.optimizer.options.grad_clip": {"max_norm": 1, "norm_type": 1}})


def test_a_missing_extra_is_named(resolve, monkeypatch):
    monkeypatch.setattr(DeepSpeed, "required_extra", "not_installed")
    with pytest.raises(UserError, match=r"DeepSpeed is an extra.*\[not_installed\]"):
        resolve(2, {"parallel.type": "DeepSpeed"})


def test_rows_per_device_count_replicas_and_not_processes(resolve):
    options = {"train.dataloader.batch_size_per_gpu": 3, "train.optimizer.options.cumulative_iters": 5}
    assert resolve(8, options).train.dataloader.global_batch_size == 3 * 5 * 8
    assert resolve(8, options | megatron(2, 2)).train.dataloader.global_batch_size == 3 * 5 * 2


def test_a_deepspeed_file_written_for_transformers():
    given = {
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": True},
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    }
    Path("ds.json").write_text(json.dumps(given))
    settings = zero_config(None, "ds.json")
    assert settings["zero_optimization"] == {"stage": 3, "overlap_comm": True}
    assert not {"bf16", "optimizer", "train_batch_size"} & settings.keys()
    with pytest.raises(UserError, match="Keep one of the two"):
        zero_config(2, "ds.json")


@pytest.mark.parametrize(
    ("given", "named", "fix"),
    [
        ({"optimizer": {"type": "Adam", "params": {"lr": 1e-3}}}, "train.optimizer.lr", {"train.optimizer.lr": 1e-3}),
        ({"optimizer": {"params": {"betas": [0.8, 0.9]}}}, "optimizer.betas", {"train.optimizer.betas": [0.8, 0.9]}),
        ({"optimizer": {"type": "SGD"}}, "train.optimizer.type", {"train.optimizer": {"type": "SGD", "lr": 0.1}}),
        ({"gradient_clipping": 0.5}, "max_norm", {"train.optimizer.options.grad_clip.max_norm": 0.5}),
        ({"train_batch_size": 6}, "global_batch_size", {"train.dataloader.global_batch_size": 6}),
        (
            {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 5},
            "global_batch_size=30",
            {"train.dataloader.global_batch_size": 30},
        ),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 100}}},
            "train.lr_scheduler",
            {"parallel.config.scheduler.params.warmup_num_steps": "auto"},
        ),
    ],
)
def test_a_deepspeed_setting_that_would_be_overruled_is_refused(given, named, fix, resolve):
    options = {"parallel": {"type": "DeepSpeed", "config": given}}
    with pytest.raises(UserError, match=named):
        resolve(2, options)
    assert resolve(2, options | fix).parallel["type"] == "DeepSpeed"


@pytest.mark.parametrize("seed", range(10))
def test_replicas_get_every_row_once_and_about_equal_tokens(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([3, 20, 200]) for _ in range(draw.randint(1, 60))]
    rows = [
        Example(number, "", [[TokenSequence(np.ones(length, np.int32), np.arange(length) > 0)]])
        for number, length in enumerate(lengths)
    ]
    hands = deal_rows(rows, draw.randint(2, 8))
    assert sorted(row.row for hand in hands for row in hand) == [row.row for row in rows]
    loads = [sum(row.length for row in hand) for hand in hands]
    fullest = hands[loads.index(max(loads))]
    assert max(loads) - min(loads) <= min(row.length for row in fullest)
