"""Finds the trainer that a config names."""

from collections.abc import Mapping
from typing import Any

from framework.config import Checker
from framework.config.schema import RunConfig, Train
from framework.config.sections import with_long_forms
from framework.core import ConfigError, Registry
from framework.trainers.arguments import read_config
from framework.trainers.trainer import EpochBasedTrainer

TRAINERS = Registry("TRAINERS")


def build_trainer(name: str | None = None, default_args: Mapping[str, Any] | None = None) -> EpochBasedTrainer:
    """Build the trainer `name`, by default the config's `train.type`, with `default_args` as its arguments."""
    arguments = dict(default_args or {})
    source, modify, options = (arguments.pop(key, None) for key in ("cfg_file", "cfg_modify_fn", "cfg_options"))
    cfg = read_config(source, modify, options, {key: arguments.get(key) for key in ("model", "model_revision")})
    if name is not None:
        cfg.merge_from_dict({"train.type": name})
    try:
        trainer_class = TRAINERS.require(cfg.safe_get("train.type", Train.type), key="train.type")
    except ConfigError as error:
        checker = Checker()
        checker.section(RunConfig, with_long_forms(cfg.to_dict()))
        raise ConfigError([*error.problems, *checker.problems]) from None
    return trainer_class(cfg_file=cfg, **arguments)
