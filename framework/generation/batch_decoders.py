"""Decoders for the models that `TreeDecoder` cannot run. Each takes one batch from its first token to its last."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import upload
from framework.generation.model_call import call_model
from framework.models.forward.packed import PackedModel
from framework.models.forward.tree_support import rope_switch
from framework.models.lora import base_model_of
from framework.ops import Tokens

CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params"


class Decoder:
    """Runs one batch. This base class has no cache: it reads every sequence again for each token, as any model can.

    Args:
        packed: The language model.
        prompts: The distinct prompts.
        parents: For each sample, the index of its prompt. They are sorted, and every prompt has a sample.

    Attributes:
        pads: Whether the prompts of a batch may differ in length.
    """

    pads = False

    def __init__(self, packed: PackedModel, prompts: Sequence[Tokens], parents: np.ndarray) -> None:
        self.model = base_model_of(packed.model)
        self.device = packed.runtime.device
        self.prompts = prompts
        self.parents = parents

    def start(self) -> Tensor:
        """Read the prompts, and return the logits of each sample's first token, as (samples, vocabulary)."""
        self._ids = self._upload(np.stack(self.prompts)[self.parents])
        return call_model(self.model, input_ids=self._ids, use_cache=False).logits[:, -1]

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        """Drop all but the samples at `kept`, unless that is None. Give each its token, and return the next logits."""
        self._ids = torch.cat([self._ids if kept is None else self._ids[self._upload(kept)], tokens[:, None]], 1)
        return call_model(self.model, input_ids=self._ids, use_cache=False).logits[:, -1]

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array.astype(np.int64), self.device)


class CacheDecoder(Decoder):
    """Uses the model's own cache, which also holds recurrent states. A prompt is read once, and its cache copied."""

    def start(self) -> Tensor:
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next(name for name in CACHE_ARGUMENTS if name in arguments)
        self._takes_positions = "position_ids" in arguments
        padded = left_padded(self.prompts)
        self._mask = self._upload(padded["attention_mask"])
        self._ids = self._upload(padded["input_ids"])
        self._rope_switch = rope_switch(self.model.config.get_text_config())
        logits = self._run(self._ids, None)
        parents = self._upload(self.parents)
        self._select(parents)
        return logits[parents]

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        if kept is not None:
            self._select(self._upload(kept))
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        if self._ids.shape[1] - 1 == self._rope_switch:  # From here on, LongRoPE rotates the cached keys otherwise too.
            return self._run(self._ids, None)
        return self._run(tokens[:, None], self._cache)

    def _select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]
        self._ids = self._ids[rows]

    def _run(self, ids: Tensor, cache: object) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": self._mask, self._cache_name: cache}
        if self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = call_model(self.model, **inputs, use_cache=True)
        self._cache: Any = next(value for value in output.values() if hasattr(value, "reorder_cache"))
        return output.logits[:, -1]


class PaddedCacheDecoder(CacheDecoder):
    """A `CacheDecoder` for a model to which left padding makes no difference."""

    pads = True


def left_padded(prompts: Sequence[Tokens]) -> dict[str, np.ndarray]:
    """Return `input_ids` and `attention_mask`, in which all prompts end in the last column."""
    lengths = np.array([len(prompt) for prompt in prompts])
    is_real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
    # Each prompt is padded with its first token, which a repetition penalty counts anyway.
    ids = np.array([prompt[0] for prompt in prompts], np.int64)[:, None].repeat(is_real.shape[1], 1)
    ids[is_real] = np.concatenate(prompts)
    return {"input_ids": ids, "attention_mask": is_real.astype(np.int64)}
