"""Merged and repacked copies give the tokens of plain peft, and leave the model as it was."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from framework.core.runtime.device import pick_runtime
from framework.generation.decoding_weights import DecodingWeights
from framework.generation.drawing import Sampling
from framework.models.patches.lora_products import keep_adapter_outputs
from tests.generation.test_sampling import plain_sample, requests, sampler_of
from tests.support import tiny

CPU = pick_runtime("cpu", "fp32")


def adapted(family="llama", size=0.2, **options):
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", fan_in_fan_out=family == "gpt2", **options)
    model = get_peft_model(tiny.model(family), config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data = size * torch.randn(weight.shape, generator=generator)
    return model


@pytest.mark.slow_except("llama-plain-trained")
@pytest.mark.parametrize("is_trained", [pytest.param(True, id="trained"), pytest.param(False, id="served")])
@pytest.mark.parametrize("option", ["plain", "use_rslora", "use_dora"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_samples_are_those_of_plain_peft(family, option, is_trained):
    model = adapted(family, **({} if option == "plain" else {option: True}))
    plain = copy.deepcopy(model)
    sampler = sampler_of(model)
    sampler.is_trained = is_trained
    expected = [plain_sample(plain, request, Sampling()) for request in requests(20)]
    assert [(one.tokens, one.entropy) for one in sampler(requests(20), Sampling(), 1024)] == expected
    assert all(weight.equal(before) for weight, before in zip(model.parameters(), plain.parameters(), strict=True))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("limit", "free", "is_merged"), [(20, None, True), (12, None, False), (20, 1000, False)])
def test_adapters_are_merged_where_that_pays_and_fits(limit, free, is_merged, monkeypatch):
    sampler = sampler_of(adapted())
    calls = []
    forward = torch.nn.Identity.forward  # An adapter's dropout.
    monkeypatch.setattr(torch.nn.Identity, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    sampler(requests(limit)[:1], Sampling(), 1024, free=free)
    assert (not calls) == is_merged


@pytest.mark.parametrize("is_trained", [False, True])
def test_each_call_samples_from_the_present_weights(is_trained):
    model = adapted()
    sampler = sampler_of(model)
    sampler.is_trained = is_trained
    asked = requests(20)[:2]
    before = [one.tokens for one in sampler(asked, Sampling(), 1024)]
    for weight in model.parameters():
        weight.data.mul_(1.5)
    expected = [plain_sample(model, request, Sampling())[0] for request in asked]
    assert [one.tokens for one in sampler(asked, Sampling(), 1024)] == expected != before


def test_a_hook_inside_an_adapter_is_still_called():
    model = adapted()
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    layer.lora_B["default"].register_forward_hook(lambda module, inputs, output: 3 * output)
    inputs = torch.randn(5, layer.in_features)
    expected = layer(inputs)
    with DecodingWeights(model, CPU, None, is_trained=True).made():
        assert layer(inputs).equal(expected)


def test_a_merge_in_bf16_keeps_an_update_that_is_smaller_than_its_rounding():
    model = adapted(size=1e-5)
    keep_adapter_outputs(model)
    layers = [module for module in model.modules() if hasattr(module, "lora_B")]
    kept = 0.0
    size = 0.0
    with torch.no_grad(), DecodingWeights(model, pick_runtime("cpu", "bf16"), None, is_trained=False).made():
        for layer in layers:
            base = layer.weight.bfloat16().float()
            update = layer.get_delta_weight("default")
            kept += float(((layer(torch.eye(layer.in_features)).T - base) * update).sum())
            size += float(update.square().sum())
    assert kept / size == pytest.approx(1, abs=0.2)
