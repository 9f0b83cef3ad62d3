"""`Strategy`, the interface between the training loop and the devices. A strategy knows no objective."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState, named_tensors, trainable_tensors
from framework.config import Checker, GradClip, RunConfig
from framework.core import Capability, Model, Registry, declares
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import ALLOCATOR
from framework.data import Batch, Example, TokenBudget, deal_rows
from framework.losses import LossOutput
from framework.models import ModelSource, PackedModel
from framework.parallel.megatron.layout import ParallelLayout
from framework.parallel.sums import adding_gradients_together, sum_gradients, sum_shares

PARALLEL = Registry("PARALLEL")
T = TypeVar("T")
Prompt = TypeVar("Prompt")

LossFunction = Callable[[Tensor, Batch], LossOutput]
"""Takes the module's output for a micro-batch and that micro-batch, and returns its share of the step's loss."""
OptimizerBuilder = Callable[[list[Tensor]], Optimizer]
"""Takes the parameters that this rank trains, and returns their optimizer."""


@dataclass(frozen=True)
class StrategyTraits:
    """What model loading and the memory plan need to know about a strategy. The defaults are those of one process.

    Attributes:
        shards: Whether it takes a model that is still mapped from its files, and moves only this rank's shard to the
            device.
        zero_stage: What is split across replicas: nothing (0), the optimizer's state (1), also the gradients (2), or
            also the weights (3).
        offloads: Whether some of the training state is kept off the device, so that a model may fit against the
            estimate.
        supports_tiles: Whether ranks may call the modules inside a layer unequally often, as MLPs in tiles do.
        layout: The tensor, pipeline and context sizes. They are all 1 for a strategy that takes no layout.
        allows_half_precision_storage: Whether frozen weights may be stored in half precision beside trained ones in
            fp32.
        supports_compile: Whether it can run compiled layers.
        supports_quantization: Whether it works with quantized frozen weights, and with an optimizer whose state is
            quantized.
        supports_images: Whether it can run rows that have images.
        shard_sizes: The numbers of replicas that it could shard over, the fastest first. With none, it shards over all.
            The memory plan takes the first that costs it nothing, and passes it in place of a `shard_size` of `auto`.
        expert_parallel_size: Over how many ranks each layer's experts are divided. Above 1, no process holds the whole
            model in its memory, even as it loads or exports.
    """

    shards: bool = False
    zero_stage: int = 0
    offloads: bool = False
    supports_tiles: bool = True
    layout: ParallelLayout = ParallelLayout()  # noqa: RUF009
    allows_half_precision_storage: bool = True
    supports_compile: bool = True
    supports_quantization: bool = True
    shard_sizes: tuple[int, ...] = ()
    supports_images: bool = True
    expert_parallel_size: int = 1


@PARALLEL.register_module(module_name="SingleProcess")
@declares(Capability.IGNORES_MEGATRON_SECTION)
class Strategy(nn.Module):
    """Runs a step's forward passes, backward passes and update. Subclass it to spread that work in another way.

    This class runs `module` in one process. With several processes, each is a data-parallel replica that has the full
    model and its share of a step's rows. Every rank makes the same calls with the same global batch, and gets the same
    results. A step calls `cut`, `forward_backward` and `update`, and a pass without gradients `cut` and `collect`.

    Args:
        module: A `PackedModel`, or a wrapper around one. Its forward pass takes a micro-batch.

    Attributes:
        shards: Whether it takes a model that is still mapped from its files, and moves only this rank's shard to the
            device.
        required_extra: The pip extra that it needs, which has the name of the package that it imports.
        data_group: The process group that has one rank of each replica. None means all ranks.
        replica_group: The process group of the ranks that hold this replica between them, or None if it is one rank.
    """

    shards: ClassVar[bool] = False
    required_extra: ClassVar[str | None] = None
    data_group: dist.ProcessGroup | None = None
    replica_group: dist.ProcessGroup | None = None
    # Whether replicas may communicate in any pass, so that all of them must make the same number of passes.
    _in_step = True
    # Whether a step's backward passes leave the gradients averaged over the replicas.
    _averages_in_backward = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._build_optimizer: OptimizerBuilder | None = None
        self.clip = GradClip(max_norm=None)

    @classmethod
    def check_config(
        cls, checker: Checker, cfg: RunConfig, section: Mapping[str, Any], source: ModelSource | None
    ) -> None:
        """Report the settings that this strategy cannot run with, before any weights are loaded.

        Args:
            checker: Collects the problems, through `checker.add(key, message)`.
            cfg: The run's config, with its defaults filled in.
            section: The strategy's `type` and its constructor's arguments, except for `module`.
            source: The model to train, or None if the `model` section has problems of its own.
        """

    @classmethod
    def traits_for(cls, section: Mapping[str, Any]) -> StrategyTraits:
        """Return what this strategy does and supports with the constructor's arguments in `section`.

        `strategy_traits` fills in `shards` and `layout`.
        """
        return StrategyTraits()

    def prepare(self, build_optimizer: OptimizerBuilder | None, clip: GradClip | None = None) -> None:
        """Finish setting up. This is called once, before any pass.

        Args:
            build_optimizer: Builds the optimizer, or is None for a model that is never trained.
            clip: How the gradient is clipped, or None for no clipping.
        """
        self._build_optimizer = build_optimizer
        self.clip = clip or self.clip

    @cached_property
    def optimizer(self) -> Optimizer:
        """The optimizer of this rank's trainable parameters, which is built at its first use."""
        assert self._build_optimizer is not None
        return self._build_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])

    @cached_property
    def packed(self) -> PackedModel:
        """The `PackedModel` inside `module`, whatever wraps it."""
        return next(module for module in self.modules() if isinstance(module, PackedModel))

    @cached_property
    def _adapter_matrices(self) -> list[Tensor]:
        """LoRA's matrices on an accelerator, for which launching a kernel takes longer than running it."""
        return [matrix for name, matrix in self.named_parameters() if ".lora_" in name and not matrix.is_cpu]

    @property
    def replicas(self) -> int:
        """The number of data-parallel replicas."""
        return distributed.world_size() if self.data_group is None else dist.get_world_size(self.data_group)

    @property
    def replica(self) -> int:
        """The index of the replica that this rank belongs to."""
        return distributed.rank() if self.data_group is None else dist.get_rank(self.data_group)

    @property
    def dropout_stream(self) -> int:
        """The index of this rank's random stream. Ranks must share one if they compute on the same tokens."""
        return self.replica

    @property
    def description(self) -> str:
        """The strategy's name and number of processes, for the log."""
        name = "SingleProcess" if type(self) is Strategy and self.replicas == 1 else type(self).__name__
        return f"{name} on {distributed.world_size()} processes" if distributed.world_size() > 1 else name

    def local_parameters(self) -> int:
        """Return the number of parameter elements that this rank holds."""
        return sum(distributed.local_shard(parameter).numel() for parameter in self.parameters())

    def cut(self, rows: Sequence[Example], budget: TokenBudget) -> list[Batch]:
        """Return this replica's micro-batches of the global batch `rows`, within the `budget`. There may be none."""
        return self.packed.cut(deal_rows(rows, self.replicas)[self.replica], budget)

    def forward(self, batch: Batch) -> Tensor:
        """Return the module's output for one micro-batch."""
        return self.module(batch)

    def passes(self, micro_batches: Sequence[Batch]) -> Iterator[tuple[Batch, bool, bool]]:
        """Yield `(batch, is_real, is_last)` for each pass. Filler batches, which are not real, keep ranks in step."""
        counts = distributed.gather(len(micro_batches), self.data_group) if self._in_step else [len(micro_batches)]
        count = max(1, *counts)
        self.packed.expect_images((batch.images for batch in micro_batches), is_next=True)
        for index in range(count):
            is_real = index < len(micro_batches)
            batch = micro_batches[index] if is_real else self.packed.filler
            yield batch, is_real, index + 1 == count
            ALLOCATOR.after_pass(count)

    @torch.no_grad()
    def collect(self, rows: Sequence[Example], micro_batches: Sequence[Batch]) -> Tensor:
        """Run this replica's `micro_batches` without gradients, and return the outputs of all `rows`, as `gather`."""
        with self.packed.unchanging_weights():
            outputs = [self(batch) for batch, _, _ in self.passes(micro_batches)]
        return self.gather(rows, micro_batches, outputs[: len(micro_batches)])

    def gather(self, rows: Sequence[Example], micro_batches: Sequence[Batch], outputs: Sequence[Tensor]) -> Tensor:
        """Join the outputs of all replicas.

        Args:
            rows: The global batch.
            micro_batches: This replica's micro-batches, from `cut`.
            outputs: The module's output for each of them.

        Returns:
            One tensor in the order of `rows`: `(labels,)` for a language model, `(texts, width)` for an embedder.
        """
        parts = list(zip(self.packed.places(rows, micro_batches), outputs, strict=True))
        if self.replicas > 1:
            local_parts = [(indices.cpu(), values.cpu()) for indices, values in parts]
            parts = [part for rank_parts in distributed.gather(local_parts, self.data_group) for part in rank_parts]
        indices, values = (torch.cat(column).to(self.packed.runtime.device) for column in zip(*parts, strict=True))
        return values[indices.argsort()]

    def from_output_ranks(self, make: Callable[[], T]) -> T:
        """Call `make` on the ranks that see the model's outputs, and return its result on every rank.

        All ranks see them, except in a pipeline, where the last stage sends the pickled result to the others.
        """
        return make()

    def forward_backward(
        self, micro_batches: Sequence[Batch], loss_function: LossFunction, scaler: torch.amp.GradScaler
    ) -> dict[str, float]:
        """Add the gradient of the global batch's loss to the parameters' gradients.

        Args:
            micro_batches: This replica's micro-batches, from `cut`.
            loss_function: Gives a micro-batch's share of the loss. The shares of all replicas add up to the loss.
            scaler: Scales the loss in fp16, and does nothing in other precisions.

        Returns:
            The global batch's `loss` and the loss's metrics, by name.
        """
        shares = []
        for batch, is_real, is_last in self.passes(micro_batches):
            with self._accumulating(is_last):
                outputs = self(batch)
                share = loss_function(outputs, batch) if is_real else LossOutput(outputs.sum() * 0)
                # DDP, FSDP and DeepSpeed average gradients over the replicas, whereas shares must add up.
                self._backward(scaler.scale(share.loss * self.replicas))
            shares.append(share.detached())
        is_averaged = self._averages_in_backward or isinstance(self.module, nn.parallel.DistributedDataParallel)
        if self.replicas > 1 and not is_averaged:  # If another wrapper has averaged them, this costs nothing but time.
            sum_gradients(list(self.parameters()), self.data_group, 1 / self.replicas)
        return sum_shares(shares, self.data_group)

    def _accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        """Return the context of one forward and backward pass. Only a step's last pass need synchronize gradients."""
        if self.replicas == 1 and isinstance(self.module, PackedModel):
            return adding_gradients_together(self._adapter_matrices)
        no_sync = getattr(self.module, "no_sync", None)
        return nullcontext() if is_last or no_sync is None else no_sync()

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def update(self, scaler: torch.amp.GradScaler) -> float:
        """Unscale and clip the gradients, step the optimizer unless they are not finite, and clear them.

        Returns:
            The gradients' norm before clipping. It is not finite if the weights were left unchanged.
        """
        scaler.unscale_(self.optimizer)
        norm = self.clip_gradients(self.clip.max_norm, self.clip.norm_type)
        if norm < torch.inf:
            scaler.step(self.optimizer)
            scaler.update()
        self.zero_grad()
        return norm

    def clip_gradients(self, max_norm: float | None, norm_type: float = 2.0) -> float:
        """Clip the joint norm of all gradients to `max_norm`, unless that is None. Return the norm before clipping."""
        norm = self.gradient_norm(norm_type)
        value = float(norm)
        if max_norm is not None and value > max_norm:
            # One call of torch's takes the shards of only one mesh.
            for mesh in {getattr(parameter, "device_mesh", None) for parameter in self.parameters()}:
                own = [parameter for parameter in self.parameters() if getattr(parameter, "device_mesh", None) == mesh]
                nn.utils.clip_grads_with_norm_(own, max_norm, norm)
        return value

    def gradient_norm(self, norm_type: float) -> Tensor:
        """Return the norm of the full model's gradient, as a scalar that is the same on every rank."""
        return nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None], norm_type)

    def generate(self, generator: Callable[[Sequence[Prompt]], list[T]], prompts: Sequence[Prompt]) -> list[T]:
        """Split `prompts` across the replicas, and return all answers in the prompts' order.

        `generator` takes some prompts and returns their answers. It calls the transformers model, not `module`.
        """
        answers = distributed.gather(generator(prompts[self.replica :: self.replicas]), self.data_group)
        return [answers[index % len(answers)][index // len(answers)] for index in range(len(prompts))]

    def keep_in_step(self) -> None:
        """Take part in any pass that other replicas need. A generator calls this while it waits for more to do."""

    def held(self) -> dict[str, Tensor]:
        """Return this rank's shards of the parameters and buffers, by their names in the unsharded model."""
        return named_tensors(self.packed.model)

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        """Return an object that reads and writes the trained tensors and the optimizer's state, unsharded.

        `model` is the transformers or peft model inside `module`. Checkpoints use its names, whatever wraps it.
        """
        return TrainingState(named_tensors(model), trainable_tensors(model), optimizer)

    def whole_model(self, trained_only: bool = False) -> Model | None:
        """Return an unsharded transformers or peft model with the current weights. Ranks other than 0 may get None.

        If `trained_only`, its frozen parameters may be on the meta device, without values.
        """
        return self.packed.model


def build_parallel(cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None) -> nn.Module:
    """Wrap `cfg["module"]` in the strategy that `cfg["type"]` names. Other keys win over `default_args`."""
    return PARALLEL.build_from_cfg(cfg, default_args=default_args)
