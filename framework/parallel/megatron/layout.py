"""Which layouts a model can take on a number of processes. This needs neither weights nor megatron-core."""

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
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    virtual_pipeline_model_parallel_size: int | None = None
    context_parallel_size: int = 1
    sequence_parallel: bool = False

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.tensor_model_parallel_size, self.pipeline_model_parallel_size, self.context_parallel_size

    @property
    def processes(self) -> int:
        """Of one replica."""
        tensor, pipeline, context = self.sizes
        return tensor * pipeline * context

    @property
    def stages(self) -> int:
        return self.pipeline_model_parallel_size * (self.virtual_pipeline_model_parallel_size or 1)

    def check(self, model: Any, world_size: int) -> None:
        """Raise a ConfigError that says what is wrong, and which layouts would work."""
        plan = TensorPlan(model)
        if not (problems := self._problems(model, plan, world_size)):
            return
        divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
        layouts = (
            ParallelLayout(tensor, pipeline, None, context)
            for context, pipeline, tensor in itertools.product(*[divisors] * 3)
        )
        sound = [" x ".join(map(str, one.sizes)) for one in layouts if not one._problems(model, plan, world_size)]
        shown = ", ".join(sound[:MAX_LAYOUTS_SHOWN]) + (", ..." if len(sound) > MAX_LAYOUTS_SHOWN else "")
        processes = f"{world_size} processes" if world_size > 1 else "one process"
        hint = f" On {processes}, this model takes these sizes of tensor x pipeline x context: {shown}."
        if self.processes > world_size and not self._problems(model, plan, self.processes):
            hint += f" For this layout, start it with: torchrun --nproc-per-node {self.processes}"
        raise ConfigError([*problems[:-1], problems[-1] + hint])

    def _problems(self, model: Any, plan: TensorPlan, world_size: int) -> list[str]:
        config = base_model_of(model).config
        tensor, pipeline, context = self.sizes
        heads = getattr(config, "num_attention_heads", 1)
        shared_heads, layers = getattr(config, "num_key_value_heads", None) or heads, len(layer_list(model) or [])
        odd_width = next((width for width in sorted(plan.widths()) if width % tensor), None)
        passes_more = getattr(config, "num_kv_shared_layers", 0) or getattr(config, "hidden_size_per_layer_input", 0)
        has_stages = (config.base_model_pp_plan or config.model_type == "gpt2") and not passes_more
        problems: dict[str, list[tuple[Any, str]]] = {
            "megatron": [
                (world_size % self.processes, f"its sizes multiply to {self.processes}, and the run has {world_size}."),
            ],
            "megatron.tensor_model_parallel_size": [
                (tensor > 1 and plan.objection, f"this model cannot be split: {plan.objection}."),
                (heads % tensor, f"{tensor} does not divide the model's {heads} attention heads."),
                (shared_heads % tensor, f"{tensor} does not divide the model's {shared_heads} key-value heads."),
                (odd_width, f"{tensor} does not divide the model's layer width of {odd_width}."),
            ],
            "megatron.context_parallel_size": [
                (heads // tensor % context, f"{context} does not divide a rank's {heads // tensor} attention heads."),
            ],
            "megatron.pipeline_model_parallel_size": [
                (pipeline > 1 and not has_stages, "transformers does not say that this model can be cut into stages."),
                (
                    self.stages > max(1, layers),
                    f"{self.stages} stages need as many layers, and the model has {layers}.",
                ),
            ],
            "megatron.virtual_pipeline_model_parallel_size": [
                (self.stages > pipeline == 1, "it needs a pipeline_model_parallel_size above 1."),
            ],
            "megatron.sequence_parallel": [
                (self.sequence_parallel and tensor == 1, "it needs a tensor_model_parallel_size above 1."),
            ],
        }
        first = {key: next((text for is_wrong, text in checks if is_wrong), None) for key, checks in problems.items()}
        return [f"{key}: {text}" for key, text in first.items() if text]
