"""Finds the head of a reward model that TRL, LLaMA-Factory or OpenRLHF has saved as a language model."""

import re
from typing import NamedTuple

from torch import Tensor

from framework.core.hub import Location
from framework.models.loading.tensor_account import TensorAccount, side_tensors, tensors_in

_NAMES = r"^(base_model\.model\.)?(v_head(\.summary)?|value_head|score)\.(weight|bias)$"


class ValueHead(NamedTuple):
    """A linear layer from the last hidden state to one score.

    Attributes:
        weight: Its matrix, of shape (1, width).
        names: The tensors of the files that this accounts for: the matrix, and its bias if that is zero.
        bias: The name of any other bias, for which a decoder's classifier has no place.
    """

    weight: Tensor
    names: frozenset[str]
    bias: str | None


def find_value_head(location: Location, width: int, account: TensorAccount) -> ValueHead | None:
    """Return the head among a model's or an adapter's tensors, if there is exactly one that is not ignored."""
    location.fetch_weights()
    tensors = {name: tensor for path in location.weight_files() for name, tensor in tensors_in(path, _NAMES)}
    tensors |= {name: tensor for name, tensor in side_tensors(location).items() if re.search(_NAMES, name)}
    weights = [name for name in tensors if name.endswith("weight") and not account.ignores(name)]
    if len(weights) != 1 or tensors[weights[0]].shape != (1, width):
        return None
    (name,) = weights
    bias = f"{name.removesuffix('weight')}bias"
    if bias in tensors and tensors[bias].any():
        return ValueHead(tensors[name].float().clone(), frozenset([name]), bias)
    return ValueHead(tensors[name].float().clone(), frozenset([name, bias]), None)
