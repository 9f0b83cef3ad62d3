"""Finds the towers that see images, and among their modules the projector, which feeds the language model."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from torch import nn

from framework.core import BaseModel, ConfigError
from framework.models.layers import is_plain_linear
from framework.models.lora import plain_name, unadaptable_layers
from framework.models.towers import DetachedTower, all_tower_names, language_parts, part_of, replacing_part

TrainedTowers = Literal["none", "projector", "all"]
_NOT_FOR_IMAGES = re.compile("audio|speech|sound|talker|token2wav|code2wav")
_PROJECTOR = re.compile("merger|connector|projector|aligner")


def image_tower_names(model: BaseModel) -> list[str]:
    """Return the names of the towers that are neither for audio nor for speech."""
    return [name for name in all_tower_names(model) if not _NOT_FOR_IMAGES.search(name)]


def trained_parts(model: BaseModel, which: TrainedTowers, key: str = "model") -> list[str]:
    """Return the names of the modules and parameters that `model.train_towers` trains.

    The largest tower is the encoder. The projector is all other towers, and any part of the encoder that is named so.
    """
    names = image_tower_names(model)
    if which != "projector":
        return names if which == "all" else []
    encoder = max(names, key=lambda name: sum(parameter.numel() for parameter in _parameters(model, name)))
    inside = [
        f"{encoder}.{name}" for name, _ in model.get_submodule(encoder).named_children() if _PROJECTOR.search(name)
    ]
    if found := [name for name in names if name != encoder] + inside:
        return found
    raise ConfigError(f"{key}.train_towers: this model has no projector apart from its encoder. Set it to all or none.")


def train_only(model: BaseModel, parts: Collection[str]) -> None:
    """Let these parts of the towers require gradients."""
    for name in parts:
        for parameter in _parameters(model, name):
            parameter.requires_grad_(True)


def adapted_layers(model: BaseModel, parts: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the linear layers of these parts, which get an adapter, and the modules that have none to adapt."""
    unadaptable = unadaptable_layers(model)
    linear: list[str] = []
    whole = []
    for part in parts:
        if isinstance(module := part_of(model, part), nn.Module):
            own = [name for name, one in module.named_modules(prefix=part) if is_plain_linear(one)]
            linear += [name for name in own if name not in unadaptable]
            if not own:
                whole.append(part)
    return linear, whole


def tower_layers(model: nn.Module) -> list[nn.Module]:
    """Return the repeated transformer layers of the model's image towers."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    prefixes = tuple(f"{name}." for name in image_tower_names(model))
    modules = (module for name, module in model.named_modules() if plain_name(name).startswith(prefixes))
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def towers_alone(model: BaseModel, shared: Collection[str] = ()) -> BaseModel:
    """Return a copy of the model that has only its image towers. It shares the `shared` ones with `model`."""
    memo: dict[int, object] = {id(part): DetachedTower("language model") for part in language_parts(model) if part}
    for name in all_tower_names(model):
        part = part_of(model, name)
        if name not in image_tower_names(model):
            memo[id(part)] = DetachedTower(name) if isinstance(part, nn.Module) else None
        elif name in shared:
            memo[id(part)] = part
    return copy.deepcopy(model, memo)


@contextmanager
def with_towers_of(towers: BaseModel | None, model: BaseModel) -> Iterator[None]:
    """Inside the block, `model` is whole again, with the image towers of what `towers_alone` has returned."""
    with ExitStack() as stack:
        if towers is not None:
            for name in image_tower_names(towers):
                stack.enter_context(replacing_part(model, name, part_of(towers, name)))
        yield


def _parameters(model: BaseModel, name: str) -> list[nn.Parameter]:
    part = part_of(model, name)
    return list(part.parameters()) if isinstance(part, nn.Module) else [part]
