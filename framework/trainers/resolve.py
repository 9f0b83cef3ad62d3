"""Checks a whole config against the real components, without loading weights, and fills in every default."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from framework.core.config import Config, modelscope_keys
from framework.core.config.checker import Checker
from framework.core.config.lora import ALL_LINEAR, PEFT_OPTIONS, Lora
from framework.core.config.resolved import RunConfig
from framework.core.config.schema import Generation
from framework.core.config.sections import (
    ADAM_OPTIMIZERS,
    Section,
    check_batch_sizes,
    check_metrics,
    check_sections,
    with_default_type,
)
from framework.core.errors import suggest
from framework.core.runtime.device import pick_runtime
from framework.hooks import HOOKS
from framework.hooks.base import priority_value
from framework.hooks.trackers import check_trackers
from framework.losses import LOSSES, build_loss, check_loss
from framework.metrics import METRICS
from framework.models import MODELS, ModelSource, model_source
from framework.models.routers import find_routers
from framework.objectives import Objective
from framework.optim import LR_SCHEDULERS, OPTIMIZERS, build_optimizer, build_schedule
from framework.parallel import PARALLEL
from framework.parallel.section import check_parallel, strategy_traits
from framework.trainers.cautions import warn_of_unlikely_settings

_REGISTRIES = {registry.name: registry for registry in (HOOKS, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, PARALLEL)}
_KEYS_OF_SOME_TRAINERS = {
    **dict.fromkeys(("train.rewards", "train.rollout"), "grpo-trainer"),
    **dict.fromkeys(("teacher", "train.on_policy", "train.teacher_top_k"), "distill-trainer"),
}


def resolve_arguments(
    given: Config, rebuild: Callable[[Config], Config], objective: type[Objective], passed: Mapping[str, Any]
) -> RunConfig:
    """Return the checked config of a trainer.

    Args:
        given: The config from the trainer's arguments.
        rebuild: The trainer's `rebuild_config`.
        objective: The class of the trainer's objective.
        passed: What the caller gave as objects, or None for each of `model`, `train`, `val`, `scheduler` and
            `lr_lambda`.
    """
    if passed["scheduler"] is not None and given.safe_get("train.lr_scheduler") is None:
        given.merge_from_dict({"train.lr_scheduler": {}})  # Or the default schedule would add its warm-up.
    given = rebuild(given)
    modelscope_keys.translate(given)
    datasets = [split for split in ("train", "val") if passed[split] is not None]
    warn_of_unlikely_settings(given)
    if passed["lr_lambda"] is None:
        return resolve_config(given, objective, passed["model"], datasets)
    # The function belongs to this trainer alone, so it is in no registry. It takes the keys that `constant` takes.
    name, given.train.lr_scheduler.type = given.train.lr_scheduler.type, "constant"
    resolved = resolve_config(given, objective, passed["model"], datasets)
    resolved.train.lr_scheduler.type = name
    return resolved


def resolve_config(
    given: Config, objective: type[Objective], model: Any = None, datasets: Collection[str] = ()
) -> RunConfig:
    """Return the config with all defaults, or raise one ConfigError with every problem.

    `model` and the named `datasets` were passed as objects, so their keys need not be set.
    """
    checker, passed = Checker(), list(datasets) if model is None else [*datasets, "model"]
    cfg = check_sections(checker, given.to_dict(), objective.defaults, _REGISTRIES, passed)
    train = cfg["train"]
    with checker.at("device"):
        pick_runtime(cfg["device"], train["precision"])
    source = _check_models(checker, cfg, objective.defaults.model, model, given.safe_get("model.lora") or {})
    if source is not None and source.adapter is not None and _has_default_rate(given, train):
        train["optimizer"]["lr"] = objective.defaults.lora_lr  # The config alone did not show that LoRA is trained.
    _check_loss(checker, cfg, objective)
    for key, trainers in _KEYS_OF_SOME_TRAINERS.items():
        if given.safe_get(key) and key not in objective.own_keys:
            checker.add(key, f"{train['type']} does not use it. Remove it, or set train.type to {trainers}.")
    objective.check_config(checker, cfg)
    _check_columns(checker, cfg["dataset"]["columns"], objective.field_names(cfg))
    _check_router_loss(checker, cfg, source)
    if train["activation_offload"] is True and train["activation_checkpointing"] is False:
        checker.add(
            "train.activation_offload",
            "it moves activation checkpoints, and train.activation_checkpointing is false. Remove one of the two.",
        )
    _check_optimizer(checker, train)
    check_batch_sizes(checker, cfg, objective.defaults, check_parallel(checker, cfg, source))
    _check_hook_priorities(checker, train["hooks"])
    check_trackers(checker, train["logging"]["report_to"])
    _check_metrics(checker, cfg, objective)
    if not (train["export"]["merge_lora"] or cfg["model"].get("lora")) and source is not None:
        checker.add("train.export.merge_lora", "the model has no LoRA to leave unmerged. Remove this key.")
    if train["max_epochs"] is None and train["max_iters"] is None:
        train["max_epochs"] = objective.defaults.max_epochs
    checker.finish()
    resolved: Any = Config(cfg)
    return resolved


def _has_default_rate(given: Config, train: Section) -> bool:
    optimizer = given.safe_get("train.optimizer")
    is_given = isinstance(optimizer, Mapping) and "lr" in optimizer
    return not is_given and train["optimizer"].get("type") in ADAM_OPTIMIZERS


def _check_models(checker: Checker, cfg: Section, model_type: str, model: Any, lora: Section) -> ModelSource | None:
    """Check the sections of all models, and return the source of the trained model if nothing is wrong with it."""
    sources = {}
    for key in ("model", "ref_model", "teacher"):
        if cfg[key] is None or not checker.is_valid(key):
            continue
        with checker.at(key):
            source = sources[key] = model_source(cfg[key], key, model if key == "model" else None)
            expected = MODELS.get(model_type)
            if not isinstance(source, expected) and source.auto_class != expected.auto_class:
                checker.add(f"{key}.type", f"{cfg['train']['type']} takes '{model_type}' models. Remove this key.")
            source.check()
            if key == "model" and source.adapter_lora is not None:
                actual = dataclasses.asdict(source.adapter_lora)
                _check_same_adapter(checker, lora, actual)
                # The adapter's files decide peft's other options, which older checkpoints do not record.
                cfg[key]["lora"] = {name: value for name, value in actual.items() if name not in PEFT_OPTIONS}
            if source.quantization and "quantization" in cfg[key]:  # An adapter may have brought it.
                cfg[key]["quantization"] = source.quantization
    return sources["model"] if checker.is_valid("model") else None


def _check_same_adapter(checker: Checker, configured: Section, actual: Section) -> None:
    spelt_out = Lora(**configured)
    for name in configured:
        value, present = (
            sorted(one) if isinstance(one, list) else one for one in (getattr(spelt_out, name), actual[name])
        )
        # peft stores `all-linear` as the names that it stood for.
        if value not in (present, ALL_LINEAR):
            checker.add(
                f"model.lora.{name}", f"training continues an adapter that has {actual[name]}. Remove this key."
            )


def _check_router_loss(checker: Checker, cfg: Section, source: ModelSource | None) -> None:
    key = "train.router_loss_coefficient"
    if not checker.is_valid(key) or not cfg["train"]["router_loss_coefficient"]:
        return
    if cfg["train"]["compile"] is True:
        checker.add(key, "it cannot read the routers of compiled layers. Remove it, or train.compile.")
    if checker.is_valid("parallel") and strategy_traits(cfg).layout.processes > 1:
        checker.add(
            key,
            "it needs all layers and tokens of a micro-batch on one rank, and the megatron section splits the model. "
            "Remove it, or use DistributedDataParallel, FullyShardedDataParallel or DeepSpeed.",
        )
    if source is not None:
        with checker.at(key):
            find_routers(source.meta_model)


def _check_columns(checker: Checker, columns: Section, fields: Collection[str]) -> None:
    for field, column in columns.items():
        if field not in fields:
            hint = f'Our name comes first: {{"{column}": "{field}"}}.' if column in fields else suggest(field, fields)
            checker.add(f"dataset.columns.{field}", f"not a field of this trainer's rows. {hint}")


def _check_loss(checker: Checker, cfg: Section, objective: type[Objective]) -> None:
    default = objective.defaults.loss
    section = cfg["train"]["loss"] = check_loss(checker, with_default_type(cfg["train"]["loss"], default))
    if not checker.is_valid("train.loss"):
        return
    with checker.at("train.loss"):
        loss = build_loss(section)
        if not isinstance(loss, objective.loss_family):
            checker.add(
                "train.loss.type",
                f"{section['type']!r} is no {objective.loss_family.__name__}, which {cfg['train']['type']} needs. "
                f"Use '{default}', or another train.type.",
            )
        elif cfg["ref_model"] is not None and not loss.uses_reference:
            checker.add("ref_model", f"the loss {section['type']!r} uses no reference model here. Remove this section.")


def _check_optimizer(checker: Checker, train: Section) -> None:
    """Optimizers and schedulers check their own values, so they are built once for a dummy parameter."""
    if checker.is_valid("train.optimizer"):
        with checker.at("train.optimizer"):
            optimizer = build_optimizer(train["optimizer"], [torch.zeros(2, 2, requires_grad=True)])
            if checker.is_valid("train.lr_scheduler"):
                build_schedule(train["lr_scheduler"], optimizer, total_steps=1, steps_per_epoch=1)


def _check_hook_priorities(checker: Checker, hooks: list[Section]) -> None:
    for index, hook in enumerate(hooks):
        if hook.get("priority") is not None:
            with checker.at(f"train.hooks[{index}].priority"):
                priority_value(hook["priority"])


def _check_metrics(checker: Checker, cfg: Section, objective: type[Objective]) -> None:
    """Fill in the default metrics, and turn generation on if a metric needs text."""
    evaluation = cfg["evaluation"]
    if evaluation["metrics"] is None:
        # The registered loss may be a builder function, or missing.
        names = getattr(LOSSES.get(str(cfg["train"]["loss"]["type"])), "default_metrics", None)
        evaluation["metrics"] = check_metrics(
            checker, METRICS, list(objective.defaults.metrics if names is None else names)
        )
    for index, section in enumerate(evaluation["metrics"]):
        key = f"evaluation.metrics[{index}]"
        if checker.is_valid(key):
            with checker.at(key):
                metric = METRICS.build_from_cfg(section)
                if getattr(metric, "reads", None) not in (None, objective.metric_input, objective.values_key):
                    checker.add(key, f"{section['type']!r} does not measure this trainer's models. Remove it.")
                elif getattr(metric, "needs_text", False):
                    evaluation["generation"] = evaluation["generation"] or vars(Generation())
