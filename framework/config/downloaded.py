"""Reads the `configuration.json` that came with a model as data: only plain hyperparameters are taken from it.

Its author is not the user, so nothing in it may run code, or name a server, a file, a folder or a tracker.
"""

import re
from collections.abc import Mapping
from typing import Any

from framework.config.modelscope_keys import HOOK_SECTIONS, IMPLIED_HOOKS, PublishedTask
from framework.core import say

_PERIOD = "by_epoch interval"
_LOADER = "batch_size_per_gpu drop_last global_batch_size pin_memory shuffle workers_per_gpu"
# By section, the keys that are read. Each may only hold numbers, a boolean, null or a bare word.
_PLAIN_KEYS = {
    "": "task",
    "preprocessor": "max_length sequence_length train_turns type",
    "train": "loss lr_scheduler max_epochs max_iters optimizer precision seed train_iters_per_epoch type",
    "train.dataloader": _LOADER,
    "train.loss": "beta label_smoothing margin temperature type",
    "train.optimizer": "alpha amsgrad betas dampening eps lr momentum nesterov type weight_decay",
    "train.optimizer.options": "cumulative_iters grad_clip",
    "train.optimizer.options.grad_clip": "max_norm norm_type",
    "train.lr_scheduler": (
        "T_0 T_max T_mult decay_iters decay_type end_factor eta_min factor gamma max_lr milestones min_lr_ratio "
        "pct_start power start_factor step_size total_iters total_steps type"
    ),
    "train.lr_scheduler.options": "by_epoch lr_strategy warmup",
    "train.lr_scheduler.options.warmup": "type warmup_iters warmup_ratio",
    "train.checkpoint": "",
    "train.checkpoint.period": f"{_PERIOD} max_checkpoint_num save_strategy",
    "train.checkpoint.best": "metric_key rule",
    "train.logging": _PERIOD,
    "evaluation": "metrics",
    "evaluation.dataloader": _LOADER,
    "evaluation.generation": "max_new_tokens",
    "evaluation.period": f"{_PERIOD} eval_strategy",
    "megatron": (
        "checkpoint_tensor_model_parallel_size pipeline_model_parallel_size tensor_model_parallel_size world_size"
    ),
    "EarlyStopHook": f"{_PERIOD} check_finite early_stop_strategy metric_key patience rule",
}
# For each hook that is read, the entry above that has its keys.
_HOOKS = {
    **{kind: section for kind, (section, _) in HOOK_SECTIONS.items() if section in _PLAIN_KEYS},
    **{kind: kind for kind in (*IMPLIED_HOOKS, "EarlyStopHook")},
}
# These describe the model and its pipeline, and so are not worth a message.
_NOT_ABOUT_TRAINING = "framework", "model", "pipeline", "espalier"
_BARE_WORD = re.compile(r"[\w@-]{1,64}")
_MOST_KEYS_NAMED = 20


def plain_hyperparameters(published: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a model's `configuration.json` that is read, and say which settings are left out."""
    left_out: list[str] = []
    about_training = {key: value for key, value in published.items() if key not in _NOT_ABOUT_TRAINING}
    plain = _plain_section(about_training, "", "", left_out)
    if left_out:
        names = ", ".join(left_out[:_MOST_KEYS_NAMED]) + (" and others" if left_out[_MOST_KEYS_NAMED:] else "")
        say(
            f"only plain hyperparameters are read from the model's configuration.json, and not: {names}. If you trust "
            "that file, pass it as cfg_file."
        )
    if isinstance(plain.get("task"), str):
        plain["task"] = PublishedTask(plain["task"])
    return {"framework": "pytorch", **plain}


def _plain_section(given: Mapping[str, Any], section: str, prefix: str, left_out: list[str]) -> dict[str, Any]:
    """Return the keys of `given` that `_PLAIN_KEYS` has for `section`, and add the others to `left_out`."""
    plain: dict[str, Any] = {}
    for name, value in given.items():
        inner = f"{section}.{name}".removeprefix(".")
        if isinstance(value, Mapping) and name.isidentifier() and name.islower() and inner in _PLAIN_KEYS:
            plain[name] = _plain_section(value, inner, f"{prefix}{name}.", left_out)
        elif inner == "train.hooks" and section == "train" and isinstance(value, list):
            plain[name] = _plain_hooks(value, left_out)
        elif name in _PLAIN_KEYS.get(section, "").split() and _is_plain(value):
            plain[name] = value
        else:
            left_out.append(prefix + name)
    return plain


def _plain_hooks(hooks: list[Any], left_out: list[str]) -> list[dict[str, Any]]:
    plain = []
    for index, hook in enumerate(hooks):
        options = dict(hook) if isinstance(hook, Mapping) else {"type": hook}
        kind = str(options.pop("type", None))
        if kind in _HOOKS:
            plain.append({"type": kind, **_plain_section(options, _HOOKS[kind], f"train.hooks[{index}].", left_out)})
        else:
            left_out.append(f"train.hooks[{index}]")
    return plain


def _is_plain(value: object) -> bool:
    return all(
        _BARE_WORD.fullmatch(item) if isinstance(item, str) else not isinstance(item, Mapping | list)
        for item in (value if isinstance(value, list) else [value])
    )
