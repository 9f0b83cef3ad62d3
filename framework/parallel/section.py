"""Checks the config's `parallel` and `megatron` sections, and describes the strategy that they ask for."""

import dataclasses
from importlib.util import find_spec
from typing import Any

from framework.config import Checker, parameter_names
from framework.config.schema import Megatron, RunConfig
from framework.core import Capability, has_capability, install_advice
from framework.core.runtime import distributed
from framework.models import ModelSource, model_source
from framework.optim import OPTIMIZERS
from framework.parallel.megatron.layout import ParallelLayout
from framework.parallel.strategy import PARALLEL, Strategy, StrategyTraits

# These optimizers' update of one entry depends on the rest of its matrix, which a rank would not hold.
_NEED_UNSHARDED_TENSORS = ("Adafactor", "Muon")


def parallel_section(cfg: RunConfig) -> dict[str, Any]:
    """Return the config for `build_parallel`, except for its `module`.

    A strategy that has a `layout` argument is given the sizes of the `megatron` section there.
    """
    layout = configured_layout(cfg.megatron)
    is_distributed = distributed.world_size() > 1
    if cfg.parallel is not None:
        section = dict(cfg.parallel)
    elif cfg.megatron is not None and (is_distributed or layout != ParallelLayout()):
        section = {"type": "Megatron"}
    else:
        section = {"type": "DistributedDataParallel" if is_distributed else "SingleProcess"}
    if "layout" in parameter_names(PARALLEL.require(section["type"])):
        section["layout"] = layout
    return section


def strategy_traits(cfg: RunConfig) -> StrategyTraits:
    """Return the traits of the strategy that a checked config asks for."""
    section = parallel_section(cfg)
    component = PARALLEL.require(section["type"])
    return dataclasses.replace(
        _strategy_class(component).traits_for(section),
        # A builder function that returns a sharding strategy can say so with an attribute of the same name.
        shards=getattr(component, "shards", False),
        layout=section.get("layout", ParallelLayout()),
    )


def check_parallel(checker: Checker, cfg: RunConfig, source: ModelSource | None) -> None:
    """Add the problems of both sections to `checker`. `source` is None if the `model` section has problems."""
    _check_megatron_counts(checker, cfg.megatron or Megatron(), source)
    if checker.is_valid("parallel"):
        _check_strategy(checker, cfg, source)


def configured_layout(megatron: Megatron | None) -> ParallelLayout:
    """Return the sizes of the config's `megatron` section, which are all 1 without one."""
    sizes = {field.name: getattr(megatron or Megatron(), field.name) for field in dataclasses.fields(ParallelLayout)}
    return ParallelLayout(**sizes)


def _strategy_class(component: object) -> type[Strategy]:
    """Return the class whose declarations apply. A builder function or a plain wrapper gets `Strategy`'s defaults."""
    return component if isinstance(component, type) and issubclass(component, Strategy) else Strategy


def _check_megatron_counts(checker: Checker, megatron: Megatron, source: ModelSource | None) -> None:
    """Compare the numbers of processes and of checkpoint shards that the section states with the real ones."""
    world_size = distributed.world_size()
    if megatron.world_size not in (None, world_size):
        checker.add(
            "megatron.world_size",
            f"it is {megatron.world_size}, and the run has {world_size}. Remove this key, or start that many.",
        )
    stated_shards = megatron.checkpoint_tensor_model_parallel_size
    if stated_shards and source is not None and source.loaded is None:
        found = len(source.files.gpt3.shards) if source.files.gpt3 and source.files.gpt3.shards else 1
        if stated_shards != found:
            checker.add(
                "megatron.checkpoint_tensor_model_parallel_size",
                f"it is {stated_shards}, but the model's folder has {found}. Download every shard, or remove this key.",
            )


def _check_strategy(checker: Checker, cfg: RunConfig, source: ModelSource | None) -> None:
    section = parallel_section(cfg)
    name = section["type"]
    optimizer = cfg.train.optimizer.type
    component = PARALLEL.require(name)
    strategy_class = _strategy_class(component)
    traits = strategy_traits(cfg)

    extra = strategy_class.required_extra
    if extra is not None and find_spec(extra) is None:
        checker.add("parallel.type", f"{name} is an extra. {install_advice(extra)}")
    if traits.expert_parallel_size > 1:
        name = f"{name} with expert_parallel_size"
    ignores_sizes = has_capability(component, Capability.IGNORES_MEGATRON_SECTION)
    if ignores_sizes and configured_layout(cfg.megatron) != ParallelLayout():
        checker.add("megatron", f"{name} does not use its sizes. Remove this section, or the section parallel.")
    if traits.shards and optimizer in _NEED_UNSHARDED_TENSORS:
        checker.add("train.optimizer.type", f"{optimizer} needs whole tensors, which {name} splits. Use AdamW.")
    if not traits.supports_quantization:
        _refuse_quantized_weights(checker, cfg, source, name)
        if getattr(OPTIMIZERS.get(str(optimizer)), "has_quantized_state", False):
            checker.add(
                "train.optimizer.type", f"{name} cannot split the state of {optimizer}. Use AdamW, DDP or FSDP."
            )
    strategy_class.check_config(checker, cfg, section, source)
    if cfg.train.compile is True and not traits.supports_compile:
        checker.add("train.compile", f"it is not supported under {name} with these settings. Remove it, or use FSDP.")


def _refuse_quantized_weights(checker: Checker, cfg: RunConfig, source: ModelSource | None, name: str) -> None:
    sources = [] if source is None else [source]
    for role, section in cfg.models.items():
        if role != "model" and checker.is_valid(role):
            sources.append(model_source(section, role))
    for model in sources:
        if model.frozen_format:
            key = f"{model.key}.quantization" if model.given_quantization else f"{model.key}.name_or_path"
            checker.add(key, f"{name} cannot hold weights in {model.frozen_format}. Use one process, DDP or FSDP.")
