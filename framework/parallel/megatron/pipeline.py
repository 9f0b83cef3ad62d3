"""Pipeline parallelism: cuts a stock model into stages, and runs them with torch's 1F1B schedules.

Each stage runs the model's own forward pass, and skips the layers of the other stages.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from framework.data import Batch
from framework.models import PackedModel, base_model_of
from framework.models.layers import layer_list
from framework.models.patches.replace import replace_forward
from framework.parallel.megatron.cuts import has_per_layer_embeddings, stage_spans
from framework.parallel.megatron.shards import Shards

# torch keeps a buffer for every micro-batch of a schedule, so a long step is run as several schedules.
MAX_MICRO_BATCHES_PER_RANK = 8

OutputHandler = Callable[[Tensor, Batch], Tensor]
"""Takes the model's output for a micro-batch and that micro-batch, and returns the scalar to differentiate."""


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
        for name, value in vars(layer).items():  # Which settings a model reads differs from family to family.
            if isinstance(value, str | int):
                setattr(self, name, value)
        self.index = index
        self.output = output
        self.ends_stage = ends_stage

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

        if self.ends_stage:
            raise _StageEnded(hidden_states)
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, Cache):
                # Generation may ask any layer's cache how many tokens have gone by, so this one must grow too.
                zeros = hidden_states.new_zeros(len(hidden_states), 1, hidden_states.shape[1])
                layer_cache = cache.layers[self.index] if self.index < len(cache.layers) else None
                if isinstance(layer_cache, CacheLayerMixin) or cache.layer_class_to_replicate is not None:
                    cache.update(zeros[..., None], zeros[..., None], self.index)
                if isinstance(layer_cache, LinearAttentionCacheLayerMixin):
                    cache.update_conv_state(zeros, self.index)
        return hidden_states if self.output is None else self.output


class Stages:
    """Divides the layers into `count` stages, and removes from the model those of other ranks.

    Stage `s` is on pipeline rank `s % ranks`. The first stage has the embeddings, and the last has the output layer.
    If the layers have inputs of their own from the embeddings, every stage keeps the embeddings and computes those.

    Attributes:
        spans: The layer indices of each stage.
        local: The indices of this rank's stages.
    """

    def __init__(self, packed: PackedModel, count: int, shards: Shards) -> None:
        self.packed = packed
        self.count = count
        self.group = shards.groups.pipeline
        self.device = shards.device
        self.layers = layer_list(packed.model)
        assert self.layers is not None
        self.spans = stage_spans(list(self.layers), count)
        self.local = list(range(self.group.rank(), count, self.group.size()))
        self.output_layer = packed.head.layer

        in_layers = set(self.layers.modules())
        outside_layers = {name: module for name, module in packed.model.named_modules() if module not in in_layers}
        embeddings = [module for module in outside_layers.values() if isinstance(module, nn.Embedding)]
        if has_per_layer_embeddings(packed.model):
            embeddings = []  # None of them belongs to the first stage alone.
        self._record_shared_tensors(shards, outside_layers, embeddings)
        self._remove_other_stages(embeddings)

    def _record_shared_tensors(
        self, shards: Shards, outside_layers: dict[str, nn.Module], embeddings: list[nn.Embedding]
    ) -> None:
        """Record the tensors that stay on several stages: tied embeddings, and the likes of the final norm.

        The latter are small, and a stage that does not use them adds nothing to their gradient.
        """
        on_one_stage = {*embeddings, self.output_layer}
        for prefix, module in outside_layers.items():
            names = [name for name, _ in module.named_buffers(prefix, recurse=False)]
            if module not in on_one_stage:
                names += [name for name, _ in module.named_parameters(prefix, recurse=False)]
            shards.shared_by_stages |= dict.fromkeys(names, self.group)
        if self.output_layer is not None:
            weight = base_model_of(self.packed.model).get_input_embeddings().weight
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
        span = self.spans[stage]
        original_layers = list(self.layers)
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

        def broadcast(stage: int, module: nn.Module, arguments: object, output: Tensor) -> Tensor:
            output = output.float().contiguous()
            dist.broadcast(output, group=self.group, group_src=stage % self.group.size())
            return output

        last_modules = [(stage, self.layers[span[-1]]) for stage, span in enumerate(self.spans)]
        if self.output_layer is not None:
            last_modules.append((self.count - 1, self.output_layer))
        with ExitStack() as hooks:
            for stage, module in last_modules:
                hooks.enter_context(module.register_forward_hook(partial(broadcast, stage)))
            yield


def _remove_weights(module: nn.Module, forward: Callable[..., Tensor]) -> None:
    for name, _ in list(module.named_parameters(recurse=False)):
        module.register_parameter(name, None)
    replace_forward(module, forward)


def _zero_embeddings(width: int, ids: Tensor, *args: object, **kwargs: object) -> Tensor:
    return torch.zeros(*ids.shape, width, device=ids.device)


def _zero_logits(vocabulary_size: int, hidden: Tensor, *args: object, **kwargs: object) -> Tensor:
    return torch.zeros(*hidden.shape[:-1], vocabulary_size, device=hidden.device)


class _StageModule(nn.Module):
    """One stage as torch's schedules call it. It takes the micro-batches of `work`, with their token counts, in order.

    The schedules need messages of one shape, so hidden states are padded in transit. No stage computes on the padding.
    """

    def __init__(
        self, stages: Stages, index: int, work: Sequence[tuple[Batch, int]], handle_output: OutputHandler, seed: int
    ) -> None:
        super().__init__()
        self.stages = stages
        self.index = index
        self.handle_output = handle_output
        self.padded_length = max(tokens for _, tokens in work)
        self.seeded_work = enumerate(work, start=seed + index * len(work))

    def forward(self, received: Tensor) -> Tensor:
        seed, (batch, tokens) = next(self.seeded_work)
        # Stages take turns in another order when there is no backward pass, and dropout must not depend on that.
        torch.manual_seed(seed)
        hidden = received[:, :tokens] if self.index > 0 else None
        output = self.stages.run(self.index, batch, hidden)
        if self.index < self.stages.count - 1:
            return F.pad(output.float(), (0, 0, 0, self.padded_length - tokens))
        loss = output.sum() * 0 if batch is self.stages.packed.filler else self.handle_output(output, batch)
        return loss.float().reshape(1)


def run_pipeline(
    stages: Stages,
    batches: Sequence[Batch],
    count_tokens: Callable[[Batch], int],
    hidden_size: int,
    handle_output: OutputHandler,
) -> None:
    """Run the forward passes of `batches` and, if gradients are enabled, their backward passes.

    Args:
        stages: This rank's stages.
        batches: The replica's micro-batches. Fillers are added until each schedule has a multiple of the ranks.
        count_tokens: Returns how many tokens of a micro-batch this rank holds between layers.
        hidden_size: The width of the hidden states.
        handle_output: Is called on the last stage for each of `batches`.
    """
    ranks = stages.group.size()
    schedules = max(1, math.ceil(len(batches) / (ranks * MAX_MICRO_BATCHES_PER_RANK)))
    size = max(1, math.ceil(len(batches) / (schedules * ranks))) * ranks
    filled = [*batches, *[stages.packed.filler] * (schedules * size - len(batches))]
    seeds = torch.randint(2**31, (schedules,)).tolist()
    for index, seed in enumerate(seeds):
        work = [(batch, count_tokens(batch)) for batch in filled[index * size : (index + 1) * size]]
        _run_schedule(stages, work, hidden_size, handle_output, seed)


def _run_schedule(
    stages: Stages, work: Sequence[tuple[Batch, int]], hidden_size: int, handle_output: OutputHandler, seed: int
) -> None:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

    needs_backward = torch.is_grad_enabled()
    padded_length = max(tokens for _, tokens in work)
    # These tell torch the shapes of what the stages receive and send.
    placeholder = torch.empty(1, device="meta")
    hidden = torch.empty(1, padded_length, hidden_size, device="meta", requires_grad=needs_backward)
    loss = torch.empty(1, device="meta", requires_grad=needs_backward)
    local_stages = [
        PipelineStage(
            _StageModule(stages, index, work, handle_output, seed),
            index,
            stages.count,
            stages.device,
            input_args=placeholder if index == 0 else hidden,
            output_args=loss if index == stages.count - 1 else hidden,
            group=stages.group,
        )
        for index in stages.local
    ]
    loss_function = (lambda output, target: output.sum()) if needs_backward else None
    if len(local_stages) == 1:
        schedule: Schedule1F1B | ScheduleInterleaved1F1B = Schedule1F1B(
            local_stages[0], len(work), loss_function, scale_grads=False
        )
    else:
        schedule = ScheduleInterleaved1F1B([*local_stages], len(work), loss_function, scale_grads=False)
    # A schedule wants an input and a target for each micro-batch, but the stages know their batches already.
    placeholders = torch.zeros(len(work), device=stages.device)
    inputs = [placeholders] if 0 in stages.local else []
    schedule.step(*inputs, target=placeholders, return_outputs=False)
