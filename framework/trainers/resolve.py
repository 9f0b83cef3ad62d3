"""Checks a whole config against the real components, without loading weights, and fills in every default."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.optim.lr_scheduler import LRScheduler

from framework.config import Checker, Config
from framework.config.data_sections import Dataset
from framework.config.frozen import as_json, frozen_section
from framework.config.lora import ALL_LINEAR, PEFT_OPTIONS, Lora
from framework.config.modelscope_keys import PublishedTask
from framework.config.schema import MODEL_ROLES, Generation, Megatron, RunConfig, Train, with_extra_keys
from framework.config.sections import (
    ADAM_OPTIMIZERS,
    Section,
    check_batch_sizes,
    check_metrics,
    check_sections,
    with_default_type,
)
from framework.core import Model, Tokenizer, suggest
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.data.layouts.templates import FieldTemplates
from framework.hooks import HOOKS
from framework.hooks.base import priority_value
from framework.hooks.trackers import check_trackers
from framework.losses import LOSSES, build_loss, check_loss
from framework.memory.cluster import runtime_of_run
from framework.metrics import METRICS
from framework.models import MODELS, ModelSource, model_source
from framework.models.routers import find_routers
from framework.objectives import Objective, SftObjective
from framework.objectives.metric_inputs import build_metric, is_reward
from framework.optim import LR_SCHEDULERS, OPTIMIZERS, build_optimizer, build_schedule
from framework.parallel import PARALLEL
from framework.parallel.section import check_parallel, configured_layout, strategy_traits
from framework.rl import ENVIRONMENTS, REWARDS, TOOLS
from framework.rl.rewards.base import check_reward
from framework.trainers.begun_run import BegunRun
from framework.trainers.completion_limit import default_completion_limit

_REGISTRIES = {
    registry.name: registry
    for registry in (HOOKS, LR_SCHEDULERS, METRICS, MODELS, OPTIMIZERS, PARALLEL, REWARDS, TOOLS, ENVIRONMENTS)
}
_KEYS_OF_SOME_TRAINERS = {
    **dict.fromkeys(("train.rewards", "train.rollout"), "grpo-trainer"),
    **dict.fromkeys(("teacher", "train.on_policy", "train.teacher_top_k"), "distill-trainer"),
}
_WARMUP = "train.lr_scheduler.options.warmup"
_BY_EPOCH = "train.lr_scheduler.options.by_epoch"
# For the task of each kind of model, the hubs' other names for it.
_SAME_TASKS = {
    "text-generation": ("chat", "conversational", "text2text-generation", "image-text-to-text", "any-to-any"),
    "sentence-embedding": ("sentence-similarity", "feature-extraction"),
    "text-classification": ("sentiment-classification", "nli"),
}
_TRAINERS_OF_TASKS = {
    "text-generation": "sft-trainer",
    "sentence-embedding": "embedding-trainer",
    "text-ranking": "reranker-trainer",
    "reward": "reward-trainer",
    "text-classification": "classification-trainer",
}


@dataclass(frozen=True)
class GivenObjects:
    """What the caller has given a trainer as Python objects, in place of keys of the config. Each may be None."""

    model: Model | None = None
    train_rows: object = None
    val_rows: object = None
    scheduler: LRScheduler | None = None
    lr_lambda: Callable[[int], float] | None = None
    tokenizer: Tokenizer | None = None


@dataclass(frozen=True)
class ResolvedConfig:
    """A checked config, with the device and the precision that it stands for.

    Attributes:
        kept_defaults: The keys that the config leaves open, and for which the run in its work folder has another value
            than a new run would get. That run goes on with its own.
        announcement: A sentence on the earlier defaults that are kept, also from `train.resume_from`, if any are.
    """

    cfg: RunConfig
    runtime: Runtime
    kept_defaults: tuple[str, ...]
    announcement: str | None


def resolve_config(
    given: Config, objective: type[Objective], objects: GivenObjects, extra_keys: Sequence[type], resumes: bool
) -> ResolvedConfig:
    """Return the config with all defaults, or raise one ConfigError with every problem.

    Args:
        given: The config as the user and the trainer's `rebuild_config` have left it.
        objective: The class of the trainer's objective.
        objects: What replaces keys of the config, which then need not be set.
        extra_keys: The dataclasses of the keys that the trainer and its objective add to the section `train`.
        resumes: Whether a run that is in the work folder will be continued.
    """
    checker = Checker()
    config_class = with_extra_keys(extra_keys)
    values = _with_defaults(checker, given, objective, objects, config_class)
    begun = BegunRun.find(values["train"]["work_dir"], resumes, values["train"].get("resume_from"))
    begun.keep_defaults(values, given)
    source = _fill_in_dependent_keys(checker, values, given, objective, objects, begun)
    cfg = None
    with checker.at("train"):  # A plug-in's nested section may check its own values.
        cfg = frozen_section(config_class, values)
    if cfg is not None:
        _check_together(checker, cfg, objective, source)
    checker.finish()
    train = values["train"]
    if objects.lr_lambda is not None:
        train["lr_scheduler"]["type"] = given.train.lr_scheduler.type
    runtime = runtime_of_run(values["device"], train["precision"])
    if train["precision"] == "auto":
        runtime = begun.runtime(runtime)
    if values["dataset"]["val_ratio"] and values["dataset"]["val_split"] == "auto":
        values["dataset"]["val_split"] = "prompt"
    if values["preprocessor"].get("date") == "auto":
        values["preprocessor"]["date"] = begun.first_day()
    kept = tuple(begun.kept) if begun.is_own else ()
    return ResolvedConfig(frozen_section(config_class, values), runtime, kept, begun.announcement())


def _with_defaults(
    checker: Checker, given: Config, objective: type[Objective], objects: GivenObjects, config_class: type[RunConfig]
) -> Section:
    """Check each section by itself, and return all values with today's defaults."""
    written = given.to_dict()
    if objects.lr_lambda is not None:
        # The function belongs to this trainer alone, so it is in no registry. It takes the keys that `constant` takes.
        written["train"]["lr_scheduler"]["type"] = "constant"
    passed = {"model": objects.model, "train": objects.train_rows, "val": objects.val_rows}
    passed_names = [name for name, value in passed.items() if value is not None]
    values = check_sections(checker, written, objective.defaults, _REGISTRIES, passed_names, config_class)
    has_own_schedule = objects.scheduler is not None or objects.lr_lambda is not None
    if has_own_schedule and given.safe_get(_WARMUP) is None and checker.is_valid("train.lr_scheduler"):
        values["train"]["lr_scheduler"]["options"]["warmup"] = None  # The caller's code gives the rate of every step.
    return values


def _fill_in_dependent_keys(
    checker: Checker, values: Section, given: Config, objective: type[Objective], objects: GivenObjects, begun: BegunRun
) -> ModelSource | None:
    """Fill in the `values` that follow from others or from the model, and return the model if it has no problem."""
    defaults = objective.defaults
    train = values["train"]
    source = _check_models(checker, values, defaults.model, objects.model, given.safe_get("model.lora") or {})
    continues_adapter = source is not None and source.files.adapter is not None
    if continues_adapter and _has_default_rate(given, train) and "train.optimizer.lr" not in begun.kept:
        # The config alone did not show that LoRA is trained.
        train["optimizer"]["lr"] = defaults.lr if begun.keeps_rate_of_full_weights(defaults.lr) else defaults.lora_lr
    if source is not None and checker.is_valid("preprocessor"):
        _inherit_template_options(values["preprocessor"], source, given, begun)
    _check_task(checker, values, given, objective)
    _check_scheduler_pace(checker, values, given, begun)
    _check_loss(checker, values, objective)
    for key, trainers in _KEYS_OF_SOME_TRAINERS.items():
        if given.safe_get(key) and key not in objective.optional_keys:
            checker.add(key, f"{train['type']} does not use it. Remove it, or set train.type to {trainers}.")
    objective.check_config(checker, values)
    begun.keep_defaults(values, given)  # The objective may have filled in a section that the config leaves out.
    layout = configured_layout(values["megatron"] and frozen_section(Megatron, values["megatron"]))
    check_batch_sizes(checker, values, defaults, max(1, distributed.world_size() // layout.processes))
    _check_metrics(checker, values, objective)
    if source is not None:
        _fill_in_token_limits(checker, values, given, source, objects.tokenizer, begun)
    if train["max_epochs"] is None and train["max_iters"] is None:
        train["max_epochs"] = defaults.max_epochs
    return source


def _check_together(checker: Checker, cfg: RunConfig, objective: type[Objective], source: ModelSource | None) -> None:
    """Check that the sections suit one another, the model and this machine. Nothing is filled in any more."""
    train = cfg.train
    with checker.at("device"):
        runtime_of_run(cfg.device, train.precision)
    # Environments and rewards say which columns they take.
    if checker.is_valid("train.rollout") and checker.is_valid("evaluation") and checker.is_valid("dataset.templates"):
        with checker.at("dataset.templates"):
            _check_columns(checker, cfg.dataset, objective.reader(cfg).field_names())
    _check_router_loss(checker, cfg, source)
    if train.activation_offload is True and train.activation_checkpointing is False:
        checker.add(
            "train.activation_offload",
            "it moves activation checkpoints, and train.activation_checkpointing is false. Remove one of the two.",
        )
    _check_optimizer(checker, train)
    check_parallel(checker, cfg, source)
    for index, hook in enumerate(train.hooks):
        if hook.get("priority") is not None:
            with checker.at(f"train.hooks[{index}].priority"):
                priority_value(hook["priority"])
    check_trackers(checker, train.logging.report_to)
    if not (train.export.merge_lora or cfg.model.get("lora")) and source is not None:
        checker.add("train.export.merge_lora", "the model has no LoRA to leave unmerged. Remove this key.")


def _inherit_template_options(section: Section, source: ModelSource, given: Config, begun: BegunRun) -> None:
    """Add the options that the model's own template was trained with, unless the config clears them with `{}`."""
    key = "preprocessor.chat_template_kwargs"
    own = section["chat_template_kwargs"]
    if section["chat_template"] is None and given.safe_get(key) != {}:
        inherited = source.template_options | own
        if inherited != own and not begun.keeps(key, own):
            section["chat_template_kwargs"] = inherited


def _fill_in_token_limits(
    checker: Checker, values: Section, given: Config, source: ModelSource, tokenizer: Tokenizer | None, begun: BegunRun
) -> None:
    """Give completions and evaluation's answers the room that the model needs, or what the begun run has had."""
    sections = {
        "train.rollout.max_new_tokens": values["train"]["rollout"],
        "evaluation.generation.max_new_tokens": values["evaluation"]["generation"],
    }
    for key, section in sections.items():
        if not section or given.safe_get(key) is not None or not checker.is_valid("preprocessor"):
            continue
        with checker.at(key):
            limit: object = default_completion_limit(
                section["max_new_tokens"], source, tokenizer, values["preprocessor"]
            )
            earlier = begun.stored(key)
            if earlier not in (None, limit) and begun.keeps(key, earlier):
                limit = earlier
            section["max_new_tokens"] = limit


def _check_task(checker: Checker, values: Section, given: Config, objective: type[Objective]) -> None:
    """Refuse a `task` for which the trainer's export would be of no use."""
    task = values["task"]
    served = getattr(MODELS.get(str(values["model"]["type"])), "task", None)
    # ModelScope writes `other` for a model whose author has named no task.
    if served is None or task in (None, "other", "others", served, *_SAME_TASKS.get(served, ())):
        return
    trainer = values["train"]["type"]
    is_published = isinstance(given.get("task"), PublishedTask)
    if is_published and (trainer != Train.type or objective is not SftObjective):
        values["task"] = None  # The user has chosen a trainer, and so a new task for this model.
        return
    fitting = [name for one, name in _TRAINERS_OF_TASKS.items() if task in (one, *_SAME_TASKS.get(one, ()))]
    advice = f"Set train.type to {fitting[0]}" if fitting else "No built-in trainer serves it"
    whose = "the model's configuration.json says" if is_published else "it is"
    checker.add(
        "task",
        f"{whose} '{task}', and {trainer} makes a model for '{served}'. {advice}. If you mean '{served}', set task "
        "to that.",
    )


def _check_scheduler_pace(checker: Checker, values: Section, given: Config, begun: BegunRun) -> None:
    """Refuse a config of ModelScope's that leaves open what its scheduler's numbers count."""
    is_torch_scheduler = str(given.safe_get("train.lr_scheduler.type", ""))[:1].isupper()
    is_open = values["framework"] and is_torch_scheduler and given.safe_get(_BY_EPOCH) is None
    if is_open and checker.is_valid("train.lr_scheduler") and not begun.keeps(_BY_EPOCH, False):
        checker.add(
            _BY_EPOCH,
            "missing. A scheduler moves once an epoch in ModelScope, and at every step here. Set it to true for the "
            "first, or to false for the second.",
        )


def _has_default_rate(given: Config, train: Section) -> bool:
    optimizer = given.safe_get("train.optimizer")
    is_given = isinstance(optimizer, Mapping) and "lr" in optimizer
    return not is_given and train["optimizer"].get("type") in ADAM_OPTIMIZERS


def _check_models(
    checker: Checker, cfg: Section, model_type: str, model: Model | None, lora: Section
) -> ModelSource | None:
    """Check the sections of all models, and return the source of the trained model if nothing is wrong with it."""
    sources = {}
    for key in MODEL_ROLES:
        if cfg[key] is None or not checker.is_valid(key):
            continue
        with checker.at(key):
            source = sources[key] = model_source(cfg[key], key, model if key == "model" else None)
            expected = MODELS.get(model_type)
            if not isinstance(source, expected) and source.auto_class != expected.auto_class:
                checker.add(f"{key}.type", f"{cfg['train']['type']} takes '{model_type}' models. Remove this key.")
            source.check()
            if key == "model" and source.adapter_lora is not None:
                actual = as_json(source.adapter_lora)
                _check_same_adapter(checker, lora, actual)
                # The adapter's files alone decide peft's other options, so a resumed run does not compare them.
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


def _check_router_loss(checker: Checker, cfg: RunConfig, source: ModelSource | None) -> None:
    key = "train.router_loss_coefficient"
    if not checker.is_valid(key) or not cfg.train.router_loss_coefficient:
        return
    if cfg.train.compile is True:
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


def _check_columns(checker: Checker, dataset: Dataset, fields: Collection[str]) -> None:
    templates = FieldTemplates(dataset.templates)
    for field in templates.sources.keys() - set(fields):
        checker.add(f"dataset.templates.{field}", f"not a field of this trainer's rows. {suggest(field, fields)}")
    for field, column in dataset.columns.items():
        if field not in fields and field not in templates.columns:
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


def _check_optimizer(checker: Checker, train: Train) -> None:
    """Optimizers and schedulers check their own values, so they are built once for a dummy parameter."""
    if checker.is_valid("train.optimizer"):
        with checker.at("train.optimizer"):
            optimizer = build_optimizer(train.optimizer, [torch.zeros(2, 2, requires_grad=True)])
            if checker.is_valid("train.lr_scheduler"):
                build_schedule(train.lr_scheduler, optimizer, total_steps=1, steps_per_epoch=1)


def _check_metrics(checker: Checker, cfg: Section, objective: type[Objective]) -> None:
    """Fill in the default metrics, and turn generation on if a metric needs text."""
    evaluation = cfg["evaluation"]
    if evaluation["metrics"] is None:
        # The registered loss may be a builder function, or missing.
        names = getattr(LOSSES.get(str(cfg["train"]["loss"]["type"])), "default_metrics", None)
        defaults = objective.defaults.metrics if names is None else names
        evaluation["metrics"] = check_metrics(checker, _REGISTRIES, list(defaults))
    reward_names: list[str] = []
    for index, section in enumerate(evaluation["metrics"]):
        key = f"evaluation.metrics[{index}]"
        if checker.is_valid(key) and is_reward(section):
            section = evaluation["metrics"][index] = check_reward(checker, section, key, reward_names) or section
            reward_names.append(section.get("name", ""))
        if not checker.is_valid(key):
            continue
        with checker.at(key):
            metric = build_metric(section)
            if getattr(metric, "reads", None) not in (None, objective.metric_input, objective.values_key):
                takes_rewards = "train.rewards" in objective.optional_keys and REWARDS.get(section["type"])
                advice = "Put it into train.rewards, with a weight of 0." if takes_rewards else "Remove it."
                checker.add(key, f"{section['type']!r} does not measure this trainer's models. {advice}")
            elif getattr(metric, "needs_text", False) and not objective.predicts_without_generating:
                evaluation["generation"] = evaluation["generation"] or as_json(Generation())
