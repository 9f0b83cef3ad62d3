"""Every decoder answers a prompt with images as plain transformers does."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import framework
from framework.core import UserError
from framework.export.from_adapter import merge_adapter
from framework.generation.batch_decoders import CacheDecoder, Decoder
from framework.generation.decoders import DecoderChoice, choose_decoder
from tests.support import seeing

INPUTS = [{"messages": row["prompt"], "images": row["images"]} for row in seeing.prompts()]


def assert_answers_match(chat, folder, family, **settings):
    plain, stock = seeing.load(folder), seeing.processor(family)
    expected = [seeing.greedy(plain, stock, one["messages"], one["images"], 6, **settings) for one in INPUTS]
    assert [one["message"]["content"] for one in chat(INPUTS, max_new_tokens=6, **settings)] == expected
    return expected


@pytest.mark.slow_except("qwen3_vl")
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_the_fastest_decoder_is_exact(family, seer):
    chat = framework.pipeline("chat", model=seer(family))
    expected = assert_answers_match(chat, seer(family), family)
    assert len(set(expected)) > 1 or family.startswith("gemma")  # With tied embeddings, a random model repeats itself.
    fastest = "PaddedCacheDecoder" if family.startswith("qwen3_5") else "TreeDecoder"
    assert choose_decoder(chat.packed).decoder.__name__ == fastest


@pytest.mark.slow
@pytest.mark.parametrize("decoder", [CacheDecoder, Decoder])
def test_the_slower_decoders_are_exact(decoder, seer, monkeypatch):
    monkeypatch.setattr("framework.generation.decoders._fastest_exact", lambda packed: DecoderChoice(decoder))
    assert_answers_match(framework.pipeline("chat", model=seer("qwen3_vl")), seer("qwen3_vl"), "qwen3_vl")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_settings_that_need_generate_see_the_images(family, seer):
    chat = framework.pipeline("chat", model=seer(family))
    assert_answers_match(chat, seer(family), family, num_beams=2, repetition_penalty=1.3)


@pytest.mark.slow
def test_another_trainers_adapter_on_the_towers_is_used(seer):
    settings = LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = get_peft_model(seeing.load(seer()), settings)
    adapted.save_pretrained("adapter")
    adapted.merge_and_unload().save_pretrained("merged")
    assert_answers_match(framework.pipeline("chat", model="adapter"), "merged", "idefics3")
    torch.testing.assert_close(seeing.load(merge_adapter("adapter")).state_dict(), seeing.load("merged").state_dict())


def test_a_model_without_its_processor_takes_text_and_refuses_an_image(seer):
    shutil.copytree(seer(), "bare", ignore=shutil.ignore_patterns("*processor_config.json"))
    chat = framework.pipeline("chat", model="bare")
    expected = seeing.greedy(seeing.load(seer()), seeing.processor("idefics3"), INPUTS[4]["messages"], [], 4)
    assert chat(INPUTS[4], max_new_tokens=4)["message"]["content"] == expected
    with pytest.raises(UserError, match=r"no preprocessor_config\.json"):
        chat(INPUTS[0])


def test_an_image_under_another_name_is_refused(seer):
    with pytest.raises(UserError, match="field 'img' holds an image that the model would not see"):
        framework.pipeline("chat", model=seer())({"messages": INPUTS[4]["messages"], "img": seeing.picture(0)})


def test_a_model_of_text_refuses_an_image(saved):
    seeing.picture(0).save(Path("cat.png"))
    with pytest.raises(UserError, match="it has an image, which this model"):
        framework.pipeline("chat", model=saved())({"messages": INPUTS[4]["messages"], "images": ["cat.png"]})
