"""Gathers a trainer's config from its arguments, which are ModelScope's."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from framework.config import Checker, Config, RunConfig, modelscope_keys
from framework.config.downloaded import plain_hyperparameters
from framework.config.extending import with_bases
from framework.config.frozen import as_json
from framework.config.parsing import check_size, read_mapping
from framework.config.peer_keys import peer_hint
from framework.config.plugins import import_plugins
from framework.core import ConfigError, suggest
from framework.core.hub import locate

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | RunConfig | None
# The arguments that stand for a key of the config.
SETTINGS = {
    "model": "model.name_or_path",
    "model_revision": "model.revision",
    "trust_remote_code": "model.trust_remote_code",
    "work_dir": "train.work_dir",
    "seed": "train.seed",
    "max_epochs": "train.max_epochs",
    "train_iters_per_epoch": "train.train_iters_per_epoch",
    "compile": "train.compile",
    "device": "device",
    "use_fp16": "train.precision",
    "launcher": None,  # torchrun is recognised without it.
}


def read_config(
    cfg_file: ConfigSource,
    cfg_modify_fn: Callable[[Config], Config | None] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Config:
    """Return the config as given, with ModelScope's keys translated but not yet checked, and import its plug-ins."""
    settings = {name: value for name, value in (settings or {}).items() if value is not None}
    if isinstance(cfg_file, str | os.PathLike):
        cfg = Config.from_file(cfg_file)
        modelscope_keys.name_own_folder(cfg, Path(cfg_file))
    elif isinstance(cfg_file, RunConfig):
        cfg = Config(as_json(cfg_file))
    else:
        check_size(cfg_file, "cfg_file")
        cfg = Config(_config_of_model(settings, cfg_options or {}) if cfg_file is None else with_bases(cfg_file))
    if cfg_modify_fn is not None:
        cfg = _apply_function(cfg, cfg_modify_fn)
    cfg.merge_from_dict(cfg_options or {})
    _apply_settings(settings, cfg)
    modelscope_keys.translate(cfg)
    import_plugins(cfg.get("plugins") or [])
    return cfg


def _config_of_model(settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters in the model's `configuration.json`, which are the config if none is given."""
    if not isinstance(name := settings.get("model"), str | os.PathLike):
        return {}
    checker = Checker()
    file = None
    with checker.at("model.name_or_path"):
        revision = settings.get("model_revision") or options.get("model.revision")
        file = locate(os.fspath(name), revision, options.get("model.hub", "auto")).file(modelscope_keys.CONFIGURATION)
    checker.finish()
    return plain_hyperparameters(read_mapping(file)) if file else {}


def _apply_function(cfg: Config, function: Callable[[Config], Config | None]) -> Config:
    """Call a `cfg_modify_fn`. Such functions count on the sections that a `configuration.json` has."""
    for key in ("model", "preprocessor", "train", "evaluation", "train.hooks"):
        if cfg.safe_get(key) is None:
            cfg.merge_from_dict({key: [] if key.endswith("hooks") else {}})
    return Config(function(cfg) or cfg)


def _apply_settings(settings: Mapping[str, Any], cfg: Config) -> None:
    for name, value in settings.items():
        if name not in SETTINGS:
            raise ConfigError(f"{name}: a trainer takes no such argument. {peer_hint(name) or suggest(name, SETTINGS)}")
        if isinstance(value, nn.Module):
            value = cfg.safe_get("model.name_or_path") or getattr(value, "name_or_path", "") or type(value).__name__
        elif name == "use_fp16":
            value = "fp16" if value else None
        elif name == "device":
            value = {"gpu": "auto"}.get(str(value), str(value))
        if (key := SETTINGS[name]) and value is not None:
            cfg.merge_from_dict({key: os.fspath(value) if isinstance(value, os.PathLike) else value})


def take_lr_lambda(cfg: Config) -> Callable[[int], float] | None:
    """Take a LambdaLR's function out of the config, which holds JSON only, and name the type after the function."""
    if cfg.safe_get("train.lr_scheduler.type") != "LambdaLR":
        return None
    if not callable(function := cfg.train.lr_scheduler.pop("lr_lambda", None)):
        raise ConfigError("train.lr_scheduler.lr_lambda: LambdaLR needs a function. Set it in cfg_modify_fn.")
    cfg.train.lr_scheduler.type = f"LambdaLR({getattr(function, '__name__', type(function).__name__)})"
    return function
