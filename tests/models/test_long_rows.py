"""Offloaded checkpoints and MLPs in tiles give the outputs and gradients of a plain pass, dropout's masks included."""

import copy
import math
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from framework.models.forward import offload
from framework.models.forward.activation_checkpointing import LongBatches, enable_activation_checkpointing
from framework.models.forward.tiles import find_tiled_modules, in_tiles
from framework.models.layers import decoder_layers
from tests.support import families, oracle, tiny

BOTH = LongBatches(offload_above=0, tile_above=0)
IDS = torch.arange(3, 40)[None]  # The last of the tiles is shorter.
DROPOUT = {"lora_dropout": 0.3, "target_modules": "all-linear"}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def build(family, lora=None, **settings):
    model = tiny.model(family, **settings) if family in tiny.FAMILIES else families.model(family)
    if lora is not None:
        model = get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **lora))
    return model.train()


def step(model, ids=IDS):
    torch.manual_seed(0)
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def rows_seen(module):
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].shape[-2]))
    return seen


@pytest.mark.slow_except("llama-lora1-*")
@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("llama", None, {}),
        ("llama", DROPOUT, {"attention_dropout": 0.2}),
        ("gpt2", None, {"resid_pdrop": 0.2}),
        ("gemma3_text", DROPOUT, {}),
        ("mixtral", None, {}),
        ("gpt_oss", EXPERTS, {}),
        ("bloom", None, {"hidden_dropout": 0.2}),
        *((family, None, {}) for family in ("deepseek_v3", "qwen3_next", "nemotron_h", "gemma4")),
    ],
)
def test_loss_and_gradients_are_those_of_a_plain_pass(family, lora, settings, monkeypatch):
    monkeypatch.setattr(offload, "CHUNK_BYTES", 1000)
    plain = build(family, lora, **settings)
    enable_activation_checkpointing(saving := copy.deepcopy(plain), BOTH)
    tiled = [tiled for layer in decoder_layers(saving) for tiled in layer.forward.tiled_modules]
    expected, (loss, gradients) = step(plain), step(saving)
    assert loss == pytest.approx(expected[0], rel=1e-5)
    oracle.assert_tensors_match(gradients, expected[1])
    trials = [trial for module in tiled for trial in module._trials.values()]
    assert trials
    assert None not in trials


def test_only_long_batches_are_tiled_and_offloaded(monkeypatch):
    buffers, host_buffer = [], offload.host_buffer
    monkeypatch.setattr(offload, "host_buffer", lambda like: buffers.append(like.numel()) or host_buffer(like))
    enable_activation_checkpointing(model := build("llama"), LongBatches(32, 32))
    seen = rows_seen(model.model.layers[0].mlp.down_proj)
    step(model, IDS[:, :32])
    assert (set(seen), buffers) == ({32}, [])
    seen.clear()
    step(model, torch.arange(3, 163)[None])
    assert max(seen) == 10
    assert buffers == [160 * model.config.hidden_size] * model.config.num_hidden_layers


@pytest.mark.parametrize(("offload_above", "is_kept"), [(math.inf, True), (0, False)])
def test_an_offloaded_checkpoint_leaves_the_device(offload_above, is_kept):
    enable_activation_checkpointing(model := build("llama"), LongBatches(offload_above))
    inputs = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(weakref.ref(arguments[0].untyped_storage())))
    states = model.model(input_ids=IDS, use_cache=False)[0]
    assert [storage() is not None for storage in inputs] == [is_kept] * len(model.model.layers)
    states.sum().backward()


def test_a_module_that_mixes_tokens_is_not_tiled_whatever_its_name():
    class RunningMLP(nn.Module):
        def forward(self, states):
            return states.cumsum(1)

    layer, states = nn.Sequential(RunningMLP()), torch.randn(1, 40, 8)
    assert len(modules := find_tiled_modules(layer)) == 1
    assert in_tiles(modules, layer, states).equal(states.cumsum(1))


@pytest.mark.cuda
def test_on_cuda_too():
    plain = build("llama", DROPOUT).cuda()
    enable_activation_checkpointing(saving := copy.deepcopy(plain), BOTH)
    expected, (loss, gradients) = step(plain, IDS.cuda()), step(saving, IDS.cuda())
    assert loss == pytest.approx(expected[0], rel=1e-5)
    oracle.assert_tensors_match(gradients, expected[1])
