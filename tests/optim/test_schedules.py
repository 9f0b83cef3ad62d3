"""Tests the learning-rate schedules, their warm-ups, and the optimizer's choice of kernel."""

import pytest
import torch
import transformers

from framework.config.optimizing import OptimizerSection, SchedulerSection
from framework.core import ConfigError
from framework.optim import build_optimizer, build_schedule


def rates(kind, steps=range(12), by_epoch=False, warmup=None, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    cfg = {"type": kind, **arguments, "options": {"by_epoch": by_epoch, "warmup": warmup}}
    schedule = build_schedule(SchedulerSection(cfg), optimizer, total_steps=12, steps_per_epoch=4)
    seen = []
    for step in steps:
        schedule.move_to(step)
        seen.append(optimizer.param_groups[0]["lr"])
    return seen


@pytest.mark.parametrize(
    ("name", "transformers_name"), [("linear",) * 2, ("cosine",) * 2, ("constant", "constant_with_warmup")]
)
@pytest.mark.parametrize("warmup", [0, 3])
def test_named_schedules_match_transformers(name, transformers_name, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (factor,) = transformers.get_scheduler(transformers_name, optimizer, warmup, 12).lr_lambdas
    assert rates(name, warmup={"warmup_iters": warmup, "warmup_ratio": 0}) == pytest.approx([*map(factor, range(12))])


@pytest.mark.parametrize("decay_type", ["cosine", "linear", "1-sqrt"])
@pytest.mark.parametrize(("decay_iters", "decay_steps"), [(5, 5), (0.25, 3)])
def test_warm_up_stable_decay_matches_transformers(decay_type, decay_iters, decay_steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (factor,) = transformers.get_wsd_schedule(optimizer, 2, decay_steps, 12, decay_type=decay_type).lr_lambdas
    ours = rates("wsd", warmup={"warmup_iters": 2, "warmup_ratio": 0}, decay_iters=decay_iters, decay_type=decay_type)
    assert ours == pytest.approx([*map(factor, range(12))])


def test_a_decay_that_is_longer_than_the_run_is_refused():
    with pytest.raises(ConfigError, match="decay_iters is 11, and only 10 steps follow"):
        rates("wsd", warmup={"warmup_iters": 2}, decay_iters=11)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("LinearWarmup", [0.25, 0.625, 1]), ("ConstantWarmup", [0.25, 0.25, 1]), ("ExponentialWarmup", [0.25, 0.5, 1])],
)
def test_warmup_ratio_is_the_starting_factor(kind, expected):
    assert rates("constant", range(3), warmup={"type": kind, "warmup_iters": 2, "warmup_ratio": 0.25}) == expected


def test_torchs_schedulers_step_by_iteration_or_by_epoch():
    assert rates("ExponentialLR", range(3), gamma=0.5) == [1, 0.5, 0.25]
    assert rates("ExponentialLR", by_epoch=True, gamma=0.5) == [1] * 4 + [0.5] * 4 + [0.25] * 4


def test_a_warm_up_does_not_feed_back_into_a_recursive_scheduler():
    warmup = {"type": "ConstantWarmup", "warmup_iters": 2, "warmup_ratio": 0.5}
    assert rates("ExponentialLR", range(4), warmup=warmup, gamma=0.5) == [0.5, 0.25, 0.25, 0.125]


@pytest.mark.parametrize("start", [2, 7])
@pytest.mark.parametrize(
    "cfg", [{"kind": "cosine", "min_lr_ratio": 0.1}, {"kind": "CosineAnnealingLR", "T_max": 12}], ids=str
)
def test_skipping_ahead_gives_the_same_rates(cfg, start):
    warmup = {"warmup_iters": 4}
    assert rates(steps=range(start, 12), warmup=warmup, **cfg) == rates(warmup=warmup, **cfg)[start:]


@pytest.mark.parametrize(("given", "fused"), [({}, True), ({"foreach": True}, None), ({"fused": False}, False)])
def test_adamw_is_fused_unless_the_config_says_otherwise(given, fused):
    optimizer = build_optimizer(OptimizerSection({"type": "AdamW", "betas": [0.8, 0.9], **given}), [torch.zeros(1)])
    assert (optimizer.defaults["fused"], optimizer.defaults["betas"]) == (fused, (0.8, 0.9))
