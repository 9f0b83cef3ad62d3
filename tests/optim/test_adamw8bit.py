"""`AdamW8bit`, against torchao's optimizer of that name and against AdamW."""

import pytest
import torch
from safetensors.torch import load_file

from framework.core.errors import ConfigError
from framework.optim import adamw8bit
from framework.optim.adamw8bit import AdamW8bit
from tests.support.runs import KillBefore, Killed, chats, logged

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


def trained(optimizer_class, shapes):
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    optimizer = optimizer_class(parameters, **SETTINGS)
    for _ in range(5):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        optimizer.step()
    return parameters, optimizer


@pytest.mark.slow
def test_it_is_torchaos_where_rows_are_whole_blocks(monkeypatch):
    import torchao.optim

    monkeypatch.setattr(adamw8bit, "_ENTRIES_AT_ONCE", 3000)
    shapes = [(17, 512), (3, 8, 256), (5, 7), (40,), ()]
    with torch.compiler.set_stance("force_eager"):
        expected, _ = trained(torchao.optim.AdamW8bit, shapes)
    torch.testing.assert_close(trained(AdamW8bit, shapes)[0], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "most_bytes"), [((24, 576), 2.05), ((300, 16), 2.5)])
def test_other_rows_follow_adamw_in_about_two_bytes(shape, most_bytes):
    ((actual,), optimizer), ((expected,), _) = trained(AdamW8bit, [shape]), trained(torch.optim.AdamW, [shape])
    start = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert 0 < (actual - expected).norm() < 0.02 * (expected - start).norm()
    assert sum(value.nbytes for value in optimizer.state[actual].values() if value.ndim) <= most_bytes * actual.numel()


@pytest.mark.slow
def test_the_update_traces_as_one_graph(monkeypatch):
    expected, _ = trained(AdamW8bit, [(17, 512)])
    monkeypatch.setattr(adamw8bit, "_update", torch.compile(adamw8bit._update, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(trained(AdamW8bit, [(17, 512)])[0], expected)


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit(make):
    options = {
        "train.optimizer": {"type": "AdamW8bit", "lr": 0.01},
        "train.dataloader.global_batch_size": 2,
        "train.checkpoint.period.by_epoch": False,
    }
    unbroken, killed = (make("sft", chats(8), options | {"train.work_dir": name}) for name in "ab")
    unbroken.train()
    killed.register_hook(KillBefore(3))
    with pytest.raises(Killed):
        killed.train()
    resumed = make("sft", chats(8), options | {"train.work_dir": "b"})
    resumed.train()
    assert logged(resumed, "loss") == logged(unbroken, "loss")
    for file in ("model", "optimizer"):
        states = [load_file(f"{name}/checkpoints/step-00000004/{file}.safetensors") for name in "ab"]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert states[0]["lm_head.weight/exp_avg"].dtype == torch.uint8


def test_what_cannot_take_it_is_refused(make, monkeypatch, no_weights):
    options = {"train.optimizer.type": "AdamW8bit"}
    with pytest.raises(ConfigError, match="DeepSpeed cannot split the state of AdamW8bit"):
        make("sft", chats(2), options | {"parallel.type": "DeepSpeed"})
    with pytest.raises(ConfigError, match="AdamW8bit refuses its arguments"):
        make("sft", chats(2), options | {"train.optimizer.betas": [0.9, 1.0]})
    monkeypatch.setattr(adamw8bit, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'bitsandbytes.* 'torchao"):
        make("sft", chats(2), options)
