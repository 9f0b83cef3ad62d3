"""Espalier's names for the settings of transformers, peft, TRL, ms-swift and LLaMA-Factory."""

_WARMUP_STEPS = "train.lr_scheduler.options.warmup.warmup_iters"
# For each of our keys, the peers' settings whose value means the same there.
_SAME_VALUE = {
    "model.name_or_path": "model_name_or_path",
    "model.revision": "model_revision",
    "model.trust_remote_code": "trust_remote_code",
    "model.lora.r": "lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.use_dora": "use_dora",
    "model.lora.use_rslora": "use_rslora",
    "ref_model.name_or_path": "ref_model",
    "teacher.name_or_path": "teacher_model teacher_model_name_or_path",
    "preprocessor.max_length": "cutoff_len max_length max_seq_length",
    "preprocessor.chat_template": "chat_template_path",
    "preprocessor.chat_template_kwargs": "chat_template_kwargs",
    "train.work_dir": "output_dir",
    "train.seed": "seed",
    "train.max_epochs": "num_train_epochs",
    "train.max_iters": "max_steps",
    "train.optimizer.lr": "learning_rate lr",
    "train.optimizer.eps": "adam_epsilon",
    "train.router_loss_coefficient": "moe_aux_loss_coef router_aux_loss_coef",
    "train.checkpoint.period.max_checkpoint_num": "save_total_limit",
    "train.compile": "torch_compile",
    "train.on_policy": "lmbda",
    "train.teacher_top_k": "gkd_logits_topk",
    "train.loss.beta": "beta pref_beta",
    "train.loss.label_smoothing": "dpo_label_smoothing label_smoothing",
    "train.loss.rpo_alpha": "pref_ftx rpo_alpha",
    "train.loss.desirable_weight": "desirable_weight kto_chosen_weight",
    "train.loss.undesirable_weight": "kto_rejected_weight undesirable_weight",
    "train.rollout.num_generations": "num_generations",
    "train.rollout.max_new_tokens": "max_completion_length",
    "evaluation.at_start": "eval_on_start",
}
# These have a counterpart whose value is given in another way.
_OTHER_VALUE = {
    "model.hub": "use_hf",
    "model.lora": "finetuning_type peft_config train_type tuner_type use_peft",
    "model.lora.target_modules": "lora_target lora_target_modules target_modules target_regex",
    "model.lora.modules_to_save": "additional_target lora_modules_to_save modules_to_save",
    "model.quantization": "load_in_4bit load_in_8bit quant_bits quantization_bit",
    "model.new_tokens": "add_special_tokens add_tokens new_special_tokens",
    "model.freeze": (
        "freeze_language_model freeze_llm freeze_parameters freeze_parameters_regex freeze_trainable_layers"
    ),
    "model.train_towers": "freeze_aligner freeze_multi_modal_projector freeze_vision_tower freeze_vit",
    "dataset.image_folder": "media_dir",
    "preprocessor.image": "image_max_pixels image_min_pixels max_pixels",
    "dataset.train": "dataset_name datasets train_dataset",
    "dataset.val": "eval_dataset val_dataset",
    "dataset.val_ratio": "split_dataset_ratio val_size",
    "dataset.max_rows": "max_samples",
    "preprocessor.chat_template": "template",
    "preprocessor.overflow": "truncation_mode truncation_strategy",
    "preprocessor.train_turns": "assistant_only_loss mask_history train_on_prompt",
    "preprocessor.system_prompt": "default_system",
    "train.type": "rlhf_type stage",
    "train.loss.type": "loss_type pref_loss",
    "train.rewards": "reward_funcs",
    "train.rewards[].weight": "reward_weights",
    "train.rollout.engine": "use_vllm vllm_mode vllm_server_base_url",
    "train.rollout.max_tool_turns": "max_tool_calling_iterations",
    "preprocessor.max_length": "max_prompt_length",
    "train.precision": "bf16 dtype fp16 pure_bf16 torch_dtype",
    "train.activation_checkpointing": "disable_gradient_checkpointing gradient_checkpointing",
    "train.dataloader.batch_size_per_gpu": "per_device_train_batch_size",
    "train.optimizer.type": "optim use_muon",
    "train.optimizer.betas": "adam_beta1 adam_beta2",
    "train.optimizer.weight_decay": "weight_decay",
    "train.optimizer.options.cumulative_iters": "gradient_accumulation_steps",
    "train.optimizer.options.grad_clip.max_norm": "max_grad_norm",
    "train.optimizer.options.groups": "aligner_lr loraplus_lr_ratio lorap_lr_ratio vit_lr",
    "train.lr_scheduler.type": "lr_scheduler_type",
    _WARMUP_STEPS: "warmup_ratio warmup_steps",
    "train.logging.interval": "logging_steps",
    "train.logging.report_to": "report_to use_swanlab",
    "train.checkpoint.period": "save_steps save_strategy",
    "train.checkpoint.best": "load_best_model_at_end metric_for_best_model",
    "evaluation.period": "eval_steps eval_strategy evaluation_strategy",
    "evaluation.dataloader.batch_size_per_gpu": "per_device_eval_batch_size",
    "parallel": "deepspeed fsdp",
    "plugins": "external_plugins",
}
_NOT_NEEDED = {
    "batches have no padding, and attention picks its own kernel": (
        "attn_impl attn_implementation flash_attn group_by_length neat_packing packing packing_strategy "
        "pad_to_multiple_of padding_free attention_backend batching_strategy use_packed_sequences"
    ),
    "only labelled tokens get logits, and kernels are chosen for the device": (
        "enable_liger_kernel experts_impl use_liger_kernel use_logits_to_keep use_unsloth use_v1_kernels "
        "apply_rope_fusion bias_activation_fusion cross_entropy_fusion_impl cross_entropy_loss_fusion "
        "gradient_accumulation_fusion kernel_config masked_softmax_fusion moe_grouped_gemm moe_permute_fusion"
    ),
    "rows are tokenized on all cores, and cached on disk": (
        "dataloader_num_workers dataloader_pin_memory dataset_num_proc lazy_tokenize load_from_cache_file "
        "overwrite_cache preprocessing_batch_size preprocessing_num_workers remove_unused_columns"
    ),
    "the reference's log-probabilities are always computed beforehand": "precompute_ref_log_probs",
    "activation checkpointing is on when memory needs it": (
        "recompute_granularity recompute_method recompute_modules recompute_num_layers"
    ),
    "the same command resumes a run": "finetune no_save_optim no_save_rng resume_from_checkpoint save_only_model",
    "a run exports safetensors, both merged and as an adapter": "merge_lora save_safetensors",
    "`espalier train --overwrite` starts afresh": "overwrite_output_dir",
    "`espalier report` draws the curves": "plot_loss",
    "`espalier export --push` uploads a model": "hub_model_id push_to_hub",
    "the command says what is done": "do_eval do_train",
    "the strategy sets this itself": (
        "ddp_find_unused_parameters ddp_timeout fsdp_transformer_layer_cls_to_wrap gradient_checkpointing_kwargs "
        "moe_shared_expert_overlap overlap_grad_reduce overlap_param_gather use_reentrant_gc"
    ),
}


def _by_setting(table: dict[str, str]) -> dict[str, str]:
    return {name: ours for ours, names in table.items() for name in names.split()}


# Our key for each setting whose value carries over unchanged.
SAME_VALUE = _by_setting(_SAME_VALUE)
# The reason for each setting that has no use here.
NOT_NEEDED = _by_setting(_NOT_NEEDED)
_OUR_KEYS = _by_setting(_OTHER_VALUE) | SAME_VALUE


def peer_hint(name: str, prefix: str = "") -> str | None:
    """Return a sentence on a peer's setting or flag `name`, found in our section `prefix`, or None if it is none."""
    name = name.lstrip("-").replace("-", "_")
    if name in NOT_NEEDED:
        return f"Remove it: {NOT_NEEDED[name]}."
    ours = _OUR_KEYS.get(name)
    # A component's own argument may have the same name, as `beta` of a loss that takes none.
    if ours is None or ours == prefix + name or prefix.startswith(("train.hooks", "train.rewards", "evaluation.metr")):
        return None
    return f"Here it is '{ours}'." + (" A value below 1 is a share of the run." if ours == _WARMUP_STEPS else "")
