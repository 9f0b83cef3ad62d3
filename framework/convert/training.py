"""Converts the settings that all three peers take from transformers: batches, optimizer, schedule and periods."""

import math
import re
from typing import Any, get_args

from framework.config.schema import Tracker
from framework.convert.job import SWIFT, Job
from framework.convert.launch import find_beside
from framework.core.files import read_json_file

# transformers decays no bias and no norm.
_NO_DECAY = {"pattern": r"bias|norm|Norm|(^|\.)ln_", "weight_decay": 0.0}
_OPTIMIZERS = {"sgd": "SGD", "adafactor": "Adafactor", "adagrad": "Adagrad", "rmsprop": "RMSprop", "muon": "Muon"}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_SWIFT_ROWS_A_STEP = 16
_MEGATRON_SIZES = "tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"


def convert_training(job: Job) -> None:
    """Set the run's length, batches, optimizer, schedule, precision, periods and strategy."""
    job.put("train.work_dir", job.take("output_dir"))
    steps = job.number("max_steps") or 0
    epochs = job.number("num_train_epochs", "max_epochs")
    if steps > 0:
        job.put("train.max_iters", steps)
    else:
        job.put("train.max_epochs", epochs)
    _convert_batch_size(job)
    _convert_optimizer(job)
    _convert_schedule(job)
    _convert_precision(job)
    _convert_periods(job)
    _convert_strategy(job)


def _convert_batch_size(job: Job) -> None:
    """The peers count for each process. Where their number is unknown, so does the config."""
    each = job.number("per_device_train_batch_size") or 1
    accumulation = job.number("gradient_accumulation_steps")
    job.take("per_device_eval_batch_size")  # It changes no metric.
    splits = math.prod(job.number(name) or 1 for name in (*_MEGATRON_SIZES, "sequence_parallel_size"))
    replicas = job.processes and max(1, job.processes // splits)
    if accumulation is None and job.peer == SWIFT:
        accumulation = 1 if job.kind == "grpo" else math.ceil(_SWIFT_ROWS_A_STEP / each / (replicas or 1))
    rows = job.number("global_batch_size") or (replicas and each * accumulation * replicas)
    if job.kind in ("grpo", "rloo"):
        if not rows:
            job.notes.append("The number of prompts in a step is that of one process. Multiply it by their number.")
        rows = max(1, (rows or each * accumulation) // (job.number("num_generations") or 8))
    if rows:
        job.put("train.dataloader.global_batch_size", rows)
    else:
        job.notes.append(
            "The file does not say how many processes ran. The batch size counts for each, so start as many."
        )
        job.put("train.dataloader.batch_size_per_gpu", each)
        job.put("train.optimizer.options.cumulative_iters", accumulation if accumulation > 1 else None)
    if (
        job.take("disable_shuffling")
        or job.take("train_dataloader_shuffle") is False
        or job.take("train_sampling_strategy") == "sequential"
    ):
        job.put("train.dataloader.shuffle", False)


def _convert_optimizer(job: Job) -> None:
    given = str("muon" if job.take("use_muon") else job.take("optim", "optimizer") or "adamw")
    kind = _OPTIMIZERS.get(given, "AdamW8bit" if "adamw" in given and "8bit" in given else "AdamW")
    if "adamw" not in given and given not in _OPTIMIZERS:
        job.leave("optim" if "optim" in job.given else "optimizer", "AdamW takes its place")
    rate = job.number("learning_rate")
    decay = job.number("weight_decay") or 0.0
    job.put("train.optimizer", {"type": kind, "lr": rate, "weight_decay": decay})
    if kind.startswith("AdamW"):
        betas = [job.number("adam_beta1"), job.number("adam_beta2")]
        if betas != [None, None]:
            job.put("train.optimizer.betas", [0.9 if betas[0] is None else betas[0], betas[1] or 0.999])
    elif kind == "Muon":  # The peers' Muon is Moonshot's, which takes AdamW's learning rate.
        job.put("train.optimizer.adjust_lr_fn", "match_rms_adamw")
    groups: list[dict[str, Any]] = []
    has_adapter = job.config.safe_get("model.lora") is not None or bool(job.items("adapter_name_or_path", "adapters"))
    if has_adapter and (ratio := job.number("loraplus_lr_ratio", "lorap_lr_ratio")):
        groups.append({"pattern": "lora_B", "lr": rate * ratio})
    if decay and not has_adapter and not job.items("freeze_trainable_modules")[1:]:
        groups.append(_NO_DECAY)
    job.put("train.optimizer.options.groups", groups or None)
    norm = job.number("max_grad_norm")
    if norm is not None:
        job.config.merge_from_dict({"train.optimizer.options.grad_clip": {"max_norm": norm} if norm > 0 else None})


def _convert_schedule(job: Job) -> None:
    given = job.take("lr_scheduler_type")
    if given not in _SCHEDULES:
        job.leave("lr_scheduler_type", "linear takes its place")
    job.put("train.lr_scheduler.type", _SCHEDULES.get(given, "linear"))
    options = job.take("lr_scheduler_kwargs") if given == "cosine_with_min_lr" else None
    options = options if isinstance(options, dict) else {}
    if given != "constant" and (least := job.number("min_lr") or options.get("min_lr")):
        options["min_lr_rate"] = least / job.config.train.optimizer.lr
    job.put("train.lr_scheduler.min_lr_ratio", options.get("min_lr_rate"))
    steps = job.number("warmup_steps")
    share = job.number("warmup_ratio")
    if share == 1 and not steps:
        share = 1 - 1e-9
    # transformers warms up from 0, and not at all under `constant`.
    warms_up = (steps or share) and given != "constant"
    warmup = {"warmup_iters": steps or share, "warmup_ratio": 0.0} if warms_up else None
    job.config.merge_from_dict({"train.lr_scheduler.options.warmup": warmup})


def _convert_precision(job: Job) -> None:
    dtype = job.take("torch_dtype", "dtype")
    is_bf16 = any([job.take("bf16"), job.take("pure_bf16")])
    is_fp16 = job.take("fp16")
    if is_bf16 or is_fp16 or dtype in ("bfloat16", "float16"):
        job.put("train.precision", "fp16" if is_fp16 or (dtype == "float16" and not is_bf16) else "bf16")
    elif job.given.get("bf16") is False or (dtype == "float32" and job.peer == SWIFT):
        job.put("train.precision", "fp32")
    # It changes no result, and by default is on exactly when memory needs it.
    if job.take("gradient_checkpointing") is False or job.take("disable_gradient_checkpointing"):
        job.put("train.activation_checkpointing", False)


def _convert_periods(job: Job) -> None:
    logging = job.number("logging_steps")
    if logging and logging < 1:
        job.leave("logging_steps", "set train.logging.interval to a number of steps")
    else:
        job.put("train.logging.interval", logging or None)
    trackers = job.items("report_to") + (["swanlab"] if job.take("use_swanlab") else [])
    job.put("train.logging.report_to", [name for name in get_args(Tracker) if name in trackers] or None)
    if set(map(str, trackers)) - {*get_args(Tracker), "tensorboard", "none"}:
        job.leave("report_to", f"there are only TensorBoard, {', '.join(get_args(Tracker))}")
    saving = _period(job, "save_steps", job.take("save_strategy"), job.number("save_steps"))
    limit = max(job.number("save_total_limit") or 0, 0) or None
    job.config.merge_from_dict({"train.checkpoint.period": {**saving, "max_checkpoint_num": limit}})
    strategy = job.take("eval_strategy", "evaluation_strategy")
    steps = job.number("eval_steps")
    if not (job.config.safe_get("dataset.val") or job.config.safe_get("dataset.val_ratio")):
        return
    if job.peer == SWIFT and not (strategy or steps):
        job.put("evaluation.period", saving or None)
    else:
        job.put("evaluation.period", _period(job, "eval_steps", strategy or "steps", steps or logging) or None)
    if job.take("load_best_model_at_end") and job.given.get("metric_for_best_model") in (None, "loss", "eval_loss"):
        job.take("metric_for_best_model", "greater_is_better")
        job.put("train.checkpoint.best.metric_key", "loss")


def _period(job: Job, name: str, strategy: str | None, steps: float | None) -> dict[str, Any]:
    if strategy != "steps" or not steps:
        return {}
    if steps < 1:
        job.defaults[name] = steps
        job.leave(name, "once an epoch takes its place")
        return {}
    return {"by_epoch": False, "interval": steps, "optional": True}  # The peers let a run end before it.


def _convert_strategy(job: Job) -> None:
    sizes = {name: job.number(name) or 1 for name in _MEGATRON_SIZES}
    sizes["context_parallel_size"] *= job.number("sequence_parallel_size") or 1
    deepspeed = job.take("deepspeed")
    fsdp = job.take("fsdp")
    is_sequence_parallel = bool(job.take("sequence_parallel")) and sizes["tensor_model_parallel_size"] > 1
    optimizer = job.config.train.optimizer.type
    is_split = any(size > 1 for size in sizes.values())
    if optimizer in ("Adafactor", "Muon") and (is_split or deepspeed or fsdp):
        job.notes.append(f"{optimizer} needs whole matrices here, so the model is not sharded, and must fit a device.")
    elif (optimizer == "AdamW8bit" or job.config.safe_get("model.quantization")) and (is_split or deepspeed):
        job.put("parallel.type", "FullyShardedDataParallel")
        job.notes.append("FSDP shards the model, since DeepSpeed and Megatron take nothing that is quantized here.")
    elif is_split:
        job.put("megatron", {name: size for name, size in sizes.items() if size > 1})
        job.put("megatron.sequence_parallel", is_sequence_parallel or None)
        if deepspeed or fsdp:
            job.leave("deepspeed" if deepspeed else "fsdp", "it cannot be combined with the megatron section")
    elif deepspeed:
        _convert_deepspeed(job, deepspeed)
    elif fsdp:
        job.put("parallel.type", "FullyShardedDataParallel")
    if job.processes and job.processes > 1:
        job.notes.append(f"The job had {job.processes} processes. Start that many with torchrun, or any other number.")


def _convert_deepspeed(job: Job, given: object) -> None:
    path = find_beside(job.path, given) if isinstance(given, str) else None
    content = read_json_file(path) if path and path.is_file() else given
    if isinstance(content, dict):
        zero = content.get("zero_optimization", {})
        stage = zero.get("stage", 0)
        offloads = [key for key in zero if key.startswith("offload") and zero[key].get("device", "none") != "none"]
    elif named := re.search(r"(?:zero|_z)([0-3])(_offload)?", str(given)):
        stage = int(named[1])
        offloads = ["offload_optimizer", "offload_param"][: stage - 1] if named[2] else []
    else:
        return job.leave("deepspeed", "there is no such file")
    if stage:  # Stage 0 is DDP, which is the default.
        job.put("parallel", {"type": "DeepSpeed", "stage": stage})
        job.put("parallel.config.zero_optimization", {key: {"device": "cpu"} for key in offloads} or None)
