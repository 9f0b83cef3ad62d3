"""Adapters that plain peft has made, with options that a config does not have."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from framework.core.errors import ConfigError
from tests.support import families, oracle, tiny
from tests.support.runs import ONE_STEP, chats, logged

pytestmark = pytest.mark.slow
IDS = torch.arange(5, 25)[None]
UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": ["up_proj"],
            "alpha_pattern": {UP: 64},
            "rank_pattern": {r"^model\.layers\.1\..*up_proj": 8},
        },
        {"target_modules": r"model\.layers\.\d+\.mlp\.up_proj", "modules_to_save": ["norm"]},
        {"target_modules": [UP], "modules_to_save": ["model.norm"]},
    ],
)
def test_an_adapter_for_the_text_only_class_keeps_its_meaning(options, make):
    base, rows = families.save("base", "qwen3_5"), chats(2)
    plain = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=4, **options))
    for parameter in plain.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    plain.save_pretrained("adapter")
    (trainer := make("sft", rows, ONE_STEP | {"model.name_or_path": "adapter"})).train()
    assert logged(trainer, "loss") == pytest.approx([oracle.sft_loss(plain, tiny.tokenizer(), rows).item()], rel=1e-5)
    reloaded = PeftModel.from_pretrained(families.load(base, "qwen3_5"), f"{trainer.work_dir}/output/adapter")
    torch.testing.assert_close(*(m(input_ids=IDS).logits for m in (reloaded, trainer.model)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "target"), [("lfm2", "conv.conv"), ("qwen3_5_text", "conv1d")])
def test_a_mixers_convolution_takes_no_adapter(family, target, make, saved):
    with pytest.raises(ConfigError, match="where an adapter cannot train"):
        make(
            "sft", chats(2), {"model.name_or_path": saved(family), "model.lora": {"r": 32, "target_modules": [target]}}
        )


def test_only_layers_that_take_an_adapter_are_offered(make):
    with pytest.raises(ConfigError, match=r"Choose from: down_proj, embed_tokens, gate_proj, k_proj, lm_head, o_proj"):
        make("sft", chats(2), {"model.lora.target_modules": ["fc1"]})


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(("is_quantized", "message"), [(False, "has no bias"), (True, "quantized yourself")])
def test_an_adapter_that_cannot_be_merged_is_refused_before_training(is_quantized, message, make, saved):
    loading = (
        {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"} if is_quantized else {}
    )
    base = AutoModelForCausalLM.from_pretrained(saved(), **loading)
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], lora_bias=not is_quantized))
    with pytest.raises(ConfigError, match=message):
        (trainer := make("sft", chats(2), model=model)).train()
    assert trainer.step == 0
