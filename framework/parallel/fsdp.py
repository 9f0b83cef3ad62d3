"""The strategy for torch's FSDP2: every rank holds a shard of each tensor, and gathers a layer while it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState
from framework.core.capabilities import Capability, declares
from framework.core.runtime import distributed
from framework.data import Batch, Example
from framework.models.layers import decoder_layers
from framework.models.loading.mapped import move_to_device
from framework.parallel.sharded import ShardedStrategy
from framework.parallel.strategy import PARALLEL


def _local_shard(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class _FsdpState(TrainingState):
    """The training state of a model whose parameters are DTensors."""

    def gathered(self, name: str, part: Any) -> Tensor:
        return part.full_tensor() if hasattr(part, "full_tensor") else part

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        shard = self.held[name]
        if not isinstance(shard, DTensor):
            return whole
        return distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)


@PARALLEL.register_module()
@declares(Capability.IGNORES_MEGATRON_SECTION)
class FullyShardedDataParallel(ShardedStrategy):
    """Shards the weights, the gradients and the optimizer's state across all ranks, with torch's `fully_shard`.

    Args:
        module: The model, still mapped from its files.
        reshard_after_forward: If false, layers stay gathered until backward, which saves a third of the traffic.
    """

    module: Any

    def __init__(self, module: nn.Module, reshard_after_forward: bool = True) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(module)
        mesh = init_device_mesh(self.device.type, (distributed.world_size(),))
        for layer in decoder_layers(self.packed.model):
            fully_shard(move_to_device(layer, self.device), mesh=mesh, reshard_after_forward=reshard_after_forward)
        # The embeddings and the output layer stay gathered through a pass, since the head uses that layer's weight.
        fully_shard(move_to_device(module, self.device), mesh=mesh, reshard_after_forward=False)

    @classmethod
    def configured_zero_stage(cls, section: Mapping[str, Any]) -> int:
        return 3

    def local_parameters(self) -> int:
        return sum(_local_shard(parameter).numel() for parameter in self.parameters())

    def collect(self, rows: Sequence[Example], micro_batches: Sequence[Batch]) -> Tensor:
        outputs = super().collect(rows, micro_batches)
        self._reshard()
        return outputs

    def average_gradients(self) -> None:
        """Do nothing. Each backward pass has reduced them, so that no rank holds a full gradient for long."""

    def gradient_norm(self, norm_type: float) -> Tensor:
        gradients = [_local_shard(p.grad) for p in self.parameters() if p.grad is not None]
        return self.norm_over(gradients, None, norm_type)

    def generate(self, generator: Callable[[Sequence[Any]], list[Any]], prompts: Sequence[Any]) -> list[Any]:
        """Generate all answers on all ranks together, since every token needs every rank's weights."""
        with torch.no_grad():
            self.module(self.packed.filler)  # FSDP must start from its root module, which this leaves gathered.
        answers = generator(prompts)
        self._reshard()
        return answers

    def _reshard(self) -> None:
        for module in self.module.modules():
            if hasattr(module, "reshard"):
                module.reshard()

    def state_of(self, held: dict[str, Tensor], whole: dict[str, Tensor], optimizer: Optimizer | None) -> TrainingState:
        return _FsdpState(held, whole, optimizer)
