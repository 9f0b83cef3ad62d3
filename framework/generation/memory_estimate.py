"""Estimates the memory of generation, and from that how many prompts may share a batch."""

import inspect
import math
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from framework.core import Model
from framework.core.private.torch_names import FakeTensorMode
from framework.generation.decoders import CACHE_ARGUMENTS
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
# Lengths are rounded up to this, so that few are measured.
_GRAIN = 32


class GenerationMemory:
    """The memory of transformers' `generate` for one model, measured on fake tensors when it may be short.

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
        # A power of two, so that small changes in free memory do not change how a batch rounds.
        return prompts if fitting >= prompts else 2 ** int(math.log2(fitting))

    def of_batch(self, width: int, new_tokens: int) -> tuple[int, int]:
        """Return the peak bytes for each row of a batch, and those that do not depend on the number of rows."""
        prompt, total = (math.ceil(tokens / _GRAIN) * _GRAIN for tokens in (width, width + new_tokens))
        return self._measured(prompt, total) or (self._typical(total), 0)

    def _typical(self, tokens: int) -> int:
        """Return a row's bytes in a Llama without grouped heads: its cache, a layer's work, its mask and its logits."""
        vocabulary, width = base_model_of(self.model).get_input_embeddings().weight.shape
        return 4 * (tokens * ((2 * len(decoder_layers(self.model)) + 16) * width + tokens) + 3 * vocabulary)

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
