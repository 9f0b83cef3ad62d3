"""Tiny random models, and a tokenizer small enough to reason about."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
# Bytes, and a few merges. "Ċ" is a newline and "Ġ" a space.
MERGES = [("Ċ", "Ċ"), ("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r"), ("a", "n"), ("i", "s"), ("s", "t")]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)


def tokenizer(template=CHATML, adds_bos=False, eos="<|im_end|>", pad="<pad>", merges=MERGES):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=eos, pad_token=pad, chat_template=template
    )


_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
_MIXED_WINDOWS = {"head_dim": 8, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

# Each family, with the settings that make it differ from Llama within a few tokens.
FAMILIES = {
    "llama": _DECODER,
    "qwen3": {**_DECODER, "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True, **_NO_DROPOUT},
    "mistral": {**_DECODER, "sliding_window": 7},
    "gemma": {**_DECODER, "head_dim": 8},
    "gemma2": {**_DECODER, **_MIXED_WINDOWS, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_DECODER, **_MIXED_WINDOWS},
    "cohere": {**_DECODER, "logit_scale": 0.6},
    "granite": {**_DECODER, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "phi": _DECODER,  # Its head has a bias.
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {**_DECODER, **_MIXED_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},  # Attention sinks.
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {**_DECODER, **_LINEAR_ATTENTION},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # Attention code of its own, with ALiBi.
}
WITHOUT_TREE = {"bloom"}


def model(family="llama", seed=0, nudge=0.0, **settings):
    """With a `nudge`, the same model a little changed, as training would leave it."""
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **(FAMILIES.get(family, _DECODER) | tokens | settings))
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # Fresh weights are too tame to show a mistake: attention is uniform, and biases are zero.
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
        for parameter in built.parameters():
            parameter.add_(nudge * torch.randn_like(parameter))
    return built.eval()


def save(folder, family="llama", seed=0, tokens=None, **settings):
    model(family, seed, **settings).save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return str(folder)
