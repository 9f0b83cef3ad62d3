"""Checks the config's `parallel` and `megatron` sections, and describes the strategy that they ask for."""

import dataclasses
from importlib.util import find_spec
from typing import Any

from framework.config.checker import Checker, parameter_names
from framework.config.schema import Megatron, RunConfig
from framework.core.capabilities import Capability, has_capability
from framework.core.errors import install_advice
from framework.core.runtime import distributed
from framework.models import ModelSource, model_source
from framework.optim import OPTIMIZERS
from framework.parallel.megatron.layout import ParallelLayout
from framework.parallel.strategy import PARALLEL, Strategy

# These optimizers' update of one entry depends on the rest of its matrix, which a rank would not hold.
_NEED_UNSHARDED_TENSORS = ("Adafactor", "Muon")


@dataclasses.dataclass(frozen=True)
class StrategyTraits:
    """What model loading and the memory plan need to know about the configured strategy before it is built."""

    shards: bool
    """Whether it takes a model that is still mapped from its files, and moves only this rank's shard to the device."""
    zero_stage: int
    """What is split across replicas: nothing (0), the optimizer's state (1), also gradients (2), also weights (3)."""
    offloads: bool
    """Whether some of the training state is kept off the device."""
    supports_tiles: bool
    """Whether MLPs may run in tiles."""
    layout: ParallelLayout
    """The tensor, pipeline and context sizes. They are all 1 for a strategy that takes no layout."""
    allows_half_precision_storage: bool
    """Whether frozen weights may be stored in half precision beside trained ones in fp32."""
    supports_compile: bool
    """Whether it can run compiled layers."""
    supports_quantization: bool
    """Whether it works with quantized frozen weights, and with an optimizer whose state is quantized."""
    shard_sizes: tuple[int, ...] = ()
    """The numbers of replicas that it could shard over, the fastest first. With none, it shards over all."""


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
    strategy_class = _strategy_class(component)
    return StrategyTraits(
        shards=_shards(component),
        zero_stage=strategy_class.configured_zero_stage(section),
        offloads=strategy_class.configured_to_offload(section),
        supports_tiles=strategy_class.supports_tiles,
        layout=section.get("layout", ParallelLayout()),
        allows_half_precision_storage=strategy_class.allows_half_precision_storage,
        supports_compile=strategy_class.configured_to_compile(section),
        supports_quantization=strategy_class.supports_quantization,
        shard_sizes=strategy_class.configured_shard_sizes(section),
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


def _strategy_class(component: Any) -> type[Strategy]:
    """Return the class whose declarations apply. A builder function or a plain wrapper gets `Strategy`'s defaults."""
    return component if isinstance(component, type) and issubclass(component, Strategy) else Strategy


def _shards(component: Any) -> bool:
    # A builder function that returns a sharding strategy can say so with an attribute of the same name.
    return getattr(component, "shards", Strategy.shards)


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
    name, optimizer = section["type"], cfg.train.optimizer.type
    component = PARALLEL.require(name)
    strategy_class = _strategy_class(component)

    extra = strategy_class.required_extra
    if extra is not None and find_spec(extra) is None:
        checker.add("parallel.type", f"{name} is an extra. {install_advice(extra)}")
    if configured_layout(cfg.megatron) != ParallelLayout() and has_capability(
        component, Capability.IGNORES_MEGATRON_SECTION
    ):
        checker.add("megatron", f"{name} does not use its sizes. Remove this section, or the section parallel.")
    if _shards(component) and optimizer in _NEED_UNSHARDED_TENSORS:
        checker.add("train.optimizer.type", f"{optimizer} needs whole tensors, which {name} splits. Use AdamW.")
    if not strategy_class.supports_quantization:
        _refuse_quantization(checker, cfg, source, name)
    strategy_class.check_config(checker, cfg, section, source)
    if cfg.train.compile is True and not strategy_class.configured_to_compile(section):
        checker.add("train.compile", f"it is not supported under {name} with these settings. Remove it, or use FSDP.")


def _refuse_quantization(checker: Checker, cfg: RunConfig, source: ModelSource | None, name: str) -> None:
    sources = [] if source is None else [source]
    for role, section in cfg.models.items():
        if role != "model" and checker.is_valid(role):
            sources.append(model_source(section, role))
    for quantized in (source for source in sources if source.frozen_format):
        key = f"{quantized.key}.{'quantization' if quantized.given_quantization else 'name_or_path'}"
        checker.add(key, f"{name} cannot hold weights in {quantized.frozen_format}. Use one process, DDP or FSDP.")
    optimizer = cfg.train.optimizer.type
    if getattr(OPTIMIZERS.get(str(optimizer)), "has_quantized_state", False):
        checker.add("train.optimizer.type", f"{name} cannot split the state of {optimizer}. Use AdamW, DDP or FSDP.")
