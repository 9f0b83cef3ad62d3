"""The copy of the trained model that a vLLM server samples from."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from framework.config import Export, VllmEngine
from framework.core import Model, Tokenizer
from framework.core.files import writing
from framework.core.log import SERVED_WEIGHTS
from framework.core.owned import staged_folder
from framework.core.runtime import distributed
from framework.engine import Companion, Engine, Feed, ModelSetup, Sampling
from framework.models import RunSummary
from framework.models.half_precision import without_dither
from framework.rl.vllm import VllmClient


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

    def load(self, setup: ModelSetup) -> None:
        distributed.run_on_main(self.client.check)

    def update(self, engine: Engine) -> None:
        """Give the server the present weights, with any adapter merged, through files in the work folder."""
        engine.dither.repair()
        is_quantized = engine.setup.source.frozen_format is not None
        model = engine.strategy.whole_model(trained_only=is_quantized)

        def hand_over() -> None:
            folder = Path(engine.cfg.train.work_dir).expanduser() / SERVED_WEIGHTS
            whole = engine.setup.with_exact_base(model, engine.fingerprint) if is_quantized else model
            with writing(folder), staged_folder(folder, folder.parent, by_content=False) as stage:
                self._write(engine, whole, stage)
            self.client.load_weights(folder)

        distributed.run_on_main(hand_over)

    def _write(self, engine: Engine, model: Model, folder: Path) -> None:
        """A server rounds to nearest as it loads, by default to the base model's dtype, so that is what it is given."""
        source = engine.setup.source
        rounding = engine.loaded.rounding
        if rounding.dither is not None:
            model = without_dither(model, rounding.dither, stays_fp32=not source.saves_stock_files)
        dtype = engine.runtime.precision if rounding.published == "fp32" else rounding.published
        summary = RunSummary(engine.step, engine.workload.stop_tokens, engine.workload.longest_sequence, source.name)
        source.save(model, self.tokenizer, summary, folder, Export(merge_lora=True, dtype=dtype))
