"""Samples a step's episodes with the vLLM engine of each rank."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from framework.config import InProcessVllm, Rollout
from framework.core import ConfigError, StepNotTaken, Tokenizer, first_line
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES, is_out_of_memory
from framework.engine import Companion, Engine, Feed, ModelSetup, Sampling
from framework.rl.in_process.engine import InProcessEngine, require_vllm
from framework.rl.in_process.memory import VllmMemory
from framework.rl.policy_weights import PolicyWeights
from framework.rl.vllm_requests import temperature_problems


class InProcessModel(Companion):
    """Starts this rank's vLLM when it is first needed, and wakes it with the present weights for each batch.

    Args:
        settings: The config's `train.rollout.engine`.
        tokenizer: The run's tokenizer, without which vLLM starts with errors.
        longest: Returns the most tokens of a prompt and its completion.
    """

    def __init__(self, settings: InProcessVllm, tokenizer: Tokenizer, longest: Callable[[], int]) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.longest = longest
        self._running: tuple[InProcessEngine, PolicyWeights] | None = None

    def resident_bytes(self, setup: ModelSetup) -> int:
        return VllmMemory.of(setup, self.settings, self.longest()).resident

    def load(self, setup: ModelSetup) -> None:
        """Refuse a run for which vLLM cannot sample."""
        rollout = setup.cfg.train.rollout or Rollout()
        if problems := list(temperature_problems(rollout.temperature)):
            raise ConfigError(problems)
        if setup.runtime.device.type not in ("cuda", "cpu"):
            raise ConfigError(
                f"train.rollout.engine: vLLM runs in the training processes on CUDA, and not on "
                f"{setup.runtime.device.type}. Give this key the url of a server, or set it to local."
            )
        distributed.run_on_all_ranks(partial(require_vllm, setup.runtime))

    def serve(self, engine: Engine, feed: Feed, sampling: Sampling, stop_tokens: Collection[int]) -> None:
        """Answer this rank's feed with the present weights, and go back to sleep. All ranks call it."""
        if self._running is None:
            self._running = self._start(engine)
        vllm, weights = self._running
        # After a failure it is not put to sleep, since the run ends and closes it.
        _on_all_ranks(partial(vllm.wake, "weights"))
        vllm.load(weights)
        _on_all_ranks(partial(vllm.wake, "kv_cache"))
        _on_all_ranks(partial(vllm.serve, feed, sampling, stop_tokens))
        vllm.sleep()

    def stop(self) -> None:
        """End the engine, if there is one."""
        if self._running is not None:
            vllm, _ = self._running
            self._running = None
            vllm.close()

    def _start(self, engine: Engine) -> tuple[InProcessEngine, PolicyWeights]:
        longest = self.longest()
        cache_bytes = VllmMemory.of(engine.setup, self.settings, longest).cache_within(engine.budget)
        weights = PolicyWeights(engine, DTYPES[self.settings.precision(engine.runtime.precision)])
        is_trusted = engine.setup.source.trust_remote_code
        describe = partial(weights.describe, self.tokenizer)
        return InProcessEngine(describe, self.settings, engine.runtime, longest, cache_bytes, is_trusted), weights


@dataclass(frozen=True)
class InProcessPolicy:
    """Every rank runs its share of the episodes, since each has the whole model in its vLLM."""

    model: InProcessModel
    engine: Engine
    sampling: Sampling
    stop_tokens: Collection[int]

    @property
    def share(self) -> tuple[int, int]:
        """This rank's index among those that run episodes, and their number."""
        return distributed.rank(), distributed.world_size()

    def serve(self, feed: Feed) -> None:
        """Answer this rank's feed, with vLLM's log-probabilities."""
        self.model.serve(self.engine, feed, self.sampling, self.stop_tokens)


def _on_all_ranks(work: Callable[[], None]) -> None:
    """Do work that needs no other rank. If one fails, all stop together, and so can save."""

    def attempt() -> None:
        try:
            work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise StepNotTaken(
                f"train.rollout.engine: vLLM ran out of memory ({first_line(error)}). Set a smaller "
                "train.rollout.engine.kv_cache_memory_bytes or max_num_seqs, and run this command again. No step is "
                "lost."
            ) from None

    distributed.run_on_all_ranks(attempt)
