"""Decoders for the models that `TreeDecoder` cannot run. Each takes one batch from its first token to its last."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import upload
from framework.generation.model_call import call_model
from framework.generation.routes import RouteRecorder
from framework.models.forward.packed import PackedModel
from framework.models.forward.tree_support import rope_switch
from framework.models.lora import base_model_of
from framework.models.vision.inputs import ImageInputs, ImageTable, Shown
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
        routes: Records the experts behind the latest logits. Replace it before `start` to have it record any.
    """

    pads = False

    def __init__(self, packed: PackedModel, prompts: Sequence[Shown], parents: np.ndarray) -> None:
        self.packed = packed
        self.model = base_model_of(packed.model)
        self.device = packed.runtime.device
        self.prompts = prompts
        self.parents = parents
        self.routes = RouteRecorder()
        self._table = ImageTable(image for prompt in prompts for image in prompt.images)
        self._features = packed.image_features(self._table.images)

    def start(self) -> Tensor:
        """Read the prompts, and return the logits of each sample's first token, as (samples, vocabulary)."""
        self._parents = self.parents
        self._ids = self._upload(np.stack([prompt.ids for prompt in self.prompts])[self.parents])
        return self._read_all()

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        """Drop all but the samples at `kept`, unless that is None. Give each its token, and return the next logits."""
        self._parents = self._parents if kept is None else self._parents[kept]
        self._ids = torch.cat([self._ids if kept is None else self._ids[self._upload(kept)], tokens[:, None]], 1)
        return self._read_all()

    def _read_all(self) -> Tensor:
        images = self._image_inputs(self._parents, self._ids)
        of_images = {} if images is None else images.arguments(self._features)
        return call_model(self.model, self.routes, input_ids=self._ids, **of_images, use_cache=False).logits[:, -1]

    def _image_inputs(self, parents: np.ndarray, ids: Tensor) -> ImageInputs | None:
        """Return the inputs for `ids`, whose rows hold these prompts, padded on the left, and any drawn tokens."""
        if not self._table.images:
            return None
        width = max(len(prompt.ids) for prompt in self.prompts)
        prompts = [self.prompts[parent] for parent in parents]
        rows = zip(prompts, ids.cpu().numpy().astype(np.int32), strict=True)
        shown = [Shown(row[width - len(prompt.ids) :], prompt.images) for prompt, row in rows]
        paths = [(number + 1) * ids.shape[1] + np.arange(-len(one.ids), 0) for number, one in enumerate(shown)]
        return self.packed.image_inputs(self._table, shown, paths, tuple(ids.shape))

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array.astype(np.int64), self.device)


class CacheDecoder(Decoder):
    """Uses the model's own cache, which also holds recurrent states. A prompt is read once, and its cache copied."""

    def start(self) -> Tensor:
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next(name for name in CACHE_ARGUMENTS if name in arguments)
        self._takes_positions = "position_ids" in arguments
        padded = left_padded([prompt.ids for prompt in self.prompts])
        self._parents = np.arange(len(self.prompts))
        self._shifts: Tensor | None = None
        self._mask = self._upload(padded["attention_mask"])
        self._ids = self._upload(padded["input_ids"])
        self._rope_switch = rope_switch(self.model.config.get_text_config())
        logits = self._run(self._ids, None)
        rows = self._select(self.parents)
        self.routes.select(rows)
        return logits[rows]

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        if kept is not None:
            self._select(kept)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        if self._ids.shape[1] - 1 == self._rope_switch:  # From here on, LongRoPE rotates the cached keys otherwise too.
            return self._run(self._ids, None)
        return self._run(tokens[:, None], self._cache)

    def _select(self, indices: np.ndarray) -> Tensor:
        rows = self._upload(indices)
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]
        self._ids = self._ids[rows]
        self._parents = self._parents[indices]
        self._shifts = None if self._shifts is None else self._shifts[rows]
        return rows

    def _run(self, ids: Tensor, cache: object) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": self._mask, self._cache_name: cache}
        if self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if cache is None and (images := self._image_inputs(self._parents, ids)):
            inputs |= images.arguments(self._features)
            self._shifts = self._upload(images.shifts[:, None]) if images.shifts.any() else None
        elif self._shifts is not None:
            inputs["position_ids"] += self._shifts
        output = call_model(self.model, self.routes, **inputs, use_cache=True)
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
