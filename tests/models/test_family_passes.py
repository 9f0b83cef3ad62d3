"""Generation, activation checkpointing and the start-up check's copy, on today's families."""

import copy
from collections import UserDict

import numpy as np
import pytest
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from framework.core.runtime.device import pick_runtime
from framework.generation.generator import Generator
from framework.models.forward.activation_checkpointing import enable_activation_checkpointing
from framework.models.forward.probe import pack_language_model
from framework.models.layers import decoder_layers
from framework.models.loading.probe_copy import copy_first_layers
from framework.models.towers import detach_towers
from tests.support import families, oracle

CPU = pick_runtime("cpu", "fp32")
PROMPTS = [np.random.RandomState(length).randint(3, 200, length).astype(np.int32) for length in (19, 2, 11, 6)]


def for_text(family, **settings):
    model = families.model(family, **settings)
    if family in families.MULTIMODAL:
        detach_towers(model)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_padded_batch_gets_the_answers_of_plain_transformers(family):
    plain, model = map(families.with_varied_answers, (families.model(family), for_text(family)))
    generator = Generator(pack_language_model(model, CPU, 40), [], None)
    expected = []
    for prompt in PROMPTS:
        tokens = plain.generate(input_ids=torch.from_numpy(prompt).long()[None], max_new_tokens=5, do_sample=False)
        expected.append(generator.until_stop(tokens[0, len(prompt) :].tolist()))
    assert generator(PROMPTS, 5, 1000) == expected
    assert any(len(set(answer)) > 1 for answer in expected)
    assert generator._test_left_padding()


@pytest.mark.slow
def test_recomputed_layers_that_share_keys_give_the_plain_gradients():
    plain, recomputing = for_text("gemma4"), for_text("gemma4")
    enable_activation_checkpointing(recomputing)
    ids = torch.from_numpy(PROMPTS[0]).long()[None]
    gradients = [
        oracle.gradients(model(ids, labels=ids, use_cache=False).loss, model) for model in (recomputing, plain)
    ]
    oracle.assert_tensors_match(*gradients)


class KeyPassingLayer(GradientCheckpointingLayer):
    """Uses the keys of the layer before it, and replaces them with its own."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, hidden, shared):
        hidden = self.linear(hidden) * shared["keys"]
        shared["keys"] = hidden.sin()
        return hidden


def test_a_recomputed_layer_finds_the_keys_that_it_found_the_first_time():
    torch.manual_seed(0)
    plain = torch.nn.ModuleList(KeyPassingLayer() for _ in range(3))
    recomputing = copy.deepcopy(plain)
    enable_activation_checkpointing(recomputing)

    def gradients(layers):
        hidden, shared = torch.ones(4), UserDict(keys=torch.ones(4))
        for layer in layers:
            hidden = layer(hidden, shared=shared)
        return oracle.gradients(hidden.sum(), layers)

    oracle.assert_tensors_match(gradients(recomputing), gradients(plain))


@pytest.mark.slow
def test_the_copy_for_the_checks_has_every_kind_of_layer_and_its_weights_once():
    types = ["sliding_attention", "full_attention"] * 8
    model = for_text("gemma4", num_hidden_layers=16, layer_types=types, num_kv_shared_layers=6)
    small = copy_first_layers(model)
    layers = decoder_layers(small)
    # Either type of attention has its own keys, keeps them for later layers, or uses kept ones.
    assert [layer.layer_idx for layer in layers] == list(range(12))
    assert len({layer.self_attn.q_proj.weight for layer in layers}) == 6
    assert not set(small.parameters()) & set(model.parameters())
    assert pack_language_model(small, CPU, 40).packing == "tree"
