"""The copy of the trained model that a vLLM server samples from."""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from framework.config import Export, Rollout, VllmEngine
from framework.core import ConfigError, Model, Tokenizer
from framework.core.files import writing
from framework.core.log import SERVED_PATCHES, SERVED_WEIGHTS
from framework.core.owned import staged_folder
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES
from framework.engine import Companion, Engine, Feed, ModelSetup, Sampling
from framework.models import ModelSource, RunSummary
from framework.models.half_precision import without_dither
from framework.rl.policy_weights import NamedTensor, PolicyWeights
from framework.rl.served_adapter import ServedAdapter, with_zero_adapter
from framework.rl.served_patches import ServedPatches
from framework.rl.vllm import VllmClient

T = TypeVar("T")
_MODEL_TO_SERVE = "model_to_serve"


@dataclass(frozen=True)
class ServedPolicy:
    """Samples on a vLLM server. Rank 0 talks to it, and so runs all episodes."""

    client: VllmClient
    sampling: Sampling
    stop_tokens: Collection[int]

    @property
    def share(self) -> tuple[int, int] | None:
        """This rank's index among those that run episodes, and their number."""
        return (0, 1) if distributed.is_main() else None

    def serve(self, feed: Feed) -> None:
        """Answer rank 0's feed, with the server's log-probabilities."""
        distributed.run_on_main(lambda: self.client.serve(feed, self.sampling, self.stop_tokens))


class ServedModel(Companion):
    """Keeps a vLLM server's weights up to date. All ranks call it, and rank 0 talks to the server.

    Args:
        settings: The config's `train.rollout.engine`.
        tokenizer: The run's tokenizer, which is saved with the weights.
    """

    def __init__(self, settings: VllmEngine, tokenizer: Tokenizer) -> None:
        self.client = VllmClient(settings)
        self.tokenizer = tokenizer
        self._has_base = False
        self._patches: ServedPatches | None = None
        self._patched_weights: PolicyWeights | None = None

    def load(self, setup: ModelSetup) -> None:
        """Refuse a server that cannot sample as the run asks."""
        rollout = setup.cfg.train.rollout or Rollout()

        def check() -> None:
            self.client.check()
            sampling = Sampling(rollout.temperature, rollout.top_p, rollout.top_k)
            if problems := list(self.client.info.problems(sampling)):
                raise ConfigError(problems)

        distributed.run_on_main(check)

    def update(self, engine: Engine) -> None:
        """Give the server the present weights, through files in the work folder.

        If it takes adapters or patches, it gets the whole model once, and then the adapter alone or what has changed.
        """
        if self._patched_weights is not None:
            _on_main_with(self._patched_weights, self._send_patches)
            return
        info = distributed.run_on_main(lambda: self.client.info)
        if not (info.takes_patches and engine.setup.source.saves_stock_files):
            self._send_files(engine)
            return
        work_dir = Path(engine.cfg.train.work_dir).expanduser()
        distributed.run_on_main(partial(self._meet_patched_server, work_dir / SERVED_PATCHES))
        self._send_files(engine)
        weights = PolicyWeights(engine, DTYPES[info.dtype])
        if _on_main_with(weights, partial(self._begin_patches, work_dir / SERVED_WEIGHTS)):
            self._patched_weights = weights

    def forget(self) -> None:
        """Send the whole model next. Once training has ended, its files are gone, and the server may get others."""
        self._has_base = False
        self._patches = None
        self._patched_weights = None

    def _meet_patched_server(self, folder: Path) -> None:
        self._patches = ServedPatches(self.client, folder)

    def _begin_patches(self, folder: Path, weights: Iterable[NamedTensor]) -> bool:
        assert self._patches is not None
        return self._patches.begin(folder, weights)

    def _send_patches(self, weights: Iterable[NamedTensor]) -> None:
        assert self._patches is not None
        _fill(self._patches.folder, partial(self._patches.write, self._patches.changes(weights)))
        self._patches.send()

    def _send_files(self, engine: Engine) -> None:
        """Send the adapter alone if the server takes it and has the base model, and else the whole merged model."""
        engine.dither.repair()
        is_quantized = engine.setup.source.frozen_format is not None
        model = engine.strategy.whole_model(trained_only=is_quantized or self._has_base)
        folder = Path(engine.cfg.train.work_dir).expanduser() / SERVED_WEIGHTS

        def hand_over() -> bool:
            self._check_length(engine.workload.longest_sequence)
            adapter = ServedAdapter.of(model) if engine.setup.source.saves_stock_files else None
            if adapter is not None and adapter.rank > self.client.info.max_adapter_rank:
                adapter = None
            if adapter is None or not self._has_base:
                whole = engine.setup.with_exact_base(model, engine.fingerprint) if is_quantized else model
                write = partial(self._write, engine, whole if adapter is None else with_zero_adapter(whole))
                _fill(folder, write)
                self._check_model(folder, engine.setup.source, write)
                self.client.load_weights(folder)
            if adapter is not None:
                _fill(folder, adapter.write)
                self.client.load_adapter(folder)
            return adapter is not None

        self._has_base = distributed.run_on_main(hand_over)

    def _check_length(self, longest: int) -> None:
        if longest > self.client.info.max_length:
            raise ConfigError(
                f"train.rollout.max_new_tokens: the longest prompt and its completion may have {longest:,} tokens, and "
                f"the server takes {self.client.info.max_length:,}. Lower this key, or start the server with "
                f"--max-model-len {longest}."
            )

    def _check_model(self, folder: Path, source: ModelSource, write: Callable[[Path], None]) -> None:
        """The server reads only the tensors in `folder`, and keeps the config that it was started with."""
        base = source.published_config if source.loaded is None else source.config
        if differences := self.client.info.differences(folder, base):
            lasting = folder.with_name(_MODEL_TO_SERVE).resolve()
            _fill(lasting, write, is_lasting=True)
            raise ConfigError(
                "train.rollout.engine: the server was started on another model than is trained: "
                f"{'; '.join(differences)}. model.new_tokens and an adapter on a tied output layer change the model "
                f"too. The right one has been written, so start the server with `vllm serve {lasting}`, and run this "
                "command again."
            )

    def _write(self, engine: Engine, model: Model, folder: Path) -> None:
        """A server rounds to nearest as it loads, which would lose small updates, so it is given its own dtype."""
        source = engine.setup.source
        rounding = engine.loaded.rounding
        if rounding.dither is not None:
            model = without_dither(model, rounding.dither, stays_fp32=not source.saves_stock_files)
        summary = RunSummary(engine.step, engine.workload.stop_tokens, engine.workload.longest_sequence, source.name)
        source.save(model, self.tokenizer, summary, folder, Export(merge_lora=True, dtype=self.client.info.dtype))


def _on_main_with(weights: PolicyWeights, use: Callable[[Iterable[NamedTensor]], T]) -> T:
    """Call `use` on rank 0, while the other ranks take part in gathering the weights. All get its result."""
    tensors = iter(weights)

    def run() -> T | None:
        try:
            return use(tensors) if distributed.is_main() else None
        finally:
            deque(tensors, maxlen=0)

    return cast(T, distributed.run_on_all_ranks(run)[0])


def _fill(folder: Path, write: Callable[[Path], None], is_lasting: bool = False) -> None:
    with writing(folder), staged_folder(folder, folder.parent, by_content=False, is_lasting=is_lasting) as stage:
        write(stage)
