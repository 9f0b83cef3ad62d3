"""`ParallelLayout`, and the check of whether a model can take one. Neither needs weights or megatron-core."""

import itertools
from dataclasses import dataclass
from typing import Any

from framework.core.errors import ConfigError
from framework.models.layers import layer_list
from framework.models.lora import base_model_of
from framework.parallel.megatron.plan import TensorPlan

MAX_LAYOUTS_SHOWN = 12


@dataclass(frozen=True)
class ParallelLayout:
    """How one replica of the model is spread over processes. The fields are keys of the `megatron` section.

    Attributes:
        tensor_model_parallel_size: The number of ranks across which each layer's matrices are split.
        pipeline_model_parallel_size: The number of ranks across which the layers are divided.
        virtual_pipeline_model_parallel_size: The number of interleaved stages on each pipeline rank. None means one.
        context_parallel_size: The number of ranks across which a micro-batch's tokens are split.
        sequence_parallel: Whether tensor-parallel ranks also split the tokens outside attention and MLP blocks.
    """

    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    virtual_pipeline_model_parallel_size: int | None = None
    context_parallel_size: int = 1
    sequence_parallel: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The tensor, pipeline and context sizes."""
        return self.tensor_model_parallel_size, self.pipeline_model_parallel_size, self.context_parallel_size

    @property
    def processes(self) -> int:
        """The number of processes of one replica."""
        tensor, pipeline, context = self.sizes
        return tensor * pipeline * context

    @property
    def stages(self) -> int:
        """The number of pipeline stages, virtual ones included."""
        return self.pipeline_model_parallel_size * (self.virtual_pipeline_model_parallel_size or 1)

    def check(self, model: Any, world_size: int) -> None:
        """Raise a ConfigError if `model` cannot take this layout on `world_size` processes, and name those it can."""
        plan = TensorPlan(model)
        problems = self._problems(model, plan, world_size)
        if not problems:
            return
        valid = [" x ".join(map(str, layout.sizes)) for layout in _valid_layouts(model, plan, world_size)]
        if len(valid) > MAX_LAYOUTS_SHOWN:
            valid[MAX_LAYOUTS_SHOWN:] = ["..."]
        processes = f"{world_size} processes" if world_size > 1 else "one process"
        hint = f" On {processes}, this model takes these sizes of tensor x pipeline x context: {', '.join(valid)}."
        if self.processes > world_size and not self._problems(model, plan, self.processes):
            hint += f" For this layout, start it with: torchrun --nproc-per-node {self.processes}"
        raise ConfigError([*problems[:-1], problems[-1] + hint])

    def _problems(self, model: Any, plan: TensorPlan, world_size: int) -> list[str]:
        """Return a message for the first problem of each config key."""
        config = base_model_of(model).config
        tensor, pipeline, context = self.sizes
        heads = getattr(config, "num_attention_heads", 1)
        local_heads = heads // tensor
        problems = {}
        if world_size % self.processes:
            problems["megatron"] = f"its sizes multiply to {self.processes}, and the run has {world_size}."
        if problem := self._tensor_problem(config, heads, plan):
            problems["megatron.tensor_model_parallel_size"] = problem
        if local_heads % context:
            problems["megatron.context_parallel_size"] = (
                f"{context} does not divide a rank's {local_heads} attention heads."
            )
        if problem := self._pipeline_problem(config, len(layer_list(model) or [])):
            problems["megatron.pipeline_model_parallel_size"] = problem
        if self.stages > 1 and pipeline == 1:
            problems["megatron.virtual_pipeline_model_parallel_size"] = (
                "it needs a pipeline_model_parallel_size above 1."
            )
        if self.sequence_parallel and tensor == 1:
            problems["megatron.sequence_parallel"] = "it needs a tensor_model_parallel_size above 1."
        return [f"{key}: {problem}" for key, problem in problems.items()]

    def _tensor_problem(self, config: Any, heads: int, plan: TensorPlan) -> str | None:
        size = self.tensor_model_parallel_size
        key_value_heads = getattr(config, "num_key_value_heads", None) or heads
        if size > 1 and plan.unsupported_reason:
            return f"this model cannot be split: {plan.unsupported_reason}."
        if heads % size:
            return f"{size} does not divide the model's {heads} attention heads."
        if key_value_heads % size:
            return f"{size} does not divide the model's {key_value_heads} key-value heads."
        for width in sorted(plan.widths()):
            if width % size:
                return f"{size} does not divide the model's layer width of {width}."
        return None

    def _pipeline_problem(self, config: Any, layers: int) -> str | None:
        has_plan = config.base_model_pp_plan or config.model_type == "gpt2"
        # Stages send one another only hidden states, and the layers of these models need more.
        needs_more = getattr(config, "num_kv_shared_layers", 0) or getattr(config, "hidden_size_per_layer_input", 0)
        if self.pipeline_model_parallel_size > 1 and (needs_more or not has_plan):
            return "transformers does not say that this model can be cut into stages."
        if self.stages > max(1, layers):
            return f"{self.stages} stages need as many layers, and the model has {layers}."
        return None


def _valid_layouts(model: Any, plan: TensorPlan, world_size: int) -> list[ParallelLayout]:
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    layouts = (
        ParallelLayout(tensor, pipeline, context_parallel_size=context)
        for context, pipeline, tensor in itertools.product(divisors, repeat=3)
    )
    return [layout for layout in layouts if not layout._problems(model, plan, world_size)]
