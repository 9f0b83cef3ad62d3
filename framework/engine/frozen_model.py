"""A model that stays loaded beside the trained one, and is never updated."""

from collections.abc import Callable

from framework.core import Model
from framework.engine.loading import LoadedModel
from framework.engine.model_setup import ModelSetup
from framework.engine.workload import Companion
from framework.memory.towers import TowerMemory
from framework.models import Fingerprint, ModelSource, PackedModel


class FrozenModel(Companion):
    """A teacher or a reference, which is sharded if the trained model is.

    Args:
        source: Where it comes from.
        pack: Gives it its head.
        in_half: Whether, unless it is sharded, its matrices are stored in the precision of the computation.
    """

    def __init__(self, source: ModelSource, pack: Callable[[Model], PackedModel], in_half: bool = False) -> None:
        self.source = source
        self.pack = pack
        self.in_half = in_half
        self._loaded: LoadedModel | None = None

    @property
    def loaded(self) -> LoadedModel:
        assert self._loaded is not None, "call FrozenModel.load() first"
        return self._loaded

    @property
    def fingerprint(self) -> Fingerprint | None:
        return self.loaded.fingerprint

    def resident_bytes(self, setup: ModelSetup) -> int:
        size = sum(parameter.nbytes for parameter in self.source.meta_model.parameters())
        if self.source.frozen_format is not None:
            size //= 3  # At most, with its embeddings left as they are.
        elif self.in_half and not setup.traits.shards:
            size = size * setup.runtime.dtype.itemsize // 4
        return size // setup.shard_count + TowerMemory.of(self.source).weights

    def load(self, setup: ModelSetup) -> None:
        self._loaded = setup.load_frozen(self.source, self.pack, self.in_half)
