"""A reference model for sequences that do not exist before their step, and so cannot be scored ahead."""

from collections.abc import Callable, Sequence

from torch import Tensor

from framework.core import Model, TrainingError
from framework.data import Example
from framework.engine.engine import Engine
from framework.engine.frozen_model import FrozenModel
from framework.engine.model_setup import ModelSetup
from framework.engine.workload import Companion
from framework.models import Fingerprint, ModelSource, PackedModel, model_source


class LiveReference(Companion):
    """Scores rows with `source`, or without one with the trained model as it started.

    Under LoRA, the adapter's first values are put back for a pass, so there is no second copy of the base. A model
    that the user's code has built is treated alike. Evaluation needs no reference, so only `start` loads it.
    """

    def __init__(self, source: ModelSource | None, pack: Callable[[Model], PackedModel]) -> None:
        self.source = source
        self.pack = pack
        self._frozen: FrozenModel | None = None
        self._initial: dict[str, Tensor] = {}

    @property
    def fingerprint(self) -> Fingerprint | None:
        return self._frozen.fingerprint if self._frozen and self.source else None

    def resident_bytes(self, setup: ModelSetup) -> int:
        frozen = self._second_model(setup)
        return frozen.resident_bytes(setup) if frozen else 0

    def start(self, engine: Engine) -> None:
        """Load the reference, unless that has been done. Call this before any update or checkpoint changes weights."""
        if self._frozen or self._initial:
            return
        if not engine.has_initial_weights:
            raise TrainingError("the reference is the model as it starts, which has been changed. Build a new trainer.")
        self._frozen = self._second_model(engine.setup)
        if self._frozen:
            self._frozen.load(engine.setup)
        else:
            engine.load()
            self._initial = _trained_tensors(engine)

    def logprobs(self, engine: Engine, rows: Sequence[Example]) -> Tensor:
        """Return the log-probability of each label of the global batch `rows`. All ranks call it together."""
        if self._frozen:
            return engine.forward_with(self._frozen.loaded, rows)
        present = _trained_tensors(engine)
        _write(engine, self._initial)
        try:
            return engine.forward(rows).values
        finally:
            _write(engine, present)

    def _second_model(self, setup: ModelSetup) -> FrozenModel | None:
        """Return the model to load, or None if the trained model can stand in for it."""
        source = self.source
        if source is None and setup.is_as_configured and setup.cfg.model.get("lora") is None:
            source = model_source(setup.cfg.model)
            source.seeing = setup.source.seeing
        return FrozenModel(source, self.pack) if source else None


def _trained_tensors(engine: Engine) -> dict[str, Tensor]:
    """Copy them to the host without waiting. Only the device reads the copies, in the order of its stream."""
    return {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in engine.named_weights()}


def _write(engine: Engine, tensors: dict[str, Tensor]) -> None:
    state = engine.strategy.state(engine.setup.model)
    for name, tensor in tensors.items():
        state.write(name, tensor.to(engine.runtime.device, non_blocking=True))
