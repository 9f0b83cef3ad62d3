"""Compares what a simulated card computes in its half precision with what the CPU computes in fp32."""

import numpy as np
import pytest
import torch

from framework.doctor.training import TOLERANCES
from tests.devices import cases, jobs
from tests.simulator.operations import NO_KERNEL
from tests.support.runs import user

ON_CPU = {"device": "cpu", "train.precision": "fp32", "train.compile": False, "train.export.enabled": False}
# This is advice on an optional package, and not a kernel that has failed.
_ADVICE = "flash-linear-attention is not installed"
_LAUNCH_DTYPES = {"bf16": "BFloat16", "fp16": "Half"}
_FUSED_ATTENTION = {"cuda": {"flash", "efficient", "flex"}, "npu": {"npu_fusion"}}
_HEADS = {"cuda": "triton", "npu": "chunked"}
_LANGUAGE_MODEL_TRAINERS = {"sft", "dpo", "kto", "grpo"}

_QUESTIONS = ["the plan", "is north other than the rest?", "list an other very north plan", "very"]
# For the other two, the beams are closer together than bf16 can tell apart.
_CHATS = [{"messages": [user(text)]} for text in _QUESTIONS[1:3]]
PIPELINES = {
    "text-generation": ("llama", _QUESTIONS, {"max_new_tokens": 2}),
    "chat": ("qwen3", _CHATS, {"max_new_tokens": 2, "num_beams": 2}),
    "sentence-embedding": ("bert", {"source_sentence": _QUESTIONS}, {}),
    "text-ranking": ("yes or no", {"source_sentence": ["the plan"], "sentences_to_compare": _QUESTIONS}, {}),
    "reward": ("classifier", [{"messages": row["messages"]} for row in cases.chats(4)], {}),
}


def check_training(worker, models, name):
    """Train the case `name` on the card with nothing said about the device, and compare it with the CPU."""
    case = cases.CASES[name]
    card = worker.card
    arguments = cases.trainer_arguments(case, models)
    actual = worker.call(jobs.train, case.kind, arguments, "card")
    # A near tie can give the CPU another token, and all else would then differ. So it trains on the card's samples.
    expected = jobs.train(case.kind, arguments, "cpu", ON_CPU, replayed=actual.samples)

    assert actual.start["device"].startswith(card.kind)
    assert actual.start["precision"] == card.half_precision
    if case.has_fused_attention:
        assert actual.start["attention"] in _FUSED_ATTENTION[card.kind]
    if case.kind in _LANGUAGE_MODEL_TRAINERS:
        assert actual.start["head"] == _HEADS[card.kind]
    if case.options.get("train.compile"):
        assert actual.start["compile"]
    check_observed(card, actual.observed, expected.observed)

    tolerance = TOLERANCES[card.half_precision]
    assert relative_error(actual.gradient, expected.gradient) <= tolerance
    assert actual.gradient_norms == pytest.approx(expected.gradient_norms, rel=tolerance)
    # GRPO's loss is a sum of advantages that cancel, so its size is no measure for its error.
    floor = tolerance / 10 if case.kind == "grpo" else 0
    assert actual.losses == pytest.approx(expected.losses, rel=tolerance, abs=floor)
    if expected.samples:
        _check_samples(actual.samples, expected.samples)


def check_observed(card, actual, expected):
    """The card must have multiplied in its half precision, with no network, no fallback and no visit to the host."""
    assert actual.connections == []
    assert [text for text in actual.warnings if text not in expected.warnings and not text.startswith(_ADVICE)] == []
    launches = actual.counts.launches_by_dtype
    assert {dtype for name, dtype in launches if name in ("mm", "addmm")} - {"Float"} == {
        _LAUNCH_DTYPES[card.half_precision]
    }
    assert [wait for wait in actual.counts.waits if wait.reason.startswith(NO_KERNEL)] == []
    if card.kind == "npu":  # It has no fp64.
        assert [name for name, dtype in launches if dtype == "Double"] == []


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def _check_samples(actual, expected):
    """Unrelated draws would hardly ever agree, since a sample is several tokens of a nearly flat distribution."""
    pairs = [(ones[seed], others[seed]) for ones, others in zip(actual, expected, strict=True) for seed in ones]
    same = [(one, other) for one, other in pairs if one.tokens == other.tokens]
    assert len(same) >= 0.75 * len(pairs)
    assert [one.entropy for one, _ in same] == pytest.approx([other.entropy for _, other in same], rel=1e-2)


def check_resuming(worker, models, name):
    """A run that is killed after a checkpoint must end on the very bits of one that is not."""
    case = cases.RESUMED[name]
    arguments = cases.trainer_arguments(case, models) | {"eval_dataset": None}
    options = {
        "train.max_iters": 3,
        "train.checkpoint.period": {"by_epoch": False, "interval": 2},
        "train.export.enabled": False,
    }
    whole = worker.call(jobs.train, case.kind, arguments, "whole", options)
    assert worker.call(jobs.train_until_killed, case.kind, arguments, "resumed", options, step=3) == 2
    resumed = worker.call(jobs.train, case.kind, arguments, "resumed", options)
    assert not torch.equal(resumed.gradient, whole.gradient), "the run began again"
    assert resumed.losses == whole.losses
    assert torch.equal(resumed.weights, whole.weights)
    check_observed(worker.card, resumed.observed, whole.observed)


def check_pipeline(worker, models, task):
    """A pipeline with default arguments must run on the card, and give the CPU's results."""
    model, inputs, options = PIPELINES[task]
    actual, runtime, observed = worker.call(jobs.infer, task, models(model), inputs, options)
    expected, _, on_cpu = jobs.infer(task, models(model), inputs, options, device="cpu", precision="fp32")
    assert runtime == (worker.card.kind, worker.card.half_precision)
    check_observed(worker.card, observed, on_cpu)
    if "max_new_tokens" in options:
        assert actual == expected
    else:
        assert relative_error(_numbers(actual), _numbers(expected)) <= TOLERANCES[worker.card.half_precision]


def _numbers(results):
    if not isinstance(results, list):
        results = [results]
    return torch.from_numpy(np.concatenate([np.ravel(value) for result in results for value in result.values()]))
