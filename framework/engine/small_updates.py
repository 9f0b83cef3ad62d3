"""Writes the weights of a loaded model so that passes in half precision see its small updates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.config.schema import Precision
from framework.core.runtime.device import DTYPES, Runtime
from framework.models.half_precision import hides_updates, published_precision, round_tied_lookups, rounded_weights
from framework.models.loading.mapped import storage_dtype
from framework.models.lora import plain_name
from framework.models.quantization.marks import is_marked
from framework.ops.rounding import dithered, round_keeping_updates
from framework.parallel import Strategy


@dataclass(frozen=True)
class Rounding:
    """How a loaded model's weights relate to half precision.

    Attributes:
        published: The precision that the weights came from, in which an export is written by default. A run that
            began under an earlier release has fp32 here, which was the default then.
        dither: The precision within whose cells the trained weights were moved, or None if they were not.
        names: The names of the trained weights that passes round.
        was_stochastic: Whether the files held small updates, so that loading rounded some weights stochastically.
    """

    published: Precision = "fp32"
    dither: Precision | None = None
    names: tuple[str, ...] = ()
    was_stochastic: bool = False


class WeightRewrite:
    """Finds the weights to rewrite while the model is whole, and writes them once a strategy has sharded it.

    Args:
        model: The unsharded model, with its weights marked for storage.
        runtime: The device and the precision.
        is_trained: Whether the weights that require gradients will be updated.
    """

    def __init__(self, model: Any, runtime: Runtime, is_trained: bool) -> None:
        self.model = model
        self.runtime = runtime
        rounded = rounded_weights(model)
        trained = {name: weight for name, weight in rounded.items() if is_trained and weight.requires_grad}
        published = published_precision(model) if is_trained else "fp32"
        precision: Any = runtime.precision
        dither = None if "fp32" in (precision, published) or not trained else precision
        self._hiding: set[str] = set()
        self._originals: dict[str, Tensor] = {}
        for name, weight in model.named_parameters():
            is_stored_rounded = storage_dtype(weight) == runtime.dtype
            # A frozen weight that a trained model holds in fp32 is exported from there, and so must stay as it is.
            is_rewritable = name in trained or is_stored_rounded or (name in rounded and not is_trained)
            if precision == "fp32" or not is_rewritable or is_marked(weight):
                continue
            is_dithered = dither is not None and name in trained
            if (is_dithered or name not in trained) and hides_updates(weight, runtime.dtype):
                self._hiding.add(name)
            if is_dithered or name in self._hiding:
                self._originals[name] = weight.data
        self.rounding = Rounding(published, dither, tuple(trained), bool(self._hiding))

    def prepare_model(self) -> None:
        """Make the changes to the modules, which must come before sharding."""
        if self.rounding.dither is not None:
            round_tied_lookups(self.model)

    def write(self, strategy: Strategy) -> None:
        """Write the weights, one at a time. All ranks call it together."""
        if not self._originals:
            return
        state = strategy.state(self.model)
        dtype = self.runtime.dtype
        for name in list(self._originals):
            weight = self._originals.pop(name)
            if name not in state.held:
                continue
            weight = weight.to(self.runtime.device)
            weight = (
                round_keeping_updates(weight, dtype, plain_name(name)) if name in self._hiding else weight.to(dtype)
            )
            if name in self.rounding.names:
                weight = dithered(weight, dtype, plain_name(name))
            state.write(name, weight.float())


@torch.no_grad()
def adapt_restored_weights(strategy: Strategy, model: Any, rounding: Rounding, saved: Precision | None) -> None:
    """Give weights that were saved with the dither `saved` the one of this run. All ranks call it together."""
    if saved == rounding.dither:
        return
    state = strategy.state(model)
    for name in rounding.names:
        weight = state.read(name)
        if saved is not None:
            weight = weight.to(DTYPES[saved]).float()
        if rounding.dither is not None:
            weight = dithered(weight, DTYPES[rounding.dither], plain_name(name))
        state.write(name, weight)
