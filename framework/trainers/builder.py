"""Gathers a trainer's config from its arguments, and finds the trainer that it names."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from framework.core.checker import Checker
from framework.core.config import Config
from framework.core.errors import ConfigError
from framework.core.plugins import import_plugin
from framework.core.registry import Registry
from framework.trainers.schema import Root, Train

TRAINERS = Registry("TRAINERS")

ConfigSource = str | PathLike[str] | Mapping[str, Any] | None


def read_config(
    cfg_file: ConfigSource,
    cfg_modify_fn: Callable[[Config], Config | None] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Config:
    """The config as given, unchecked. Its plug-ins are imported."""
    cfg = Config.from_file(cfg_file) if isinstance(cfg_file, str | PathLike) else Config(dict(cfg_file or {}))
    if cfg_modify_fn is not None:
        cfg = Config(cfg_modify_fn(cfg) or cfg)
    cfg.merge_from_dict(cfg_options or {})
    checker = Checker()
    plugins = cfg.get("plugins") or []
    for plugin in plugins if isinstance(plugins, list) else [plugins]:
        with checker.at("plugins"):
            import_plugin(str(plugin))
    checker.finish()
    return cfg


def build_trainer(name: str | None = None, default_args: Mapping[str, Any] | None = None) -> Any:
    """Build the trainer `name`, by default the config's `train.type`, with `default_args` as its arguments."""
    arguments = dict(default_args or {})
    cfg = read_config(*(arguments.pop(key, None) for key in ("cfg_file", "cfg_modify_fn", "cfg_options")))
    if name is not None:
        cfg.merge_from_dict({"train.type": name})
    try:
        trainer_class = TRAINERS.require(cfg.safe_get("train.type", Train.type), key="train.type")
    except ConfigError as error:
        checker = Checker()
        checker.section(Root, cfg.to_dict())
        raise ConfigError([*error.problems, *checker.problems]) from None
    return trainer_class(cfg_file=cfg, **arguments)
