"""The checks of a config that need only the signatures of its components, and so no torch."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from framework.config import schema
from framework.config.checker import Checker
from framework.config.data_entries import entries_of, is_entry
from framework.config.extending import SWITCHED_SECTIONS
from framework.config.given_code import with_names
from framework.config.optimizing import AnyOptimizer, AnyScheduler, ParameterGroup
from framework.core import Registry
from framework.core.hub import check_path
from framework.core.registry import GivenName

Section = dict[str, Any]
NO_TRAINING_SET = "missing. Name a data file, a pattern, or a list of them."
# By registry, the arguments of a component that the framework passes itself.
SUPPLIED_ARGUMENTS = {
    "PARALLEL": ("module", "layout"),
    "OPTIMIZERS": ("params",),
    "LR_SCHEDULERS": ("optimizer", "start", "end", "last_epoch"),
    "PIPELINES": ("model",),
}
# By registry, the dataclass of the keys that a component's section takes whatever its type.
SHARED_KEYS = {"HOOKS": schema.AnyHook, "OPTIMIZERS": AnyOptimizer, "LR_SCHEDULERS": AnyScheduler}
DEFAULT_OPTIMIZER = "AdamW"
DEFAULT_SCHEDULER = "linear"
# The optimizers that default to the trainer's learning rate.
ADAM_OPTIMIZERS = "Adam", "AdamW", "AdamW8bit"
# No optimizer decays weights unless the config says so, although the classes of these would.
UNDECAYED_OPTIMIZERS = *ADAM_OPTIMIZERS, "Muon"
_EVALUATION_BATCH_SIZE = 64


class Defaults(Protocol):
    """The values that a trainer gives to the keys that a config leaves out."""

    @property
    def model(self) -> str:
        """The default of `model.type`."""

    @property
    def lr(self) -> float:
        """The default learning rate when all weights are trained."""

    @property
    def lora_lr(self) -> float:
        """The default learning rate with LoRA."""

    @property
    def global_batch_size(self) -> int:
        """The default number of rows per step."""


def check_sections(
    checker: Checker,
    given: Mapping[str, Any],
    defaults: Defaults,
    registries: Mapping[str, Registry],
    passed: Collection[str] = (),
    config_class: type[schema.RunConfig] = schema.RunConfig,
) -> Section:
    """Check a whole config, except for `train.loss` and the batch sizes.

    Args:
        checker: Collects the problems.
        given: The config as the user gave it.
        defaults: The trainer's defaults.
        registries: HOOKS, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS and PARALLEL, by name, and those that
            `with_names` takes.
        passed: Which of `model`, `train` and `val` the caller gave as Python objects, so that no path is needed.
        config_class: The schema, which may have a plug-in's keys.

    Returns:
        The config with its defaults filled in.
    """
    cfg = checker.section(config_class, {"train": {}, **with_long_forms(with_names(checker, given, registries))})
    train = cfg["train"]
    _refuse_unconverted(checker, cfg["unconverted"] or {})
    _check_models(checker, cfg, defaults.model, registries["MODELS"], passed)
    _check_dataset(checker, cfg["dataset"], passed, bool((train["rollout"] or {}).get("environment")))
    lr = defaults.lora_lr if cfg["model"].get("lora") else defaults.lr
    train["optimizer"] = _check_optimizer(checker, registries["OPTIMIZERS"], train["optimizer"], lr)
    scheduler = with_default_type(train["lr_scheduler"], DEFAULT_SCHEDULER)
    train["lr_scheduler"] = _check_component(checker, registries["LR_SCHEDULERS"], scheduler, "train.lr_scheduler")
    if cfg["parallel"] is not None:
        cfg["parallel"] = _check_component(checker, registries["PARALLEL"], cfg["parallel"], "parallel")
    train["hooks"] = [
        _check_component(checker, registries["HOOKS"], hook, f"train.hooks[{index}]")
        for index, hook in enumerate(train["hooks"] or [])
    ]
    if cfg["evaluation"]["metrics"] is not None:
        cfg["evaluation"]["metrics"] = check_metrics(checker, registries, cfg["evaluation"]["metrics"])
    return cfg


def with_long_forms(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a config in which `train.export: false` and `train.checkpoint: false` are spelt out."""
    train = given.get("train")
    if not isinstance(train, Mapping):
        return given
    spelt_out = {name: {"enabled": train[name]} for name in SWITCHED_SECTIONS if isinstance(train.get(name), bool)}
    return {**given, "train": {**train, **spelt_out}}


def with_default_type(section: object, default_type: str) -> object:
    """Return a component's section as a dict with its `type`. What is no name, mapping or None stays as it is."""
    if isinstance(section, str):
        return {"type": section}
    if section is None or isinstance(section, Mapping):
        return {"type": default_type, **(section or {})}
    return section


def check_metrics(checker: Checker, registries: Mapping[str, Registry], given: object) -> list[Section]:
    """Check `evaluation.metrics`, which is one metric or a list, and return a list of filled-in sections.

    The options of a reward are left for the trainer to check, since that needs the function itself.
    """
    sections = []
    for index, item in enumerate(given if isinstance(given, list) else [given]):
        section = {"type": item} if isinstance(item, str) else item
        if isinstance(section, Mapping) and names_reward(section, registries["METRICS"], registries["REWARDS"]):
            sections.append(dict(section))
        else:
            sections.append(checker.component(registries["METRICS"], item, f"evaluation.metrics[{index}]"))
    return sections


def names_reward(section: Mapping[str, Any], metrics: Registry, rewards: Registry) -> bool:
    """Return whether an entry of `evaluation.metrics` is a reward. A metric wins, unless a reward's keys are given."""
    name = section.get("type")
    has_rewards_keys = "name" in section or "pattern" in section
    is_name = isinstance(name, str) and rewards.get(name) is not None and (has_rewards_keys or not metrics.get(name))
    return is_name or isinstance(name, GivenName)


def check_batch_sizes(checker: Checker, cfg: Section, defaults: Defaults, replicas: int) -> None:
    """Fill in both dataloaders' `global_batch_size` in a checked config, for `replicas` data-parallel ranks."""
    # Beside an unknown optimizer type, the options have not been checked, and may hold anything.
    is_checked = checker.is_valid("train.optimizer.type")
    cumulative_iters = cfg["train"]["optimizer"].get("options", {}).get("cumulative_iters", 1) if is_checked else 1
    if cumulative_iters > 1 and cfg["train"]["dataloader"]["batch_size_per_gpu"] is None:
        checker.add(
            "train.optimizer.options.cumulative_iters",
            "it multiplies train.dataloader.batch_size_per_gpu, which is not set. Set that, or remove this key: "
            "global_batch_size is the rows of a step, and max_tokens bounds the memory.",
        )
    _fill_batch_size(checker, cfg, "train", cumulative_iters * replicas, defaults.global_batch_size)
    _fill_batch_size(checker, cfg, "evaluation", replicas, _EVALUATION_BATCH_SIZE)


def _fill_batch_size(checker: Checker, cfg: Section, key: str, batches_per_step: int, default: int) -> None:
    loader = cfg[key]["dataloader"]
    size = loader["global_batch_size"]
    implied_size = (loader["batch_size_per_gpu"] or 0) * batches_per_step
    if size and implied_size and size != implied_size:
        checker.add(
            f"{key}.dataloader.global_batch_size",
            f"it is {size}, but batch_size_per_gpu makes {implied_size} rows a step. Keep one of the two.",
        )
    loader["global_batch_size"] = size or implied_size or default


def _refuse_unconverted(checker: Checker, settings: Mapping[str, object]) -> None:
    for name, reason in settings.items():
        checker.add(
            f"unconverted.{name}",
            f"this setting of the original job was not carried over, so the result would differ: {reason} To train "
            "without it, remove this entry.",
        )


def _check_component(checker: Checker, registry: Registry, given: object, key: str) -> Section:
    return checker.component(
        registry, given, key, SUPPLIED_ARGUMENTS.get(registry.name, ()), SHARED_KEYS.get(registry.name)
    )


def _check_models(
    checker: Checker, cfg: Section, default_type: str, registry: Registry, passed: Collection[str]
) -> None:
    for key in schema.MODEL_ROLES:
        if key != "model" and cfg[key] is None:
            continue
        given = {"name_or_path": cfg[key]} if isinstance(cfg[key], str) else cfg[key]
        refused_keys = [] if key == "model" else ["lora", "freeze"]
        cfg[key] = checker.component(registry, with_default_type(given, default_type), key, refused_keys)
        if checker.is_valid(key) and key not in passed and cfg[key]["type"] == default_type:
            with checker.at(f"{key}.name_or_path"):
                check_path(cfg[key]["name_or_path"])


def _check_dataset(checker: Checker, section: Section, passed: Collection[str], has_environment: bool) -> None:
    if "train" not in passed:
        _check_entries(checker, section["train"], "dataset.train")
    if "val" not in passed:
        has_named_sets = isinstance(section["val"], dict) and not is_entry(section["val"])
        validation_sets = section["val"] if has_named_sets else {"": section["val"]}
        for name, given in validation_sets.items():
            _check_entries(checker, given, f"dataset.val.{name}".removesuffix("."))

    has_training_set = section["train"] or "train" in passed or has_environment  # That can make its own tasks.
    has_validation_set = section["val"] or "val" in passed
    # A validation set alone is enough to evaluate.
    if not has_training_set and not has_validation_set and checker.is_valid("dataset.train"):
        checker.add("dataset.train", NO_TRAINING_SET)
    if section["val_ratio"] and has_validation_set:
        checker.add("dataset.val_ratio", "there is a validation set already. Keep one of the two.")

    if isinstance(section["columns"], list):  # The names of a file's columns, in order.
        names = [name for name in section["columns"] if name]
        if len(names) > len(set(names)):
            checker.add("dataset.columns", "a name is listed twice. Write null for a column that is not used.")
        section["columns"] = {name: position for position, name in enumerate(section["columns"]) if name}


def _check_entries(checker: Checker, given: object, key: str) -> None:
    """Record the first problem of one data set's entries."""
    if given in (None, []):
        return
    with checker.at(key):
        entries = entries_of(given, key)
        if entries is None:
            raise ValueError('expected a file, a hub id, {"name_or_path": ...}, or a list of them.')
        for entry in entries:
            if entry.weight != 1 and key != "dataset.train":
                raise ValueError("only the rows of dataset.train can have a weight. Remove it.")
            if not entry.is_on_hub:
                entry.files(key)


def _check_optimizer(checker: Checker, registry: Registry, given: object, default_lr: float) -> Section:
    given = with_default_type(given, DEFAULT_OPTIMIZER)
    if isinstance(given, dict) and given["type"] in ADAM_OPTIMIZERS:
        given = {"lr": default_lr, **given}
    if isinstance(given, dict) and given["type"] in UNDECAYED_OPTIMIZERS:
        given = {"weight_decay": 0.0, **given}
    optimizer = _check_component(checker, registry, given, "train.optimizer")
    if isinstance(given, dict) and "lr" in optimizer and "lr" not in given:
        checker.add("train.optimizer.lr", f"missing. Only Adam and AdamW have a default; give one for {given['type']}.")
    if checker.is_valid("train.optimizer") and "options" in optimizer:
        groups = optimizer["options"]["groups"]
        for index, group in enumerate(groups):
            groups[index] = _check_group(checker, optimizer, group, f"train.optimizer.options.groups[{index}]")
    return optimizer


def _check_group(checker: Checker, optimizer: Section, given: object, key: str) -> Section:
    group = checker.section(ParameterGroup, given, key)
    try:
        re.compile(group.get("pattern") or "")
    except re.error as error:
        checker.add(
            f"{key}.pattern", f"'{group['pattern']}' is not a regular expression ({error}). Write .* for any text."
        )
    for name in ("lr", "weight_decay"):
        if group[name] is not None and name not in optimizer:
            checker.add(f"{key}.{name}", f"{optimizer['type']} has no such setting. Remove it.")
    return group
