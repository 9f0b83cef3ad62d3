"""The values that replace those of a default config, by key and by model type."""

from typing import Any

VOCABULARY = 320
FIRST_UNUSED_TOKEN = 264
BUDGET = 32
"""The size of windows, chunks and top-k. It exceeds the start-up check's whole tree, and every row exceeds it."""
POSITIONS = 96
"""Every row is shorter than this, and their tree is longer."""

_BUDGET_KEYS = """sliding_window sliding_window_size attention_chunk_size attention_window_size window_size
    local_attention keep_window_size index_topk indexer_budget floor_scale log_scaling_n_floor rel_extent
    original_max_position_embeddings local_attention_window_len"""
_KEYS_BY_VALUE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size output_vocab_size decoder_vocab_size",
    POSITIONS: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    # Widths of the model, and of its feed-forward layers
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size out_hidden_size text_hidden_size encoder_hidden_size projection_dim
        ple_embed_dim output_dim cross_attention_hidden_size output_proj_dims
        codebook_dim adapter_in_dim adapter_out_dim adapter_input_size hidden_size_global hidden_sizes
        image_token_embed_dim ngram_vocab_size_base encoder_hash_byte_group_vocab""",
    32: """intermediate_size ffn_dim d_ff dff dim_ff d_inner n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size mlp_dim
        feed_forward_size moe_hidden_size projector_hidden_size projection_intermediate_size base_channels
        latent_channels output_channels downsample_channels""",
    # Head sizes, experts' widths and ranks
    16: """head_dim d_head d_kv dim_head kv_channels swa_head_dim v_head_dim global_head_dim qk_head_dim index_head_dim
        indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim attention_head_size
        moe_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size share_expert_dim
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size router_hidden_size
        kv_lora_rank q_lora_rank o_lora_rank hc_lowrank adapter_rank laurel_rank hidden_size_per_layer_input
        chunk_size mamba_chunk_size block_size block_multiple_of mamba_d_head mamba_head_dim mamba_headdim
        num_position_embeddings position_embedding_size query_pre_attn_scalar codebook_size num_embeddings""",
    8: """qk_nope_head_dim qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state mamba_n_heads
        mamba_num_heads mamba_dt_rank time_step_rank index_block_size index_num_local_tokens""",
    # Counts of heads, experts and layers. Indexers keep their heads, since with few of them scores tie at zero.
    4: """num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads num_sliding_attention_heads
        linear_num_heads linear_num_value_heads num_experts num_local_experts n_routed_experts moe_num_experts
        zero_expert_num index_topk_blocks index_compression index_kpool split_ngram_parts""",
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_k
        num_experts_per_token moe_topk top_k_experts n_groups o_groups n_shared_experts hc_sinkhorn_iters
        encoder_layers decoder_layers num_encoder_layers num_decoder_layers num_blocks conf_num_hidden_layers""",
    1: "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers max_window_layers",
}
LIMITS = {key: value for value, keys in _KEYS_BY_VALUE.items() for key in keys.split()}
"""A whole number under one of these keys is lowered to this value."""
LIMITS |= dict.fromkeys(_BUDGET_KEYS.split(), BUDGET)
REQUIRED = {"head_dim", "moe_intermediate_size", "n_routed_experts", "num_experts_per_tok", "num_key_value_heads"}
"""Some default configs leave these out, though their models need them."""

DEPTH_KEYS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "layers"
LAYER_INDEX_KEYS = {
    *("attn_layer_indices", "cross_attention_layers", "deepstack_visual_indexes", "full_attn_idxs", "hybrid_layer_ids"),
    *("fullatt_block_indexes", "global_attn_indexes", "index_layers", "local_layer_ids", "mlp_only_layers"),
    *("moe_layers", "rope_scaling_layers"),
}
"""These list the numbers of the layers that are of some kind."""

_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA4 = {**_SHARED_KEYS, "global_head_dim": 32}
_QWEN4 = {
    "indexer_budget": BUDGET,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 16,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 16,
    "ple_layer_ids": [1],
    "eos_token_id": 2,
}
_OMNI = {"vision_start_token_id": VOCABULARY - 1}
_MOLMO = {"vision_feature_layer": [1, 0]}
_ZAMBA = {
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "hybrid"] * 2,
    "attention_hidden_size": 128,
    "attention_head_dim": 32,
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}

OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": VOCABULARY - 32, "audio_token_offset": VOCABULARY - 16},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "n_group": 1, "topk_group": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": BUDGET},
        "index_topk": BUDGET // 4,
    },
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "global_head_dim": 32},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
        **dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 2),
    },
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16},
    "gemma3n_text": {**_SHARED_KEYS, "intermediate_size": 32, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"downsample_rate": "1/7", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1] * 4},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_layers_per_stack": 1},
    "jamba": {**_PERIODS, "expert_layer_period": 2, "expert_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_pool_size": 2 * BUDGET,
        "index_num_heads": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "mlp_only_layers": [0],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"], "index_n_heads": 2},
    "molmo2_adapter": _MOLMO,
    "molmo3_adapter": _MOLMO,
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen4_exp_text": _QWEN4,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "modernbert-decoder": {"local_attention": 2 * BUDGET},  # Its window is half of this.
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": BUDGET},
    "step3p5": {"sliding_window": BUDGET},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "hybrid_layer_ids": [1, 3], "kv_channels": 16},
}
"""What the general rules get wrong, or what a default config leaves out, by the type of the config or sub-config."""
