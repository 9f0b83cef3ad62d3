"""Estimates the memory of a model's image towers, from their sizes and those of their inputs."""

from dataclasses import dataclass

from framework.models import ModelSource, base_model_of
from framework.models.loading.tower_setup import TOWER_SIZE
from framework.models.towers import kept_tower_names

_FP32 = 4
# A layer holds about this many tensors of the tower's width, and of its MLP's, in its forward and in its backward pass.
_WIDE_FORWARD, _INNER_FORWARD = 6, 2
_WIDE_BACKWARD, _INNER_BACKWARD = 12, 4


@dataclass(frozen=True)
class TowerMemory:
    """What a model's images take on each rank, in bytes.

    Attributes:
        weights: Those of frozen towers, which are whole on every rank. Any other towers count as a part of the model.
        per_encoded_token: What frozen towers hold for a moment, for each placeholder of the one image that they encode.
        per_trained_token: What towers in the model hold in a training pass, if every token is a placeholder.
    """

    weights: int = 0
    per_encoded_token: int = 0
    per_trained_token: int = 0

    @classmethod
    def of(cls, source: ModelSource) -> "TowerMemory":
        """Return that of a model, which is nothing unless it is to see images."""
        model = base_model_of(source.meta_model) if source.seeing else None
        if source.seeing is None or (size := TOWER_SIZE.get(model)) is None:
            return cls()
        form = source.seeing.processor.probe_images[0].form
        pixels = form.input_bytes // form.placeholders
        patches = pixels / (_FP32 * size.patch_values)
        forward = pixels + int(patches * _FP32 * (_WIDE_FORWARD * size.width + _INNER_FORWARD * size.inner))
        if not kept_tower_names(model):
            return cls(_FP32 * size.parameters, per_encoded_token=forward)
        if source.train_towers == "projector":
            return cls(per_trained_token=forward)
        kept = (size.layers + _WIDE_BACKWARD) * size.width + _INNER_BACKWARD * size.inner
        return cls(per_trained_token=pixels + int(patches * _FP32 * kept))
