"""Decides what becomes of a multimodal model's towers as it loads: left out, set aside for images, or trained."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from torch import nn

from framework.config.lora import ALL_LINEAR
from framework.core import BaseModel, Model
from framework.models.forward.activation_checkpointing import recompute_in_backward
from framework.models.lora import NewAdapter, base_model_of
from framework.models.notes import Note
from framework.models.towers import detach_towers, freeze_towers, is_within, keep_towers, kept_tower_names, part_of
from framework.models.vision.encoding import VISION, Seeing, Vision
from framework.models.vision.parts import (
    TrainedTowers,
    adapted_layers,
    image_tower_names,
    tower_layers,
    towers_alone,
    train_only,
    trained_parts,
)

_USUAL_PATCH_SIZE = 14
_SET_ASIDE: Note[list[BaseModel]] = Note("espalier_towers_set_aside")  # A list keeps it from becoming a submodule.


@dataclass(frozen=True)
class TowerSize:
    """The sizes from which the memory of a model's image towers is estimated.

    Attributes:
        parameters: The number of their parameters.
        layers: The number of the encoder's layers.
        width: The width of its hidden states.
        inner: That of its MLPs.
        patch_values: How many values of the pixels become one of its tokens.
    """

    parameters: int
    layers: int
    width: int
    inner: int
    patch_values: int

    @classmethod
    def of(cls, model: BaseModel) -> "TowerSize":
        """Measure a transformers model that still has its towers."""
        layers = tower_layers(model)
        sides = [side for layer in layers[:1] for one in layer.parameters() if one.ndim == 2 for side in one.shape]
        config = getattr(model.config, "vision_config", None)
        patch = getattr(config, "patch_size", None)
        area = patch**2 if isinstance(patch, int) else _USUAL_PATCH_SIZE**2
        return cls(
            parameters=sum(
                one.numel() for name, one in model.named_parameters() if is_within(name, image_tower_names(model))
            ),
            layers=len(layers),
            width=min(sides, default=0),
            inner=max(sides, default=0),
            patch_values=3 * area * (getattr(config, "temporal_patch_size", None) or 1),
        )


TOWER_SIZE: Note[TowerSize] = Note("espalier_tower_size")


def arrange_towers(model: BaseModel, trained: TrainedTowers, are_adapted: bool, sees: bool, key: str) -> None:
    """Take the towers out of a model that was just built, except those that change.

    Args:
        model: The transformers model, without an adapter.
        trained: The section's `train_towers`.
        are_adapted: Whether an adapter is about to be loaded that changes the image towers.
        sees: Whether frozen image towers are set aside for `add_vision`.
        key: The config section that error messages name.
    """
    keep_trained_towers(model, trained, key)
    if are_adapted:
        keep_towers(model, image_tower_names(model))
    detach_towers(model, (lambda leaving: _SET_ASIDE.set(model, [towers_alone(model, leaving)])) if sees else None)


def keep_trained_towers(model: BaseModel, trained: TrainedTowers, key: str) -> None:
    """Freeze the towers, except what `train_towers` names. With that, all image towers become a part of the model."""
    freeze_towers(model)
    if TOWER_SIZE.get(model) is None:
        TOWER_SIZE.set(model, TowerSize.of(model))
    if trained != "none" and not kept_tower_names(model):
        keep_towers(model, image_tower_names(model))
        train_only(model, trained_parts(model, trained, key))


def with_tower_targets(
    model: BaseModel, lora: NewAdapter, trained: TrainedTowers, frozen: Collection[str]
) -> NewAdapter:
    """Return an adapter that also covers each linear layer of the trained towers, and no other layer of any tower.

    A trained part without a linear layer is trained whole, unless all its parameters are among the `frozen`.
    """
    linear, whole = adapted_layers(model, trained_parts(model, trained))
    free = [name for name, _ in model.named_parameters() if name not in frozen]
    whole = [part for part in whole if any(is_within(name, [part]) for name in free)]
    targets = lora.target_modules
    if not isinstance(targets, str):
        targets = [*targets, *linear]
    elif targets != ALL_LINEAR:
        targets = "|".join([f"(?:{targets})", *map(re.escape, linear)])
    adapted = set(linear)
    others = [name for name in _module_names(model, kept_tower_names(model)) if name not in adapted]
    return replace(
        lora,
        target_modules=targets,
        modules_to_save=[*lora.modules_to_save, *whole],
        frozen_layers=(*lora.frozen_layers, *others),
    )


def add_vision(model: Model, seeing: Seeing) -> None:
    """Let a loaded model see images, unless it does already."""
    base = base_model_of(model)
    if VISION.get(base) is not None:
        return
    freeze_towers(base)
    towers = None
    if kept_tower_names(base):
        # An image has many more patches than tokens, and their activations would outweigh the language model's.
        for layer in tower_layers(base):
            recompute_in_backward(layer)
    else:
        (towers,) = _SET_ASIDE.get(base) or [towers_alone(base)]
    _SET_ASIDE.set(base, None)
    VISION.set(base, Vision(seeing, towers))


def _module_names(model: BaseModel, parts: Iterable[str]) -> list[str]:
    modules = {name: part for name in parts if isinstance(part := part_of(model, name), nn.Module)}
    return [name for prefix, module in modules.items() for name, _ in module.named_modules(prefix=prefix)]
