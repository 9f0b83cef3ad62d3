"""Measures how much of the change from the base model an export holds.

Outputs cannot show that for a short run, whose whole effect is smaller than their rounding in half precision.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.models.lora import has_adapter, plain_name
from framework.models.quantization.marks import copy_sharing_weights, round_as_marked
from framework.models.saving.weights import merge_layer
from framework.models.weight_sample import WeightSample, spread
from framework.ops.rounding import sample_of

_LEAST_KEPT = 0.9
_STANDARD_DEVIATIONS = 5


@dataclass(frozen=True)
class Change:
    """The same entries of a model before and after training. Adapted layers are in it as if they were merged."""

    before: WeightSample
    after: WeightSample
    merged: frozenset[str]

    @classmethod
    def of(cls, model: Any, initial: WeightSample, merges: bool) -> "Change":
        """Take it from an unsharded trained model, given what `sample_trained_weights` returned before training.

        Adapted layers are included only if the export `merges` them.
        """
        weights = _by_plain_name(model)
        before = {name: values for name, values in initial.items() if name in weights}
        after = {name: sample_of(weights[name]) for name in before}
        merged: set[str] = set()
        for prefix, layer in spread(_innermost_adapters(model) if merges else {}).items():
            layer = copy_sharing_weights(layer)
            own = {f"{prefix}.{name}": weight for name, weight in layer.base_layer.named_parameters(recurse=False)}
            for name, weight in own.items():
                round_as_marked(weight)
                before[name] = sample_of(weight)
            merge_layer(layer, layer.merge)
            for name, weight in layer.base_layer.named_parameters(recurse=False):
                after[f"{prefix}.{name}"] = sample_of(weight)
            merged.update(own)
        return cls(before, after, frozenset(merged))

    def problem(self, exported: Any, dtype: torch.dtype) -> str | None:
        """Return why the model `exported`, which was rounded to `dtype`, lacks the change, or None if it has it."""
        weights = _by_plain_name(exported)
        names = self.after.keys() & weights.keys()
        if has_adapter(exported):
            names -= self.merged
        size = 0.0
        kept = 0.0
        variance = 0.0
        for name in sorted(names):
            before = self.before[name].double()
            after = self.after[name].double()
            change = after - before
            size += float(change.square().sum())
            kept += float((change * (sample_of(weights[name]) - before)).sum())
            # Rounding without bias has at most this variance: the distance to the grid times the width of a cell.
            widths = after.abs().clamp(min=torch.finfo(dtype).smallest_normal) * torch.finfo(dtype).eps
            variance += float((change.square() * (after - after.to(dtype)).abs() * widths).sum())
        if kept >= _LEAST_KEPT * size - _STANDARD_DEVIATIONS * math.sqrt(variance):
            return None
        return f"its weights hold {kept / size:.0%} of the change from the base model"


def _by_plain_name(model: Any) -> dict[str, Tensor]:
    return {plain_name(name): weight for name, weight in model.named_parameters()}


def _innermost_adapters(model: Any) -> dict[str, Any]:
    """Return the adapted layers by name. Of adapters that are nested around fused experts, only the innermost."""
    return {
        plain_name(name): module
        for name, module in model.named_modules()
        if hasattr(module, "lora_A") and module.base_layer is module.get_base_layer()
    }
