"""The tiny random models and the rows that the training checks use."""

import random
from pathlib import Path
from typing import Any

import torch

from framework.config import Export
from framework.models.saving.weights import save_model

_SPECIAL_TOKENS = ["<pad>", "</s>", "<system>", "<user>", "<assistant>"]
_VOCABULARY_SIZE = 256
_NUMBERS = [str(token) for token in range(len(_SPECIAL_TOKENS), _VOCABULARY_SIZE)]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
_DECODER = {
    "vocab_size": _VOCABULARY_SIZE,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_HYBRID = {**_DECODER, "layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {**_DECODER, "model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 64}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {**_DECODER, "model_type": "qwen3"},
    "experts": {**_EXPERTS, "num_experts_per_tok": 2},
    # In half precision a router would pick other experts for some tokens than the reference, so here it picks all.
    "all experts": {**_EXPERTS, "num_experts_per_tok": 4},
    "indexer": {
        **_DECODER,
        "model_type": "deepseek_v32",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "index_n_heads": 4,
        "index_topk": 16,
    },
    "chunks": {
        **_DECODER,
        "model_type": "llama4_text",
        "intermediate_size_mlp": 128,
        "moe_layers": [],
        "attention_chunk_size": 16,
    },
    "gated delta rule": {
        **_HYBRID,
        "model_type": "qwen3_5_text",
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "Kimi delta attention": {
        **_HYBRID,
        "model_type": "kimi_linear",
        "num_key_value_heads": 4,
        "mlp_layer_types": ["dense", "dense"],
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 64,
        "linear_head_dim": 32,
        "linear_num_heads": 2,
    },
    "Mamba-2": {
        **_HYBRID,
        "model_type": "granitemoehybrid",
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "attention_multiplier": 0.125,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
    },
}


def write_model(name: str, folder: Path) -> None:
    """Save one of `MODELS` in bf16, as models are published, with a tokenizer whose words are decimal numbers."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer(
        models.WordLevel({word: token for token, word in enumerate(_SPECIAL_TOKENS + _NUMBERS)}, "<pad>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_CHAT_TEMPLATE, eos_token="</s>", pad_token="<pad>"
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name]))
    for parameter in model.parameters():  # Fresh weights would hide mistakes: attention is uniform, and biases are 0.
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    save_model(model, tokenizer, folder, Export(dtype="bf16"))


def sample_rows(objective: str, count: int = 6) -> list[dict[str, Any]]:
    """Return rows of unequal lengths. Dialogues share their system prompt, so that every tree branches."""
    generator = random.Random(0)

    def text() -> str:
        return " ".join(generator.choices(_NUMBERS, k=generator.randint(5, 25)))

    def turn(role: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text()}]

    if objective == "embedding":
        return [{"query": text(), "positive": text(), "negatives": [text()]} for _ in range(count)]
    system = turn("system")
    answer_fields = ["chosen", "rejected"] if objective == "dpo" else ["completion"]
    rows: list[dict[str, Any]] = []
    for index in range(count):
        row = {"prompt": system + turn("user"), **{name: turn("assistant") for name in answer_fields}}
        rows.append({**row, "label": index % 3 != 1} if objective == "kto" else row)
    return rows
