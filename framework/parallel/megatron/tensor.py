"""Tensor parallelism: splits attention by heads, MLPs by width, and the embeddings and the head by vocabulary.

Importing this module imports megatron-core, whose parallel linear layers replace torch's.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.models import Head, PackedModel, base_model_of
from framework.models.layers import transform_input_states
from framework.models.patches.replace import replace_forward
from framework.ops.head_tiled import VocabularyPart
from framework.parallel.megatron.exchange import Collective, all_gather, exchange, local_chunk, reduce_scatter
from framework.parallel.megatron.plan import SequenceParallelMode, SplitStyle, TensorPlan, linear_features
from framework.parallel.megatron.shards import Shards, TensorSlice, local_indices


class _AutocastMixin:
    """Casts the operands beforehand, because megatron-core's backward pass follows autocast on CUDA only."""

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **arguments: object) -> Tensor:
        dtype = compute_dtype(input)
        return super()._forward_impl(  # type: ignore[misc]
            input=input.to(dtype), weight=weight.to(dtype), bias=None if bias is None else bias.to(dtype), **arguments
        )


def _layer_arguments(group: dist.ProcessGroup) -> dict[str, object]:
    config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    return {"config": config, "init_method": None, "bias": False, "tp_group": group}


class ColumnLinear(_AutocastMixin, ColumnParallelLinear):
    """A linear layer whose outputs are split across the ranks. Unless `splits_activations`, it gathers them.

    It does not sum its input's gradient over the ranks. Its block does that once, for all its column layers.
    """

    def __init__(self, inputs: int, outputs: int, group: dist.ProcessGroup, splits_activations: bool) -> None:
        super().__init__(inputs, outputs, disable_grad_reduce=True, **_layer_arguments(group))
        self.splits_activations = splits_activations

    def forward(self, hidden: Tensor) -> Tensor:
        output = super().forward(hidden)[0]
        return output if self.splits_activations else exchange(output, all_gather, local_chunk, -1, self.tp_group)


class RowLinear(_AutocastMixin, RowParallelLinear):
    """A linear layer whose inputs are split across the ranks. Unless `splits_activations`, it splits them itself.

    The ranks' outputs are summed. While `mode.splits_tokens`, each rank gets the sum for its share of the tokens only.
    """

    def __init__(
        self, inputs: int, outputs: int, group: dist.ProcessGroup, splits_activations: bool, mode: SequenceParallelMode
    ) -> None:
        super().__init__(inputs, outputs, input_is_parallel=True, skip_bias_add=True, **_layer_arguments(group))
        self.splits_activations = splits_activations
        self.mode = mode

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.splits_activations:
            hidden = exchange(hidden, local_chunk, all_gather, -1, self.tp_group)
        # This flag leaves the sum to us, since megatron-core's sequence parallelism runs on CUDA only.
        self.explicit_expert_comm = self.mode.splits_tokens
        output, bias = super().forward(hidden)
        if self.mode.splits_tokens:
            output = exchange(output, reduce_scatter, all_gather, -2, self.tp_group)
        return output if bias is None else output + bias.to(output.dtype)


class TensorSplitter:
    """Replaces a model's layers, in place, with this rank's shards of them, and records those in `shards`."""

    def __init__(self, shards: Shards, mode: SequenceParallelMode) -> None:
        self.shards = shards
        self.mode = mode
        self.group = shards.groups.tensor

    def split_layers(self, plan: TensorPlan, layers: list[nn.Module]) -> None:
        """Split the attention and MLP blocks of `layers`, which are the decoder layers of this rank's stages."""
        for layer in layers:
            if self.mode.splits_tokens:  # Weights outside the blocks, such as norms, see only this rank's tokens.
                self.shards.partial_gradients.update(self.shards.names[p] for p in layer.parameters())
            for block in [module for module in layer.modules() if module in plan.blocks]:
                self._split_block(block, plan.blocks[block])
        self.shards.partial_gradients.difference_update(self.shards.slices)

    def _split_block(self, block: nn.Module, styles: dict[str, SplitStyle]) -> None:
        unsplit = {self.shards.names[p] for name, p in block.named_parameters() if name.partition(".")[0] not in styles}
        if all(style.splits_activations for style in styles.values()):
            self.shards.partial_gradients.update(unsplit)  # Such as a norm on each head, which sees this rank's heads.
        else:
            self.shards.partial_gradients.difference_update(unsplit)
        for name, style in styles.items():
            self._split_linear(block, name, style)
        if hasattr(block, "split_size"):  # GPT-2 takes its fused queries, keys and values apart by this.
            block.split_size //= self.group.size()  # type: ignore[assignment, operator]
        transform_input_states(block, self._enter_block)

    def _enter_block(self, hidden: Tensor) -> Tensor:
        """Give a block the states of all tokens, and sum their gradient over the ranks in backward."""
        if self.mode.splits_tokens:
            return exchange(hidden, all_gather, reduce_scatter, -2, self.group)
        return copy_to_tensor_model_parallel_region(hidden, self.group)

    def _split_linear(self, block: nn.Module, name: str, style: SplitStyle) -> None:
        layer: Any = block.get_submodule(name)  # A plain layer, or peft's wrapper around one.
        if not hasattr(layer, "base_layer"):
            block.register_module(name, self._parallel_linear(layer, style))
            return
        # Of an adapter's two matrices, the one on the split side is split too.
        layer.base_layer = self._parallel_linear(layer.base_layer, style)
        matrices = layer.lora_B if style.is_column else layer.lora_A
        for adapter in matrices:
            matrices[adapter] = self._parallel_linear(matrices[adapter], style)
        if style.is_column:
            self.shards.partial_gradients.update(self.shards.names[p] for p in layer.lora_A.parameters())

    def _parallel_linear(self, layer: nn.Linear, style: SplitStyle) -> nn.Module:
        inputs, outputs = linear_features(layer)
        indices = local_indices(style.split_width(layer), self.group, style.sections)
        with torch.device("meta"):
            if style.is_column:
                parallel: nn.Module = ColumnLinear(inputs, outputs, self.group, style.splits_activations)
            else:
                parallel = RowLinear(inputs, outputs, self.group, style.splits_activations, self.mode)
        weight_slice = TensorSlice(0 if style.is_column else 1, indices, transposed=not isinstance(layer, nn.Linear))
        parallel.weight = self.shards.take(layer.weight, weight_slice)
        if layer.bias is not None:
            parallel.bias = self.shards.take(layer.bias, TensorSlice(0, indices) if style.is_column else None)
        return parallel

    def split_tokens(self, first: nn.Module, last: nn.Module) -> None:
        """Set up sequence parallelism: split the tokens before the `first` layer, and gather after the `last`."""

        def exchange_tokens(forward: Collective, backward: Collective, hidden: Tensor) -> Tensor:
            return exchange(hidden, forward, backward, -2, self.group) if self.mode.splits_tokens else hidden

        transform_input_states(first, partial(exchange_tokens, local_chunk, all_gather))
        last.register_forward_hook(lambda module, arguments, output: exchange_tokens(all_gather, local_chunk, output))

    def split_vocabulary(self, packed: PackedModel) -> None:
        """Split the embeddings and the output layer. One that belongs to another pipeline stage has no weight here."""
        embeddings = base_model_of(packed.model).get_input_embeddings()
        if embeddings.weight is not None:
            self._split_embeddings(embeddings)
        output_layer = packed.head.layer
        if output_layer is not None and output_layer.weight is not None:
            self._split_output_layer(output_layer, packed.head)

    def _split_embeddings(self, embeddings: nn.Embedding) -> None:
        indices = local_indices(embeddings.num_embeddings, self.group)
        first = int(indices[0])
        embeddings.weight = self.shards.take(embeddings.weight, TensorSlice(0, indices))
        padding = embeddings.padding_idx
        embeddings.padding_idx = padding - first if padding is not None and padding in indices else None
        replace_forward(embeddings, partial(self._embed, embeddings.forward, first, len(indices)))

    def _split_output_layer(self, layer: nn.Linear, head: Head) -> None:
        indices = local_indices(layer.out_features, self.group)
        for name, parameter in list(layer.named_parameters(recurse=False)):
            layer.register_parameter(name, self.shards.take(parameter, TensorSlice(0, indices)))
        widest = math.ceil(layer.out_features / self.group.size())
        head.use_vocabulary_part(VocabularyPart(int(indices[0]), widest, self.group))
        replace_forward(layer, partial(self._all_logits, layer.forward, indices, layer.out_features))

    def _embed(self, forward: Callable[[Tensor], Tensor], first: int, count: int, ids: Tensor) -> Tensor:
        """Look up this rank's ids, and sum over the ranks. The model's `forward` runs, since some scale the result."""
        is_local = (ids >= first) & (ids < first + count)
        local_vectors = forward((ids - first) * is_local) * is_local[..., None]
        return reduce_from_tensor_model_parallel_region(local_vectors, self.group)

    def _all_logits(self, forward: Callable[[Tensor], Tensor], indices: Tensor, size: int, hidden: Tensor) -> Tensor:
        """Return the logits of the full vocabulary, for generation. Training never calls the output layer."""
        local = forward(hidden)
        logits = local.new_zeros(*local.shape[:-1], size).index_copy_(-1, indices.to(local.device), local)
        dist.all_reduce(logits, group=self.group)
        return logits
