"""Decides which linear layers of a model tensor parallelism splits, and how, from transformers' plan for it."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from framework.core import Model
from framework.models import base_model_of
from framework.models.layers import decoder_layers, is_plain_linear
from framework.models.patches.recurrent import find_mixers


def linear_features(layer: nn.Module) -> tuple[int, int]:
    """Return the input and output widths of a linear layer, of GPT-2's `Conv1D`, or of an adapter around either."""
    plain: Any = getattr(layer, "base_layer", layer)
    return (plain.in_features, plain.out_features) if isinstance(plain, nn.Linear) else (plain.nx, plain.nf)


@dataclass
class SequenceParallelMode:
    """A switch that all split layers share, so that generation can turn sequence parallelism off.

    Attributes:
        splits_tokens: Whether each rank holds only its share of the tokens between attention and MLP blocks.
    """

    splits_tokens: bool


@dataclass(frozen=True)
class SplitStyle:
    """How one linear layer is split.

    Attributes:
        is_column: Whether its outputs are split across the ranks. Otherwise its inputs are.
        splits_activations: Whether the activations between the block's column and row layers stay split.
        sections: How many matrices a fused layer holds, each of which is split.
    """

    is_column: bool
    splits_activations: bool = True
    sections: int = 1

    def split_width(self, layer: nn.Module) -> int:
        """Return the size of the dimension of `layer` that is split."""
        inputs, outputs = linear_features(layer)
        return outputs if self.is_column else inputs


# The keys are the names that transformers' plans use, except for "fused_qkv".
_STYLES = {
    "colwise": SplitStyle(is_column=True),
    "rowwise": SplitStyle(is_column=False),
    "colwise_gather_output": SplitStyle(is_column=True, splits_activations=False),
    "rowwise_split_input": SplitStyle(is_column=False, splits_activations=False),
    "fused_qkv": SplitStyle(is_column=True, sections=3),
}
# The style of a module that is applied to each attention head, such as a query norm.
_PER_HEAD_STYLE = "replicated_with_grad_allreduce"
# transformers has no plan for GPT-2, which ModelScope's GPT-3 is loaded as.
_EXTRA_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "fused_qkv",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    }
}
_LAYER_NUMBER = re.compile(r"\.\d+(?=\.|$)")


class TensorPlan:
    """The tensor-parallel plan of one model, which may be on the meta device.

    Attributes:
        blocks: For each attention or MLP module that is split, the styles of its linear layers by name.
        unsupported_reason: Why the model cannot be split at all, or None if it can.
    """

    def __init__(self, model: Model) -> None:
        base = base_model_of(model)
        config = base.config.get_text_config()
        plan = _EXTRA_PLANS.get(config.model_type) or config.base_model_tp_plan or {}
        language_model = base.base_model if config is base.config else base.get_decoder()
        # Every rank runs the recurrent mixers whole, since transformers has no plan that splits their heads.
        unsplit = {module for mixer in find_mixers(model) for module in mixer.modules()}
        modules = {name: module for name, module in language_model.named_modules() if module not in unsplit}
        self.blocks: dict[nn.Module, dict[str, SplitStyle]] = {}
        per_head_modules = set()
        for name, module in modules.items():
            style_name = plan.get(_LAYER_NUMBER.sub(".*", name))
            if style_name == _PER_HEAD_STYLE:
                per_head_modules.add(module)
            elif style_name in _STYLES and is_plain_linear(getattr(module, "base_layer", module)):
                parent, _, child = name.rpartition(".")
                self.blocks.setdefault(modules[parent], {})[child] = _STYLES[style_name]
        layer_parts = [part for layer in decoder_layers(model) for part in layer.children() if part not in unsplit]
        self.unsupported_reason = self._why_unsupported(layer_parts, per_head_modules)

    def _why_unsupported(self, layer_parts: list[nn.Module], per_head_modules: set[nn.Module]) -> str | None:
        attention = [module for module in layer_parts if "Attention" in type(module).__name__]
        if not attention or any(module not in self.blocks for module in attention):
            return "transformers has no tensor-parallel plan for its attention"
        for block, styles in self.blocks.items():
            if any(hasattr(block.get_submodule(name), "parameter_name") for name in styles):
                return f"model.lora.target_parameters names a layer of its {type(block).__name__}; use target_modules"
            has_column_and_row = {style.is_column for style in styles.values()} == {True, False}
            splits_activations = {style.splits_activations for style in styles.values()}
            if not has_column_and_row or len(splits_activations) > 1:
                return f"the plan for its {type(block).__name__} is of a kind that is not supported"
            # Whether a rank gets all of such a weight's gradient or only a term depends on where the block uses it.
            unplanned = list(block.parameters(recurse=False))
            for name, child in block.named_children():
                if name not in styles and child not in per_head_modules:
                    unplanned += child.parameters()
            if unplanned and all(splits_activations):
                return f"the plan for its {type(block).__name__} leaves weights out"
        return None

    def widths(self) -> set[int]:
        """Return the widths that the number of tensor-parallel ranks must divide."""
        return {
            style.split_width(block.get_submodule(name)) // style.sections
            for block, styles in self.blocks.items()
            for name, style in styles.items()
        }
