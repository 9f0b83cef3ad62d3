"""Reads and writes a model's tensors and its optimizer's state by name, as full tensors, however they are sharded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.core.runtime import distributed

TensorKey = tuple[str, str | None]
"""A tensor's name in the model, and the key of its optimizer state or None for the tensor itself."""


@dataclass(frozen=True)
class TensorPlaceholder:
    """Gives the size of a tensor that has not been gathered yet. `TrainingState.read` returns the tensor."""

    nbytes: int


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return all buffers and parameters of a model, by name."""
    return dict(model.named_buffers()) | dict(model.named_parameters())


def trainable_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that training can change: the persistent buffers and the trainable parameters.

    Only these are saved. Frozen weights are loaded from the base model again.
    """
    persistent = model.state_dict().keys()
    tensors: dict[str, Tensor] = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return tensors | {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@dataclass(eq=False, repr=False)
class TrainingState:
    """Gives checkpoints access to a model's tensors and its optimizer's state.

    This base class serves a rank that holds every tensor in full. A strategy that shards the model subclasses it.
    All ranks must make the same calls in the same order.

    Attributes:
        held: This rank's shard of each tensor, by name. A tensor of which the rank holds nothing is absent.
        whole: For each tensor that training can change, a tensor with its full shape and dtype. Its values are not
            read. Without sharding, these are the tensors of `held`.
        optimizer: The optimizer, if its state is to be saved or restored too.
    """

    held: dict[str, Tensor]
    whole: dict[str, Tensor]
    optimizer: Optimizer | None = None

    def gathered(self, name: str, part: Tensor | None) -> Tensor:
        """Assemble a full tensor from the shards of all ranks.

        Args:
            name: The model's name for the tensor.
            part: This rank's shard of it, or of an optimizer state of the same shape. It is None if the rank has none.
        """
        assert part is not None
        return part

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        """Return this rank's shard of `whole`, which has the full shape of the tensor `name`."""
        return whole

    def state_of(self, name: str) -> dict[str, Any]:
        """Return this rank's optimizer state for the tensor `name`, such as Adam's `step` and `exp_avg`."""
        if self.optimizer is None or name not in self.held:
            return {}
        return self.optimizer.state.get(self.held[name], {})

    def optimizer_entries(self) -> dict[TensorKey, Any]:
        """Return the optimizer state of all ranks, with a `TensorPlaceholder` for each tensor that is not a scalar."""
        local_entries: dict[TensorKey, Any] = {}
        for name, tensor in self.whole.items():
            for key, value in self.state_of(name).items():
                if _is_nonscalar_tensor(value):
                    local_entries[name, key] = TensorPlaceholder(tensor.nbytes)
                else:
                    local_entries[name, key] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
        return {entry: value for entries in distributed.gather(local_entries) for entry, value in entries.items()}

    @torch.no_grad()
    def read(self, name: str, key: str | None = None) -> Tensor:
        """Return the full tensor `name`, or with a `key` that entry of its optimizer state."""
        shard = self.held.get(name) if key is None else self.state_of(name).get(key)
        return self.gathered(name, shard).detach()

    @torch.no_grad()
    def write(self, name: str, whole: Tensor) -> None:
        """Overwrite this rank's shard of the tensor `name` from the full tensor `whole`."""
        if name in self.held:
            self.held[name].copy_(self.own_part(name, whole))

    def write_optimizer(self, values: dict[TensorKey, Any]) -> None:
        """Replace the optimizer's state, given full tensors. It keeps its settings, such as the learning rate."""
        assert self.optimizer is not None
        # An optimizer's state dict refers to each parameter by its index across all groups.
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        index_by_id = {id(parameter): index for index, parameter in enumerate(parameters)}
        state: dict[int, dict[str | None, Any]] = {}
        for (name, key), value in values.items():
            if name not in self.held:
                continue
            # Without a copy, the state would stay memory-mapped from a file that pruning is about to delete.
            if _is_nonscalar_tensor(value):
                value = self.own_part(name, value).to(self.held[name].device, copy=True)
            elif isinstance(value, Tensor):
                value = value.clone()
            state.setdefault(index_by_id[id(self.held[name])], {})[key] = value
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})


def _is_nonscalar_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
