"""Estimates the memory of generation, and from that how many prompts may share a batch."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from framework.core import Model
from framework.core.private.torch_names import FakeTensorMode
from framework.generation.batch_decoders import CACHE_ARGUMENTS
from framework.memory.fake_tensors import StandIns, Tracker, make_fake
from framework.models.layers import decoder_layers
from framework.models.lora import base_model_of, meta_copy
from framework.models.patches.experts import enable_grouped_experts
from framework.models.patches.recurrent import enable_tree_recurrence, find_mixers, plain_recurrent_kernels

# A batch may take this share of the free memory. The rest is for what is not estimated.
_USABLE = 0.75
# A model is taken to need less than this many times as much as a Llama of its size. Scans in plain torch take far more.
_AMPLE = 4
_AMPLE_WITH_SCANS = 64
# `generate` holds a row's logits in fp32 beside the model's own, and a processor makes one more copy.
_LOGITS_COPIES = 2
# The shares of the free memory that a `TreeDecoder` may use.
_FOR_THE_CACHE = 0.55
_FOR_LOGITS = 0.15
_FOR_READING = 0.15
_COPIES_IN_A_DRAW = 6
# A layer's work on one token takes about this many times the model's width.
_WIDTHS_OF_A_LAYER = 16
# Lengths are rounded up to this, so that few are measured.
_GRAIN = 32


@dataclass(frozen=True)
class DecodingRoom:
    """How much a `TreeDecoder` may hold at once. One sample is always let in.

    Attributes:
        samples: The most samples in a pass.
        cached_tokens: The most tokens in the cache, if every sample were to reach its limit.
        read_tokens: The most tokens of prompts that one pass reads.
    """

    samples: int
    cached_tokens: int
    read_tokens: int


class GenerationMemory:
    """The memory of generating with one model. With transformers' cache, it is measured on fake tensors if short.

    Args:
        model: A transformers or peft model, which may be on the meta device. It is not changed.
        dtype: The dtype of the computation.
        mark_half_precision: Marks the weights that are stored in that dtype, on a copy of the model.
    """

    def __init__(self, model: Model, dtype: torch.dtype, mark_half_precision: Callable[[Model], None] | None) -> None:
        self.model = model
        self.dtype = dtype
        self.mark_half_precision = mark_half_precision
        self._measured = cache(self._measure)

    def most_rows(self, prompts: int, width: int, new_tokens: int, free: int) -> int:
        """Return how many of `prompts`, padded to `width` tokens, fit in `free` bytes. It is at least 1."""
        room = _USABLE * free
        margin = _AMPLE_WITH_SCANS if find_mixers(self.model) else _AMPLE
        if prompts == 1 or margin * prompts * self._typical(width + new_tokens) <= room:
            return prompts
        per_row, constant = self.of_batch(width, new_tokens)
        fitting = max(1, (room - constant) // per_row)
        return prompts if fitting >= prompts else _power_of_two(fitting)

    def decoding_room(self, wanted: DecodingRoom, values_per_layer: int, free: int) -> DecodingRoom:
        """Return the room in `free` bytes. Only the cache may get more than is `wanted`."""
        vocabulary, width = base_model_of(self.model).get_input_embeddings().weight.shape
        per_cached_token = values_per_layer * max(1, len(decoder_layers(self.model))) * self.dtype.itemsize
        return DecodingRoom(
            min(wanted.samples, _power_of_two(_FOR_LOGITS * free / (4 * _COPIES_IN_A_DRAW * vocabulary))),
            _power_of_two(_FOR_THE_CACHE * free / per_cached_token),
            min(wanted.read_tokens, _power_of_two(_FOR_READING * free / (4 * _WIDTHS_OF_A_LAYER * width))),
        )

    def of_batch(self, width: int, new_tokens: int) -> tuple[int, int]:
        """Return the peak bytes for each row of a batch, and those that do not depend on the number of rows."""
        prompt, total = (math.ceil(tokens / _GRAIN) * _GRAIN for tokens in (width, width + new_tokens))
        return self._measured(prompt, total) or (self._typical(total), 0)

    def _typical(self, tokens: int) -> int:
        """Return a row's bytes in a Llama without grouped heads: its cache, a layer's work, its mask and its logits."""
        vocabulary, width = base_model_of(self.model).get_input_embeddings().weight.shape
        return 4 * (
            tokens * ((2 * len(decoder_layers(self.model)) + _WIDTHS_OF_A_LAYER) * width + tokens) + 3 * vocabulary
        )

    def _measure(self, prompt: int, total: int) -> tuple[int, int] | None:
        model = meta_copy(self.model).eval()
        try:
            if self.mark_half_precision is not None:
                self.mark_half_precision(model)
            enable_tree_recurrence(model)  # Only then can it be kept from an installed kernel, which needs values.
            enable_grouped_experts(model, self.dtype)
            with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), plain_recurrent_kernels():
                make_fake(model)
                # The peak comes while the prompt is read, or else at the last new token.
                peak = np.maximum(self._peak(model, [prompt]), self._peak(model, [total - 1, 1]))
        except Exception:  # A model's code can fail on fake tensors in any number of ways.
            return None
        return int(peak[0]), int(peak[1])

    def _peak(self, model: Model, lengths: list[int]) -> np.ndarray:
        """Feed one row in parts of these lengths, and return the peak of the last part."""
        from transformers import Cache

        base = base_model_of(model)
        tracker = Tracker(model)
        past = None
        name = next(name for name in CACHE_ARGUMENTS if name in inspect.signature(base.forward).parameters)
        with tracker, StandIns(), torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            for length, seen in zip(lengths, np.cumsum(lengths).tolist(), strict=True):
                tracker.watcher = SimpleNamespace(peak=tracker.live.copy())
                ids = torch.zeros(1, length, dtype=torch.int64)
                mask = torch.ones(1, seen, dtype=torch.int64)
                output = base(ids, attention_mask=mask, use_cache=True, logits_to_keep=1, **{name: past})
                past = next(value for value in output.values() if isinstance(value, Cache))
        return tracker.watcher.peak + np.array([4 * _LOGITS_COPIES * output.logits.shape[-1], 0])


def _power_of_two(most: float) -> int:
    """Round down, to at least 1, so that small changes in free memory do not change how a batch rounds."""
    return 2 ** int(math.log2(max(1, most)))
