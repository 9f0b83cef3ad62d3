"""Converts the settings that all three peers take from transformers: optimizer, precision, periods and strategy."""

import re
from typing import Any, get_args

from framework.config.peer_keys import SAME_VALUE
from framework.config.schema import Tracker
from framework.convert.batches import MEGATRON_SIZES
from framework.convert.job import LLAMA_FACTORY, SWIFT, Job
from framework.convert.launch import find_beside
from framework.core.files import read_json_file

# transformers decays no bias and no norm.
_NO_DECAY = {"pattern": r"bias|norm|Norm|(^|\.)ln_", "weight_decay": 0.0}
_OPTIMIZERS = {"sgd": "SGD", "adafactor": "Adafactor", "adagrad": "Adagrad", "rmsprop": "RMSprop", "muon": "Muon"}


def convert_training(job: Job) -> None:
    """Set the run's folder, seed, optimizer, precision, periods and strategy."""
    job.carry("output_dir")
    job.carry("seed")
    for name in ("torch_compile", "eval_on_start"):
        job.put(SAME_VALUE[name], job.take(name) or None)
    _convert_optimizer(job)
    _convert_precision(job)
    _convert_periods(job)
    _convert_strategy(job)


def _convert_optimizer(job: Job) -> None:
    given = str("muon" if job.take("use_muon") else job.take("optimizer", "optim") or "adamw")
    job.take("optim")
    given = "adamw" if given in ("adam", "lorap", "default") else given
    kind = _OPTIMIZERS.get(given, "AdamW8bit" if "adamw" in given and "8bit" in given else "AdamW")
    if "adamw" not in given and given not in _OPTIMIZERS:
        job.leave("optimizer" if "optimizer" in job.given else "optim", "AdamW takes its place")
    elif kind in ("Adafactor", "Muon"):
        setting = next(name for name in ("use_muon", "optimizer", "optim") if job.given.get(name))
        job.leave(setting, f"torch's {kind} takes its place, which is another implementation with other defaults")
    rate = job.number("learning_rate")
    decay = job.number("weight_decay") or 0.0
    job.put("train.optimizer", {"type": kind, "lr": rate, "weight_decay": decay})
    if kind.startswith("AdamW"):
        job.put("train.optimizer.betas", [job.number("adam_beta1"), job.number("adam_beta2")])
        job.put("train.optimizer.eps", job.number("adam_epsilon"))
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


def _convert_precision(job: Job) -> None:
    dtype = job.take("torch_dtype", "dtype")
    is_bf16 = any([job.take("bf16"), job.take("pure_bf16")])
    is_fp16 = job.take("fp16")
    if is_bf16 or is_fp16 or dtype in ("bfloat16", "float16"):
        job.put("train.precision", "fp16" if is_fp16 or (dtype == "float16" and not is_bf16) else "bf16")
    elif job.given.get("bf16") is False or dtype == "float32" or _computes_in_fp32(job):
        job.put("train.precision", "fp32")
    # It changes no result, and by default is on exactly when memory needs it.
    if any(
        [
            job.take("gradient_checkpointing") is False and job.peer != LLAMA_FACTORY,
            job.take("disable_gradient_checkpointing"),
        ]
    ):
        job.put("train.activation_checkpointing", False)


def _computes_in_fp32(job: Job) -> bool:
    """Without a flag, LLaMA-Factory casts what it trains to fp32, and leaves an adapter's base as it is stored."""
    if job.peer != LLAMA_FACTORY:
        return False
    stored = job.model_config.get("dtype") or job.model_config.get("torch_dtype")
    return job.config.safe_get("model.lora") is None or stored == "float32"


def _convert_periods(job: Job) -> None:
    logging = job.number("logging_steps")
    if logging and logging < 1:
        job.notes.append("logging_steps is a share of the run. Set train.logging.interval to a number of steps.")
    else:
        job.put("train.logging.interval", logging or None)
    trackers = job.items("report_to") + (["swanlab"] if job.take("use_swanlab") else [])
    job.put("train.logging.report_to", [name for name in get_args(Tracker) if name in trackers] or None)
    if set(map(str, trackers)) - {*get_args(Tracker), "tensorboard", "none"}:
        job.notes.append(f"Of the trackers in report_to, there are only TensorBoard, {', '.join(get_args(Tracker))}.")
    saving = _period(job, "save_steps", job.take("save_strategy"), job.number("save_steps"))
    limit = max(job.number("save_total_limit") or 0, 0) or None
    job.config.merge_from_dict({"train.checkpoint.period": {**saving, "max_checkpoint_num": limit}})
    strategy = job.take("eval_strategy", "evaluation_strategy")
    steps = job.number("eval_steps")
    keeps_best = job.take("load_best_model_at_end")
    metric = job.take("metric_for_best_model")
    job.take("greater_is_better")
    if not (job.config.safe_get("dataset.val") or job.config.safe_get("dataset.val_ratio")):
        return
    if job.peer == SWIFT and not (strategy or steps):
        job.put("evaluation.period", saving or None)
    else:
        job.put("evaluation.period", _period(job, "eval_steps", strategy or "steps", steps or logging) or None)
    if keeps_best and metric in (None, "loss", "eval_loss"):
        job.put("train.checkpoint.best.metric_key", "loss")
    elif keeps_best:
        job.leave("metric_for_best_model", "set train.checkpoint.best.metric_key to one of the metrics here")


def _period(job: Job, name: str, strategy: str | None, steps: float | None) -> dict[str, Any]:
    if strategy != "steps" or not steps:
        return {}
    if steps < 1:
        job.notes.append(f"{name} is a share of the run. Once an epoch takes its place.")
        return {}
    return {"by_epoch": False, "interval": steps, "optional": True}  # The peers let a run end before it.


def _convert_strategy(job: Job) -> None:
    sizes = {name: job.number(name) or 1 for name in MEGATRON_SIZES}
    sizes["context_parallel_size"] *= job.number("sequence_parallel_size") or 1
    deepspeed = job.take("deepspeed")
    fsdp = job.take("fsdp")
    is_sequence_parallel = bool(job.take("sequence_parallel")) and sizes["tensor_model_parallel_size"] > 1
    optimizer = job.config.train.optimizer.type
    is_split = any(size > 1 for size in sizes.values())
    experts = job.number("expert_model_parallel_size") or 1
    is_quantized = optimizer == "AdamW8bit" or job.config.safe_get("model.quantization")
    if optimizer in ("Adafactor", "Muon") and (is_split or deepspeed or fsdp or experts > 1):
        job.notes.append(f"{optimizer} needs whole matrices here, so the model is not sharded, and must fit a device.")
    elif is_quantized and (is_split or deepspeed or experts > 1):
        job.put("parallel.type", "FullyShardedDataParallel")
        job.notes.append("FSDP shards the model, since DeepSpeed and Megatron take nothing that is quantized here.")
    elif experts > 1:
        job.put("parallel", {"type": "FullyShardedDataParallel", "expert_parallel_size": experts})
        if is_split or deepspeed:
            job.notes.append("Experts are divided under FSDP here, which replaces the job's other parallelism.")
    elif is_split and job.images.count:
        job.put("parallel.type", "FullyShardedDataParallel")
        job.notes.append("FSDP shards the model, since Megatron takes no images here.")
    elif is_split:
        job.put("megatron", {name: size for name, size in sizes.items() if size > 1})
        job.put("megatron.sequence_parallel", is_sequence_parallel or None)
        if deepspeed or fsdp:
            job.notes.append("DeepSpeed and FSDP cannot be combined with the megatron section, and are left out.")
    elif deepspeed:
        _convert_deepspeed(job, deepspeed)
    elif fsdp:
        job.put("parallel.type", "FullyShardedDataParallel")
    if job.processes and job.processes > 1:
        others = f"any multiple of {experts}" if experts > 1 else "any other number"
        job.notes.append(f"The job had {job.processes} processes. Start that many with torchrun, or {others}.")


def _convert_deepspeed(job: Job, given: object) -> None:
    path = find_beside(job.path, given) if isinstance(given, str) else None
    content = read_json_file(path) if path and path.is_file() else given
    if isinstance(content, dict):
        zero = content.get("zero_optimization", {})
        if "scheduler" in content or content.get("optimizer", {}).get("type", "AdamW") != "AdamW":
            job.leave("deepspeed", "its own optimizer and scheduler are not read")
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
