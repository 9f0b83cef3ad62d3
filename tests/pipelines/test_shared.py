"""Pipelines among threads, and models whose own settings bear on generation."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig

from framework import pipeline
from framework.core import ConfigError
from framework.engine import GenerationSettings
from tests.support import oracle, tiny

PROMPTS = ["the", "an is the rest other than the list", "plan north", "very " * 9]


@pytest.mark.slow
def test_threads_get_the_answers_of_one(saved):
    pipe = pipeline("text-generation", saved(), max_new_tokens=4)
    expected = list(map(pipe, PROMPTS)) * 4
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(pipe, PROMPTS * 4)) == expected
    finally:
        sys.setswitchinterval(interval)


def test_saved_stop_strings_end_an_answer(saved):
    text = pipeline("text-generation", saved())("the", max_new_tokens=12)["text"]
    letter = next(one for one in text if one.isascii() and one.isalpha())
    GenerationConfig(stop_strings=[letter]).save_pretrained(tiny.save("model"))
    result = pipeline("text-generation", "model")("the", max_new_tokens=12)
    assert (result["finish_reason"], text.startswith(result["text"]), letter in result["text"]) == ("stop", True, True)


def test_a_seeded_call_leaves_torchs_generator_alone(saved):
    pipe = pipeline("text-generation", saved(), max_new_tokens=3)
    before = torch.get_rng_state()
    pipe("the", temperature=1, repetition_penalty=1.2, seed=1)
    assert torch.get_rng_state().equal(before)


def test_options_that_only_transformers_has_take_effect_in_the_inputs_order(saved):
    pipe = pipeline("text-generation", saved(), max_new_tokens=3, use_template=False, stop_strings=[])
    assert pipe("the", forced_eos_token_id=pipe.tokenizer.convert_tokens_to_ids("z"))["text"].endswith("z")
    seen = []
    pipe(PROMPTS, streamer=SimpleNamespace(put=seen.append, end=lambda: None))
    assert [pipe.tokenizer.decode(ids[0]) for ids in seen if ids.ndim == 2] == PROMPTS


@pytest.mark.slow
def test_an_answer_may_cross_the_length_at_which_longrope_switches(make):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, **factors}
    folder = tiny.save("model", rope_parameters=rope, max_position_embeddings=32)
    pipe = pipeline("text-generation", folder, max_new_tokens=12, use_template=False)
    model = oracle.load(folder)
    ids = pipe.preprocess("plan", pipe.defaults).tolist()
    start = len(ids)
    for _ in range(12):
        ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    assert pipe("plan")["text"] == pipe.tokenizer.decode(ids[start:], skip_special_tokens=True)
    options = {"model.name_or_path": folder, "evaluation.generation.max_new_tokens": 12}
    (trainer := make("sft", None, options, eval_dataset=[{"text": "plan"}])).evaluate()
    assert trainer.engine.generate([np.array(ids[:start], np.int32)], GenerationSettings(12, 64)) == [ids[start:]]


def test_an_adapter_that_only_peft_can_activate_is_refused(saved):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[3])
    get_peft_model(oracle.load(saved()), config).save_pretrained("adapter")
    with pytest.raises(ConfigError, match="alora_invocation_tokens"):
        pipeline("text-generation", "adapter")


@pytest.mark.slow
def test_padding_never_moves_a_prompt_to_where_attention_is_scaled():
    settings = {"floor_scale": 16, "attn_scale": 2.0, "no_rope_layers": [0, 1], "head_dim": 8, "num_local_experts": 2}
    folder = tiny.save("llama4", "llama4_text", intermediate_size_mlp=48, **settings)
    pipe = pipeline("text-generation", folder, max_new_tokens=6)
    assert pipe(PROMPTS) == list(map(pipe, PROMPTS))
