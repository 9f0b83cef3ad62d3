"""Reads a job's file, tells which tool it is for and what it trains, and supplies that tool's defaults."""

import json
import math
import os
import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from framework.config.parsing import MAX_CONFIG_CHARACTERS, read_mapping
from framework.convert.defaults import defaults_of
from framework.convert.job import LLAMA_FACTORY, SWIFT, TRAINERS_OF_KINDS, TRL, Job
from framework.convert.launch import find_beside, read_launch
from framework.convert.shell import read_commands, read_flags
from framework.core import UserError, suggest
from framework.core.files import open_text
from framework.core.secret import hidden
from framework.core.secret_rules import names_a_credential

_SIGNS = {
    LLAMA_FACTORY: {"stage", "finetuning_type", "cutoff_len", "dataset_dir", "lora_target", "model_class"},
    TRL: {"dataset_name", "datasets", "use_peft", "lora_r"},
    SWIFT: {"model", "tuner_type", "train_type", "rlhf_type"},
}
_TRL_KINDS = "sft|dpo|kto|grpo|rloo|reward|orpo|cpo|gkd|distillation"
# For each tool, a pattern for its training command. Its group, if it has one, says what is trained.
_COMMANDS = {
    LLAMA_FACTORY: r"(?:llamafactory-cli|lmf) (?:train|(sft|dpo|rm))|src/train\.py",
    SWIFT: r"(?:swift |megatron |swift[/.]cli[/.])(sft|pt|rlhf)(?:\.py)?",
    TRL: rf"(?:trl |scripts[/.]|(?=\w+\.py))({_TRL_KINDS})(?:\.py)?",
}
# The nested sections of LLaMA-Factory's v1 files, and the setting that each one's `name` stands for.
_V1_SECTIONS = {
    "peft_config": "finetuning_type",
    "optim_config": "optim",
    "quant_config": "quantization_method",
    "dist_config": "fsdp",
}
# The names of Megatron's arguments, which ms-swift and LLaMA-Factory also take, in transformers.
_FROM_MEGATRON = {
    "micro_batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "train_iters": "max_steps",
    "lr_warmup_fraction": "warmup_ratio",
    "moe_aux_loss_coeff": "router_aux_loss_coef",
    "lr_warmup_iters": "warmup_steps",
    "lr_decay_style": "lr_scheduler_type",
    "clip_grad": "max_grad_norm",
    "adam_eps": "adam_epsilon",
}
# A file of settings does not name its command. Of ms-swift's, only `megatron` takes these.
_ONLY_MEGATRON = r"(micro|global)_batch_size|\w+_model_parallel_size|train_iters"
_NEGATED = "no_gradient_checkpointing", "no_remove_unused_columns", "no_bf16"


def read_job(path: Path, kind: str | None) -> Job:
    """Return the job that a file describes. `kind` replaces what the file says that it trains."""
    with open_text(path) as file:
        text = file.read(MAX_CONFIG_CHARACTERS + 1)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise UserError(f"{path}: it has over {MAX_CONFIG_CHARACTERS:,} characters. Is it data, and no job?")
    is_settings = path.suffix.lower() in (".yaml", ".yml", ".json") or re.search(r"^(\w+:\s|\{)", text, re.MULTILINE)
    job = _from_settings(path) if is_settings and path.suffix != ".sh" else _from_script(path, text)
    job.is_megatron |= job.peer == SWIFT and any(re.fullmatch(_ONLY_MEGATRON, name) for name in job.given)
    if job.given.get("lr_decay_style") == "constant":  # Unlike transformers' schedule of that name, it warms up.
        job.given["lr_decay_style"] = "constant_with_warmup"
    job.given = {_FROM_MEGATRON.get(name, name): value for name, value in hidden(job.given).items()}
    for name, command in (("export_dir", "export"), ("infer_backend", "infer")):
        if name in job.given and "output_dir" not in job.given:
            raise UserError(f"{path}: it has {name}, and trains nothing. That job is done by: espalier {command}")
    job.given |= {name[3:]: not job.given.pop(name) for name in _NEGATED if name in job.given}
    if job.peer == LLAMA_FACTORY and "model" in job.given:
        _flatten_v1(job)
    job.kind = _kind_of(job, kind)
    if job.kind not in TRAINERS_OF_KINDS:
        raise UserError(f"{path}: Espalier has no trainer for '{job.kind}'. {suggest(job.kind, TRAINERS_OF_KINDS)}")
    job.defaults = defaults_of(job)
    if job.peer == SWIFT:  # It turns these into environment variables.
        variables = {name.upper(): str(value) for name, value in (job.given.get("model_kwargs") or {}).items()}
        job.environment = {**job.environment, **variables}
    return job


def _axolotl_error(path: Path) -> UserError:
    return UserError(
        f"{path}: this is a job of axolotl's, and only those of LLaMA-Factory, TRL and ms-swift are converted. Start "
        "from one of `espalier examples`. Its base_model is our model.name_or_path, and its datasets our dataset.train."
    )


def _from_settings(path: Path) -> Job:
    given = {str(name): value for name, value in read_mapping(path, allows_empty_values=True).items()}
    if any(isinstance(given.get(name), Mapping) for name in ("model", "train", "dataset")) and "rlhf_type" not in given:
        raise UserError(f"{path}: this is a config of Espalier's already. Run: espalier train")
    if "base_model" in given:
        raise _axolotl_error(path)
    peer = next((peer for peer, signs in _SIGNS.items() if signs & given.keys()), None)
    if peer is None and "model_name_or_path" not in given:
        raise UserError(f"{path}: it names no model, so it is no job of LLaMA-Factory, TRL or ms-swift.")
    environment = given.pop("env", None) or given.pop("ENV", None) or {}
    peer = peer or (LLAMA_FACTORY if {"dataset", "template"} & given.keys() else TRL)
    environment = {name: str(value) for name, value in environment.items()} if isinstance(environment, dict) else {}
    job = Job(path, peer, "", given, environment=environment)
    read_launch(job, [], {})
    return job


def _from_script(path: Path, text: str) -> Job:
    try:
        commands = list(read_commands(text))
    except ValueError as error:
        raise UserError(f"{path}: it cannot be read as a shell script: {error}.") from None
    jobs = list(filter(None, (_from_command(path, words, variables) for words, variables in commands)))
    if not jobs and any(re.search(r"\baxolotl( train|\.cli\.train)\b", " ".join(words)) for words, _ in commands):
        raise _axolotl_error(path)
    if not jobs:
        raise UserError(
            f"{path}: it has no training command, such as `swift sft`, `swift rlhf`, `llamafactory-cli train` or "
            "`trl dpo`. Name a script with one, or a YAML file of settings."
        )
    if len(jobs) > 1:
        jobs[0].notes.append(f"The file has {len(jobs)} training commands, and this is the first.")
    if loose := [words[0] for words, _ in commands if words[0].startswith("--")]:
        jobs[0].notes.append(
            f"A comment or a missing backslash ends the command before {loose[0]}, so the rest is left out."
        )
    for words, _ in commands:
        if words[0] == "cd" and len(words) == 2:
            _check_other_folder(jobs[0], find_beside(path, words[1]))
    return jobs[0]


def _check_other_folder(job: Job, folder: Path) -> None:
    """Leave each setting unconverted that names one file after the script's `cd`, and another here."""
    for name, value in job.given.items():
        for text in map(str, value if isinstance(value, list) else [value]):
            file = text.partition("#")[0]
            if (
                file
                and os.path.exists(folder / file)
                and (folder / file).resolve() != find_beside(job.path, file).resolve()
            ):
                job.leave(name, f"the script reads it in '{folder}'. Convert the job from that folder")


def _from_command(path: Path, words: list[str], variables: Mapping[str, str]) -> Job | None:
    """Return the job of a script's command, or None if the command trains nothing."""
    for end in range(1, len(words) + 1):
        for peer, pattern in _COMMANDS.items():
            if found := re.search(rf"(?:^|[ /.])(?:{pattern})$", " ".join(words[max(0, end - 2) : end])):
                given, launch_flags = _read_arguments(path, words[end:])
                job = Job(path, peer, found[1] or "", given, is_megatron="megatron " in found[0], environment=variables)
                read_launch(job, words[:end], read_flags(words[:end]) | launch_flags)
                return job
    return None


def _read_arguments(path: Path, words: list[str]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the settings in the words after a tool's command, and the flags among them that are its launcher's."""
    flags = read_flags(words)
    plain = list(takewhile(lambda word: not word.startswith("--"), words))
    files = [word for word in plain if "=" not in word] + flags.pop("config", [])
    flags |= {name: [value] for name, value in (word.split("=", 1) for word in plain if "=" in word)}
    launch_flags = {name: flags.pop(name) for name in flags.keys() & {"num_processes", "accelerate_config"}}
    _refuse_unknown_variables(path, flags | {"config": files})
    in_file = read_mapping(find_beside(path, files[0]), allows_empty_values=True) if files else {}
    return in_file | {name: _typed_flag(values) for name, values in flags.items()}, launch_flags


def _refuse_unknown_variables(path: Path, flags: Mapping[str, list[str]]) -> None:
    for name, values in flags.items():
        is_carried = not names_a_credential(name)
        # In a system prompt, a dollar sign before a digit is a price.
        variable = r"\$[({A-Za-z_]" if name == "system" else r"\$[({\w]"
        if is_carried and (unknown := [value for value in hidden(values, name) if re.search(variable, value)]):
            raise UserError(
                f"{path}: --{name} is {unknown[0]}, and the file does not say what that stands for. Write the value."
            )


def _typed_flag(texts: list[str]) -> object:
    """Return a flag's value, the list of its values if it has several, or True if it has none."""
    if len(texts) != 1:
        return [_typed_flag([text]) for text in texts] or True
    text = texts[0]
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (RecursionError, ValueError):
        return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text) else text
    return text if isinstance(value, float) and not math.isfinite(value) else value


def _kind_of(job: Job, chosen: str | None) -> str:
    stage = job.take("stage")
    task = job.take("task_type")
    if job.kind == "rlhf" or "rlhf_type" in job.given:
        stage = job.take("rlhf_type") or "dpo"
    if chosen:
        return chosen
    if task not in (None, "causal_lm"):
        return str(task)
    if stage or job.kind:
        return str(stage or job.kind)
    if job.peer != TRL and "model_class" not in job.given:
        return "sft"
    # These files leave it to the command.
    signs = {"num_generations": "grpo", "reward_funcs": "grpo", "desirable_weight": "kto", "beta": "dpo"}
    names = f"{job.path.stem} {job.given.get('output_dir', '')}".lower()
    named = re.search(rf"(?<![a-z])({_TRL_KINDS})(?![a-z])", names)
    kind = named[1] if named else next((kind for name, kind in signs.items() if name in job.given), "sft")
    job.notes.append(
        f"The file does not say what it trains, and '{kind}' was assumed. If that is wrong, use --trainer."
    )
    return kind


def _flatten_v1(job: Job) -> None:
    """Bring the nested settings of LLaMA-Factory's v1 files under the names of its other files."""
    given = job.given
    job.taken |= {"model_class"}
    for section, name in _V1_SECTIONS.items():
        if isinstance(given.get(section), dict):
            names = {"name": name, "r": "lora_rank", "wd": "weight_decay", "config_file": "deepspeed"}
            given |= {names.get(key) or key: value for key, value in given.pop(section).items()}
    if given.get("fsdp") == "deepspeed":
        del given["fsdp"]
