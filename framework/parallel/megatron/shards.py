"""Records which shard of each tensor this rank holds, and gathers the shards for checkpoints and exports."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.checkpoint.state import TrainingState
from framework.models.loading.mapped import storage_dtype
from framework.parallel.megatron.groups import Groups


@dataclass(frozen=True)
class TensorSlice:
    """A rank's shard: the entries `indices` along `dim` of a tensor or, if `transposed`, of its transpose."""

    dim: int
    indices: Tensor
    transposed: bool = False

    def select(self, full: Tensor) -> Tensor:
        """Return a copy of this shard of `full`."""
        source = full.T if self.transposed else full
        return source.index_select(self.dim, self.indices.to(full.device))

    def copy_into(self, shard: Tensor, full: Tensor) -> None:
        """Write `shard` into its entries of `full`."""
        target = full.T if self.transposed else full
        target.index_copy_(self.dim, self.indices.to(full.device), shard.to(full.dtype))


def local_indices(size: int, group: dist.ProcessGroup, sections: int = 1) -> Tensor:
    """Return this rank's indices of a dimension that consists of `sections` equal parts, each of which is split.

    The ranks' shares of a section differ by at most one entry.
    """
    return torch.arange(size).view(sections, -1).tensor_split(group.size(), 1)[group.rank()].flatten()


class Shards:
    """Copies this rank's parameters out of the model's, and records how they relate to those of other ranks.

    Attributes:
        names: The name of each parameter in the unsharded model. It is emptied by `take_the_rest`.
        held: This rank's parameters and buffers, by name.
        slices: For each parameter that tensor parallelism splits, the part that this rank holds.
        partial_gradients: The parameters that every tensor-parallel rank holds in full, but for which each computes
            only one term of the gradient.
        shared_by_stages: For each tensor that several pipeline stages hold, the process group of those stages.
    """

    def __init__(self, model: nn.Module, groups: Groups, device: torch.device) -> None:
        self.groups = groups
        self.device = device
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self.held: dict[str, Tensor] = {}
        self.slices: dict[str, TensorSlice] = {}
        self.partial_gradients: set[str] = set()
        self.shared_by_stages: dict[str, dist.ProcessGroup] = {}

    def take(self, full: Tensor, tensor_slice: TensorSlice | None = None) -> nn.Parameter:
        """Return a copy of `full`, or of a slice of it, on the device. Tied weights get the same copy."""
        name = self.names[full]
        if name not in self.held:
            values = full.detach()
            if tensor_slice is not None:
                values = tensor_slice.select(values)
                self.slices[name] = tensor_slice
            values = values.to(self.device, storage_dtype(full), copy=True, memory_format=torch.contiguous_format)
            self.held[name] = nn.Parameter(values, full.requires_grad)
            self.names[self.held[name]] = name
        return self.held[name]  # type: ignore[return-value]

    def take_the_rest(self, model: nn.Module) -> None:
        """Copy every parameter that has not been split, and every buffer, to the device in full."""
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                module.register_parameter(name, self.take(parameter))
        for buffer in model.buffers():
            buffer.data = buffer.data.to(storage_dtype(buffer))
        model.to(self.device)
        self.held |= dict(model.named_buffers())
        self.names.clear()  # Its keys are the last references to the unsharded weights.

    def is_first_holder(self, name: str) -> bool:
        """Return whether this is the first rank in `groups.model` that holds these values, to count them once."""
        is_first_stage = name not in self.shared_by_stages or self.groups.pipeline.rank() == 0
        return name in self.held and is_first_stage and (name in self.slices or self.groups.tensor.rank() == 0)


@dataclass(eq=False, repr=False, kw_only=True)
class ShardedState(TrainingState):
    """The training state of tensor and pipeline shards.

    Attributes:
        shards: This rank's shards.
        shapes: A tensor of the unsharded shape for every name, frozen parameters included.
    """

    shards: Shards
    shapes: dict[str, Tensor]

    def gathered(self, name: str, part: Tensor | None) -> Tensor:
        full = torch.zeros_like(self.shapes[name], device=self.shards.device, requires_grad=False)
        if part is not None and self.shards.is_first_holder(name):
            if name in self.shards.slices:
                self.shards.slices[name].copy_into(part, full)
            else:
                full.copy_(part)
        dist.all_reduce(full, group=self.shards.groups.model)
        return full

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        return self.shards.slices[name].select(whole) if name in self.shards.slices else whole
