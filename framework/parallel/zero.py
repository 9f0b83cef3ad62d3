"""The strategy for DeepSpeed's ZeRO. Weights stay in fp32, and the run's autocast and optimizer are used."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TensorKey, TrainingState, trainable_tensors
from framework.config import Checker, GradClip, RunConfig
from framework.core import Capability, ConfigError, declares, first_line
from framework.core.runtime import distributed
from framework.data import Batch
from framework.models import ModelSource, base_model_of, decoder_layers, has_adapter
from framework.models.patches.replace import replacing
from framework.models.towers import PEFT_PREFIX
from framework.models.vision.parts import towers_alone
from framework.parallel.sharded import ShardedStrategy
from framework.parallel.strategy import PARALLEL, LossFunction, OptimizerBuilder, Prompt, StrategyTraits, T
from framework.parallel.zero_config import disagreements, zero_config


@dataclass(eq=False, repr=False)
class _ZeroState(TrainingState):
    """The training state under ZeRO, whose optimizer updates flat fp32 copies of this rank's share of the weights.

    Attributes:
        zero: DeepSpeed's wrapper around the optimizer, of a class that depends on the stage. For a frozen model it
            wraps no optimizer, or is None.
    """

    zero: Any = None

    def __post_init__(self) -> None:
        self._link_optimizer_state()

    def _link_optimizer_state(self) -> None:
        """Stages 1 and 2 link parameters to their optimizer state once, when only the first group has any."""
        if hasattr(self.zero, "_hp_optimizer_states_linked") and any(self.zero.optimizer.state.values()):
            self.zero._hp_optimizer_states_linked = False
            self.zero._lazy_init_hp_params_optimizer_state()

    @property
    def _flat_partitions(self) -> list[Tensor]:
        # Stage 3 has the first of these attributes, and stages 1 and 2 have the second.
        return getattr(self.zero, "fp32_partitioned_groups_flat", None) or self.zero.single_partition_of_fp32_groups

    def state_of(self, name: str) -> dict[str, Any]:
        is_trained = self.optimizer is not None and self.held[name].requires_grad
        return self.zero.optimizer.state.get(self._flat_partitions[0], {}) if is_trained else {}

    def read(self, name: str, key: str | None = None) -> Tensor:
        from deepspeed import utils, zero

        if key is not None:
            return utils.safe_get_full_optimizer_state(self.held[name], key).clone()
        with zero.GatheredParameters([self.held[name]]):
            return self.held[name].detach().clone()

    @torch.no_grad()
    def write(self, name: str, whole: Tensor) -> None:
        from deepspeed import utils, zero

        tensor = self.held[name]
        with zero.GatheredParameters([tensor], modifier_rank=0):
            tensor.data.copy_(whole)
        if tensor.requires_grad and hasattr(self.zero, "optimizer"):
            utils.safe_set_full_fp32_param(tensor, whole.to(tensor.device))

    def write_optimizer(self, values: dict[TensorKey, Any]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        per_element = {entry: value for entry, value in values.items() if isinstance(value, Tensor) and value.ndim}
        # An optimizer creates its state at its first step, so there is none to write into yet. A partition has one
        # value for each state key, such as "step" or "exp_avg", and any parameter's entry shows what kind it is.
        entry_by_key = {key: (name, key) for name, key in values}
        for flat in self._flat_partitions:
            state = self.zero.optimizer.state[flat]
            scalar_device = flat.device if self.zero.optimizer.defaults.get("fused") else "cpu"
            for key, entry in entry_by_key.items():
                if entry in per_element:
                    state[key] = torch.zeros_like(flat)
                elif torch.is_tensor(values[entry]):
                    state[key] = values[entry].to(scalar_device, copy=True)
                else:
                    state[key] = values[entry]
        self._link_optimizer_state()
        for (name, key), value in per_element.items():
            safe_set_full_optimizer_state(self.held[name], value.to(self.held[name].device), key)


@PARALLEL.register_module()
@declares(Capability.IGNORES_MEGATRON_SECTION)
class DeepSpeed(ShardedStrategy):
    """Shards the training state across all ranks with DeepSpeed's ZeRO.

    Args:
        module: The model, still mapped from its files.
        stage: What is sharded: the optimizer's state (1), also the gradients (2), or also the weights (3). The default
            is the stage in `config`, or else 2.
        config: The path of a DeepSpeed JSON file, or its content.
    """

    required_extra = "deepspeed"
    _averages_in_backward = True

    def __init__(
        self, module: nn.Module, stage: Literal[1, 2, 3] | None = None, config: str | dict[str, Any] | None = None
    ) -> None:
        super().__init__(module)
        self.settings = zero_config(stage, config)
        self.stage = self.settings["zero_optimization"]["stage"]
        self._engine: tuple[Any, ...] = ()  # The tuple keeps it from being registered as a submodule.
        self._linear = F.linear

    @classmethod
    def check_config(
        cls, checker: Checker, cfg: RunConfig, section: Mapping[str, Any], source: ModelSource | None
    ) -> None:
        with checker.at("parallel"):
            _zero_optimization(section)
            for problem in disagreements(section.get("config"), cfg):
                checker.add("parallel.config", problem)
        clip = cfg.train.optimizer.options.grad_clip
        if clip is not None and clip.norm_type != 2:
            checker.add("train.optimizer.options.grad_clip.norm_type", "DeepSpeed clips by the 2-norm only. Remove it.")

    @classmethod
    def traits_for(cls, section: Mapping[str, Any]) -> StrategyTraits:
        try:
            zero = _zero_optimization(section)
        except ConfigError:  # `check_config` reports it, together with the problems that these traits show.
            zero = {"stage": 0}
        return StrategyTraits(
            zero_stage=zero["stage"],
            offloads=any(key.startswith("offload") for key in zero),
            supports_tiles=False,
            allows_half_precision_storage=False,  # ZeRO needs all parameters in one dtype.
            # ZeRO reduces gradients in the order of their arrival, which differs on a rank whose layer runs uncompiled.
            supports_compile=False,
            supports_quantization=False,
        )

    @property
    def description(self) -> str:
        return f"{super().description}, ZeRO-{self.stage}"

    @contextmanager
    def _with_own_linear(self) -> Iterator[None]:
        """ZeRO-3 replaces torch's `linear` for the whole process. This keeps that to its own passes."""
        with replacing(F, "linear", self._linear):
            try:
                yield
            finally:
                self._linear = F.linear

    def prepare(self, build_optimizer: OptimizerBuilder | None, clip: GradClip | None = None) -> None:
        super().prepare(build_optimizer, clip)
        settings = {**self.settings, "gradient_clipping": self.clip.max_norm or 0.0}
        with self._with_own_linear():
            deepspeed = _import_deepspeed(self.device.type)
            if self.stage == 3:
                self._shard_weights(deepspeed, settings)
            else:
                self.module.to(self.device, torch.float32)
            if build_optimizer is not None or self.stage == 3:
                optimizer = self.optimizer if build_optimizer else None
                try:
                    self._engine = deepspeed.initialize(model=self.module, optimizer=optimizer, config=settings)[:1]
                except (AssertionError, ValueError) as error:
                    raise ConfigError(f"parallel.config: DeepSpeed refuses it ({first_line(error)}). {error}") from None

    def _shard_weights(self, deepspeed: ModuleType, settings: dict[str, Any]) -> None:
        for part in (*decoder_layers(self.packed.model), self.module):
            part.to(self.device, torch.float32)
            deepspeed.zero.Init(part, config_dict_or_path=settings, dtype=torch.float32, mem_efficient_linear=False)
        # Each layer is gathered as a whole. Mixers and routers use their children's weights without calling them,
        # and experts run in an order that differs between ranks.
        for layer in decoder_layers(self.packed.model):
            deepspeed.utils.set_z3_leaf_module(layer, True)
            if any(parameter.requires_grad for parameter in layer.parameters()):
                layer.register_forward_pre_hook(_require_input_gradient, with_kwargs=True)
        # The head uses the output layer's weights without calling it, which ZeRO would not notice.
        if self.packed.head.layer is not None:
            for parameter in self.packed.head.layer.parameters():
                deepspeed.zero.register_external_parameter(self.module, parameter)

    def local_parameters(self) -> int:
        return sum(getattr(parameter, "ds_tensor", parameter).numel() for parameter in self.parameters())

    def forward(self, batch: Batch) -> Tensor:
        with self._with_own_linear():
            return self._engine[0](batch) if self._engine else self.module(batch)

    def forward_backward(
        self, micro_batches: Sequence[Batch], loss_function: LossFunction, scaler: torch.amp.GradScaler
    ) -> dict[str, float]:
        """Unscale each gradient as it arrives in fp32, since DeepSpeed reduces, clips and steps by itself."""
        with ExitStack() as hooks:
            if scaler.is_enabled():
                unscale = partial(torch.mul, other=1 / scaler.get_scale())
                for parameter in self.parameters():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_hook(unscale))
            return super().forward_backward(micro_batches, loss_function, scaler)

    def _accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        self._engine[0].set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        with self._with_own_linear():
            self._engine[0].backward(loss)

    def update(self, scaler: torch.amp.GradScaler) -> float:
        """Let DeepSpeed clip and step. It leaves the weights unchanged if the gradient is not finite."""
        engine = self._engine[0]
        engine.step()
        if not engine.was_step_applied():
            return torch.inf
        if scaler.is_enabled():
            _count_finite_step(scaler, self.device)
        return float(engine.get_global_grad_norm())

    def generate(self, generator: Callable[[Sequence[Prompt]], list[T]], prompts: Sequence[Prompt]) -> list[T]:
        if self.stage < 3:
            return super().generate(generator, prompts)
        with self._with_whole_towers():
            return super().generate(partial(self._generate_in_step, generator), prompts)

    def _with_whole_towers(self) -> AbstractContextManager[None]:
        """Give every rank a copy of any towers in the model, since each encodes its prompts' images in its own time."""
        vision = self.packed.vision
        if vision is None or vision.towers is not None:
            return nullcontext()
        towers = towers_alone(base_model_of(self.meta_model)).eval()
        state = self.state(self.packed.model)
        prefix = PEFT_PREFIX if has_adapter(self.meta_model) else ""
        towers.load_state_dict({name: state.read(prefix + name) for name in towers.state_dict()}, assign=True)
        return vision.encoding_with(towers.to(self.device))

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        zero = self._engine[0].optimizer if self._engine else None
        return _ZeroState(self.held(), trainable_tensors(self.meta_model), optimizer, zero)


def _count_finite_step(scaler: torch.amp.GradScaler, device: torch.device) -> None:
    """Let the loss scale grow in its usual rhythm. A scaler counts a step only once it has seen finite gradients."""
    stand_in = torch.zeros(1, device=device, requires_grad=True)
    stand_in.grad = torch.zeros_like(stand_in)
    scaler.unscale_(torch.optim.SGD([stand_in]))
    scaler.update()


def _require_input_gradient(
    layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """Make a layer's hidden states a positional argument that needs a gradient, also above frozen embeddings.

    ZeRO-3 reduces the layer's gradients when that one is ready. Without it, it would do so before they exist.
    """
    if not args:
        kwargs = dict(kwargs)
        args = (kwargs.pop("hidden_states"),)
    if torch.is_grad_enabled() and not args[0].requires_grad:
        args = (args[0].detach().requires_grad_(), *args[1:])
    return args, kwargs


def _zero_optimization(section: Mapping[str, Any]) -> dict[str, Any]:
    return zero_config(section.get("stage"), section.get("config"))["zero_optimization"]


def _is_not_about_overflow(record: logging.LogRecord) -> bool:
    """DeepSpeed says that it skips such a step. The engine takes it again, or stops with an error of its own."""
    return "OVERFLOW!" not in record.getMessage()


def _import_deepspeed(device: str) -> ModuleType:
    os.environ.setdefault("DS_ACCELERATOR", device)
    if distributed.world_size() == 1:
        os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    if deepspeed.get_accelerator().device_name() != device:
        raise ConfigError(f"device: DeepSpeed has already chosen another device. Set DS_ACCELERATOR={device}.")
    # On CPU it would first compile a shared-memory all-reduce, for minutes. gloo needs no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.addFilter(_is_not_about_overflow)
    deepspeed.init_distributed()
    return deepspeed
