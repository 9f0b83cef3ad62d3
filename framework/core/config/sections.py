"""The checks of a config that need only the signatures of its components, and so no torch."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from framework.core.config import schema
from framework.core.config.checker import Checker
from framework.core.config.data_entries import entries_of, find_files, is_entry
from framework.core.hub import check_path
from framework.core.registry import Registry

NO_TRAINING_SET = "missing. Name a data file, a pattern, or a list of them."
Section = dict[str, Any]
SUPPLIED_ARGUMENTS = {
    "PARALLEL": ("module", "layout"),
    "OPTIMIZERS": ("params",),
    "LR_SCHEDULERS": ("optimizer", "start", "end", "last_epoch"),
    "PIPELINES": ("model",),
}
"""By registry, the arguments of a component that the framework passes itself."""


class Defaults(Protocol):
    """What a trainer gives a config that is silent."""

    @property
    def model(self) -> str: ...
    @property
    def lr(self) -> float: ...
    @property
    def lora_lr(self) -> float: ...
    @property
    def global_batch_size(self) -> int: ...


def check_sections(
    checker: Checker,
    given: Mapping[str, Any],
    defaults: Defaults,
    registries: Mapping[str, Registry],
    passed: Collection[str] = (),
) -> Section:
    """The config with its defaults filled in, but for `train.loss`. `passed` names what the caller gave as objects:
    `model`, `train` and `val`."""
    cfg = checker.section(schema.Root, given)
    _models(checker, cfg, defaults.model, registries["MODELS"], passed)
    _dataset(checker, cfg["dataset"], passed)
    _optimization(checker, cfg["train"], defaults.lora_lr if cfg["model"].get("lora") else defaults.lr, registries)
    if cfg["parallel"] is not None:
        cfg["parallel"] = checker.component(
            registries["PARALLEL"], cfg["parallel"], "parallel", SUPPLIED_ARGUMENTS["PARALLEL"]
        )
    cfg["train"]["hooks"] = [
        checker.component(registries["HOOKS"], hook, f"train.hooks[{index}]", shared=schema.AnyHook)
        for index, hook in enumerate(cfg["train"]["hooks"] or [])
    ]
    if cfg["evaluation"]["metrics"] is not None:
        cfg["evaluation"]["metrics"] = check_metrics(checker, registries["METRICS"], cfg["evaluation"]["metrics"])
    return cfg


def with_default_type(section: Any, default_type: str) -> Any:
    """A component's section, in which `type` may be left out."""
    return {"type": default_type, **(section or {})} if section is None or isinstance(section, Mapping) else section


def check_metrics(checker: Checker, registry: Registry, given: Any) -> list[Section]:
    listed = given if isinstance(given, list) else [given]
    return [checker.component(registry, one, f"evaluation.metrics[{index}]") for index, one in enumerate(listed)]


def check_batch_sizes(checker: Checker, cfg: Section, defaults: Defaults, replicas: int) -> None:
    repeats = cfg["train"]["optimizer"].get("options", {}).get("cumulative_iters", 1)
    for key, factor, default in (("train", repeats, defaults.global_batch_size), ("evaluation", 1, 64)):
        loader = cfg[key]["dataloader"]
        size, per_device = loader["global_batch_size"], loader["batch_size_per_gpu"]
        per_step = per_device and per_device * factor * replicas
        if per_device is None and factor > 1:
            checker.add(
                "train.optimizer.options.cumulative_iters",
                "it multiplies train.dataloader.batch_size_per_gpu, which is not set. Set that, or remove this key: "
                "global_batch_size is the rows of a step, and max_tokens bounds the memory.",
            )
        if per_device is not None and size not in (None, per_step):
            checker.add(
                f"{key}.dataloader.global_batch_size",
                f"it is {size}, but batch_size_per_gpu makes {per_step} rows a step. Keep one of the two.",
            )
        loader["global_batch_size"] = size or per_step or default


def _models(checker: Checker, cfg: Section, kind: str, registry: Registry, passed: Collection[str]) -> None:
    for key in ("model", "ref_model") if cfg["ref_model"] is not None else ("model",):
        given = {"name_or_path": cfg[key]} if isinstance(cfg[key], str) else cfg[key]
        cfg[key] = checker.component(
            registry, with_default_type(given, kind), key, ["lora"] if key == "ref_model" else []
        )
        if checker.is_valid(key) and key not in passed and cfg[key]["type"] == kind:
            with checker.at(f"{key}.name_or_path"):
                check_path(cfg[key]["name_or_path"])


def _dataset(checker: Checker, section: Section, passed: Collection[str]) -> None:
    for split in ("train", "val"):
        is_named = split == "val" and isinstance(section[split], dict) and not is_entry(section[split])
        for name, given in (section[split] if is_named else {"": section[split]}).items():
            if given not in (None, []) and split not in passed:
                with checker.at(key := f"dataset.{split}.{name}".removesuffix(".")):
                    _entries(given, key)
    # A validation set alone is enough to evaluate.
    if not (section["train"] or section["val"] or {"train", "val"} & set(passed)) and checker.is_valid("dataset.train"):
        checker.add("dataset.train", NO_TRAINING_SET)
    if section["val_ratio"] and (section["val"] or "val" in passed):
        checker.add("dataset.val_ratio", "there is a validation set already. Keep one of the two.")
    if isinstance(section["columns"], list):  # The names of a file's columns, in order.
        if len(named_columns := list(filter(None, section["columns"]))) > len(set(named_columns)):
            checker.add("dataset.columns", "a name is listed twice. Write null for a column that is not used.")
        section["columns"] = {ours: number for number, ours in enumerate(section["columns"]) if ours}


def _entries(given: Any, key: str) -> None:
    if (entries := entries_of(given, key)) is None:
        raise ValueError('expected a file, a hub id, {"name_or_path": ...}, or a list of them.')
    for entry in entries:
        if entry.weight != 1 and key != "dataset.train":
            raise ValueError("only the rows of dataset.train can have a weight. Remove it.")
        if not entry.is_on_hub:
            find_files(entry.name_or_path)


def _optimization(checker: Checker, train: Section, lr: float, registries: Mapping[str, Registry]) -> None:
    given = with_default_type(
        {"type": train["optimizer"]} if isinstance(train["optimizer"], str) else train["optimizer"], "AdamW"
    )
    if isinstance(given, dict) and given["type"] in ("Adam", "AdamW"):
        given = {"lr": lr, "weight_decay": 0.0, **given}
    optimizer = checker.component(
        registries["OPTIMIZERS"], given, "train.optimizer", SUPPLIED_ARGUMENTS["OPTIMIZERS"], schema.AnyOptimizer
    )
    if "lr" in optimizer and "lr" not in given:
        checker.add("train.optimizer.lr", f"missing. Only Adam and AdamW have a default; give one for {given['type']}.")

    given = {"options": {"warmup": {}}} if train["lr_scheduler"] is None else train["lr_scheduler"]
    supplied = SUPPLIED_ARGUMENTS["LR_SCHEDULERS"]
    scheduler = checker.component(
        registries["LR_SCHEDULERS"],
        with_default_type(given, "linear"),
        "train.lr_scheduler",
        supplied,
        schema.AnyScheduler,
    )
    train.update(optimizer=optimizer, lr_scheduler=scheduler)
