"""The base class of the strategies that shard a model: FSDP, DeepSpeed and Megatron."""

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
    """A strategy in which no rank holds the full training state.

    Its `module` is still mapped from the model's files. A subclass moves this rank's shards to `device`, and
    implements `state_of`, through which checkpoints and exports get unsharded tensors.
    """

    shards = True
    supports_quantization = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        distributed.join(even_alone=True)
        self.device = self.packed.runtime.device
        self.packed.run_sharded()
        if self.packed.packing == "single":
            raise ConfigError(
                "parallel.type: this model runs one sequence at a time, so its ranks cannot keep in step. "
                "Use DistributedDataParallel, or lower preprocessor.max_length if the warning above names a length."
            )
        model = self.packed.model
        meta_parameters = {
            id(p): nn.Parameter(torch.empty_like(p, device="meta", dtype=torch.float32), p.requires_grad)
            for p in model.parameters()
        }
        # The tuple keeps it from being registered as a submodule.
        self._meta_model = (copy.deepcopy(model, memo=meta_parameters).float(),)

    @property
    def meta_model(self) -> Any:
        """The unsharded model, with its parameters on the meta device."""
        return self._meta_model[0]

    def state_of(self, held: dict[str, Tensor], whole: dict[str, Tensor], optimizer: Optimizer | None) -> TrainingState:
        """Return the `TrainingState` that gathers and splits this strategy's shards.

        Args:
            held: This rank's shards, by name.
            whole: The tensors that training can change, by name, in their unsharded shapes. They may lack values.
            optimizer: The optimizer whose state is to be read or written too, if any.
        """
        raise NotImplementedError

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        return self.state_of(self.held(), trainable_tensors(self.meta_model), optimizer)

    def whole_model(self, trained_only: bool = False) -> Any:
        """Gather the model in rank 0's host memory, a tensor at a time. The other ranks return None."""
        state = self.state(self.packed.model)
        wanted = trainable_tensors(self.meta_model)
        if not trained_only:
            wanted |= dict(self.meta_model.named_parameters())
        replacements = {}
        for name, tensor in wanted.items():
            gathered = state.read(name)
            if distributed.is_main():
                gathered = gathered.to("cpu", tensor.dtype, copy=True)
                replacements[id(tensor)] = nn.Parameter(gathered, tensor.requires_grad) if tensor.is_meta else gathered
        return copy.deepcopy(self.meta_model, memo=replacements) if distributed.is_main() else None

    def norm_over(self, parts: Sequence[Tensor], group: Any, norm_type: float) -> Tensor:
        """Return the norm of a gradient of which the ranks of `group` hold disjoint `parts`."""
        local_norm = nn.utils.get_total_norm([part for part in parts if part.numel()], norm_type)
        return torch.tensor(distributed.gather(float(local_norm), group), dtype=torch.float64).norm(norm_type).float()
