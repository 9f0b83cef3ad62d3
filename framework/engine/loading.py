"""`load_model`: the one way from a model's files to a module that runs on the devices."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.config import GradClip
from framework.core import ConfigError, Model
from framework.core.files import cache_dir
from framework.core.runtime.device import Runtime
from framework.core.runtime.host_memory import ALLOCATOR
from framework.engine.compiling import CompilePlan, compile_layers
from framework.engine.small_updates import Rounding, WeightRewrite
from framework.models import Fingerprint, ModelSource, PackedModel, fingerprint, has_adapter
from framework.models.half_precision import widen_output_norms
from framework.models.loading.mapped import copy_out_of_files, move_to_device
from framework.models.loading.probe_copy import copy_first_layers
from framework.models.loading.source import completed
from framework.models.patches.conversions import converting_once_per_machine
from framework.models.patches.cpu_products import speed_up_products
from framework.models.patches.experts import enable_grouped_experts
from framework.models.patches.hub_kernels import remove_hub_kernels
from framework.models.quantization.marks import mark_quantized
from framework.models.weight_sample import WeightSample, sample_trained_weights
from framework.parallel import Strategy


@dataclass(frozen=True)
class LoadPlan:
    """The choices that `load_model` leaves to its caller.

    Attributes:
        runtime: The device and the precision.
        pack: Takes a model in fp32 on the device, checks how it can be run, and gives it a head.
        build: Returns the model in place of `load_weights`, where the caller has a way of its own.
        mark_half_precision: Marks the weights that are to be stored in the precision's dtype, not in fp32.
        wrap: Wraps the packed model in a strategy, or in any module that averages gradients.
        shards: Whether `wrap` moves only this rank's shard of the weights to the device.
        build_optimizer: Takes the strategy and its trained parameters. A model that is never trained has none.
        grad_clip: The config's `grad_clip` section.
        takes_fingerprint: Whether to hash the weights as they were loaded.
        compile: How to compile the decoder layers, or None not to.
        copies_weights: Whether the passes of a step share one half-precision copy of the trained matrices.
        keeps_small_updates: Whether rounding to half precision is unbiased, instead of to nearest.
        spills: Whether the weights that loading puts together, such as fused experts, wait in scratch files.
    """

    runtime: Runtime
    pack: Callable[[Model], PackedModel]
    build: Callable[[], Model] | None = None
    mark_half_precision: Callable[[Model], None] | None = None
    wrap: Callable[[PackedModel], nn.Module] = Strategy
    shards: bool = False
    build_optimizer: Callable[[Strategy, list[Tensor]], Optimizer] | None = None
    grad_clip: GradClip | None = None
    takes_fingerprint: bool = False
    compile: CompilePlan | None = None
    copies_weights: bool = False
    keeps_small_updates: bool = True
    spills: bool = False

    @property
    def keeps_weights_mapped(self) -> bool:
        """Whether the weights stay in their files at first, since the device will never hold all of them in fp32."""
        return self.shards or self.mark_half_precision is not None


@dataclass
class LoadedModel:
    """What `load_model` returns. The fingerprint and the counts are those of the model before it was sharded.

    Attributes:
        rounding: How the weights relate to half precision.
        initial_weights: A sample of the trained weights as they were loaded, against which exports are checked.
        variant: Names each way in which this model's outputs are rounded otherwise than the stock model's.
    """

    packed: PackedModel
    strategy: Strategy
    fingerprint: Fingerprint | None
    parameters: int
    trained_parameters: int
    is_compiled: bool
    compile_seconds: float
    rounding: Rounding
    initial_weights: WeightSample
    variant: str


def load_model(source: ModelSource, plan: LoadPlan) -> LoadedModel:
    """Load, adapt, check, set the precision, shard and compile a model, in that order. All ranks call it together."""
    # 1 and 2. Load the weights, and add LoRA and any layers that the head needs.
    if plan.keeps_weights_mapped or source.frozen_format is not None:
        source = source.mapped_copy()
    source.files.download_once_per_machine()
    with converting_once_per_machine(cache_dir() / "scratch") if plan.spills else nullcontext():
        model = plan.build() if plan.build else load_weights(source, plan.runtime, source.load_model)
    model.eval()
    _refuse_activated_lora(model)
    speed_up_products(model, plan.runtime)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trained_parameters = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    quantized = mark_quantized(model, source.quantization, plan.runtime.dtype) if source.frozen_format else None
    initial = fingerprint(model, quantized) if plan.takes_fingerprint or source.files.expected_base else None
    if initial is not None:
        source.files.check_base_weights(initial.base)

    # 3. Check in fp32 whether the model can take a token tree. A mapped model is checked on a few copied layers.
    if source.mapped:
        packed = plan.pack(move_to_device(copy_first_layers(model), plan.runtime.device))
        packed.adopt(model)
    else:
        packed = plan.pack(model)

    # 4. Set the precision. The marked weights are rounded or quantized as they move to the device.
    is_half = plan.runtime.precision != "fp32"
    is_trained = plan.build_optimizer is not None
    initial_weights = sample_trained_weights(model) if is_trained else {}
    variants: dict[str, bool] = {}
    enable_grouped_experts(model, plan.runtime.dtype)
    if plan.mark_half_precision is not None:
        plan.mark_half_precision(model)
    rewrite = WeightRewrite(model, plan.runtime, is_trained) if plan.keeps_small_updates else None
    if rewrite is not None:
        rewrite.prepare_model()
        variants["stochastic"] = rewrite.rounding.was_stochastic
        variants["wide"] = plan.runtime.precision == "fp16" and widen_output_norms(model)

    # 5. Shard the model, or move all of it to the device.
    wrapped = plan.wrap(packed if plan.shards else move_to_device(packed, plan.runtime.device))
    strategy = wrapped if isinstance(wrapped, Strategy) else Strategy(wrapped)
    if not strategy.shards:
        move_to_device(strategy, plan.runtime.device)
    strategy.prepare(plan.build_optimizer and partial(plan.build_optimizer, strategy), plan.grad_clip)
    copy_out_of_files(strategy)
    if rewrite is not None:
        rewrite.write(strategy)
        if is_half and has_adapter(model):
            from framework.models.patches.lora_products import keep_adapter_outputs

            variants["adapter"] = keep_adapter_outputs(model)
    packed.keep_weight_copies(plan.copies_weights and not strategy.shards)

    ALLOCATOR.release()  # Loading leaves holes in the heap that the passes do not reuse.

    # 6. Compile.
    started = time.perf_counter()
    is_compiled = plan.compile is not None and compile_layers(strategy, plan.compile)
    seconds = time.perf_counter() - started
    variants["compiled"] = is_half and is_compiled and plan.keeps_small_updates
    return LoadedModel(
        packed,
        strategy,
        initial,
        parameters,
        trained_parameters,
        is_compiled,
        seconds,
        rounding=Rounding() if rewrite is None else rewrite.rounding,
        initial_weights=initial_weights,
        variant="".join(f"-{name}" for name, applies in variants.items() if applies),
    )


def load_weights(source: ModelSource, runtime: Runtime, build: Callable[[], Model]) -> Model:
    """Return the model that `build` makes, completed by `source`, and on the device unless it stays mapped."""
    model = completed(source, build())
    remove_hub_kernels(model)
    return model if source.mapped else move_to_device(model, runtime.device)


def _refuse_activated_lora(model: Model) -> None:
    """peft turns such an adapter on from a place in each row, which it cannot find in a packed batch or a cache."""
    if has_adapter(model) and getattr(model.active_peft_config, "alora_invocation_tokens", None):
        raise ConfigError(
            "model: its adapter has alora_invocation_tokens, and would give wrong results here. Run it with peft "
            "itself, or use a plain LoRA adapter."
        )
