"""A reference model for sequences that do not exist before their step, and so cannot be scored ahead."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from framework.data import Example
from framework.engine.engine import Engine
from framework.engine.loading import LoadedModel
from framework.engine.model_setup import ModelSetup
from framework.models import Fingerprint, ModelSource, model_source


def frozen_source(setup: ModelSetup, separate: ModelSource | None) -> ModelSource | None:
    """Return the second model that a live reference needs, or None if the trained model can stand in for it."""
    if separate is None and setup.is_as_configured and setup.cfg.model.get("lora") is None:
        return model_source(setup.cfg.model)
    return separate


def frozen_bytes(source: ModelSource, setup: ModelSetup, in_half: bool = False) -> int:
    """Return the device memory that a model takes on each rank, once `load_frozen` has loaded it."""
    size = sum(parameter.nbytes for parameter in source.meta_model.parameters())
    if source.frozen_format is not None:
        size //= 3  # At most, with its embeddings left as they are.
    elif in_half and not setup.traits.shards:
        size = size * setup.runtime.dtype.itemsize // 4
    return size // setup.shard_count


class LiveReference:
    """Scores rows with `source`, or with the trained model as it started.

    Under LoRA, the adapter's first values are put back for a pass, so there is no second copy of the base. A model
    that the user's code has built is treated alike. Build this before any update or checkpoint changes the weights.
    """

    def __init__(self, engine: Engine, source: ModelSource | None) -> None:
        self.engine, self.is_separate = engine, source is not None
        self.model: LoadedModel | None = None
        if (source := frozen_source(engine.setup, source)) is not None:
            self.model = engine.setup.load_frozen(source, engine.workload.pack)
        else:
            engine.load()
            self._initial = self._trained_tensors()

    @property
    def fingerprint(self) -> Fingerprint | None:
        """The hash of `ref_model`, or None if the config has no such section."""
        return self.model.fingerprint if self.model is not None and self.is_separate else None

    def logprobs(self, rows: Sequence[Example]) -> Tensor:
        """Return the log-probability of each label of the global batch `rows`. All ranks call it together."""
        if self.model is None:
            with self._as_it_started():
                return self.engine.forward(rows).values
        strategy = self.model.strategy.eval()
        return strategy.collect(rows, self.engine.cut(strategy, rows, self.engine.budget.plan.max_tokens))

    def _trained_tensors(self) -> dict[str, Tensor]:
        """Copy them to the host without waiting. Only the device reads the copies, in the order of its stream."""
        return {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in self.engine.named_weights()}

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        present = self._trained_tensors()
        self._write(self._initial)
        try:
            yield
        finally:
            self._write(present)

    def _write(self, tensors: dict[str, Tensor]) -> None:
        state = self.engine.strategy.state(self.engine.setup.model)
        for name, tensor in tensors.items():
            state.write(name, tensor.to(self.engine.runtime.device, non_blocking=True))
