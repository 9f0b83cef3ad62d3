"""A model's tensors and its optimizer's state, read and written whole and by name, however they are held."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.core.runtime import distributed

TensorKey = tuple[str, str | None]
"""A tensor's name in the model, and the key of its optimizer state or None for the tensor itself."""


@dataclass(frozen=True)
class Large:
    """Stands for a tensor that must be asked for with `read`."""

    nbytes: int


def trainable_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What training can change. Frozen weights are read from the base model again."""
    persistent = model.state_dict().keys()
    tensors: dict[str, Tensor] = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return tensors | {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


class TrainingState:
    """This form is for a rank that holds everything. All ranks must make the same calls in the same order.

    `held` has this rank's part of each tensor that it has one of. `whole` has tensors of the full shapes, by default
    the same, of those that training can change.
    """

    def __init__(self, held: dict[str, Tensor], whole: dict[str, Tensor], optimizer: Optimizer | None = None) -> None:
        self.held, self.whole, self.optimizer = held, whole, optimizer

    def gathered(self, name: str, part: Tensor | None) -> Tensor:
        """The whole of the tensor `name`, or of a state of its shape, from each rank's `part`."""
        assert part is not None
        return part

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def state_of(self, name: str) -> dict[str, Any]:
        return self.optimizer.state.get(self.held[name], {}) if self.optimizer and name in self.held else {}

    def optimizer_entries(self) -> dict[TensorKey, Any]:
        """The values of all ranks, with `Large` in place of each tensor that is more than a number."""
        own = {
            (name, key): Large(self.whole[name].nbytes) if _is_large(value) else _on_host(value)
            for name in self.whole
            for key, value in self.state_of(name).items()
        }
        return {entry: value for entries in distributed.gather(own) for entry, value in entries.items()}

    @torch.no_grad()
    def read(self, name: str, key: str | None = None) -> Tensor:
        return self.gathered(name, self.held.get(name) if key is None else self.state_of(name).get(key)).detach()

    @torch.no_grad()
    def write(self, name: str, whole: Tensor) -> None:
        if name in self.held:
            self.held[name].copy_(self.own_part(name, whole))

    def write_optimizer(self, values: dict[TensorKey, Any]) -> None:
        """The optimizer keeps its present settings, such as the learning rate."""
        assert self.optimizer is not None
        ordered = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        numbers = {id(parameter): number for number, parameter in enumerate(ordered)}
        state: dict[int, dict[str | None, Any]] = {}
        for (name, key), value in values.items():
            if name in self.held:
                part = self.own_part(name, value) if _is_large(value) else value
                # Cloned, or the state would stay mapped to a file that pruning is about to delete.
                state.setdefault(numbers[id(self.held[name])], {})[key] = (
                    part.clone() if isinstance(part, Tensor) else part
                )
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
