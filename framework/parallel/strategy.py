"""The interface between the loop and the devices. It knows no objective."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState, trainable_tensors
from framework.checkpoint.tensors import load_tensors, save_tensors
from framework.core.registry import Registry
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import ALLOCATOR
from framework.data import Batch, Example, deal_rows
from framework.losses import LossOutput
from framework.models import PackedModel
from framework.parallel.exchange import sum_gradients

PARALLEL = Registry("PARALLEL")

LossFunction = Callable[[Any, Any], LossOutput]
"""From the module's output for a micro-batch, and that micro-batch, to its share of the step's loss."""
OptimizerBuilder = Callable[[list[Tensor]], Optimizer]


@PARALLEL.register_module(module_name="SingleProcess")
class Strategy(nn.Module):
    """Runs `module` in one process. In several, each is a replica with the whole model and its own rows of a step.

    Every rank makes the same calls, with the same global batch, and gets the same results.
    """

    shards: ClassVar[bool] = False
    """Whether it is given a model that is still mapped from its files, and puts its own part on the device."""
    in_step = True
    """Whether replicas may communicate in any pass, so that all must make the same number."""
    data_group: Any = None
    """One rank of each replica. None stands for all ranks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._build_optimizer: OptimizerBuilder | None = None
        self.clip: Mapping[str, Any] = {"max_norm": None}

    def prepare(self, build_optimizer: OptimizerBuilder | None, clip: Mapping[str, Any] | None = None) -> None:
        """Called once, before any pass. A model that is never trained has no optimizer."""
        self._build_optimizer, self.clip = build_optimizer, clip or self.clip

    @cached_property
    def optimizer(self) -> Optimizer:
        assert self._build_optimizer is not None
        return self._build_optimizer([parameter for parameter in self.parameters() if parameter.requires_grad])

    @cached_property
    def packed(self) -> PackedModel:
        return next(module for module in self.modules() if isinstance(module, PackedModel))

    @property
    def replicas(self) -> int:
        return distributed.world_size() if self.data_group is None else dist.get_world_size(self.data_group)

    @property
    def replica(self) -> int:
        return distributed.rank() if self.data_group is None else dist.get_rank(self.data_group)

    @property
    def dropout_stream(self) -> int:
        """Ranks that compute on the same tokens must draw alike, and others should not."""
        return self.replica

    @property
    def description(self) -> str:
        name = "SingleProcess" if type(self) is Strategy and self.replicas == 1 else type(self).__name__
        return f"{name} on {distributed.world_size()} processes" if distributed.world_size() > 1 else name

    def local_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def cut(self, rows: Sequence[Example], max_tokens: int) -> list[Batch]:
        """This replica's micro-batches of a global batch. There may be none."""
        return self.packed.cut(deal_rows(rows, self.replicas)[self.replica], max_tokens)

    def forward(self, batch: Any) -> Any:
        return self.module(batch)

    def passes(self, micro_batches: Sequence[Batch]) -> Iterator[tuple[Batch, bool, bool]]:
        """Each batch to run, whether it is real, and whether it is the last. Fillers keep replicas in step."""
        counts = distributed.gather(len(micro_batches), self.data_group) if self.in_step else [len(micro_batches)]
        count = max(1, *counts)
        for index in range(count):
            is_real = index < len(micro_batches)
            yield micro_batches[index] if is_real else self.packed.filler, is_real, index + 1 == count
            ALLOCATOR.after_pass(count)

    @torch.no_grad()
    def collect(self, rows: Sequence[Example], micro_batches: Sequence[Batch]) -> Tensor:
        """The outputs of all `rows`, in their order and without gradients."""
        outputs = [self(batch) for batch, _, _ in self.passes(micro_batches)]
        return self.gather(rows, micro_batches, outputs[: len(micro_batches)])

    def gather(self, rows: Sequence[Example], micro_batches: Sequence[Batch], outputs: Sequence[Tensor]) -> Tensor:
        """All replicas' `outputs` as one tensor, in the order of `rows`."""
        parts = list(zip(self.packed.places(rows, micro_batches), outputs, strict=True))
        if self.replicas > 1:
            own = [(places.cpu(), values.cpu()) for places, values in parts]
            parts = [part for theirs in distributed.gather(own, self.data_group) for part in theirs]
        places, values = (torch.cat(column).to(self.packed.runtime.device) for column in zip(*parts, strict=True))
        return values[places.argsort()]

    def forward_backward(
        self, micro_batches: Sequence[Any], loss_function: LossFunction, scaler: torch.amp.GradScaler
    ) -> dict[str, float]:
        """Add the global batch's gradient to the parameters, and return its loss and logged figures."""
        shares = []
        for batch, is_real, is_last in self.passes(micro_batches):
            with self.accumulating(is_last):
                outputs = self(batch)
                share = loss_function(outputs, batch) if is_real else LossOutput(outputs.sum() * 0)
                # The engines average over replicas, and shares must add up.
                self.backward(scaler.scale(share.loss * self.replicas))
            shares.append(share.detached())
        self.average_gradients()
        return self.added_up(shares)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        no_sync = getattr(self.module, "no_sync", None)
        return nullcontext() if is_last or no_sync is None else no_sync()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def average_gradients(self) -> None:
        """A wrapper that has averaged them already loses nothing but time by this."""
        if self.replicas > 1 and not isinstance(self.module, nn.parallel.DistributedDataParallel):
            sum_gradients(list(self.parameters()), self.data_group, 1 / self.replicas)

    def added_up(self, shares: Sequence[LossOutput]) -> dict[str, float]:
        sums: dict[str, Any] = {}
        for share in shares:
            for name, value in {"loss": share.loss, **share.metrics}.items():
                sums[name] = value + sums.get(name, 0)
        own = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
        everyones = distributed.gather(own, self.data_group)
        return {name: sum(theirs.get(name, 0.0) for theirs in everyones) for name in max(everyones, key=len)}

    def update(self, scaler: torch.amp.GradScaler) -> float:
        """Clip and step, unless the gradient is not finite. Returns its norm before clipping, and clears it."""
        scaler.unscale_(self.optimizer)
        norm = self.clip_gradients(**self.clip)
        if norm < torch.inf:
            scaler.step(self.optimizer)
            scaler.update()
        self.zero_grad()
        return norm

    def clip_gradients(self, max_norm: float | None, norm_type: float = 2.0) -> float:
        """Clip by the norm of all gradients together, and return that norm as it was before."""
        norm = self.gradient_norm(norm_type)
        if max_norm is not None and norm > max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return float(norm)

    def gradient_norm(self, norm_type: float) -> Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters() if p.grad is not None], norm_type)

    def generate(self, generator: Callable[[Sequence[Any]], list[Any]], prompts: Sequence[Any]) -> list[Any]:
        """`generator(prompts)`, which calls the transformers model itself."""
        parts = distributed.gather(generator(prompts[self.replica :: self.replicas]), self.data_group)
        return [parts[index % len(parts)][index // len(parts)] for index in range(len(prompts))]

    def held(self) -> dict[str, Tensor]:
        """This rank's parts of the model's parameters and buffers, by the names that the whole model has for them."""
        model = self.packed.model
        return {**dict(model.named_buffers()), **dict(model.named_parameters())}

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        tensors = trainable_tensors(model)
        return TrainingState(tensors, tensors, optimizer)

    def save_tensors(self, folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
        """`model` is the part of `module` whose names the checkpoint uses, whatever wraps it."""
        save_tensors(folder, self.state(model, optimizer))

    def load_tensors(self, folder: Path, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        load_tensors(folder, self.state(model, optimizer))

    def whole_model(self, trained_only: bool = False) -> Any:
        """The present weights in a plain model, on rank 0 at least. If `trained_only`, frozen ones may lack values."""
        return self.packed.model


def build_parallel(cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None) -> nn.Module:
    """Wrap `cfg["module"]` in the strategy that `cfg["type"]` names."""
    return PARALLEL.build_from_cfg(cfg, default_args=default_args)
