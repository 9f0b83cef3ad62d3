"""Which part of each tensor this rank holds."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState
from framework.models.loading.mapped import storage_dtype
from framework.parallel.megatron.groups import Groups


@dataclass(frozen=True)
class TensorSlice:
    """A rank's part is the entries `indices` along `dim`, of the tensor or of its transpose."""

    dim: int
    indices: Tensor
    transposed: bool = False

    def of(self, whole: Tensor) -> Tensor:
        return (whole.T if self.transposed else whole).index_select(self.dim, self.indices.to(whole.device))

    def copy_into(self, part: Tensor, whole: Tensor) -> None:
        (whole.T if self.transposed else whole).index_copy_(
            self.dim, self.indices.to(whole.device), part.to(whole.dtype)
        )


def own_indices(size: int, group: Any, sections: int = 1) -> Tensor:
    """Ranks get parts that differ by one entry at most."""
    return torch.arange(size).view(sections, -1).tensor_split(group.size(), 1)[group.rank()].flatten()


class Shards:
    """Makes this rank's parameters from the model's, and remembers how they relate.

    `partial` are those that each tensor rank holds whole and has only a part of the gradient for. `between_stages`
    are those that several stages hold, by the group of those stages.
    """

    def __init__(self, model: nn.Module, groups: Groups, device: torch.device) -> None:
        self.groups, self.device = groups, device
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.held: dict[str, Tensor] = {}
        self.cuts: dict[str, TensorSlice] = {}
        self.partial: set[str] = set()
        self.between_stages: dict[str, Any] = {}

    def take(self, whole: nn.Parameter, cut: TensorSlice | None = None) -> nn.Parameter:
        name = self.names[whole]
        if name not in self.held:
            part = whole.detach() if cut is None else cut.of(whole.detach())
            part = part.to(self.device, storage_dtype(whole), copy=True, memory_format=torch.contiguous_format)
            self.held[name] = nn.Parameter(part, whole.requires_grad)
            self.names[self.held[name]] = name  # type: ignore[index]
            self.cuts |= {} if cut is None else {name: cut}
        return self.held[name]  # type: ignore[return-value]

    def take_the_rest(self, model: nn.Module) -> None:
        """Every parameter that has not been cut is held whole."""
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, self.take(parameter))
        for buffer in model.buffers():
            buffer.data = buffer.data.to(storage_dtype(buffer))
        model.to(self.device)
        self.held |= dict(model.named_buffers())
        self.names.clear()  # The last hold on the whole weights.

    def counts_here(self, name: str) -> bool:
        """Of the ranks in `groups.model` that hold the same numbers, whether this is the first."""
        is_first_stage = name not in self.between_stages or self.groups.pipeline.rank() == 0
        return name in self.held and is_first_stage and (name in self.cuts or self.groups.tensor.rank() == 0)


class ShardedState(TrainingState):
    def __init__(
        self, shards: Shards, shapes: dict[str, Tensor], whole: dict[str, Tensor], optimizer: Optimizer | None
    ) -> None:
        super().__init__(shards.held, whole, optimizer)
        self.shards, self.shapes = shards, shapes

    def gathered(self, name: str, part: Tensor | None) -> Tensor:
        whole = torch.zeros_like(self.shapes[name], device=self.shards.device, requires_grad=False)
        if part is not None and self.shards.counts_here(name):
            if name in self.shards.cuts:
                self.shards.cuts[name].copy_into(part, whole)
            else:
                whole.copy_(part)
        dist.all_reduce(whole, group=self.shards.groups.model)
        return whole

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        return self.shards.cuts[name].of(whole) if name in self.shards.cuts else whole
