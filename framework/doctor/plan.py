"""Lists the checks for this machine, with the reason for each that cannot run on it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import get_args

import torch

from framework.core import Precision, install_advice
from framework.core.runtime.device import Runtime, has_bf16
from framework.doctor.check import Check, Measurement
from framework.doctor.kernels import BLOCKWISE, EFFICIENT, measure_adamw8bit, measure_attention, measure_head
from framework.doctor.sampling import measure_sampling
from framework.doctor.training import TrainingRun
from framework.models.patches.recurrent import takes_fla
from framework.ops.attention import AttentionFeatures, candidates
from framework.parallel import PARALLEL

RANKS = 2
_DIVIDED = "expert_parallel_size"
_LORA = {"model.lora": {"r": 8, "alpha": 16}}
_RECOMPUTED = {"train.activation_checkpointing": True}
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
_STRATEGIES: list[tuple[str, str, dict[str, dict[str, object]]]] = [
    ("DDP", "fp32", {"parallel": {"type": "DistributedDataParallel"}}),
    ("FSDP", "fp32", {"parallel": {"type": "FullyShardedDataParallel"}}),
    ("FSDP", "bf16", {"parallel": {"type": "FullyShardedDataParallel"}}),
    ("FSDP with divided experts", "fp32", {"parallel": {"type": "FullyShardedDataParallel", _DIVIDED: RANKS}}),
    ("ZeRO-1", "fp32", {"parallel": {"type": "DeepSpeed", "stage": 1}}),
    ("ZeRO-2", "fp32", {"parallel": {"type": "DeepSpeed", "stage": 2}}),
    ("ZeRO-3", "fp32", {"parallel": {"type": "DeepSpeed", "stage": 3}}),
    ("Megatron tensor", "fp32", {"parallel": {"type": "Megatron"}, "megatron": {"tensor_model_parallel_size": RANKS}}),
    (
        "Megatron pipeline",
        "fp32",
        {"parallel": {"type": "Megatron"}, "megatron": {"pipeline_model_parallel_size": RANKS}},
    ),
    ("Megatron context", "fp32", {"parallel": {"type": "Megatron"}, "megatron": {"context_parallel_size": RANKS}}),
]


def plan_checks(runtime: Runtime) -> list[Check]:
    """Return all checks for the runtime's device, in the order of `GROUPS`."""
    in_each = {precision: replace(runtime, precision=precision) for precision in get_args(Precision)}
    # On CPU every precision takes the same path, and fp32 shows the smallest mistakes.
    usual = in_each["fp32"] if runtime.device.type == "cpu" else runtime
    return [
        *(_kernel("attention", "grouped heads", measure_attention, one, needs=_PLAIN) for one in in_each.values()),
        *_further_attention_checks(usual),
        *_sparse_checks(in_each["fp32"]),
        *(_kernel("head", "plain", measure_head, one) for one in in_each.values()),
        _kernel("head", "bias and soft cap", measure_head, usual, softcap=4.0),
        _kernel("head", "gradient in forward", measure_head, usual, gradient_in_forward=True),
        *(_run("precision", "SFT", TrainingRun(one)) for one in in_each.values()),
        _run("precision", "LoRA, recomputed", TrainingRun(in_each["bf16"], settings={**_LORA, **_RECOMPUTED})),
        *(_run("objective", name, TrainingRun(in_each["fp32"], name.lower())) for name in ("DPO", "KTO", "embedding")),
        _run("experts", "routed", TrainingRun(in_each["fp32"], model="experts")),
        _run("experts", "grouped products", TrainingRun(in_each["bf16"], model="all experts", grouped_experts=True)),
        *_recurrent_checks(usual),
        *(_kernel("sampling", "paged cache", measure_sampling, one) for one in dict.fromkeys([in_each["fp32"], usual])),
        _run(
            "compile",
            "DPO with LoRA",
            TrainingRun(usual, "dpo", settings={**_LORA, "train.compile": True}, promised={"compile": True}),
        ),
        *_small_memory_checks(usual),
        *(_strategy_check(name, in_each[precision], settings) for name, precision, settings in _STRATEGIES),
    ]


def _kernel(group: str, name: str, measure: Callable[..., Measurement], runtime: Runtime, **options: object) -> Check:
    bound = partial(measure, runtime, **options)
    return Check(group, f"{name}, {runtime.precision}", bound, _precision_obstacle(runtime))


def _run(group: str, name: str, run: TrainingRun, obstacle: str | None = None, processes: int = 1) -> Check:
    return Check(
        group, f"{name}, {run.runtime.precision}", run, obstacle or _precision_obstacle(run.runtime), processes
    )


def _precision_obstacle(runtime: Runtime) -> str | None:
    # A CPU emulates what it lacks.
    lacks_bf16 = runtime.precision == "bf16" and runtime.device.type != "cpu" and not has_bf16(runtime.device.type)
    return "the device has no bf16" if lacks_bf16 else None


def _not_installed(extra: str) -> str:
    return f"it is not installed. {install_advice(extra)}"


def _further_attention_checks(usual: Runtime) -> Iterator[Check]:
    check = partial(_kernel, "attention", measure=measure_attention, runtime=usual)
    yield from (check(name, needs=needs) for name, needs in _ATTENTION_VARIANTS.items())
    if usual.device.type != "cpu":
        yield check("fallback", needs=_PLAIN, kernel=BLOCKWISE)
    if usual.device.type == "cuda":
        yield from (check(name, needs=needs) for name, needs in _CUDA_ATTENTION_VARIANTS.items())
        yield check("memory-efficient with a window", needs=replace(_PLAIN, window=True), kernel=EFFICIENT)
        # Where it can run, the rows above have used it.
        if all(choice.name != "flash3" for choice in candidates("cuda", usual.dtype, _PLAIN)):
            obstacle = "it needs a Hopper GPU and the package flash_attn_interface"
            yield Check("attention", "FlashAttention 3", partial(measure_attention, usual, _PLAIN), obstacle)


def _sparse_checks(exact: Runtime) -> Iterator[Check]:
    """These run in fp32, since rounding would make an indexer select other keys than the reference does."""
    for name, model, part in (("sparse", "indexer", "indexer"), ("chunked", "chunks", "attention")):
        yield _run("attention", name, TrainingRun(exact, "dpo", model=model, promised={"unfolds": part}))


def _recurrent_checks(usual: Runtime) -> Iterator[Check]:
    for model in ("gated delta rule", "Kimi delta attention", "Mamba-2"):
        run = TrainingRun(usual, model=model, promised={"recurrence": "shared"})
        yield _run("recurrent", model, run)
    if usual.device.type == "cuda" and not takes_fla(usual.device):  # Otherwise the rows above have used it.
        yield Check("recurrent", "flash-linear-attention", run, _not_installed("fla"))


def _small_memory_checks(usual: Runtime) -> list[Check]:
    offloaded = {**_RECOMPUTED, "train.activation_offload": True}
    obstacle = None if find_spec("bitsandbytes") and find_spec("torchao") else _not_installed("quantization")
    return [
        _run(
            "memory",
            "offloaded checkpoints",
            TrainingRun(usual, settings=offloaded, promised={"activation_offload": True}),
        ),
        _run("memory", "LoRA on nf4", TrainingRun(usual, settings={**_LORA, "model.quantization": "nf4"}), obstacle),
        _run("memory", "LoRA on int8", TrainingRun(usual, settings={**_LORA, "model.quantization": "int8"}), obstacle),
        Check("memory", "AdamW8bit", partial(measure_adamw8bit, usual), obstacle),
    ]


def _strategy_check(name: str, runtime: Runtime, settings: Mapping[str, Mapping[str, object]]) -> Check:
    extra = PARALLEL.require(str(settings["parallel"]["type"])).required_extra
    obstacle = None
    if runtime.device.type != "cpu" and torch.get_device_module(runtime.device.type).device_count() < RANKS:
        obstacle = f"it needs {RANKS} devices"
    elif extra is not None and find_spec(extra) is None:
        obstacle = _not_installed(extra)
    model = "experts" if _DIVIDED in settings["parallel"] else "dense"
    run = TrainingRun(runtime, "dpo", model=model, settings=settings, promised={"world_size": RANKS})
    return _run("strategy", name, run, obstacle, RANKS)
