"""The share of a rank's memory that vLLM takes, asleep and awake."""

from dataclasses import dataclass
from typing import Self

from framework.config import InProcessVllm
from framework.core import ConfigError
from framework.core.runtime.device import DTYPES
from framework.engine import ModelSetup
from framework.memory.budget import MemoryBudget
from framework.memory.plan import GIB, USABLE
from framework.memory.size import ModelSize

_KEPT_ASLEEP = 2 * GIB  # An allowance for CUDA graphs, kernels and workspaces, which sleep does not free.
_LEAST_HOST_CACHE = GIB // 16
_MOST_HOST_CACHE = 4 * GIB
# The cache is rounded down to this, so that small changes in free memory do not change how vLLM batches.
_GRAIN = GIB // 4
_BLOCK_TOKENS = 256  # vLLM caches in blocks, of which it keeps one empty.
_COPIES_OF_LOGITS = 6
_WIDTHS_OF_A_LAYER = 16


@dataclass(frozen=True)
class VllmMemory:
    """What one engine needs. All numbers are bytes.

    Attributes:
        awake: Its weights, and the work of one pass.
        least_cache: The keys and values of the longest sequence.
        fixed_cache: The size of the cache, or None if that is what the memory plan leaves.
        resident: What stays while a step trains. On a CPU that is everything, since vLLM frees nothing there.
    """

    awake: int
    least_cache: int
    fixed_cache: int | None
    resident: int

    @classmethod
    def of(cls, setup: ModelSetup, settings: InProcessVllm, longest: int) -> Self:
        """Estimate it for sequences of up to `longest` tokens, without the model's weights."""
        size = ModelSize.of(setup.outline, setup.source.lora)
        config = setup.outline.config.get_text_config()
        itemsize = DTYPES[settings.precision(setup.runtime.precision)].itemsize
        heads = getattr(config, "num_attention_heads", 1)
        shared_heads = getattr(config, "num_key_value_heads", None) or heads
        per_token = 2 * itemsize * size.attention_width * shared_heads // heads
        logits = 4 * _COPIES_OF_LOGITS * settings.max_num_seqs * config.vocab_size
        layer = itemsize * _WIDTHS_OF_A_LAYER * settings.max_num_batched_tokens * size.width
        awake = itemsize * (size.parameters + size.tied_head) + logits + layer  # An adapter may untie the head.
        least_cache = per_token * (longest + 2 * _BLOCK_TOKENS)
        cache = None if settings.kv_cache_memory_bytes == "auto" else settings.kv_cache_memory_bytes
        if setup.runtime.device.type != "cpu":
            return cls(awake, least_cache, cache, _KEPT_ASLEEP)
        if cache is None:
            cache = min(settings.max_num_seqs * per_token * longest, _MOST_HOST_CACHE)
            cache = max(cache, least_cache, _LEAST_HOST_CACHE)
        return cls(awake, least_cache, cache, awake + cache)

    def cache_within(self, budget: MemoryBudget) -> int:
        """Return the size of the cache. Awake, vLLM has the room that the plan gives to a step's activations.

        Raises:
            ConfigError: vLLM does not fit beside the trained weights, their gradients and the optimizer's state.
        """
        if self.fixed_cache is not None:
            return self.fixed_cache
        room = budget.free - budget.footprint.fixed
        cache = int(USABLE * (room - self.awake))
        if cache < self.least_cache:
            needed = self.awake + self.least_cache / USABLE
            raise ConfigError(
                f"train.rollout.engine: vLLM needs {needed / GIB:.1f} GiB for its copy of the model and the longest "
                f"sequence, and training leaves {max(room, 0) / GIB:.1f} GiB of the card. Shard over more cards with "
                "FSDP, train a LoRA adapter, give train.rollout.engine the url of a server, or set it to local."
            )
        return max(cache // _GRAIN * _GRAIN, self.least_cache)
