"""Writes the weights of a loaded model so that passes in half precision see its small updates."""

from dataclasses import dataclass

from torch import Tensor

from framework.core import Model, Precision
from framework.core.runtime.device import Runtime
from framework.models.half_precision import hides_updates, published_precision, round_tied_lookups, rounded_weights
from framework.models.loading.mapped import storage_dtype
from framework.models.lora import plain_name
from framework.models.quantization.marks import is_marked
from framework.ops.rounding import round_keeping_updates
from framework.parallel import Strategy


@dataclass(frozen=True)
class Rounding:
    """How a loaded model's weights relate to half precision.

    Attributes:
        published: The precision that the weights came from, in which an export is written by default. A run that
            rounds to nearest has fp32 here.
        dither: The precision within whose cells updates move the trained weights, or None if none is needed.
        names: The names of the trained weights that passes round.
        was_stochastic: Whether the files held small updates, so that loading rounded some weights stochastically.
    """

    published: Precision = "fp32"
    dither: Precision | None = None
    names: tuple[str, ...] = ()
    was_stochastic: bool = False


class WeightRewrite:
    """Rounds stochastically the weights whose fp32 files hold small updates, as an export in fp32 does.

    It finds them while the model is whole, and writes them once a strategy has sharded it.

    Args:
        model: The unsharded model, with its weights marked for storage.
        runtime: The device and the precision.
        is_trained: Whether the weights that require gradients will be updated.
    """

    def __init__(self, model: Model, runtime: Runtime, is_trained: bool) -> None:
        self.model = model
        self.runtime = runtime
        rounded = rounded_weights(model)
        trained = {name: weight for name, weight in rounded.items() if is_trained and weight.requires_grad}
        published = published_precision(model) if is_trained else "fp32"
        is_half = runtime.precision != "fp32"
        dither = runtime.precision if is_half and trained and published != "fp32" else None
        self._originals: dict[str, Tensor] = {}
        for name, weight in model.named_parameters():
            if name in trained:
                is_rewritable = dither is not None
            else:  # A frozen weight that a trained model holds in fp32 is exported from there, and must stay as it is.
                is_rewritable = storage_dtype(weight) == runtime.dtype or (name in rounded and not is_trained)
            if is_half and is_rewritable and not is_marked(weight) and hides_updates(weight, runtime.dtype):
                self._originals[name] = weight.data
        self.rounding = Rounding(published, dither, tuple(trained), bool(self._originals))

    def prepare_model(self) -> None:
        """Make the changes to the modules, which must come before sharding."""
        if self.rounding.dither is not None:
            round_tied_lookups(self.model)

    def write(self, strategy: Strategy) -> None:
        """Write the weights, one at a time. All ranks call it together."""
        if not self._originals:
            return
        state = strategy.state(self.model)
        for name in list(self._originals):
            weight = self._originals.pop(name)
            if name in state.held:
                rounded = round_keeping_updates(weight.to(self.runtime.device), self.runtime.dtype, plain_name(name))
                state.write(name, rounded.float())
