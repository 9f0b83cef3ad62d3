"""Converts the settings of a peer's job that say which model is trained, and which part of it."""

import re
from typing import Any, Literal

from framework.config import MODEL_ROLES
from framework.convert.job import LLAMA_FACTORY, ONLINE_KINDS, SWIFT, TEXT_KINDS, TRAINERS_OF_KINDS, TRL, Job
from framework.convert.launch import find_beside
from framework.convert.model_files import ModelFiles
from framework.core import UserError
from framework.core.files import open_text

_LAYER = r"(?:^|\.)(?:layers|h|blocks)\.(?:{})\."
_LORA_SETTINGS = "lora_rank lora_r lora_alpha lora_dropout lora_target lora_target_modules target_modules"
_WITHOUT_DROPOUT = "dpo-trainer", "kto-trainer", "reward-trainer", "grpo-trainer"
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
    "word_embeddings": ["embed_tokens"],
    "output_layer": ["lm_head"],
}


def convert_model(job: Job) -> None:
    """Set the section `model`: its name, its adapter, what is frozen or quantized, and its new tokens."""
    name = job.take("model_name_or_path", "model")
    if not isinstance(name, str):
        raise UserError(
            f"{job.path}: it names no model. Add {'--model' if job.peer == SWIFT else 'model_name_or_path'}."
        )
    job.take("model_revision")
    revision = job.given.get("model_revision")
    folder = find_beside(job.path, name)
    job.model_files = ModelFiles(str(folder) if folder.is_dir() else name, revision, _hub_of(job, name) or "auto")
    adapters = job.items("adapter_name_or_path", "adapters")
    continues_adapter = len(adapters) == 1 and not job.take("create_new_adapter")
    if adapters and not continues_adapter:
        job.leave("adapter_name_or_path", "merge it with `espalier export`, and train from the result")
    job.put("model.name_or_path", adapters[0] if continues_adapter else name)
    job.put("model.revision", None if continues_adapter else revision)
    job.put("model.trust_remote_code", job.take("trust_remote_code") or None)
    if continues_adapter and job.peer != TRL:  # For their reference, these tools turn the adapter off.
        job.defaults["ref_model"] = (job.items("ref_adapters") or [name])[0]
    method = "lora" if job.take("use_peft") else job.take("finetuning_type", "tuner_type", "train_type") or "full"
    if continues_adapter or method in ("full", "freeze"):
        job.take(*_LORA_SETTINGS.split())  # The peer ignores them too.
    else:
        _convert_lora(job, method)
    _check_dropout(job)
    if method == "freeze":
        _convert_trainable_layers(job)
    elif method == "full":
        prefixes = [f"^{re.escape(prefix)}" for prefix in job.items("freeze_parameters")]
        job.put("model.freeze", [*prefixes, *filter(None, [job.take("freeze_parameters_regex")])] or None)
    if job.config.safe_get("model.lora") is not None:
        _convert_quantization(job)
    if job.kind not in ("rm", "reward", *TEXT_KINDS):
        _convert_tokens(job)


def name_hubs(job: Job) -> None:
    """Say of each model with an id that it is ModelScope's, if the peer takes it from there."""
    for role in MODEL_ROLES:
        if name := job.config.safe_get(f"{role}.name_or_path"):
            job.put(f"{role}.hub", _hub_of(job, str(name)))


def _hub_of(job: Job, name: str) -> Literal["modelscope"] | None:
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not find_beside(job.path, name).exists()
    return "modelscope" if is_id and uses_modelscope(job) else None


def uses_modelscope(job: Job) -> bool:
    """Return whether the peer would look for names on ModelScope."""
    if job.peer == SWIFT:
        return not job.take("use_hf") and job.environment.get("USE_HF") != "1"
    return job.environment.get("USE_MODELSCOPE_HUB") == "1"


def _convert_lora(job: Job, method: str) -> None:
    if method != "lora":
        name = next(name for name in ("finetuning_type", "tuner_type", "train_type") if name in job.given)
        job.leave(name, "plain LoRA takes its place")
    rank = job.number("lora_rank", "lora_r")
    job.put("model.lora", {"r": rank, "alpha": job.number("lora_alpha") or 2 * rank})
    targets = _layer_names(job, "lora_target", "lora_target_modules", "target_modules")
    targets = ["all-linear" if target == "all" else target for target in targets]
    if not targets and job.peer == TRL:
        targets = _targets_of_peft(job)
    regex = job.take("target_regex")
    job.put("model.lora.target_modules", regex or ("all-linear" if targets in ([], ["all-linear"]) else targets))
    job.put("model.lora.target_parameters", job.items("lora_target_parameters", "target_parameters") or None)
    dropout = job.number("lora_dropout")
    if _disables_dropout(job):
        dropout = None
    if dropout and TRAINERS_OF_KINDS[job.kind] in _WITHOUT_DROPOUT:
        job.leave("lora_dropout", "this objective is trained without dropout here")
    elif dropout and _may_adapt_experts(job):
        job.leave("lora_dropout", "peft has no dropout for adapters on fused experts")
    else:
        job.put("model.lora.dropout", dropout or None)
    saved = _layer_names(job, "additional_target", "lora_modules_to_save", "modules_to_save")
    # A scalar head is trained anyway.
    job.put("model.lora.modules_to_save", [name for name in saved if name != "score"] or None)
    job.take("lora_task_type")
    for switch in ("use_dora", "use_rslora"):
        job.put(f"model.lora.{switch}", job.take(switch) or None)


def _targets_of_peft(job: Job) -> list[str]:
    """TRL leaves the adapted layers to peft, which has a choice for each type of model."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as CHOICES

    return list(CHOICES.get(job.model_config.get("model_type", ""), ["q_proj", "v_proj"]))


def _disables_dropout(job: Job) -> bool:
    """Return whether the peer turns off all dropout for this kind of job."""
    if job.peer == TRL:
        return bool(job.take("disable_dropout"))
    if job.peer == SWIFT and job.kind == "gkd":
        return True
    is_scored = job.kind in ONLINE_KINDS or (job.peer, job.kind) == (LLAMA_FACTORY, "rm")
    return TRAINERS_OF_KINDS[job.kind] in _WITHOUT_DROPOUT and not is_scored


def _check_dropout(job: Job) -> None:
    """The model's own dropout is on or off here as the objective says, and no key changes that."""
    if _disables_dropout(job) == (TRAINERS_OF_KINDS[job.kind] in _WITHOUT_DROPOUT):
        return
    if rates := [key for key, rate in job.model_config.items() if re.search("dropout|pdrop", key) and rate]:
        state = "off" if _disables_dropout(job) else "on"
        job.leave(
            "disable_dropout", f"the model's {rates[0]} is {state} in {job.peer} for this objective, and not here"
        )


def _may_adapt_experts(job: Job) -> bool:
    """Return whether the model is a mixture of experts, with an adapter on more than its attention."""
    lora = job.config.model.lora
    has_experts = any(value and re.fullmatch(r"\w+_experts", name) for name, value in job.model_config.items())
    targets = lora.target_modules
    is_attention = isinstance(targets, list) and all(re.search(r"\b[qkvo]_proj$", str(name)) for name in targets)
    return "target_parameters" in lora or (has_experts and not is_attention)


def _layer_names(job: Job, *settings: str) -> list[Any]:
    """Return a setting's list of layers. In a job for Megatron, their names become those in most of transformers."""
    names = job.items(*settings)
    renamed = [name for name in names if name in _MEGATRON_LAYERS] if job.is_megatron else []
    if renamed:
        job.notes.append(f"Megatron's {', '.join(renamed)} got the names that Llama has. Your model's may differ.")
    ours = [_MEGATRON_LAYERS[name] if name in renamed else [name] for name in names]
    return [layer for layers in ours for layer in layers]


def _convert_trainable_layers(job: Job) -> None:
    """LLaMA-Factory names what is trained: the last layers, or with a negative number the first ones."""
    count = job.number("freeze_trainable_layers")
    modules = job.items("freeze_trainable_modules")
    if job.given.get("use_llama_pro"):
        return job.leave("freeze_trainable_layers", "all weights are trained; set model.freeze")
    depth = job.model_config.get("num_hidden_layers") or job.model_config.get("n_layer")
    if count > 0 and not depth:
        return job.leave("freeze_trainable_layers", "the model's depth is unknown, so all is trained. Set model.freeze")
    first = max(0, depth - count) if count > 0 and depth else 0
    trained = _LAYER.format("|".join(map(str, range(first, first + abs(count)))))
    if modules and "all" not in modules:
        trained += f"(?:{'|'.join(map(re.escape, modules))})"
    others = "".join(f"|{re.escape(module)}" for module in job.items("freeze_extra_modules"))
    job.put("model.freeze", [f"^(?!.*(?:{trained}{others}))"])


def _convert_quantization(job: Job) -> None:
    if job.take("load_in_4bit"):
        bits = 4
    else:
        bits = 8 if job.take("load_in_8bit") else job.number("quantization_bit", "quant_bits")
    if bits in (4, 8):
        job.put("model.quantization", "nf4" if bits == 4 else "int8")
        for name in ("quantization_method", "quant_method", "quantization_type", "bnb_4bit_quant_type"):
            if job.take(name) not in (None, "bnb", "bitsandbytes", "auto", "nf4"):
                job.leave(name, f"{job.config.model.quantization} takes its place")
    elif bits:
        job.leave("quantization_bit" if job.peer == LLAMA_FACTORY else "quant_bits", "there are only 4 and 8 bits")


def _convert_tokens(job: Job) -> None:
    tokens = []
    for item in map(str, job.items("add_special_tokens") + job.items("new_special_tokens") + job.items("add_tokens")):
        if not item.endswith(".txt"):
            tokens.append(item)
        elif (path := find_beside(job.path, item)).is_file():
            with open_text(path) as file:
                tokens += file.read().split()
        else:
            job.leave("new_special_tokens", "there is no such file; list them in model.new_tokens")
    job.put("model.new_tokens", tokens or None)
