"""Adapts megatron-core's parallel linear layers to replace torch's. Importing this module imports megatron-core."""

from typing import Any

from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.parallel.exchange import all_gather, exchange, local_chunk, reduce_scatter


class _AutocastMixin:
    """Casts the operands beforehand, because megatron-core's backward pass follows autocast on CUDA only."""

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **arguments: Any) -> Tensor:
        dtype = compute_dtype(input)
        tensors = {
            "input": input.to(dtype),
            "weight": weight.to(dtype),
            "bias": None if bias is None else bias.to(dtype),
        }
        return super()._forward_impl(**tensors, **arguments)  # type: ignore[misc]


def _layer_arguments(group: Any) -> dict[str, Any]:
    config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    return {"config": config, "init_method": None, "bias": False, "tp_group": group}


class ColumnLinear(_AutocastMixin, ColumnParallelLinear):
    """A linear layer whose outputs are split across the ranks. Unless `splits_activations`, it gathers them.

    It does not sum its input's gradient over the ranks. Its block does that once, for all its column layers.
    """

    def __init__(self, inputs: int, outputs: int, group: Any, splits_activations: bool) -> None:
        super().__init__(inputs, outputs, disable_grad_reduce=True, **_layer_arguments(group))
        self.splits_activations = splits_activations

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden)[0]
        return output if self.splits_activations else exchange(output, all_gather, local_chunk, -1, self.tp_group)


class RowLinear(_AutocastMixin, RowParallelLinear):
    """A linear layer whose inputs are split across the ranks. Unless `splits_activations`, it splits them itself.

    The ranks' outputs are summed. While `mode.splits_tokens`, each rank gets the sum for its share of the tokens only.
    """

    def __init__(self, inputs: int, outputs: int, group: Any, splits_activations: bool, mode: Any) -> None:
        super().__init__(inputs, outputs, input_is_parallel=True, skip_bias_add=True, **_layer_arguments(group))
        self.splits_activations, self.mode = splits_activations, mode

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.splits_activations:
            hidden = exchange(hidden, local_chunk, all_gather, -1, self.tp_group)
        # This flag leaves the sum to us, since megatron-core's sequence parallelism runs on CUDA only.
        self.explicit_expert_comm = self.mode.splits_tokens
        output, bias = super().forward(hidden)
        if self.mode.splits_tokens:
            output = exchange(output, reduce_scatter, all_gather, -2, self.tp_group)
        return output if bias is None else output + bias.to(output.dtype)
