"""Takes a few entries of a model's weights, by which an export shows that it holds the change from training."""

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor

from framework.core import Model
from framework.models.lora import plain_name
from framework.ops.rounding import sample_of

T = TypeVar("T")
_MOST_TENSORS = 32

# Some entries of some weights, by `plain_name`.
WeightSample = Mapping[str, Tensor]


def sample_trained_weights(model: Model) -> WeightSample:
    """Return entries of the weights that an unsharded model trains."""
    trained = {plain_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    return {name: sample_of(weight) for name, weight in spread(trained).items()}


def spread(items: Mapping[str, T]) -> dict[str, T]:
    """Return a bounded number of the items. The step is odd, so that it does not skip every second matrix of LoRA."""
    step = len(items) // _MOST_TENSORS | 1
    return dict(list(items.items())[::step])
