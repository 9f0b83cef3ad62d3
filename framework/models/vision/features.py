"""An image's features as tables with a row for each placeholder, and as the output that a stock model expects."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core import BaseModel

Features = dict[str, Tensor]
"""Tables of shape (placeholders, width) by name. Some models add further ones to the inputs of their first layers."""
_MAIN = "pooler_output"
_PER_LAYER = "deepstack_features"


def tower_output(model: BaseModel, inputs: Mapping[str, Tensor]) -> Any:
    """Run the towers of a transformers model on what its processor has returned."""
    encode = getattr(model.base_model, "get_image_features", None) or model.get_image_features
    takes = inspect.signature(encode).parameters
    wanted = {name: value for name, value in inputs.items() if name in takes}
    return encode(**in_dtype_of(model, wanted), return_dict=True)


def in_dtype_of(model: BaseModel, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the pixels of a processor that takes it for granted that its model is in bf16."""
    return {name: one.to(model.dtype) if one.dtype == torch.bfloat16 else one for name, one in inputs.items()}


def features_of(output: Any) -> Features:
    """Return the parts of a tower's output that the language model reads."""
    return {name: _table(value) for name, value in _parts(output).items()}


def joined(features: Sequence[Features]) -> Features:
    """Return the tables of several images, one below the other."""
    return {name: torch.cat([one[name] for one in features]) for name in features[0]}


@dataclass(frozen=True)
class OutputForm:
    """How a family's towers return their features.

    Attributes:
        kind: The class of their output.
        shapes: For each table, whether it comes as a list with a tensor for each image, and the tensors' dimensions.
    """

    kind: type
    shapes: Mapping[str, tuple[bool, int]]

    @classmethod
    def of(cls, output: Any) -> "OutputForm":
        """Return the form of this output."""
        parts = _parts(output).items()
        shapes = {name: (False, part.ndim) if torch.is_tensor(part) else (True, part[0].ndim) for name, part in parts}
        return cls(type(output), shapes)

    def output(self, features: Features) -> Any:
        """Return the output that the towers would give for a single image with these features."""
        parts: dict[str, object] = {}
        for name, (is_list, dimensions) in self.shapes.items():
            table = features[name][(None,) * (dimensions - 2)]
            parts[name] = [table] if is_list else table
        main = parts.pop(_MAIN)
        return self.kind(**{_MAIN: main}, **({_PER_LAYER: list(parts.values())} if parts else {}))


def _parts(output: Any) -> dict[str, Any]:
    per_layer = getattr(output, _PER_LAYER, None)
    layers = enumerate(() if per_layer is None else per_layer)
    return {_MAIN: output.pooler_output, **{f"{_PER_LAYER}.{number}": part for number, part in layers}}


def _table(part: Tensor | Sequence[Tensor]) -> Tensor:
    tensors = [part] if isinstance(part, Tensor) else part
    return torch.cat([tensor.flatten(0, -2) for tensor in tensors])
