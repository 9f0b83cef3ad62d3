"""The private names of transformers. `torch.compile` can trace each of these functions."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn

from framework.core.library_types import BaseModel, ModelConfig


def attention_implementation(config: ModelConfig) -> str | None:
    """Return the name under which the model's layers look up their attention."""
    return config._attn_implementation


def forget_attention_implementation(config: ModelConfig) -> None:
    """Let transformers choose the attention of a model that is built from `config`."""
    config._attn_implementation = None


def experts_implementation(config: ModelConfig) -> str | None:
    """Return the name under which the model's fused experts look up their forward pass."""
    return config._experts_implementation


def set_experts_implementation(config: ModelConfig, name: str | None) -> None:
    """Set that name for this config alone, and not for those of the model's other parts."""
    config._experts_implementation_internal = name


def forget_experts_implementation(config: ModelConfig) -> None:
    """Let transformers choose the experts' forward pass for all parts of a model that is built from `config`."""
    config._experts_implementation = None


def expert_gate(experts: Any) -> Callable[[Tensor], Tensor]:
    """Return what fused experts apply to the output of their joint gate and up projection."""
    return experts._apply_gate


def post_expert_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the norm of fused experts that have one. It takes their outputs, and the expert of each."""
    return experts._apply_post_expert_norm


def grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each group of rows with its matrix. It knows which devices and compilers lack torch's kernel."""
    from transformers.integrations import moe

    return moe._grouped_mm(rows, matrices, ends)


def default_generation_settings() -> dict[str, Any]:
    """Return the values that `generate` takes for the settings that a generation config leaves at None."""
    from transformers import GenerationConfig

    return GenerationConfig._get_default_generation_params()


LOGITS_PROCESSORS = "_get_logits_processor"
"""The method that gives `generate` all its logits processors, with those of sampling last."""


def checkpointing_function(layer: nn.Module) -> Callable[..., Any] | None:
    """Return the function through which a layer recomputes its activations, if that has been turned on."""
    return getattr(layer, "_gradient_checkpointing_func", None)


def set_checkpointing_function(layer: nn.Module, function: Callable[..., Any]) -> None:
    """Replace that function."""
    layer._gradient_checkpointing_func = function  # type: ignore[assignment]


def recordable_outputs(module: nn.Module) -> Mapping[str, Any]:
    """Return the modules whose outputs a model can record, such as its routers, by the output's name."""
    return getattr(module, "_can_record_outputs", None) or {}


def layer_class_names(model: BaseModel) -> Collection[str]:
    """Return the names of the classes that a model never splits across devices, which are those of its layers."""
    return getattr(model, "_no_split_modules", None) or ()


def modules_kept_in_fp32(model: BaseModel) -> Collection[str]:
    """Return the parts of names of the modules that a model keeps out of half precision."""
    return getattr(model, "_keep_in_fp32_modules", None) or ()


def weight_conversions(model: BaseModel) -> list[Any]:
    """Return how a loaded model's tensors were renamed and joined on the way from their files."""
    return getattr(model, "_weight_conversions", None) or []
