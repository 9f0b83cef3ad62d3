"""Tiny random models of today's families, in the form in which their makers publish them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny

# The tokenizer has no such tokens. As in published models, they lie at the end of the embedding matrix.
IMAGE, VIDEO, AUDIO, START, END = range(tiny.VOCABULARY, tiny.VOCABULARY + 5)
_TEXT = {
    "vocab_size": END + 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
_DENSE = {**_TEXT, "intermediate_size": 48, "head_dim": 8}
_WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA_RULE = {
    **_HYBRID,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = {**_TEXT, **_DELTA_RULE, "head_dim": 32, "rope_parameters": {**_MROPE, "partial_rotary_factor": 0.25}}
_QWEN_VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}

TEXT_ONLY = {
    "gpt_oss": {**_DENSE, **_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_TEXT,
        "num_key_value_heads": 4,
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "qwen3_next": {**_DENSE, **_DELTA_RULE, **_QWEN_EXPERTS},
    "lfm2": {**_TEXT, "intermediate_size": 48, "layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {
        **_TEXT,
        **_HYBRID,
        "intermediate_size": 16,
        "shared_intermediate_size": 32,
        "num_local_experts": 4,
        "mamba_n_heads": 8,
        "mamba_d_head": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "attention_multiplier": 0.3,
        "logits_scaling": 2.0,
    },
    "nemotron_h": {
        **{key: value for key, value in _DENSE.items() if key != "num_hidden_layers"},
        "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
}
MULTIMODAL = {
    "gemma3": {
        "text_config": {**_DENSE, **_WINDOWS},
        "vision_config": {**_TOWER, "image_size": 16, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
    "qwen3_5": {"text_config": {**_QWEN3_5, "intermediate_size": 48}, "vision_config": _QWEN_VISION, **_QWEN_TOKENS},
    "qwen3_5_moe": {"text_config": {**_QWEN3_5, **_QWEN_EXPERTS}, "vision_config": _QWEN_VISION, **_QWEN_TOKENS},
    "qwen3_vl": {
        "text_config": {**_DENSE, "rope_parameters": _MROPE},
        "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": [0]},
        **_QWEN_TOKENS,
    },
    "mistral3": {
        "text_config": {**_DENSE, "model_type": "mistral"},
        "vision_config": {**_TOWER, "model_type": "pixtral", "image_size": 16, "head_dim": 8},
        "image_token_index": IMAGE,
    },
    # Its full-attention layers have larger heads, its last two layers use the keys of the two before, and each layer
    # has embeddings of its own.
    "gemma4": {
        "text_config": {
            **_DENSE,
            **_WINDOWS,
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "global_head_dim": 16,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": END + 1,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 30.0,
        },
        "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        "audio_config": {
            "hidden_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "subsampling_conv_channels": [8, 4],
            "output_proj_dims": 16,
        },
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "audio_token_id": AUDIO,
        "boi_token_id": START,
        "eoi_token_id": END,
    },
}
FAMILIES = TEXT_ONLY | MULTIMODAL
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_PURE = {key: _TEXT[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")} | {"state_size": 8}
OTHER_RECURRENT = {
    "olmo_hybrid": {**_TEXT, **_DELTA_RULE, "intermediate_size": 48},
    "falcon_h1": {**_TEXT, **_MAMBA2, "intermediate_size": 48, "mamba_d_ssm": 64},
    "kimi_linear": {
        **{key: value for key, value in TEXT_ONLY["deepseek_v3"].items() if key.endswith(("_dim", "_size", "_heads"))},
        **_TEXT,
        **_HYBRID,
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "mlp_layer_types": ["dense"] * 4,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
    },
    "mamba2": {**_PURE, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 16},
    "mamba": _PURE,
}
RECURRENT = ["qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "qwen3_5", "qwen3_5_moe"]


def auto_class(family):
    return AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM


def model(family, seed=0, **text_settings):
    given = (FAMILIES | OTHER_RECURRENT)[family]
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in given.items()}
    settings.get("text_config", settings).update(text_settings)
    torch.manual_seed(seed)
    built = auto_class(family).from_config(AutoConfig.for_model(family, **settings), attn_implementation="eager")
    # Fresh weights are too tame to show a mistake: attention is uniform, and biases are zero.
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
            if name.endswith("A_log"):  # A state that decays at once would hide a wrong one.
                parameter.uniform_(-4, -1)
    return built.eval()


@torch.no_grad()
def with_varied_answers(built):
    """Flip half of the final norm. With tied embeddings, a random model would only repeat its last token."""
    decoder = built.get_decoder()
    (norm,) = (getattr(decoder, name) for name in ("norm", "norm_f", "embedding_norm") if hasattr(decoder, name))
    norm.weight[::2] -= 2
    return built


def save(folder, family, seed=0, **text_settings):
    model(family, seed, **text_settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder, family):
    """The saved model in plain transformers."""
    return auto_class(family).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
