"""`Skeleton`: the names in a multimodal model, from which `convert` works out what a peer trains of its towers."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from framework.core import UserError, first_line


@dataclass(frozen=True)
class Skeleton:
    """The names of a model's image towers, and of what is in them.

    Attributes:
        towers: The towers.
        projector: The parts of them that `train_towers: projector` trains.
        parameters: Their parameters.
        decayed: Those of the parameters to which transformers applies weight decay.
        modules: Their modules that have parameters, at any depth.
        linear: Their layers that can get an adapter here.
        without_linear: The parts that have no such layer, and so are trained whole beside an adapter.
        language_linear: The last parts of the names of the language model's linear layers.
    """

    towers: list[str]
    projector: list[str]
    parameters: set[str]
    decayed: set[str]
    modules: set[str]
    linear: set[str]
    without_linear: set[str]
    language_linear: set[str]


def skeleton_of(settings: Mapping[str, Any]) -> Skeleton | None:
    """Return the skeleton of the model with this `config.json`, or None if transformers shows it no images."""
    import torch
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    from framework.models.towers import freeze_towers
    from framework.models.vision.parts import adapted_layers, image_tower_names, trained_parts

    if settings.get("model_type") not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return None
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**settings))
    except Exception as error:  # A config that does not suit its class fails in any way.
        raise UserError(first_line(error)) from None
    freeze_towers(model)
    towers = image_tower_names(model)
    projector = trained_parts(model, "projector")
    parameters = inside([name for name, _ in model.named_parameters()], towers)
    language = model.get_decoder().named_modules()
    return Skeleton(
        towers,
        projector,
        parameters,
        parameters.intersection(transformers.Trainer.get_decay_parameter_names(None, model)),
        inside([name for name, module in model.named_modules() if list(module.parameters())], towers),
        set(adapted_layers(model, towers)[0]),
        set(adapted_layers(model, [*towers, *projector])[1]),
        {name.rpartition(".")[2] for name, module in language if isinstance(module, torch.nn.Linear)},
    )


def inside(names: Collection[str], parts: Collection[str]) -> set[str]:
    """Return the names that are among these parts of a model, or lie in one."""
    prefixes = tuple(f"{part}." for part in parts)
    return {name for name in names if f"{name}.".startswith(prefixes)}


def pattern_of(chosen: Collection[str], among: Collection[str], towers: Collection[str]) -> str:
    """Return a short regular expression for the `chosen` names and what is in them, which spares the rest `among`."""
    others = set(among).difference(chosen)
    taken = {prefix for name in others for prefix in _prefixes(name)}
    taken_in_any_layer = set(map(_in_any_layer, taken))
    choices = set()
    for name in chosen:
        largest = next(one for one in _prefixes(name) if one not in taken and inside([one], towers))
        general = _in_any_layer(largest)
        choices.add(re.escape(largest) if general in taken_in_any_layer else general)
    return rf"(^|\.)({'|'.join(sorted(choices))})(\.|$)"


def _prefixes(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:end]) for end in range(1, len(steps) + 1)]


def _in_any_layer(name: str) -> str:
    return r"\.".join(r"\d+" if step.isdecimal() else re.escape(step) for step in name.split("."))
