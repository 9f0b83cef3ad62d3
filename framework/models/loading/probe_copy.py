"""Makes a small copy of a model whose weights are still mapped from their files, for the start-up checks."""

import copy

from torch import nn

from framework.core import Model
from framework.models.layers import layer_list
from framework.models.lora import base_model_of


def copy_first_layers(model: Model) -> Model:
    """Return a copy that ends with the last new kind of layer, and has the weights of one layer of each kind.

    A layer keeps its index and its settings, by which it may find its own embeddings or the keys of an earlier layer.
    If an earlier layer is of its kind, it shares that one's weights.
    """
    layers = layer_list(model)
    if layers is None:
        return copy.deepcopy(model)
    firsts = _first_of_each_kind(model, layers)
    kept = nn.ModuleList(layers[: max(firsts) + 1])
    # `deepcopy` takes from its memo the copy of any object that is listed there.
    memo: dict[int, object] = {}
    for layer, first in zip(kept, firsts, strict=False):
        for parameter, counterpart in zip(layer.parameters(), layers[first].parameters(), strict=True):
            memo[id(parameter)] = copy.deepcopy(counterpart, memo)
    memo[id(layers)] = copy.deepcopy(kept, memo)
    return copy.deepcopy(model, memo)


def repeated_layers(model: Model) -> list[nn.Module]:
    """Return the layers that are of the same kind as an earlier one."""
    layers = layer_list(model)
    firsts = [] if layers is None else _first_of_each_kind(model, layers)
    return [layers[index] for index, first in enumerate(firsts) if first != index]


def _first_of_each_kind(model: Model, layers: nn.ModuleList) -> list[int]:
    """Return, for each layer, the index of the first layer of its kind."""
    types = getattr(base_model_of(model).config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(layer_type, _structure(layer)) for layer_type, layer in zip(types, layers, strict=False)]
    return [kinds.index(kind) for kind in kinds]


def _structure(layer: nn.Module) -> object:
    """Return the shapes of a layer's weights, and the switches of its modules, such as whether it shares its keys."""
    shapes = [(name, parameter.shape) for name, parameter in layer.named_parameters()]
    switches = [
        (prefix, name, value)
        for prefix, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool) and not name.startswith("_")
    ]
    return shapes, switches
