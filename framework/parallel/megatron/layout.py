"""`ParallelLayout`, and the check of whether a model can take one. Neither needs weights or megatron-core."""

import itertools
from dataclasses import dataclass

from framework.core import ConfigError, Model
from framework.models import base_model_of
from framework.models.patches.recurrent import find_mixers
from framework.parallel.megatron.cuts import has_per_layer_embeddings, why_not_cut
from framework.parallel.megatron.plan import TensorPlan

MAX_LAYOUTS_SHOWN = 12
_NEEDS_ALL_TOKENS = "this model has recurrent layers, which need all the tokens of a sequence on one rank."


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
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size

    @property
    def stages(self) -> int:
        """The number of pipeline stages, virtual ones included."""
        return self.pipeline_model_parallel_size * (self.virtual_pipeline_model_parallel_size or 1)

    def check(self, model: Model, world_size: int) -> None:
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

    def _problems(self, model: Model, plan: TensorPlan, world_size: int) -> list[str]:
        """Return a message for the first problem of each config key."""
        problems = {
            "megatron.tensor_model_parallel_size": self._tensor_problem(model, plan),
            "megatron.context_parallel_size": self._context_problem(model),
            "megatron.pipeline_model_parallel_size": why_not_cut(model, self.stages),
            "megatron.sequence_parallel": self._sequence_problem(model),
        }
        if world_size % self.processes:
            problems = {"megatron": f"its sizes multiply to {self.processes}, and the run has {world_size}."} | problems
        if self.stages > 1 and self.pipeline_model_parallel_size == 1:
            problems["megatron.virtual_pipeline_model_parallel_size"] = (
                "it needs a pipeline_model_parallel_size above 1."
            )
        return [f"{key}: {problem}" for key, problem in problems.items() if problem]

    def _tensor_problem(self, model: Model, plan: TensorPlan) -> str | None:
        size = self.tensor_model_parallel_size
        if size == 1:
            return None
        if plan.unsupported_reason:
            return f"this model cannot be split: {plan.unsupported_reason}."
        must_divide = {
            "{} attention heads": _head_counts(model, "num_attention_heads"),
            "{} key-value heads": _head_counts(model, "num_key_value_heads"),
            "layer width of {}": sorted(plan.widths()),
        }
        for wording, counts in must_divide.items():
            for count in counts:
                if count % size:
                    return f"{size} does not divide the model's {wording.format(count)}."
        return None

    def _context_problem(self, model: Model) -> str | None:
        tensor, _, size = self.sizes
        if size > 1 and find_mixers(model):
            return f"{_NEEDS_ALL_TOKENS} Set it to 1."
        for heads in _head_counts(model, "num_attention_heads") or [1]:
            if (heads // tensor) % size:
                return f"{size} does not divide a rank's {heads // tensor} attention heads."
        return None

    def _sequence_problem(self, model: Model) -> str | None:
        if not self.sequence_parallel:
            return None
        if self.tensor_model_parallel_size == 1:
            return "it needs a tensor_model_parallel_size above 1."
        if find_mixers(model):
            return f"{_NEEDS_ALL_TOKENS} Set it to false."
        if has_per_layer_embeddings(model):
            return "this model gives each layer embeddings of all tokens, which would not be split. Set it to false."
        return None


def _head_counts(model: Model, name: str) -> list[int]:
    """Return the values that a setting has in the model's layers, which may differ from one another."""
    config = base_model_of(model).config.get_text_config()
    layer_configs = config.per_layer_config if config.is_heterogeneous else [config]
    counts = {getattr(layer_config, name, None) for layer_config in layer_configs}
    return sorted(count for count in counts if count)


def _valid_layouts(model: Model, plan: TensorPlan, world_size: int) -> list[ParallelLayout]:
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    layouts = (
        ParallelLayout(tensor, pipeline, context_parallel_size=context)
        for context, pipeline, tensor in itertools.product(divisors, repeat=3)
    )
    return [layout for layout in layouts if not layout._problems(model, plan, world_size)]
