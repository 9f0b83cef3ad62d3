"""Cuts a stock model into pipeline stages. Each runs the model's forward pass and skips the others' layers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.data import Batch
from framework.models import PackedModel
from framework.models.layers import layer_list
from framework.models.lora import base_model_of
from framework.parallel.megatron.cuts import has_per_layer_embeddings, stage_spans
from framework.parallel.megatron.shards import Shards


class _StageEnded(Exception):
    """Carries a stage's hidden states out of the model's forward pass."""


class _SkippedLayer(nn.Module):
    """Replaces a layer that belongs to another stage. By default it returns its input.

    Args:
        layer: The layer that it replaces. The model may ask a layer for its settings, such as its type.
        index: The index of that layer.
        output: What to return instead: the hidden states that the previous stage sent.
        ends_stage: Whether to end the forward pass, because this is the first layer of the next stage.
    """

    def __init__(self, layer: nn.Module, index: int, output: Tensor | None = None, ends_stage: bool = False) -> None:
        super().__init__()
        settings = {name: value for name, value in vars(layer).items() if isinstance(value, str | int)}
        vars(self).update(settings)
        self.index, self.output, self.ends_stage = index, output, ends_stage

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        from transformers import Cache

        if self.ends_stage:
            raise _StageEnded(hidden_states)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Cache):
                self._advance(argument, hidden_states)
        return hidden_states if self.output is None else self.output

    def _advance(self, cache: Any, hidden_states: Tensor) -> None:
        """Grow this layer's cache, if it has one, since generation may ask any layer's how many tokens have gone by."""
        from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

        zeros = hidden_states.new_zeros(len(hidden_states), 1, hidden_states.shape[1])
        layer_cache = cache.layers[self.index] if self.index < len(cache.layers) else None
        if isinstance(layer_cache, CacheLayerMixin) or cache.layer_class_to_replicate is not None:
            cache.update(zeros[..., None], zeros[..., None], self.index)
        if isinstance(layer_cache, LinearAttentionCacheLayerMixin):
            cache.update_conv_state(zeros, self.index)


class Stages:
    """Divides the layers into `count` stages, and removes from the model those of other ranks.

    Stage `s` is on pipeline rank `s % ranks`. The first stage has the embeddings, and the last has the output layer.
    If the layers have inputs of their own from the embeddings, every stage keeps the embeddings and computes those.

    Attributes:
        spans: The layer indices of each stage.
        local: The indices of this rank's stages.
    """

    def __init__(self, packed: PackedModel, count: int, shards: Shards) -> None:
        self.packed, self.count, self.group, self.device = packed, count, shards.groups.pipeline, shards.device
        self.layers = layer_list(packed.model)
        assert self.layers is not None
        self.spans = stage_spans(list(self.layers), count)
        self.local = list(range(self.group.rank(), count, self.group.size()))
        self.output_layer = packed.head.layer

        in_layers = set(self.layers.modules())
        outside_layers = [module for module in base_model_of(packed.model).modules() if module not in in_layers]
        embeddings = [module for module in outside_layers if isinstance(module, nn.Embedding)]
        if has_per_layer_embeddings(packed.model):
            embeddings = []  # None of them belongs to the first stage alone.
        self._record_shared_tensors(shards, in_layers, embeddings)
        self._remove_other_stages(embeddings)

    def _record_shared_tensors(self, shards: Shards, in_layers: set[nn.Module], embeddings: list[nn.Embedding]) -> None:
        """Record the tensors that stay on several stages: tied embeddings, and the likes of the final norm.

        The latter are small, and a stage that does not use them adds nothing to their gradient.
        """
        model = self.packed.model
        on_one_stage = {*embeddings, self.output_layer}
        for prefix, module in model.named_modules():
            if module in in_layers:
                continue
            names = [name for name, _ in module.named_buffers(prefix, recurse=False)]
            if module not in on_one_stage:
                names += [name for name, _ in module.named_parameters(prefix, recurse=False)]
            shards.shared_by_stages |= dict.fromkeys(names, self.group)
        if self.output_layer is not None:
            weight: Any = base_model_of(model).get_input_embeddings().weight
            if self.output_layer.weight is weight:
                shards.shared_by_stages.setdefault(shards.names[weight], shards.groups.embedding)

    def _remove_other_stages(self, embeddings: list[nn.Embedding]) -> None:
        if 0 not in self.local:
            for module in embeddings:
                _remove_weights(module, partial(_zero_embeddings, module.embedding_dim))
        if self.output_layer is not None and self.count - 1 not in self.local:
            _remove_weights(self.output_layer, partial(_zero_logits, self.output_layer.out_features))
        for stage, span in enumerate(self.spans):
            if stage not in self.local:
                for index in span:
                    self.layers[index] = _SkippedLayer(self.layers[index], index)

    def run(self, stage: int, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Run one stage on the previous stage's `hidden` states, of shape (1, tokens, width), or on None for stage 0.

        Returns:
            This stage's hidden states or, from the last stage, the model's output.
        """
        span, original_layers = self.spans[stage], list(self.layers)
        for index, layer in enumerate(original_layers):
            if index not in span:
                output = hidden if index == span.start - 1 else None
                self.layers[index] = _SkippedLayer(layer, index, output, ends_stage=index == span.stop)
        try:
            return self.packed(batch)
        except _StageEnded as ended:
            return ended.args[0]
        finally:
            for index, layer in enumerate(original_layers):
                self.layers[index] = layer

    @contextmanager
    def broadcasting_outputs(self) -> Iterator[None]:
        """Let all ranks call the model together, for generation: each stage's result is sent to all the others."""

        def broadcast(stage: int, module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            output = output.float().contiguous()
            dist.broadcast(output, group=self.group, group_src=stage % self.group.size())
            return output

        last_layers = [(stage, self.layers[span[-1]]) for stage, span in enumerate(self.spans)]
        with ExitStack() as hooks:
            modules: list[tuple[int, Any]] = [*last_layers, (self.count - 1, self.output_layer)]
            for stage, module in modules:
                hooks.enter_context(module.register_forward_hook(partial(broadcast, stage)))
            yield


def _remove_weights(module: Any, forward: Callable[..., Tensor]) -> None:
    for name, _ in list(module.named_parameters()):
        setattr(module, name, None)
    module.forward = forward


def _zero_embeddings(width: int, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(*ids.shape, width, device=ids.device)


def _zero_logits(vocabulary_size: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(*hidden.shape[:-1], vocabulary_size, device=hidden.device)
