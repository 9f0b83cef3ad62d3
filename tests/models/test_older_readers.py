"""Exports in the real transformers 4.57, which is installed into a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer

from tests.support import tiny

pytestmark = pytest.mark.slow
PACKAGES = "transformers==4.57.*", "huggingface_hub<1", "tokenizers>=0.22,<=0.23.0", "requests", "urllib3"
TEXTS = ["the other list", " north<|im_end|>\nvery", "<extra>an"]
READER = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
results = {}
for folder, texts in json.load(sys.stdin).items():
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "the"}], tokenize=False)
    results[folder] = {
        "ids": tokenizer(texts)["input_ids"] + [tokenizer.encode(chat)],
        "special": sorted(tokenizer.all_special_ids),
        "logits": model(input_ids=torch.arange(5, 45)[None]).logits.tolist(),
    }
json.dump(results, open("read.json", "w"))
"""


def rope(theta=50.0, **scaling):
    return {"rope_type": "default", "rope_theta": theta, **scaling}


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0, 6.0, 7.0, 8.0]}
CASES = {
    "llama": {"rope_parameters": rope(rope_type="llama3", **LLAMA3)},
    "qwen3": {"rope_parameters": rope(**YARN)},
    "qwen2": {"rope_parameters": rope()},
    "mistral": {"rope_parameters": rope()},
    "phi": {"rope_parameters": rope(partial_rotary_factor=0.75)},
    "gpt_neox": {"rope_parameters": rope(partial_rotary_factor=0.5)},
    "gemma2": {"rope_parameters": rope()},
    "gemma3_text": {
        "rope_parameters": {"full_attention": rope(rope_type="linear", factor=8.0), "sliding_attention": rope(9.0)}
    },
    "mixtral": {"rope_parameters": rope()},
    "qwen3_moe": {"rope_parameters": rope(), "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {},
    "gpt2": {},
    "phi3": {"rope_parameters": rope(**LONGROPE), "original_max_position_embeddings": 32},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "lfm2": {"rope_parameters": rope()},
}
TOKENIZERS = {"llama": LlamaTokenizer, "qwen2": Qwen2Tokenizer, "gemma2": GemmaTokenizer, "gpt2": GPT2Tokenizer}


def tokenizer_for(family):
    """Some families get their own class of tokenizer, which each release builds in its own way."""
    tokenizer = tiny.tokenizer(adds_bos=family == "mistral")
    if family in TOKENIZERS:
        special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<pad>", "unk_token": "</s>"}
        vocabulary = {"vocab": tokenizer.get_vocab(), "merges": tiny.MERGES}
        tokenizer = TOKENIZERS[family](**vocabulary, **special, chat_template=tiny.CHATML)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<extra>", "<|im_start|>"]})
    return tokenizer


def test_the_same_tokens_and_logits(make):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "older", *PACKAGES]
    subprocess.run(install, check=True)
    expected = {}
    for family, settings in CASES.items():
        base = tiny.save(f"base-{family}", family, tokens=tokenizer_for(family), vocab_size=280, **settings)
        lora = {"target_modules": ["q_proj"]} if family == "qwen3" else None
        options = {"model.name_or_path": base, "model.lora": lora, "train.work_dir": family}
        (trainer := make("sft", [{"text": "theanis"}], options)).train()
        expected[f"{family}/output"] = (
            trainer.tokenizer,
            trainer.model.eval()(input_ids=torch.arange(5, 45)[None]).logits,
        )
    environment = os.environ | {"PYTHONPATH": str(Path("older").absolute()), "HF_HUB_OFFLINE": "1"}
    asked = json.dumps(dict.fromkeys(expected, TEXTS))
    done = subprocess.run([sys.executable, "-c", READER], input=asked, env=environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for folder, read in json.loads(Path("read.json").read_text()).items():
        tokenizer, logits = expected[folder]
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "the"}], tokenize=False)
        for reader in (tokenizer, AutoTokenizer.from_pretrained(folder)):
            assert read["ids"] == [*reader(TEXTS)["input_ids"], reader.encode(chat)], folder
            assert read["special"] == sorted(reader.all_special_ids), folder
        torch.testing.assert_close(torch.tensor(read["logits"]), logits, atol=1e-4, rtol=1e-4, msg=folder)
