"""Finds most mistakes of a config before torch is imported, which takes seconds.

It runs the trainer's own checks against the components as the JSON Schema describes them. The trainer repeats these
checks with the real classes, and goes on to those that need the model or the device.
"""

from collections.abc import Mapping
from typing import Any

from framework.cli.schema_file import load_registries
from framework.config import Config, modelscope_keys, schema
from framework.config.checker import Checker, parameter_names
from framework.config.sections import check_batch_sizes, check_sections, with_default_type, with_long_forms
from framework.core.registry import DEFAULT_GROUP, Registry


def precheck(given: Config) -> None:
    """Raise one ConfigError with every problem that can be found without torch. `given` is not changed."""
    cfg = Config(given.to_dict())
    modelscope_keys.translate(cfg, quietly=True)
    checker, registries = Checker(), load_registries()
    defaults = None
    if not cfg.get("plugins"):  # With plug-ins, any component's name may be one that they register.
        with checker.at("train.type"):
            defaults = registries["TRAINERS"].require(cfg.safe_get("train.type", schema.Train.type), key="train.type")
    if defaults is None:
        if cfg.get("plugins") and isinstance(cfg.get("train"), dict):  # They may add keys to this section.
            cfg.train = {key: value for key, value in cfg.train.items() if key in parameter_names(schema.Train)}
        checker.section(schema.RunConfig, with_long_forms(cfg.to_dict()))
    else:
        filled = check_sections(checker, cfg.to_dict(), defaults, registries)
        _check_loss(checker, with_default_type(filled["train"]["loss"], defaults.loss), registries["LOSSES"])
        check_batch_sizes(checker, filled, defaults, replicas=1)
    checker.finish()


def _check_loss(checker: Checker, section: Any, registry: Registry) -> None:
    """Check a single loss. Mixes, and options that belong to other losses, are left to the trainer."""
    if isinstance(section, str):
        section = {"type": section}
    if not isinstance(section, Mapping) or not isinstance(section["type"], str):
        return
    left_to_trainer = {"loss_weights"}.union(*map(parameter_names, registry.modules[DEFAULT_GROUP].values()))
    if loss := registry.get(section["type"]):
        left_to_trainer -= parameter_names(loss)
    checked_here = {key: value for key, value in section.items() if key not in left_to_trainer}
    checker.component(registry, checked_here, "train.loss")
