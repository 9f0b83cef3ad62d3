"""A LoRA adapter in the form in which vLLM loads it beside its model."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import Tensor

from framework.core import Model
from framework.models import has_adapter
from framework.models.quantization.marks import copy_sharing_weights

_PLAIN_MATRIX = re.compile(
    r"(?P<layer>base_model\.model\.model\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj)"
    r"\.(?P<side>lora_[AB])\.(?P<adapter>\w+)\.weight"
)
"""vLLM skips, with no more than a warning, a matrix that it has no place for. It has one for each of these."""


@dataclass(frozen=True)
class ServedAdapter:
    """An adapter of one rank and one scale, which is all that its model trains."""

    tensors: dict[str, Tensor]
    rank: int
    scale: float

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """Return the adapter of an unsharded model, or None if it trains anything that vLLM might leave out."""
        if not has_adapter(model):
            return None
        tensors = {}
        shapes = set()
        for name, parameter in model.named_parameters():
            match = _PLAIN_MATRIX.fullmatch(name)
            if bool(match) != parameter.requires_grad:
                return None
            if match:
                layer = model.get_submodule(match["layer"])
                if layer.lora_variant:  # Such as DoRA.
                    return None
                shapes.add((layer.r[match["adapter"]], layer.scaling[match["adapter"]]))
                tensors[f"{match['layer']}.{match['side']}.weight"] = parameter.detach()
        return cls(tensors, *shapes.pop()) if len(shapes) == 1 else None

    def write(self, folder: Path) -> None:
        """Write peft's two files."""
        config = {
            "peft_type": "LORA",
            "r": self.rank,
            "lora_alpha": self.scale * self.rank,
            "target_modules": sorted({name.split(".")[-3] for name in self.tensors}),
        }
        (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")


def with_zero_adapter(model: Model) -> Model:
    """Return a copy of a model that has a `ServedAdapter`, whose merge is its base model."""
    copy = copy_sharing_weights(model)
    for parameter in copy.parameters():
        if parameter.requires_grad:
            parameter.data = torch.zeros_like(parameter)
    return copy
