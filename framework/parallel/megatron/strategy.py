"""The Megatron strategy, which combines tensor, pipeline, context and data parallelism."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.state import TrainingState, trainable_tensors
from framework.config import Checker, RunConfig
from framework.core import ConfigError
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import ALLOCATOR
from framework.data import Batch, Example, TokenBudget, deal_rows
from framework.losses import LossOutput
from framework.models import ClassifierSource, EmbeddingSource, ModelSource, base_model_of
from framework.models.layers import decoder_layers, layer_list
from framework.parallel.megatron.context import ContextSplit
from framework.parallel.megatron.groups import megatron_groups
from framework.parallel.megatron.layout import ParallelLayout
from framework.parallel.megatron.pipeline import OutputHandler, Stages, run_pipeline
from framework.parallel.megatron.plan import SequenceParallelMode, TensorPlan
from framework.parallel.megatron.shards import ShardedState, Shards
from framework.parallel.sharded import ShardedStrategy
from framework.parallel.strategy import PARALLEL, LossFunction, Prompt, StrategyTraits, T
from framework.parallel.sums import sum_gradients, sum_shares

# With fewer micro-batches than this for each pipeline rank, stages mostly wait for one another.
MIN_MICRO_BATCHES_PER_RANK = 2
_USE_ANOTHER = "Use DistributedDataParallel or FullyShardedDataParallel."


@PARALLEL.register_module()
class Megatron(ShardedStrategy):
    """Spreads each replica of a decoder over several ranks. The ranks that are left over become further replicas.

    Args:
        module: The model, still mapped from its files.
        layout: The sizes of the config's `megatron` section.

    Attributes:
        groups: This rank's process groups.
        parts: This rank's shards, and how they relate to those of other ranks.
        stages: This rank's pipeline stages, or None without a pipeline.
        split: How context parallelism divides the tokens.
        mode: The switch for sequence parallelism.
    """

    required_extra = "megatron"

    def __init__(self, module: nn.Module, layout: ParallelLayout | None = None) -> None:
        super().__init__(module)
        self.layout = layout or ParallelLayout()
        model = self.packed.model
        self.layout.check(model, distributed.world_size())
        self._check_model()
        self.groups = megatron_groups(*self.layout.sizes)
        self.data_group = self.groups.data
        self.replica_group = distributed.group_of_equals(self.replica) if self.layout.processes > 1 else None
        self.mode = SequenceParallelMode(splits_tokens=self.layout.sequence_parallel)
        self.split = ContextSplit(
            self.groups.context, multiple=self.groups.tensor.size() if self.layout.sequence_parallel else 1
        )
        self.packed.run_sharded(self.split)

        self.parts = Shards(model, self.groups, self.device)
        # These two describe the full model, from which `Stages` removes other ranks' layers.
        plan = TensorPlan(model)
        layers = list(layer_list(model) or [])
        self.stages = Stages(self.packed, self.layout.stages, self.parts) if self.layout.stages > 1 else None
        if self.groups.tensor.size() > 1:
            from framework.parallel.megatron.tensor import TensorSplitter

            splitter = TensorSplitter(self.parts, self.mode)
            splitter.split_layers(plan, decoder_layers(model))
            splitter.split_vocabulary(self.packed)
            if self.layout.sequence_parallel:
                splitter.split_tokens(layers[0], layers[-1])
        self.parts.take_the_rest(model)
        trains_something = any(parameter.requires_grad for parameter in model.parameters())
        if not all(distributed.gather(trains_something)):
            raise ConfigError("megatron.pipeline_model_parallel_size: a stage has nothing to train. Use fewer stages.")

    @classmethod
    def traits_for(cls, section: Mapping[str, Any]) -> StrategyTraits:
        return StrategyTraits(
            supports_tiles=False,
            # Tensor-parallel layers would cut a layer's graph into many pieces.
            supports_compile="layout" in section and section["layout"].tensor_model_parallel_size == 1,
            supports_quantization=False,
            supports_images=False,
        )

    @classmethod
    def check_config(
        cls, checker: Checker, cfg: RunConfig, section: Mapping[str, Any], source: ModelSource | None
    ) -> None:
        layout = section.get("layout")  # A subclass may choose its layout itself.
        if source is None or layout is None:
            return
        with checker.at("megatron"):
            if (
                layout.processes > 1
                and isinstance(source, EmbeddingSource | ClassifierSource)
                and not source.is_decoder
            ):
                checker.add("megatron", f"it takes decoders, and this model is an encoder. {_USE_ANOTHER}")
            else:
                layout.check(source.meta_model, distributed.world_size())

    def _check_model(self) -> None:
        if self.layout.processes == 1:
            return
        if not self.packed.causal:
            raise ConfigError(f"megatron: it takes decoders, and this model is an encoder. {_USE_ANOTHER}")
        if self.packed.packing != "tree":
            raise ConfigError(f"megatron: it takes only models that can take a token tree. {_USE_ANOTHER}")
        if self.packed.plan.unfolds:
            raise ConfigError(f"megatron: it takes no sparse or chunked attention. {_USE_ANOTHER}")
        base = base_model_of(self.packed.model)
        is_plain = isinstance(base.get_input_embeddings(), nn.Embedding) and not self.packed.head.calls_model_head
        has_variants = any(getattr(module, "lora_variant", None) for module in base.modules())
        splits_weights = self.layout.processes > self.layout.context_parallel_size
        # A head in `modules_to_save` is a wrapper, whose weights tensor parallelism would leave whole.
        splits_head = self.layout.tensor_model_parallel_size > 1 and self.packed.head.layer is not None
        is_head_wrapped = splits_head and not isinstance(self.packed.head.layer, nn.Linear)
        if is_head_wrapped or (splits_weights and (has_variants or not is_plain)):
            raise ConfigError(
                f"megatron: it takes plain LoRA, and no adapter on the embeddings or the head. {_USE_ANOTHER}"
            )

    @property
    def description(self) -> str:
        tensor, pipeline, context = self.layout.sizes
        return (
            f"{super().description}, tensor {tensor} x pipeline {pipeline} x context {context} x data {self.replicas}"
        )

    @property
    def dropout_stream(self) -> int:
        return self.groups.data_and_context.rank()

    def cut(self, rows: Sequence[Example], budget: TokenBudget) -> list[Batch]:
        local_rows = deal_rows(rows, self.replicas)[self.replica]
        if self.stages is not None and local_rows:
            min_micro_batches = MIN_MICRO_BATCHES_PER_RANK * self.groups.pipeline.size()
            share = math.ceil(sum(row.tokens for row in local_rows) / min_micro_batches)
            budget = replace(budget, max_tokens=min(budget.max_tokens, share))
        return self.packed.cut(local_rows, budget)

    def _run(self, micro_batches: Sequence[Batch], handle_output: OutputHandler) -> None:
        """Run each micro-batch forward and, if gradients are enabled, backward from what `handle_output` returns."""
        if self.stages is None:
            for batch in micro_batches:
                loss = handle_output(self(batch), batch)
                if loss.requires_grad:
                    loss.backward()
                ALLOCATOR.after_pass(len(micro_batches))
        else:
            hidden_size = base_model_of(self.meta_model).config.get_text_config().hidden_size
            run_pipeline(self.stages, micro_batches, self._local_token_count, hidden_size, handle_output)

    def _local_token_count(self, batch: Batch) -> int:
        packed_length = self.packed.prepared(batch)[0].tensors["input_ids"].shape[1]
        return self.split.local_length(packed_length) // self.split.multiple

    def from_output_ranks(self, make: Callable[[], T]) -> T:
        if self.stages is None:
            return make()
        group = self.groups.pipeline
        last_rank = group.size() - 1
        result: list[Any] = [make() if group.rank() == last_rank else None]
        dist.broadcast_object_list(result, group=group, group_src=last_rank)
        return result[0]

    @torch.no_grad()
    def collect(self, rows: Sequence[Example], micro_batches: Sequence[Batch]) -> Tensor:
        outputs: list[Tensor] = []

        def keep(output: Tensor, batch: Batch) -> Tensor:
            outputs.append(output)
            return output.new_zeros(())

        self._run(micro_batches, keep)
        return self.from_output_ranks(lambda: self.gather(rows, micro_batches, outputs).cpu()).to(self.device)

    def forward_backward(
        self, micro_batches: Sequence[Batch], loss_function: LossFunction, scaler: torch.amp.GradScaler
    ) -> dict[str, float]:
        shares = [LossOutput(torch.zeros((), device=self.device))]
        scaler.scale(shares[0].loss)  # A scaler starts at its first loss, which only the last stage sees.

        def scaled_loss(outputs: Tensor, batch: Batch) -> Tensor:
            share = loss_function(outputs, batch)
            shares.append(share.detached())
            # Every context-parallel rank computes this same loss, and their gradients are summed.
            return scaler.scale(share.loss / self.groups.context.size())

        self._run(micro_batches, scaled_loss)
        self._sum_gradients()
        return self.from_output_ranks(lambda: sum_shares(shares, self.data_group))

    def _sum_gradients(self) -> None:
        """Sum each gradient over all the ranks that hold a copy of its weight, so that the copies stay equal."""
        held = self.parts.held
        sum_gradients([held[name] for name in sorted(self.parts.partial_gradients)], self.groups.tensor)
        for group in dict.fromkeys((self.groups.pipeline, self.groups.embedding)):
            shared = sorted(name for name, holders in self.parts.shared_by_stages.items() if holders is group)
            sum_gradients([held[name] for name in shared if name in held], group)
        sum_gradients(list(self.parameters()), self.groups.data_and_context)

    def gradient_norm(self, norm_type: float) -> Tensor:
        gradients = [tensor.grad for name, tensor in self.parts.held.items() if self.parts.is_first_holder(name)]
        return self._norm_over([grad for grad in gradients if grad is not None], self.groups.model, norm_type)

    def generate(self, generator: Callable[[Sequence[Prompt]], list[T]], prompts: Sequence[Prompt]) -> list[T]:
        self.mode.splits_tokens = False  # A single new token cannot be split across the ranks.
        try:
            with self.stages.broadcasting_outputs() if self.stages else nullcontext():
                return super().generate(generator, prompts)
        finally:
            self.mode.splits_tokens = self.layout.sequence_parallel

    def held(self) -> dict[str, Tensor]:
        return self.parts.held

    def state(self, model: nn.Module, optimizer: Optimizer | None = None) -> TrainingState:
        whole = trainable_tensors(self.meta_model)
        shapes = whole | dict(self.meta_model.named_parameters())
        return ShardedState(self.parts.held, whole, optimizer, shards=self.parts, shapes=shapes)
