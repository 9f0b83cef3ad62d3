"""megatron-core's parallel linear layers, made to stand in for torch's. Importing this imports megatron-core."""

from typing import Any

from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.parallel.exchange import all_gather, exchange, own_slice, reduce_scatter


class _StandIn:
    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **arguments: Any) -> Tensor:
        # Its backward pass follows autocast on CUDA only, so the casts are made before it.
        dtype = compute_dtype(input)
        tensors = {
            "input": input.to(dtype),
            "weight": weight.to(dtype),
            "bias": None if bias is None else bias.to(dtype),
        }
        return super()._forward_impl(**tensors, **arguments)  # type: ignore[misc]


def _settings(group: Any) -> dict[str, Any]:
    config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    return {"config": config, "init_method": None, "bias": False, "tp_group": group}


class ColumnLinear(_StandIn, ColumnParallelLinear):
    """The gradient of its input stays a part: its block adds them up once, for all its column layers."""

    def __init__(self, inputs: int, outputs: int, group: Any, is_local: bool) -> None:
        super().__init__(inputs, outputs, disable_grad_reduce=True, **_settings(group))
        self.is_local = is_local

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden)[0]
        return output if self.is_local else exchange(output, all_gather, own_slice, -1, self.tp_group)


class RowLinear(_StandIn, RowParallelLinear):
    """While `mode.splits_tokens`, each rank gets the sum for its own tokens only."""

    def __init__(self, inputs: int, outputs: int, group: Any, is_local: bool, mode: Any) -> None:
        super().__init__(inputs, outputs, input_is_parallel=True, skip_bias_add=True, **_settings(group))
        self.is_local, self.mode = is_local, mode

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden if self.is_local else exchange(hidden, own_slice, all_gather, -1, self.tp_group)
        # This leaves the sum to the caller. megatron-core's own sequence parallelism runs on CUDA only.
        self.explicit_expert_comm = self.mode.splits_tokens
        output, bias = super().forward(hidden)
        if self.mode.splits_tokens:
            output = exchange(output, reduce_scatter, all_gather, -2, self.tp_group)
        return output if bias is None else output + bias.to(output.dtype)
