"""Cuts a stock model into pipeline stages. Each stage runs the model's own forward pass, with other layers absent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from framework.data import Batch
from framework.models import PackedModel
from framework.models.layers import layer_list
from framework.models.lora import base_model_of
from framework.parallel.megatron.shards import Shards


class _StageEnded(Exception):
    """Carries the hidden states out of the model's forward pass."""


class _Absent(nn.Module):
    """Stands for layer `index`. It gives `given` in place of its input, or ends the pass if it is the `end`."""

    def __init__(self, index: int, given: Tensor | None = None, end: bool = False) -> None:
        super().__init__()
        self.index, self.given, self.end = index, given, end

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        from transformers import Cache

        if self.end:
            raise _StageEnded(hidden_states)
        # Generation asks the cache of any layer how many tokens have gone by.
        for cache in (value for value in (*args, *kwargs.values()) if isinstance(value, Cache)):
            nothing = hidden_states.new_zeros(len(hidden_states), 1, hidden_states.shape[1], 1)
            cache.update(nothing, nothing, self.index)
        return hidden_states if self.given is None else self.given


class Stages:
    """Stage `s` lies on pipeline rank `s % ranks`. The first has the embeddings, and the last has the head."""

    def __init__(self, packed: PackedModel, count: int, shards: Shards) -> None:
        self.packed, self.count, self.group, self.device = packed, count, shards.groups.pipeline, shards.device
        self.layers = layer_list(packed.model)
        assert self.layers is not None
        # The head costs about as much as a layer, so the last stage gets no more layers than any other.
        self.spans = [range(run[0], run[-1] + 1) for run in np.array_split(np.arange(len(self.layers)), count)]
        self.own = list(range(self.group.rank(), count, self.group.size()))
        self.head: Any = getattr(getattr(packed, "head", None), "layer", None)
        self._drop_the_others(shards)

    def _drop_the_others(self, shards: Shards) -> None:
        base = base_model_of(self.packed.model)
        in_layers = set(self.layers.modules())
        embeddings = [m for m in base.modules() if isinstance(m, nn.Embedding) and m not in in_layers]
        ends = {*embeddings, self.head}
        for prefix, module in self.packed.model.named_modules():
            # Such as the final norm. They are small, and stages that do not use them add nothing to their gradient.
            if module not in in_layers:
                own = [] if module in ends else list(module.named_parameters(prefix, recurse=False))
                named = [*own, *module.named_buffers(prefix, recurse=False)]
                shards.between_stages |= {name: self.group for name, _ in named}
        if self.head is not None and self.head.weight is base.get_input_embeddings().weight:
            shards.between_stages[shards.names[self.head.weight]] = shards.groups.embedding
        for module in embeddings if 0 not in self.own else ():
            _hollow(module, partial(_zeros, module.embedding_dim, 0))
        if self.head is not None and self.count - 1 not in self.own:
            _hollow(self.head, partial(_zeros, self.head.out_features, 1))
        for stage in set(range(self.count)) - set(self.own):
            for index in self.spans[stage]:
                self.layers[index] = _Absent(index)

    def run(self, stage: int, batch: Batch, hidden: Tensor | None) -> Tensor:
        """From the hidden states that the stage before gave, to its own or, in the last stage, to the outputs."""
        span, present = self.spans[stage], list(self.layers)
        for index in (index for index in range(len(present)) if index not in span):
            self.layers[index] = _Absent(index, hidden if index == span.start - 1 else None, end=index == span.stop)
        try:
            return self.packed(batch)
        except _StageEnded as ended:
            return ended.args[0]
        finally:
            for index, layer in enumerate(present):
                self.layers[index] = layer

    @contextmanager
    def relaying(self) -> Iterator[None]:
        """Makes the model itself callable on all ranks at once: each stage's result is sent to all the others."""

        def relay(stage: int, module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            output = output.float().contiguous()
            dist.broadcast(output, group=self.group, group_src=stage % self.group.size())
            return output

        ends = [(stage, self.layers[span[-1]]) for stage, span in enumerate(self.spans)]
        with ExitStack() as hooks:
            for stage, module in [*ends, (self.count - 1, self.head)]:
                hooks.enter_context(module.register_forward_hook(partial(relay, stage)))
            yield


def _hollow(module: Any, forward: Any) -> None:
    for name, _ in list(module.named_parameters()):
        setattr(module, name, None)
    module.forward = forward


def _zeros(width: int, dropped: int, given: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`dropped` is 1 where `given` has a width of its own, and 0 for token ids."""
    return torch.zeros(*given.shape[: given.ndim - dropped], width, device=given.device)
