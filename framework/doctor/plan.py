"""Lists the checks for this machine, with the reason for each that cannot run on it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

import torch

from framework.core.errors import install_advice
from framework.core.precision import Precision
from framework.core.runtime.device import Runtime, has_bf16
from framework.doctor.check import Check
from framework.doctor.kernels import BLOCKWISE, EFFICIENT, measure_adamw8bit, measure_attention, measure_head
from framework.doctor.training import TrainingRun
from framework.models.patches.recurrent import takes_fla
from framework.ops.attention import AttentionFeatures, candidates
from framework.parallel import PARALLEL

RANKS = 2
_LORA = {"model.lora": {"r": 8, "alpha": 16}}
_FSDP = {"type": "FullyShardedDataParallel"}
_PLAIN = AttentionFeatures(128, 128)
_ATTENTION_VARIANTS = {
    "sliding window": replace(_PLAIN, window=True),
    "bidirectional": replace(_PLAIN, causal=False),
    "soft cap": replace(_PLAIN, softcap=True),
    "sinks and a window": replace(_PLAIN, sinks=True, window=True),
    "dropout": replace(_PLAIN, dropout=True),
    "heads of size 256": AttentionFeatures(256, 256),
}
# These layers take other kernels than flash attention on every GPU.
_CUDA_ATTENTION_VARIANTS = {
    "heads of size 512": AttentionFeatures(512, 512),
    "values narrower than keys": AttentionFeatures(192, 128),
}
_STRATEGIES: dict[str, dict[str, Any]] = {
    "DDP": {"parallel": {"type": "DistributedDataParallel"}},
    "FSDP": {"parallel": _FSDP},
    **{f"ZeRO-{stage}": {"parallel": {"type": "DeepSpeed", "stage": stage}} for stage in (1, 2, 3)},
    **{
        f"Megatron {name}": {"parallel": {"type": "Megatron"}, "megatron": {f"{key}_parallel_size": RANKS}}
        for name, key in {"tensor": "tensor_model", "pipeline": "pipeline_model", "context": "context"}.items()
    },
}


def plan_checks(runtime: Runtime) -> list[Check]:
    """Return all checks for the runtime's device, in the order of `GROUPS`."""
    in_each = {precision: replace(runtime, precision=precision) for precision in get_args(Precision)}
    # On CPU every precision takes the same path, and fp32 shows the smallest mistakes.
    usual = in_each["fp32"] if runtime.device.type == "cpu" else runtime
    return [
        *_attention_checks(usual, in_each),
        *_head_checks(usual, in_each),
        *_training_checks(usual, in_each),
        *_compile_checks(usual),
        *_small_memory_checks(usual),
        *_strategy_checks(in_each),
    ]


def _precision_obstacle(runtime: Runtime) -> str | None:
    """A CPU emulates what it lacks."""
    lacks_bf16 = runtime.precision == "bf16" and runtime.device.type != "cpu" and not has_bf16(runtime.device.type)
    return "the device has no bf16" if lacks_bf16 else None


def _attention_checks(usual: Runtime, in_each: Mapping[str, Runtime]) -> Iterator[Check]:
    for precision, runtime in in_each.items():
        measure = partial(measure_attention, runtime, _PLAIN)
        yield Check("attention", f"grouped heads, {precision}", measure, _precision_obstacle(runtime))
    for name, needs in _ATTENTION_VARIANTS.items():
        yield Check("attention", f"{name}, {usual.precision}", partial(measure_attention, usual, needs))
    if usual.device.type == "cpu":
        return
    yield Check("attention", f"fallback, {usual.precision}", partial(measure_attention, usual, _PLAIN, BLOCKWISE))
    if usual.device.type == "cuda":
        for name, needs in _CUDA_ATTENTION_VARIANTS.items():
            yield Check("attention", f"{name}, {usual.precision}", partial(measure_attention, usual, needs))
        measure = partial(measure_attention, usual, replace(_PLAIN, window=True), EFFICIENT)
        yield Check("attention", f"memory-efficient with a window, {usual.precision}", measure)
    names = [choice.name for choice in candidates(usual.device.type, usual.dtype, _PLAIN)]
    if usual.device.type == "cuda" and "flash3" not in names:  # Otherwise the rows above have used it.
        obstacle = "it needs a Hopper GPU and the package flash_attn_interface"
        yield Check("attention", "FlashAttention 3", partial(measure_attention, usual, _PLAIN), obstacle)


def _head_checks(usual: Runtime, in_each: Mapping[str, Runtime]) -> Iterator[Check]:
    for precision, runtime in in_each.items():
        yield Check("head", f"plain, {precision}", partial(measure_head, runtime), _precision_obstacle(runtime))
    yield Check("head", f"bias and soft cap, {usual.precision}", partial(measure_head, usual, softcap=4.0))
    measure = partial(measure_head, usual, gradient_in_forward=True)
    yield Check("head", f"gradient in forward, {usual.precision}", measure)


def _run(group: str, name: str, run: TrainingRun, obstacle: str | None = None, processes: int = 1) -> Check:
    obstacle = obstacle or _precision_obstacle(run.runtime)
    return Check(group, f"{name}, {run.runtime.precision}", run, obstacle, processes)


def _training_checks(usual: Runtime, in_each: Mapping[str, Runtime]) -> Iterator[Check]:
    fp32, bf16, device = in_each["fp32"], in_each["bf16"], usual.device
    for runtime in in_each.values():
        yield _run("precision", "SFT", TrainingRun(runtime))
    recomputed = {**_LORA, "train.activation_checkpointing": True}
    yield _run("precision", "LoRA, recomputed", TrainingRun(bf16, settings=recomputed))
    for name in ("DPO", "KTO", "embedding"):
        yield _run("objective", name, TrainingRun(fp32, name.lower()))
    yield _run("experts", "routed", TrainingRun(fp32, model="experts"))
    yield _run("experts", "grouped products", TrainingRun(bf16, model="all experts", grouped_experts=True))
    for model in ("gated delta rule", "Kimi delta attention", "Mamba-2"):
        run = TrainingRun(usual, model=model, promised={"recurrence": "shared"})
        yield _run("recurrent", model, run)
    if device.type == "cuda" and not takes_fla(device):  # Otherwise the rows above have used it.
        yield Check("recurrent", "flash-linear-attention", run, f"it is not installed. {install_advice('fla')}")


def _compile_checks(usual: Runtime) -> Iterator[Check]:
    run = TrainingRun(usual, "dpo", settings={**_LORA, "train.compile": True}, promised={"compile": True})
    yield _run("compile", "DPO with LoRA", run)


def _small_memory_checks(usual: Runtime) -> Iterator[Check]:
    settings = {"train.activation_checkpointing": True, "train.activation_offload": True}
    run = TrainingRun(usual, settings=settings, promised={"activation_offload": True})
    yield _run("memory", "offloaded checkpoints", run)
    is_installed = all(map(find_spec, ("bitsandbytes", "torchao")))
    obstacle = None if is_installed else f"it is not installed. {install_advice('quantization')}"
    for kind in ("nf4", "int8"):
        yield _run(
            "memory", f"LoRA on {kind}", TrainingRun(usual, settings={**_LORA, "model.quantization": kind}), obstacle
        )
    yield Check("memory", "AdamW8bit", partial(measure_adamw8bit, usual), obstacle)


def _strategy_checks(in_each: Mapping[str, Runtime]) -> Iterator[Check]:
    kind = in_each["fp32"].device.type
    too_few = kind != "cpu" and torch.get_device_module(kind).device_count() < RANKS
    runs = [(name, in_each["fp32"], settings) for name, settings in _STRATEGIES.items()]
    runs.insert(2, ("FSDP", in_each["bf16"], {"parallel": _FSDP}))
    for name, runtime, settings in runs:
        extra = PARALLEL.require(settings["parallel"]["type"]).required_extra
        obstacle = f"it needs {RANKS} devices" if too_few else None
        if extra is not None and find_spec(extra) is None:
            obstacle = obstacle or f"it is not installed. {install_advice(extra)}"
        run = TrainingRun(runtime, "dpo", settings=settings, promised={"world_size": RANKS})
        yield _run("strategy", name, run, obstacle, RANKS)
