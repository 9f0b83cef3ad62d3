"""Accounts for the settings that no converter has taken: each changes no result, or else is left unconverted."""

import re

from framework.config.peer_keys import NOT_NEEDED
from framework.convert.job import Job


def _any_of(*groups: str) -> re.Pattern[str]:
    return re.compile("|".join(pattern for group in groups for pattern in group.split()))


# Whatever their value, these have no bearing on the trained weights.
_WITHOUT_EFFECT = _any_of(
    # What is logged, and where.
    r"log_\w+ logging_\w+ \w*swanlab_\w+ wandb_\w+ trackio_\w+ run_name project debug disable_tqdm acc_strategy",
    r"include_\w+ skip_memory_metrics compute_accuracy enable_channel_loss print_param_status \w*profil\w+",
    r"num_completions_to_print",
    # How files are found, cached, saved and uploaded.
    r"\w*hub_token hub_\w+ save_on_each_node safe_serialization max_shard_size add_version cache_dir download_mode",
    r"create_checkpoint_symlink enable_jit_checkpoint check_model offload_folder export_\w+ ignore_args_error",
    r"data_shared_file_system model_type teacher_model_type ref_model_type media_dir strict",
    # Which devices do the work, and how they save memory.
    r"use_cpu local_rank ddp_\w+ ray_\w+ master_\w+ device_map max_memory low_cpu_mem_usage ds3_gather_for_generation",
    r"dataloader_(persistent_workers|prefetch_factor|multiprocessing_context) packing_num_proc torch_empty_cache_steps",
    r"activation_offloading offload_\w+ sleep_level move_model_batches enable_flattened_weight_sync teacher_deepspeed",
    r"enable_npu_model_patch use_cache use_kv_cache use_unsloth_gc vit_gradient_checkpointing full_determinism tf32",
    r"fsdp_config zero_hpz_partition_size padding_side precompute_ref_batch_size",
    r"vllm_(gpu_memory_utilization|\w+_parallel_size|max_model_len\w*|enable_\w+|disable_\w+|\w*group_port)",
    r"vllm_(max_lora_rank|model_impl|server_timeout|mm_processor_cache_gb)",
    r"use_ray optimizer_(cpu_offload|offload_fraction) use_distributed_optimizer expert_tensor_parallel_size",
    r"moe_token_dispatcher_type decoder_\w+_pipeline_num_layers bnb_4bit_(compute_dtype|quant_storage) label_names",
    # They are for media. Where the rows have any, their converter has dealt with those that matter.
    r"image_\w+ video_\w+ audio_\w+ max_pixels",
    # How validation is batched, and the order of rows, which is drawn at random here as well.
    r"per_device_eval_batch_size eval_(accumulation_steps|do_concat_batches|use_gather_object) batch_eval_metrics",
    r"prediction_loss_only \w+16_full_eval val_dataset_shuffle data_seed",
)
# A default that is false, zero or empty leaves its feature off. These other defaults change nothing either.
_IDLE_BY_DEFAULT = _any_of(
    # They are options of a method, and the setting that would turn it on is accounted for itself.
    r"(galore|apollo|badam|lisa|lora_ga|fourier|boft|vera|adalora|llamapro|reft|oft|pissa|asft|eaft|fp8)_\w+",
    r"(ppo|vespo|fipo|rlsd|sdar|real|cosine|repetition|entropy_coef|sapo_temperature|tau|freeze_trainable)_\w+",
    r"adapter_(act|length) entropy_target ref_model_(mixup_alpha|sync_steps) loraplus_lr_embedding max_resample_times",
    r"num_ppo_epochs kl_coef cliprange\w* vf_coef gamma lam num_mini_batches local_rollout_forward_batch_size",
    r"num_sample_generations reward_model_type teacher_(kl_coef|tag_key) completion_length_limit_scope",
    r"(shuffle_)?buffer_size stopping_strategy length_column_name init_special_tokens packing_length",
    r"bnb_4bit_\w+ quantization_(method|type) double_quantization lora_task_type freeze_(vit|aligner)",
    # They are options of losses and ways of sampling that the job does not use.
    r"pref_(beta|loss) kto_\w+_weight \w*desirable_weight simpo_gamma cpo_alpha discopop_tau f_alpha_divergence_coef",
    r"f_divergence_type epsilon importance_sampling_level num_generations lmbda advantage_estimator",
    r"vllm_\w+ rollout_importance_sampling_threshold max_completion_length dataset_text_field",
    # They are for inference.
    r"do_sample temperature top_[kp] num_beams max_(length|new_tokens) length_penalty skip_special_tokens",
    r"infer_(backend|dtype) sglang_\w+",
    # They ask for what is always done here.
    r"average_tokens_across_devices dataloader_in_order ignore_pad_token_for_loss use_fast_tokenizer mix_strategy",
    r"tuner_backend template_backend init_weights lora_bias top_entropy_quantile multi_objective_aggregation",
    r"num_iterations add_non_thinking_prefix enable_thinking model_revision loss_type adam_\w+",
)


_WAYS_ON = {
    **dict.fromkeys(("early_stop_interval", "early_stopping_steps"), "add an EarlyStopHook to train.hooks"),
    "eos_token": "here the chat template decides which token ends an answer. `espalier preview` shows it",
    "num_processes": "give it to convert as --processes",
    "predict_with_generate": "name metrics on generated answers, such as text-gen-metric, in evaluation.metrics",
}


def leave_the_rest(job: Job) -> None:
    """Put each setting that is not taken, given or not, among those that are not needed or are unconverted."""
    given = {name: value for name, value in job.given.items() if value is not None}
    for name, value in (job.defaults | given).items():
        if name in job.taken or value is None:
            continue
        is_default = name in job.defaults and value == job.defaults[name]
        is_idle = is_default and (not value or _IDLE_BY_DEFAULT.fullmatch(name))
        if not (is_idle or name in NOT_NEEDED or _WITHOUT_EFFECT.fullmatch(name)):
            job.leave(name, _WAYS_ON.get(name, "nothing here is known to do the same"))
        elif name in given:
            job.not_needed.append(name)
