"""Finds most mistakes of a config before torch is imported. The trainer's own check repeats these, and goes on."""

import gc
from collections.abc import Mapping
from typing import Any

from framework.cli.signatures import stand_in_registries
from framework.core.config import Config, modelscope_keys, schema
from framework.core.config.checker import Checker, parameter_names
from framework.core.config.sections import check_batch_sizes, check_sections, with_default_type
from framework.core.registry import Registry


def precheck(given: Config) -> None:
    cfg, checker = Config(given.to_dict()), Checker()
    modelscope_keys.translate(cfg, quietly=True)
    gc.disable()  # Parsing makes many objects and no garbage, and collecting would double its time.
    try:
        registries, trainer = stand_in_registries(), None
    finally:
        gc.enable()
    is_readable = registries["OPTIMIZERS"].get("AdamW") and registries["LR_SCHEDULERS"].get("StepLR")
    if is_readable and not cfg.get("plugins"):  # With plug-ins, any name may be one of theirs.
        with checker.at("train.type"):
            trainer = registries["TRAINERS"].require(cfg.safe_get("train.type", schema.Train.type), key="train.type")
    if trainer is None:
        checker.section(schema.Root, cfg.to_dict())
    else:
        filled = check_sections(checker, cfg.to_dict(), trainer.objective, registries)
        _loss(checker, with_default_type(filled["train"]["loss"], trainer.objective.loss), registries["LOSSES"])
        check_batch_sizes(checker, filled, trainer.objective, replicas=1)
    checker.finish()


def _loss(checker: Checker, section: Any, registry: Registry) -> None:
    """Mixes, and the options of other losses, are left to the trainer."""
    section = {"type": section} if isinstance(section, str) else section
    if isinstance(section, Mapping) and isinstance(section["type"], str):
        others = {"loss_weights"}.union(*map(parameter_names, registry.modules["default"].values()))
        own = parameter_names(component) if (component := registry.get(section["type"])) else set()
        checker.component(registry, {k: v for k, v in section.items() if k in own or k not in others}, "train.loss")
