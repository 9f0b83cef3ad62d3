"""Translates ModelScope's config keys, such as its hooks for logging and saving, into those of the schema.

What has no counterpart is left as it is, and so is reported as an unknown key.
"""

from collections.abc import Iterator
from pathlib import Path

from framework.config.checkpointing import NEVER
from framework.config.mapping import Config
from framework.core import ConfigError, say

CONFIGURATION = "configuration.json"
# For each of ModelScope's hooks, the section that takes its options, and the values that the hook implies.
HOOK_SECTIONS: dict[str, tuple[str, dict[str, object]]] = {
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
IMPLIED_HOOKS = ("IterTimerHook", "DDPHook", "TensorboardHook")
_RENAMED = {
    "preprocessor.sequence_length": "preprocessor.max_length",
    "model.checkpoint_model_parallel_size": "megatron.checkpoint_tensor_model_parallel_size",
    "parallel.zero_stage": "parallel.stage",
}
_LOADERS = "train.dataloader", "evaluation.dataloader"
_SAVERS = "train.checkpoint.period", "train.checkpoint.best"
# Keys that change nothing here if they have the listed value. An empty tuple stands for any value.
_NO_EFFECT: dict[str, tuple[object, ...]] = {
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
# By section, the key in which ModelScope says `by_epoch`, `by_step` or `no`.
_STRATEGY_KEYS = {
    "train.checkpoint.period": "save_strategy",
    "evaluation.period": "eval_strategy",
    "train.lr_scheduler.options": "lr_strategy",
}


class PublishedTask(str):
    """The `task` of a model's own `configuration.json`. It says what the model was for, and not what is trained."""


def name_own_folder(cfg: Config, file: Path) -> None:
    """If `cfg` was read from a `configuration.json` and names no model, point it at the model beside that `file`."""
    if file.name != CONFIGURATION or isinstance(cfg.get("model"), str) or cfg.safe_get("model.name_or_path"):
        return
    if (file.parent / "config.json").is_file():
        cfg.merge_from_dict({"model.name_or_path": str(file.parent)})
    _pop(cfg, "model.type")  # It names ModelScope's class. Here the type follows from the trainer.
    if isinstance(cfg.get("task"), str):
        cfg.task = PublishedTask(cfg.task)
    cfg.pop("espalier", None)  # An export describes its run there.


def translate(cfg: Config, quietly: bool = False) -> None:
    """Rewrite ModelScope's keys in `cfg` in place, and unless `quietly`, say which of them were not needed."""
    before = cfg.to_dict()
    unused = [*_translate_hooks(cfg), *_remove_keys_without_effect(cfg)]
    _rename_keys(cfg)
    for section, name in _STRATEGY_KEYS.items():
        _translate_strategy(cfg, section, name)
    if cfg.to_dict() != before:
        cfg.setdefault("framework", "pytorch")  # Later checks know a config of ModelScope's by this key.
    if unused and not quietly:
        say(f"these settings of ModelScope's are not needed here: {', '.join(unused)}")


def _pop(cfg: Config, key: str) -> object:
    parent, _, name = key.rpartition(".")
    section = cfg.safe_get(parent)
    return section.pop(name, None) if isinstance(section, dict) else None


def _set_default(cfg: Config, key: str, value: object, source: str) -> None:
    """Set `key` unless it has a value: as in ModelScope, a section wins over a hook, and so does an override.

    `source` is the key that the user wrote, which an error names.
    """
    if cfg.safe_get(key) is None:
        try:
            cfg.merge_from_dict({key: value})
        except ConfigError as error:
            raise ConfigError(f"{source}: it stands for {error}") from None


def _translate_hooks(cfg: Config) -> Iterator[str]:
    """Move the options of ModelScope's hooks to their sections, and yield the names of those that are not needed."""
    hooks = cfg.safe_get("train.hooks")
    if not isinstance(hooks, list):
        return
    kept = []
    for index, hook in enumerate(hooks):
        options = dict(hook) if isinstance(hook, dict) else {"type": hook}
        kind = str(options.pop("type", None))
        source = f"train.hooks[{index}]"
        if kind in IMPLIED_HOOKS:
            yield kind
        elif kind in HOOK_SECTIONS:
            key, implied = HOOK_SECTIONS[kind]
            _set_default(cfg, key, {}, source)
            for name, value in (implied | options).items():
                _set_default(cfg, f"{key}.{name}", value, source)
            if "AMP" in kind:
                _set_default(cfg, "train.precision", "fp16", source)
        else:
            kept.append(hook)
    cfg.train.hooks = kept
    for index in range(len(kept)):
        _translate_strategy(cfg, f"train.hooks.{index}", "early_stop_strategy")


def _remove_keys_without_effect(cfg: Config) -> Iterator[str]:
    absent = object()
    for key, values in _NO_EFFECT.items():
        value = cfg.safe_get(key, absent)
        if value is not absent and (not values or value in values):
            _pop(cfg, key)
            yield key


def _rename_keys(cfg: Config) -> None:
    for modelscope_key, key in _RENAMED.items():
        value = _pop(cfg, modelscope_key)
        if value is not None:
            _set_default(cfg, key, value, modelscope_key)
            # ModelScope truncates at this length, where the default here keeps rows whole.
            if key == "preprocessor.max_length":
                _set_default(cfg, "preprocessor.overflow", "truncate", modelscope_key)


def _translate_strategy(cfg: Config, key: str, name: str) -> None:
    """Turn the strategy `name` in the section `key` into that section's `by_epoch` or `interval`."""
    strategy = cfg.safe_get(f"{key}.{name}")
    if strategy in ("by_epoch", "by_step"):
        _set_default(cfg, f"{key}.by_epoch", _pop(cfg, f"{key}.{name}") == "by_epoch", key)
    elif strategy == "no" and name != "lr_strategy":  # A scheduler has no interval.
        _pop(cfg, f"{key}.{name}")
        cfg.merge_from_dict({f"{key}.interval": NEVER})
