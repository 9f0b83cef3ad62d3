"""Checks a whole config, without loading weights, and fills in every default."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from framework.core.config import Config
from framework.core.config.checker import Checker
from framework.core.config.schema import Generation
from framework.core.config.sections import Section, check_batch_sizes, check_metrics, check_sections, with_default_type
from framework.core.errors import suggest
from framework.core.runtime.device import pick_runtime
from framework.data import RowParser
from framework.hooks import HOOKS
from framework.hooks.base import priority_value
from framework.losses import LOSSES, build_loss, check_loss
from framework.metrics import METRICS
from framework.models import MODELS, ModelSource, model_source
from framework.objectives.base import Objective
from framework.optim import LR_SCHEDULERS, OPTIMIZERS, build_optimizer, build_schedule
from framework.parallel import PARALLEL
from framework.parallel.section import check_parallel

_REGISTRIES = {registry.name: registry for registry in (HOOKS, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, PARALLEL)}


def resolve_config(given: Config, objective: Objective, model: Any = None, datasets: Collection[str] = ()) -> Config:
    """Raise one ConfigError with every problem. `model` and the named `datasets` were passed in as objects."""
    checker, passed = Checker(), [*datasets, *["model"] * (model is not None)]
    cfg = check_sections(checker, given.to_dict(), objective, _REGISTRIES, passed)
    train = cfg["train"]
    with checker.at("device"):
        pick_runtime(cfg["device"], train["precision"])
    source = _models(checker, cfg, objective, model, given.safe_get("model.lora") or {})
    _columns(checker, cfg["dataset"], objective)
    _loss(checker, cfg, objective)
    _optimization(checker, train)
    check_batch_sizes(checker, cfg, objective, check_parallel(checker, cfg, source))
    _observers(checker, cfg, objective)
    if not (train["export"]["merge_lora"] or cfg["model"].get("lora")) and source is not None:
        checker.add("train.export.merge_lora", "the model has no LoRA to leave unmerged. Remove this key.")
    if train["max_epochs"] is None and train["max_iters"] is None:
        train["max_epochs"] = objective.max_epochs
    checker.finish()
    return Config(cfg)


def _models(checker: Checker, cfg: Section, objective: Objective, model: Any, lora: Section) -> ModelSource | None:
    """Returns the trained model's source, if nothing is wrong with it."""
    sources = {}
    for key in ("model", "ref_model") if cfg["ref_model"] is not None else ("model",):
        section = cfg[key]
        if not checker.is_valid(key):
            continue
        with checker.at(key):
            source = sources[key] = model_source(section, key, model if key == "model" else None)
            if source.auto_class != MODELS.get(objective.model).auto_class:
                checker.add(f"{key}.type", f"{cfg['train']['type']} takes '{objective.model}' models. Remove this key.")
            source.check()
            if key == "model" and source.adapter_lora is not None:
                section["lora"] = dataclasses.asdict(source.adapter_lora)
                _same_adapter(checker, lora, section["lora"])
    return sources["model"] if checker.is_valid("model") else None


def _same_adapter(checker: Checker, wanted: Section, actual: Section) -> None:
    for name, value in wanted.items():
        if name == "target_modules" and isinstance(value, list):
            value = sorted(value)
        # peft stores `all-linear` as the names that it stood for.
        if value not in (actual[name], "all-linear"):
            checker.add(
                f"model.lora.{name}", f"training continues an adapter that has {actual[name]}. Remove this key."
            )


def _columns(checker: Checker, section: Section, objective: Objective) -> None:
    known = RowParser(objective.rows).field_names
    for ours, theirs in section["columns"].items():
        if ours not in known:
            hint = f'Our name comes first: {{"{theirs}": "{ours}"}}.' if theirs in known else suggest(ours, known)
            checker.add(f"dataset.columns.{ours}", f"not a field of this trainer's rows. {hint}")


def _loss(checker: Checker, cfg: Section, objective: Objective) -> None:
    section = cfg["train"]["loss"] = check_loss(checker, with_default_type(cfg["train"]["loss"], objective.loss))
    if not checker.is_valid("train.loss"):
        return
    with checker.at("train.loss"):
        loss = build_loss(section)
        if not isinstance(loss, objective.loss_family):
            checker.add(
                "train.loss.type",
                f"{section['type']!r} is no {objective.loss_family.__name__}, which {cfg['train']['type']} needs. "
                f"Use '{objective.loss}', or another train.type.",
            )
        elif cfg["ref_model"] is not None and not loss.uses_reference:
            checker.add("ref_model", f"the loss {section['type']!r} uses no reference model here. Remove this section.")


def _optimization(checker: Checker, train: Section) -> None:
    optimizer, scheduler = train["optimizer"], train["lr_scheduler"]
    # The classes check their own values, so they are tried on a stand-in.
    if checker.is_valid("train.optimizer"):
        with checker.at("train.optimizer"):
            stand_in = build_optimizer(optimizer, [torch.zeros(2, 2, requires_grad=True)])
            if checker.is_valid("train.lr_scheduler"):
                build_schedule(scheduler, stand_in, total_steps=1, steps_per_epoch=1)


def _observers(checker: Checker, cfg: Section, objective: Objective) -> None:
    for index, hook in enumerate(cfg["train"]["hooks"]):
        if hook.get("priority") is not None:
            with checker.at(f"train.hooks[{index}].priority"):
                priority_value(hook["priority"])

    metrics = cfg["evaluation"]["metrics"]
    if metrics is None:
        loss = LOSSES.get(str(cfg["train"]["loss"]["type"]))
        metrics = check_metrics(checker, METRICS, list(getattr(loss, "default_metrics", objective.metrics)))
    cfg["evaluation"]["metrics"] = metrics
    for index in range(len(metrics)):
        key = f"evaluation.metrics[{index}]"
        if checker.is_valid(key):
            with checker.at(key):
                metric = METRICS.build_from_cfg(metrics[index])
                if getattr(metric, "reads", None) not in (None, objective.gives):
                    checker.add(key, f"{metrics[index]['type']!r} does not measure this trainer's models. Remove it.")
                elif getattr(metric, "needs_text", False):
                    cfg["evaluation"]["generation"] = cfg["evaluation"]["generation"] or vars(Generation())
