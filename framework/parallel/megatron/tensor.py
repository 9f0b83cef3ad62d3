"""Tensor parallelism: splits attention by heads, MLPs by width, and the embeddings and the head by vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.models import LabelScorer, PackedModel
from framework.models.layers import replace_hidden
from framework.models.lora import base_model_of
from framework.ops.head_tiled import VocabularyPart
from framework.parallel.exchange import all_gather, exchange, own_slice, reduce_scatter
from framework.parallel.megatron.plan import Style, TensorPlan, features
from framework.parallel.megatron.shards import Shards, TensorSlice, own_indices


@dataclass
class Mode:
    splits_tokens: bool
    """Sequence parallelism: between blocks, each rank holds only its share of the tokens. Generation turns it off."""


class TensorSplitter:
    def __init__(self, shards: Shards, mode: Mode) -> None:
        self.shards, self.mode, self.group = shards, mode, shards.groups.tensor

    def split_layers(self, plan: TensorPlan, layers: list[nn.Module]) -> None:
        """Only `layers`, this rank's own, are split."""
        names, partial_gradients = self.shards.names, self.shards.partial
        for layer in layers:
            if self.mode.splits_tokens:
                partial_gradients.update(names[parameter] for parameter in layer.parameters())
            for block in [module for module in layer.modules() if module in plan.blocks]:
                styles = plan.blocks[block]
                inner = {names[p] for name, p in block.named_parameters() if name.partition(".")[0] not in styles}
                is_local = all(style.is_local for style in styles.values())
                (partial_gradients.update if is_local else partial_gradients.difference_update)(inner)
                for name, style in styles.items():
                    self._split_linear(block, name, style)
                if hasattr(block, "split_size"):  # GPT-2 takes its fused output apart by this.
                    block.split_size //= self.group.size()
                replace_hidden(block, self._enter_block)
        partial_gradients.difference_update(self.shards.cuts)

    def _enter_block(self, hidden: Tensor) -> Tensor:
        from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

        if self.mode.splits_tokens:
            return exchange(hidden, all_gather, reduce_scatter, -2, self.group)
        return copy_to_tensor_model_parallel_region(hidden, self.group)

    def _split_linear(self, block: nn.Module, name: str, style: Style) -> None:
        layer: Any = getattr(block, name)
        if not hasattr(layer, "base_layer"):
            setattr(block, name, self._parallel(layer, style))
            return
        # Of an adapter's two matrices, the one on the split side is split too.
        layer.base_layer = self._parallel(layer.base_layer, style)
        split = layer.lora_B if style.is_column else layer.lora_A
        for adapter in split:
            split[adapter] = self._parallel(split[adapter], style)
        if style.is_column:
            self.shards.partial.update(self.shards.names[parameter] for parameter in layer.lora_A.parameters())

    def _parallel(self, layer: Any, style: Style) -> nn.Module:
        from framework.parallel.megatron.linear import ColumnLinear, RowLinear

        sizes = features(layer)
        indices = own_indices(sizes[style.is_column], self.group, style.sections)
        with torch.device("meta"):
            is_local = style.is_local
            new: Any = (
                ColumnLinear(*sizes, self.group, is_local)
                if style.is_column
                else RowLinear(*sizes, self.group, is_local, self.mode)
            )
        cut = TensorSlice(0 if style.is_column else 1, indices, transposed=not isinstance(layer, nn.Linear))
        new.weight = self.shards.take(layer.weight, cut)
        if layer.bias is not None:
            new.bias = self.shards.take(layer.bias, TensorSlice(0, indices) if style.is_column else None)
        return new

    def split_tokens(self, first: nn.Module, last: nn.Module) -> None:
        """Under sequence parallelism, the tokens are split from the model's `first` layer to its `last`."""

        def moved(there: Any, back: Any, hidden: Tensor) -> Tensor:
            return exchange(hidden, there, back, -2, self.group) if self.mode.splits_tokens else hidden

        replace_hidden(first, partial(moved, own_slice, all_gather))
        last.register_forward_hook(lambda module, arguments, output: moved(all_gather, own_slice, output))

    def split_vocabulary(self, packed: PackedModel) -> None:
        """A part that this stage does not hold has no weight."""
        embeddings = base_model_of(packed.model).get_input_embeddings()
        if embeddings.weight is not None:
            cut = TensorSlice(0, own_indices(embeddings.num_embeddings, self.group))
            first = int(cut.indices[0])
            embeddings.weight = self.shards.take(embeddings.weight, cut)
            has_padding = embeddings.padding_idx is not None and embeddings.padding_idx in cut.indices
            embeddings.padding_idx = embeddings.padding_idx - first if has_padding else None
            embeddings.forward = partial(self._embed, embeddings.forward, first, len(cut.indices))
        if isinstance(packed, LabelScorer) and packed.head is not None and packed.head.layer.weight is not None:
            layer = packed.head.layer
            cut = TensorSlice(0, own_indices(layer.out_features, self.group))
            for name, parameter in list(layer.named_parameters()):
                setattr(layer, name, self.shards.take(parameter, cut))
            widest = math.ceil(layer.out_features / self.group.size())
            packed.head = replace(packed.head, part=VocabularyPart(int(cut.indices[0]), widest, self.group))
            layer.forward = partial(self._all_logits, layer.forward, cut.indices, layer.out_features)  # type: ignore[method-assign]

    def _embed(self, forward: Callable[[Tensor], Tensor], first: int, count: int, ids: Tensor) -> Tensor:
        """The model's own module runs, since some scale what they look up."""
        from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region

        own = (ids >= first) & (ids < first + count)
        return reduce_from_tensor_model_parallel_region(forward((ids - first) * own) * own[..., None], self.group)

    def _all_logits(self, forward: Callable[[Tensor], Tensor], indices: Tensor, size: int, hidden: Tensor) -> Tensor:
        """For generation. Training never calls the head's module."""
        own = forward(hidden)
        logits = own.new_zeros(*own.shape[:-1], size).index_copy_(-1, indices.to(own.device), own)
        dist.all_reduce(logits, group=self.group)
        return logits
