"""flash-linear-attention raises in the backward pass on Hopper with some versions of Triton."""

import sys
import types

import pytest
import torch

from framework.core.console import recorded_warnings
from framework.models.forward.probe import pack_language_model
from framework.models.patches import fla_versions, recurrent
from tests.models.test_recurrent import CPU, assert_exact
from tests.support import families

CUDA = torch.device("cuda", 0)


def pretend(monkeypatch, triton, capability=(9, 0), has_tilelang=False):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(fla_versions, "version", {"triton": triton}.get)
    monkeypatch.setattr(fla_versions, "find_spec", lambda name: object() if has_tilelang else None)
    monkeypatch.setattr(recurrent, "takes_fla", lambda device: True)


@pytest.mark.parametrize(
    ("family", "machine", "is_counted_on"),
    [
        ("qwen3_next", {"triton": "3.3.1"}, True),
        ("qwen3_next", {"triton": "3.4.0"}, False),
        ("nemotron_h", {"triton": "3.7.0+git5f3f125e"}, False),
        ("qwen3_next", {"triton": "3.7.1"}, True),
        ("qwen3_next", {"triton": "3.10.0"}, True),
        ("qwen3_next", {"triton": "3.6.0", "capability": (8, 9)}, True),
        ("qwen3_next", {"triton": "3.6.0", "has_tilelang": True}, True),
        ("kimi_linear", {"triton": "3.6.0"}, True),
    ],
)
def test_the_memory_plan_counts_only_on_kernels_that_will_run(family, machine, is_counted_on, monkeypatch):
    model = families.model(family)
    pretend(monkeypatch, **machine)
    assert recurrent.has_fused_scans(model, CUDA) == is_counted_on


@pytest.mark.slow
def test_a_refusal_names_the_versions_that_work(monkeypatch):
    def refuse(*tensors, **options):
        raise RuntimeError("this Triton gives wrong results")

    scorer = pack_language_model(families.model("qwen3_next"), CPU, 200)
    package = types.ModuleType("fla")
    package.ops = types.SimpleNamespace(chunk_gated_delta_rule=refuse)
    monkeypatch.setitem(sys.modules, "fla", package)
    monkeypatch.setitem(sys.modules, "fla.ops", package.ops)
    pretend(monkeypatch, "3.6.0")
    monkeypatch.setattr(recurrent, "_checked", {})
    monkeypatch.setattr(recurrent, "triton_advice", lambda kind, device: fla_versions.triton_advice(kind, CUDA))
    with recorded_warnings() as warnings:
        assert_exact(scorer, "qwen3_next")
    failure, advice = warnings
    assert "this Triton gives wrong results" in failure
    assert "refuses Triton 3.6.0" in advice
    assert "Triton 3.7.1 or later, which comes with torch 2.12.1" in advice
