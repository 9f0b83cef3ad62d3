"""Rewrites what a config says in ModelScope's way, such as its hooks for logging and saving, in our keys.

What has no counterpart is left as it is, and so is reported as an unknown key.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from framework.core.config import Config
from framework.core.console import say, warn
from framework.core.errors import ConfigError

CONFIGURATION = "configuration.json"
# A period that never comes. The last step is saved and evaluated all the same.
_NEVER = 10**9
# Each hook's section here, and what naming the hook says by itself.
_HOOKS: dict[str, tuple[str, dict[str, Any]]] = {
    "TextLoggerHook": ("train.logging", {"interval": 10}),
    "CheckpointHook": ("train.checkpoint.period", {}),
    "BestCkptSaverHook": ("train.checkpoint.best", {}),
    "EvaluationHook": ("evaluation.period", {}),
    "OptimizerHook": ("train.optimizer.options", {}),
    "LrSchedulerHook": ("train.lr_scheduler.options", {}),
    "TorchAMPOptimizerHook": ("train.optimizer.options", {}),
    "ApexAMPOptimizerHook": ("train.optimizer.options", {}),
    "MegatronHook": ("megatron", {}),
    "DeepspeedHook": ("parallel", {"type": "DeepSpeed"}),
}
# What these do is done anyway.
_IMPLIED_HOOKS = ("IterTimerHook", "DDPHook", "TensorboardHook")
_RENAMED = {
    "preprocessor.sequence_length": "preprocessor.max_length",
    "model.checkpoint_model_parallel_size": "megatron.checkpoint_tensor_model_parallel_size",
    "parallel.zero_stage": "parallel.stage",
}
_LOADERS = "train.dataloader", "evaluation.dataloader"
_SAVERS = "train.checkpoint.period", "train.checkpoint.best"
# Keys that change nothing here: at any value, or at the one given.
_IDLE: dict[str, tuple[Any, ...]] = {
    **{f"{loader}.{key}": () for loader in _LOADERS for key in ("workers_per_gpu", "pin_memory")},
    **{f"{loader}.drop_last": (False,) for loader in _LOADERS},
    **{f"train.logging.{key}": () for key in ("by_epoch", "out_dir", "rounding_digits", "ignore_rounding_keys")},
    **{f"{saver}.{key}": () for saver in _SAVERS for key in ("save_dir", "save_optimizer", "save_trainer_state")},
    **{f"{saver}.push_to_hub": (False,) for saver in _SAVERS},
    **{f"train.checkpoint.best.{key}": () for key in ("by_epoch", "save_strategy", "interval", "save_file_name")},
    "train.checkpoint.period.save_last": (True,),
    "train.checkpoint.best.save_best": (True,),
    "train.checkpoint.best.restore_best": (False,),
    "train.checkpoint.best.max_checkpoint_num": (1,),
    "train.optimizer.options.loss_keys": ("loss",),
    "train.optimizer.options.loss_scale": (),
    "train.optimizer.options.opt_level": (),
    "preprocessor.type": (),
}
_STRATEGIES = {
    "train.checkpoint.period": "save_strategy",
    "evaluation.period": "eval_strategy",
    "train.lr_scheduler.options": "lr_strategy",
}


def name_own_folder(cfg: Config, file: Path) -> None:
    """A `configuration.json` that names no model describes the one beside it."""
    if file.name == CONFIGURATION and not isinstance(cfg.get("model"), str) and not cfg.safe_get("model.name_or_path"):
        if (file.parent / "config.json").is_file():
            cfg.merge_from_dict({"model.name_or_path": str(file.parent)})
        _take(cfg, "model.type")  # ModelScope's class. Ours follows from the trainer.
        cfg.pop("espalier", None)  # What an export says of its run.


def translate(cfg: Config, quietly: bool = False) -> None:
    before = cfg.to_dict()
    unused = [*_hooks(cfg), *_idle_keys(cfg)]
    for theirs, ours in _RENAMED.items():
        if (value := _take(cfg, theirs)) is not None:
            _give(cfg, ours, value, theirs)
            if theirs.endswith("sequence_length") and cfg.safe_get("preprocessor.overflow") is None:
                cfg.merge_from_dict({"preprocessor.overflow": "truncate"})
    hooks = cfg.safe_get("train.hooks")
    stoppers = {f"train.hooks.{n}": "early_stop_strategy" for n in range(len(hooks) if isinstance(hooks, list) else 0)}
    for key, name in (_STRATEGIES | stoppers).items():
        _period(cfg, key, name)
    if quietly or cfg.to_dict() == before:
        return
    if unused:
        say(f"these settings of ModelScope's are not needed here: {', '.join(unused)}")
    is_torchs = str(cfg.safe_get("train.lr_scheduler.type", ""))[:1].isupper()
    if is_torchs and cfg.safe_get("train.lr_scheduler.options.by_epoch") is None:
        warn(
            "train.lr_scheduler moves at every step here, and once an epoch in ModelScope. "
            "Say which you want in train.lr_scheduler.options.by_epoch."
        )


def _take(cfg: Config, key: str) -> Any:
    parent, _, name = key.rpartition(".")
    section = cfg.safe_get(parent)
    return section.pop(name, None) if isinstance(section, dict) else None


def _give(cfg: Config, key: str, value: Any, source: str) -> None:
    """As in ModelScope, the section wins over the hook, and so does an override."""
    if cfg.safe_get(key) is None:
        try:
            cfg.merge_from_dict({key: value})
        except ConfigError as error:
            raise ConfigError(f"{source}: it stands for {error}") from None


def _hooks(cfg: Config) -> Iterator[str]:
    if not isinstance(hooks := cfg.safe_get("train.hooks"), list):
        return
    kept = []
    for index, hook in enumerate(hooks):
        options = dict(hook) if isinstance(hook, dict) else {"type": hook}
        kind, source = str(options.pop("type", None)), f"train.hooks[{index}]"
        if kind in _IMPLIED_HOOKS:
            yield kind
        elif kind in _HOOKS:
            key, implied = _HOOKS[kind]
            _give(cfg, key, {}, source)
            for name, value in (implied | options).items():
                _give(cfg, f"{key}.{name}", value, source)
            if "AMP" in kind:
                _give(cfg, "train.precision", "fp16", source)
        else:
            kept.append(hook)
    cfg.train.hooks = kept


def _idle_keys(cfg: Config) -> Iterator[str]:
    absent = object()
    for key, values in _IDLE.items():
        if (value := cfg.safe_get(key, absent)) is not absent and (not values or value in values):
            _take(cfg, key)
            yield key


def _period(cfg: Config, key: str, name: str) -> None:
    strategy, is_periodic = cfg.safe_get(f"{key}.{name}"), name != "lr_strategy"
    if strategy in ("by_epoch", "by_step"):
        _give(cfg, f"{key}.by_epoch", _take(cfg, f"{key}.{name}") == "by_epoch", key)
    elif strategy == "no" and is_periodic:
        _take(cfg, f"{key}.{name}")
        cfg.merge_from_dict({f"{key}.interval": _NEVER})
