"""Which linear layers of a model tensor parallelism splits, and how."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from framework.models.layers import decoder_layers
from framework.models.lora import base_model_of


@dataclass(frozen=True)
class Style:
    is_column: bool
    """Whether the outputs are split between ranks. Else the inputs are."""
    is_local: bool = True
    """Whether what lies between the block's column and row layers is split too."""
    sections: int = 1
    """How many matrices a fused layer holds, each of which is split."""


_STYLES = {
    "colwise": Style(True),
    "rowwise": Style(False),
    "colwise_gather_output": Style(True, is_local=False),
    "rowwise_split_input": Style(False, is_local=False),
    "fused_qkv": Style(True, sections=3),
}
# GPT-2, and so ModelScope's GPT-3, has no plan of its own.
_OWN_PLANS = {
    "gpt2": {
        "h.*.attn.c_attn": "fused_qkv",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    }
}
_ON_EACH_HEAD = "replicated_with_grad_allreduce"


def features(layer: Any) -> tuple[int, int]:
    """The inputs and outputs of a linear layer, of GPT-2's transposed one, or of an adapter around one."""
    layer = getattr(layer, "base_layer", layer)
    return (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)


class TensorPlan:
    """`blocks` has each attention or MLP module that is split, with the style of its linear layers by their names.

    `objection` says why the model cannot be split at all.
    """

    def __init__(self, model: Any) -> None:
        base = base_model_of(model)
        plan = _OWN_PLANS.get(base.config.model_type) or base.config.base_model_tp_plan or {}
        modules = dict(base.base_model.named_modules())
        kinds = {name: kind for name in modules if (kind := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)))}
        self.blocks: dict[Any, dict[str, Style]] = {}
        for name, kind in kinds.items():
            layer = getattr(modules[name], "base_layer", modules[name])
            if kind in _STYLES and (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"):
                parent, _, child = name.rpartition(".")
                self.blocks.setdefault(modules[parent], {})[child] = _STYLES[kind]
        on_each_head = {modules[name] for name, kind in kinds.items() if kind == _ON_EACH_HEAD}
        self.objection = self._objection(decoder_layers(model), on_each_head)

    def _objection(self, layers: list[nn.Module], on_each_head: set[nn.Module]) -> str | None:
        attention = [module for layer in layers for module in layer.children() if "Attention" in type(module).__name__]
        if not attention or any(module not in self.blocks for module in attention):
            return "transformers has no tensor-parallel plan for its attention"
        for block, styles in self.blocks.items():
            if (
                len({style.is_column for style in styles.values()}) < 2
                or len({s.is_local for s in styles.values()}) > 1
            ):
                return f"the plan for its {type(block).__name__} is of a kind that is not supported"
            # Whether such a weight's gradient is whole or a part on each rank depends on where the block uses it.
            others = [
                child for name, child in block.named_children() if name not in styles and child not in on_each_head
            ]
            unplaced = [*block.parameters(recurse=False), *(p for child in others for p in child.parameters())]
            if unplaced and all(style.is_local for style in styles.values()):
                return f"the plan for its {type(block).__name__} leaves weights out"
        return None

    def widths(self) -> set[int]:
        """The sizes that are split."""
        return {
            features(getattr(block, name))[style.is_column] // style.sections
            for block, styles in self.blocks.items()
            for name, style in styles.items()
        }
