"""Compiled layers. Most tests trace with `aot_eager`, which splits forward and backward but generates no code."""

import math
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from framework.models.forward import compile as compiled_layers
from framework.ops import eager_call
from tests.support import families, oracle, tiny
from tests.support.runs import KillBefore, Killed, chats, logged, pairs, read_log, weights
from tests.support.sentences import triples

ON = {"train.compile": True}
SMALL_STEPS = {"train.dataloader.global_batch_size": 2, "train.optimizer": {"type": "SGD", "lr": 0.01}}


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("compiled").absolute()))


@pytest.fixture
def counter(monkeypatch):
    monkeypatch.setattr(compiled_layers, "BACKEND", backend := CompileCounterWithBackend("aot_eager"))
    return backend


def was_compiled(trainer):
    return read_log(trainer.work_dir, "start")[-1]["compile"]


def assert_same_run(compiled, plain):
    for trainer in (compiled, plain):
        trainer.train()
    assert was_compiled(compiled)
    assert not was_compiled(plain)
    for name in ("loss", "grad_norm"):
        assert logged(compiled, name) == pytest.approx(logged(plain, name), rel=1e-4)
    oracle.assert_tensors_match(weights(compiled.model), weights(plain.model))
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"model.lora": {}, "train.activation_checkpointing": True}])
def test_one_graph_serves_all_layers_lengths_and_passes(make, counter, options):
    options = SMALL_STEPS | options
    compiled, plain = (make("dpo", pairs(9), options | on, eval_dataset=pairs(2, 1)) for on in (ON, {}))
    assert_same_run(compiled, plain)
    assert counter.frame_count == 1
    assert not eager_call._graphs


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kinds"), [("gpt_oss", 2), ("qwen3_5_moe", 2), ("nemotron_h", 4), ("gemma4", 7)])
def test_each_kind_of_layer_is_one_graph(make, tmp_path, counter, family, kinds):
    """Gemma 4's layers have a window or not, and keep, share or borrow their keys. One kind takes two graphs."""
    options = SMALL_STEPS | {"model.name_or_path": families.save(tmp_path / family, family), "train.max_iters": 2}
    assert_same_run(make("dpo", pairs(4), options | ON), make("dpo", pairs(4), options))
    assert counter.frame_count <= kinds


@pytest.mark.slow
def test_an_encoder_is_compiled_too(embedding, counter):
    options = SMALL_STEPS | {"train.max_iters": 2}
    assert_same_run(embedding(triples(4), options | ON), embedding(triples(4), options))


@pytest.mark.slow
def test_generated_code_gives_the_eager_run_and_resumes_from_the_cache_bit_for_bit(make, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    options = SMALL_STEPS | {"model.lora": {}, "train.checkpoint.period": {"by_epoch": False, "interval": 2}}
    whole = make("dpo", pairs(8), options | ON)
    assert_same_run(whole, make("dpo", pairs(8), options))
    assert logged(whole, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert any(Path("cache/compiled").iterdir())

    interrupted, resumed = (make("dpo", pairs(8), options | ON | {"train.work_dir": "parts"}) for _ in range(2))
    interrupted.register_hook(KillBefore(3))
    with pytest.raises(Killed):
        interrupted.train()
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    resumed.train()
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert logged(resumed, "loss") == logged(whole, "loss")
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.slow
def test_auto_compiles_only_a_run_that_is_long_enough(make, counter, monkeypatch):
    (short := make("sft", chats(2), {"train.max_iters": 1})).train()
    monkeypatch.setattr("framework.memory.pace._BREAK_EVEN_CPU_FLOPS", 2.5 * short.engine.length.flops)
    runs = [make("sft", chats(2), {"train.max_iters": steps}) for steps in (2, 3)]
    runs.append(make("sft", chats(2), {"train.max_iters": 3, "train.compile": False}))
    for trainer in runs:
        trainer.train()
    assert list(map(was_compiled, runs)) == [False, True, False]


@pytest.mark.slow
def test_a_compiler_that_fails_is_named_and_the_run_goes_on(make, monkeypatch, capsys):
    monkeypatch.setattr(compiled_layers, "BACKEND", lambda graph, inputs: 1 / 0)
    (trainer := make("sft", chats(2), ON)).train()
    assert "train.compile failed its check on this device (division by zero" in capsys.readouterr().err
    assert not was_compiled(trainer)


@pytest.mark.slow
def test_a_wrong_gradient_fails_the_check(make, counter, monkeypatch, capsys):
    backward = eager_call._backward
    monkeypatch.setattr(eager_call, "_backward", lambda gradient, *rest: backward(2 * gradient, *rest))
    (trainer := make("sft", chats(2), ON)).train()
    assert "train.compile failed its check" in capsys.readouterr().err
    assert not was_compiled(trainer)


@pytest.mark.cuda
def test_compiled_layers_on_a_gpu(make):
    options = {"device": "cuda", "train.precision": "bf16"}
    compiled, plain = (make("sft", chats(24), options | {"train.compile": on}) for on in (True, False))
    for trainer in (compiled, plain):
        trainer.train()
    assert was_compiled(compiled)
    assert logged(compiled, "loss") == pytest.approx(logged(plain, "loss"), rel=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision", "lora"), [("qwen3", "bf16", {"use_dora": True}), ("gemma3_text", "fp16", {"dropout": 0.1})]
)
def test_what_half_precision_adds_to_a_layer_keeps_it_one_graph(make, counter, family, precision, lora):
    model = tiny.save("model", family, layer_types=["full_attention"] * 2)
    options = {"model.name_or_path": model, "train.precision": precision, "model.lora": lora}
    compiled, plain = (make("sft", chats(4), SMALL_STEPS | options | on) for on in (ON, {}))
    for trainer in (compiled, plain):
        trainer.train()
    assert was_compiled(compiled)
    assert counter.frame_count == 1
    assert not torch._dynamo.utils.counters["graph_break"]
    assert logged(compiled, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=3e-2)
