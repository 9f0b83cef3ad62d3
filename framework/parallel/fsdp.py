"""torch's FSDP2: every rank holds a slice of each tensor, and a layer is whole only while it runs."""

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


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class _State(TrainingState):
    def gathered(self, name: str, part: Any) -> Tensor:
        return part.full_tensor() if hasattr(part, "full_tensor") else part

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        like = self.held[name]
        if not isinstance(like, DTensor):
            return whole
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


@PARALLEL.register_module()
@declares(Capability.IGNORES_MEGATRON_SECTION)
class FullyShardedDataParallel(ShardedStrategy):
    """Without `reshard_after_forward`, layers stay whole until backward, which saves a third of the traffic."""

    module: Any

    def __init__(self, module: nn.Module, reshard_after_forward: bool = True) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(module)
        mesh = init_device_mesh(self.device.type, (distributed.world_size(),))
        for layer in decoder_layers(self.packed.model):
            fully_shard(move_to_device(layer, self.device), mesh=mesh, reshard_after_forward=reshard_after_forward)
        # The embeddings and the head stay whole through a pass, since the head's weight is used outside its module.
        fully_shard(move_to_device(module, self.device), mesh=mesh, reshard_after_forward=False)

    @classmethod
    def configured_zero_stage(cls, section: Mapping[str, Any]) -> int:
        return 3

    def local_parameters(self) -> int:
        return sum(_local(parameter).numel() for parameter in self.parameters())

    def collect(self, rows: Sequence[Example], micro_batches: Sequence[Batch]) -> Tensor:
        outputs = super().collect(rows, micro_batches)
        self._reshard()
        return outputs

    def average_gradients(self) -> None:
        """Each backward pass has done it, so that no gradient is ever whole for long."""

    def gradient_norm(self, norm_type: float) -> Tensor:
        return self.norm_over([_local(p.grad) for p in self.parameters() if p.grad is not None], None, norm_type)

    def generate(self, generator: Callable[[Sequence[Any]], list[Any]], prompts: Sequence[Any]) -> list[Any]:
        """Every token needs every rank's weights, so all ranks generate the same answers together."""
        with torch.no_grad():
            self.module(self.packed.filler)  # FSDP must start from its root, which this leaves whole.
        answers = generator(prompts)
        self._reshard()
        return answers

    def _reshard(self) -> None:
        for module in self.module.modules():
            if hasattr(module, "reshard"):
                module.reshard()

    def state_of(self, held: dict[str, Tensor], whole: dict[str, Tensor], optimizer: Optimizer | None) -> TrainingState:
        return _State(held, whole, optimizer)
