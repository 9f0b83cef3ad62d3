"""Checks the config's `parallel` and `megatron` sections, and says which strategy they ask for."""

import dataclasses
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from framework.core.config.checker import Checker, parameter_names
from framework.core.runtime import distributed
from framework.core.runtime.device import pick_runtime
from framework.models import EmbeddingSource, ModelSource
from framework.parallel import PARALLEL, ParallelLayout
from framework.parallel.zero_config import zero_config

_EXTRAS = {"Megatron": "megatron", "DeepSpeed": "deepspeed"}
# Their update of one entry depends on the rest of its matrix, which a rank would not hold.
_NEED_WHOLE_TENSORS = ("Adafactor", "Muon")


def _layout(cfg: Mapping[str, Any]) -> ParallelLayout:
    names = [field.name for field in dataclasses.fields(ParallelLayout)]
    return ParallelLayout(**{name: value for name, value in (cfg["megatron"] or {}).items() if name in names})


def parallel_section(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """What `build_parallel` is given, but for the module. A strategy that takes a `layout` gets `megatron`'s."""
    layout, several = _layout(cfg), distributed.world_size() > 1
    if cfg["parallel"] is not None:
        section = dict(cfg["parallel"])
    elif cfg["megatron"] is not None and (several or layout != ParallelLayout()):
        section = {"type": "Megatron"}
    else:
        section = {"type": "DistributedDataParallel" if several else "SingleProcess"}
    takes_layout = "layout" in parameter_names(PARALLEL.require(section["type"]))
    return {**section, "layout": layout} if takes_layout else section


def check_parallel(checker: Checker, cfg: dict[str, Any], source: ModelSource | None) -> int:
    """Returns the number of replicas, each of which gets its own rows."""
    world_size, layout, megatron = distributed.world_size(), _layout(cfg), cfg["megatron"] or {}
    if megatron.get("world_size") not in (None, world_size):
        checker.add(
            "megatron.world_size",
            f"it is {megatron['world_size']}, and the run has {world_size}. Remove this key, or start that many.",
        )
    if (shards := megatron.get("checkpoint_tensor_model_parallel_size")) and source and source.loaded is None:
        found = len(source.gpt3.shards) if source.gpt3 and source.gpt3.shards else 1
        if shards != found:
            checker.add(
                "megatron.checkpoint_tensor_model_parallel_size",
                f"it is {shards}, but the model's folder has {found}. Download every shard, or remove this key.",
            )
    if checker.is_valid("parallel"):
        _check_strategy(checker, cfg, parallel_section(cfg), source)
    return max(1, world_size // layout.processes)


def _check_strategy(checker: Checker, cfg: dict[str, Any], section: dict[str, Any], source: ModelSource | None) -> None:
    kind, optimizer, layout = section["type"], cfg["train"]["optimizer"], _layout(cfg)
    component = PARALLEL.get(kind)
    if kind in _EXTRAS and find_spec(_EXTRAS[kind]) is None:
        checker.add("parallel.type", f'{kind} is an extra. In the checkout, run: pip install ".[{_EXTRAS[kind]}]"')
    if layout != ParallelLayout() and "layout" not in section and component.__module__.startswith("framework."):
        checker.add("megatron", f"{kind} does not use its sizes. Remove this section, or the section parallel.")
    if getattr(component, "shards", False) and optimizer["type"] in _NEED_WHOLE_TENSORS:
        checker.add("train.optimizer.type", f"{optimizer['type']} needs whole tensors, which {kind} splits. Use AdamW.")
    if cfg["train"]["compile"] and kind in _EXTRAS:
        checker.add("train.compile", f"it is not supported under {kind}. Remove it, or use DDP or FSDP.")
    if kind == "Megatron" and source is not None:
        with checker.at("megatron"):
            if layout.processes > 1 and isinstance(source, EmbeddingSource) and not source.is_decoder:
                others = "DistributedDataParallel or FullyShardedDataParallel"
                checker.add("megatron", f"it takes decoders, and this model is an encoder. Use {others}.")
            else:
                layout.check(source.meta_model, distributed.world_size())
    if kind == "DeepSpeed":
        with checker.at("parallel"):
            zero_config(section["stage"], section["config"])
        if checker.is_valid("device") and pick_runtime(cfg["device"], cfg["train"]["precision"]).precision == "fp16":
            checker.add("train.precision", "fp16 is not supported under DeepSpeed. Use bf16 or fp32, or FSDP.")
        if (optimizer.get("options", {}).get("grad_clip") or {}).get("norm_type", 2) != 2:
            checker.add("train.optimizer.options.grad_clip.norm_type", "DeepSpeed clips by the 2-norm only. Remove it.")
