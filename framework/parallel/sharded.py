"""What the strategies that split a model have in common."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState, trainable_tensors
from framework.core.errors import ConfigError
from framework.core.runtime import distributed
from framework.parallel.strategy import Strategy


class ShardedStrategy(Strategy):
    shards = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        distributed.join(even_alone=True)
        self.device = self.packed.runtime.device
        self.packed.recasts = self.packed.runtime.precision != "fp32"
        if self.packed.packing == "single":
            raise ConfigError(
                "parallel.type: this model runs one sequence at a time, so its ranks cannot keep in step. "
                "Use DistributedDataParallel, or lower preprocessor.max_length if the warning above names a length."
            )
        model = self.packed.model
        shapes = {
            id(p): nn.Parameter(torch.empty_like(p, device="meta", dtype=torch.float32), p.requires_grad)
            for p in model.parameters()
        }
        # In a tuple, so that it does not count as a submodule.
        self._meta_model = (copy.deepcopy(model, shapes).float(),)

    @property
    def meta_model(self) -> Any:
        """The model as it was before it was split, without weights."""
        return self._meta_model[0]

    def state_of(self, held: dict[str, Tensor], whole: dict[str, Tensor], optimizer: Optimizer | None) -> TrainingState:
        raise NotImplementedError

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        return self.state_of(self.held(), trainable_tensors(self.meta_model), optimizer)

    def whole_model(self, trained_only: bool = False) -> Any:
        """Put together in rank 0's host memory, a tensor at a time."""
        state, filled = self.state(self.packed.model), {}
        frozen = {} if trained_only else dict(self.meta_model.named_parameters())
        for name, tensor in (trainable_tensors(self.meta_model) | frozen).items():
            whole = state.read(name)
            if distributed.is_main():
                whole = whole.to("cpu", tensor.dtype, copy=True)
                filled[id(tensor)] = nn.Parameter(whole, tensor.requires_grad) if tensor.is_meta else whole
        return copy.deepcopy(self.meta_model, filled) if distributed.is_main() else None

    def norm_over(self, parts: Sequence[Tensor], group: Any, norm_type: float) -> Tensor:
        """The norm of a gradient of which each rank of `group` has other `parts`."""
        own = nn.utils.get_total_norm([part for part in parts if part.numel()], norm_type)
        return torch.tensor(distributed.gather(float(own), group), dtype=torch.float64).norm(norm_type).float()
