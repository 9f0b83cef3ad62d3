"""What the general rules for a tiny model with a processor get wrong, by model type."""

from typing import Any

IMAGE_VOCABULARY = 448
IMAGE_POSITIONS = 4096

RELATIVES = {
    "cosmos3_omni": "qwen3_vl",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "qwen3_vl_moe": "qwen3_vl",
}
"""These types have no processor or no image processor of their own, and their repositories name another type's."""

_TOWER = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_CLIP = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_PINPOINTS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_GEMMA4 = {"vision_config": {"model_type": "gemma4_vision", **_TOWER, "head_dim": 16, "num_key_value_heads": 4}}
_MINICPM = {"insert_layer_id": 0, "vision_config.insert_layer_id": 0}
_TILES = {"size": {"longest_edge": 256}}

CONFIGS: dict[str, dict[str, Any]] = {
    "aya_vision": {"alignment_intermediate_size": 64},
    "cohere2_vision": {"alignment_intermediate_size": 64},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": _GEMMA4,
    "granite4_vision": {"image_grid_pinpoints": [[64, 128], [128, 64], [128, 128]], "downsample_rate": "1/2"},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64}},
    "kimi_k25": {"projection_hidden_size": 64},
    "llama4": {
        "vision_config.intermediate_size": 256,
        **{f"vision_config.{key}": 64 for key in ("projector_input_dim", "projector_output_dim", "vision_output_dim")},
    },
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mllama": {
        "vision_config.intermediate_layers_indices": [0],
        "vision_config.num_global_layers": 1,
        "vision_config.vision_output_dim": 128,
    },
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "qwen4_exp": {"text_config.number_of_conv_states": 3},
    "llava_next": _PINPOINTS,
    "llava_next_video": _PINPOINTS,
    "llava_onevision": _PINPOINTS,
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
"""Settings of the model's config, with a dot after the name of a sub-config."""

SCALERS: dict[str, dict[str, Any]] = {
    "cohere2_vision": {"patch_size": 2},
    "gemma4": {"max_soft_tokens": 70},
    "gemma4_unified": {"max_soft_tokens": 70},
    "idefics3": _TILES,
    "llava_onevision1_5": {"temporal_patch_size": 1},
    "minicpmv4_6": {"scale_resolution": 128},
    "mistral3": {"size": {"longest_edge": 112}},
    "smolvlm": _TILES,
}
"""Settings of the image processor."""

PROCESSORS: dict[str, dict[str, Any]] = {
    "aya_vision": {"img_size": 56, "downsample_factor": 2},
    "gemma4": {"image_seq_length": 70},
    "gemma4_unified": {"image_seq_length": 70},
    "granite4_vision": {**_CLIP, "downsample_rate": "1/2"},
    "llava": _CLIP,
    "llava_next": _CLIP,
    "llava_next_video": _CLIP,
    "llava_onevision": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    "mistral3": {"spatial_merge_size": 2},
    "mistral_large4": {"spatial_merge_size": 2},
    "vipllava": _CLIP,
}
"""Settings of the processor itself."""

MARKS = {"HunYuanVLProcessor": "<|image_start_token|>{}<|image_end_token|>"}
"""What a template writes around the image's token, for the processors that insist on it."""
