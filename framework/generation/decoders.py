"""The ways to run a model one token at a time for many samples, each of which continues one of a few prompts."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from framework.core import warn
from framework.core.runtime.device import compute_dtype, upload
from framework.core.runtime.true_fp32 import true_fp32
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.models.forward.probe import is_close, probe_sequences
from framework.models.lora import base_model_of
from framework.models.patches.attention import Attend, attending_to
from framework.models.patches.recurrent import plain_recurrent_kernels
from framework.ops import AttentionOptions, Tokens, TokenTree, tree_attention
from framework.ops.attention_decoding import Branches, LayerCache, decoding_attention
from framework.ops.thin_products import ThinProducts

CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params"
# The decoder that passed its test on each model. A model's plan outlasts the small copy on which that test may run.
_chosen: WeakKeyDictionary[PackingPlan, type["Decoder"]] = WeakKeyDictionary()


class Decoder:
    """Runs one batch. This base class has no cache: it reads every sequence again for each token, as any model can.

    Args:
        packed: The language model.
        prompts: The distinct prompts.
        parents: For each sample, the index of its prompt. They are sorted, and every prompt has a sample.
        limit: The most tokens that a sample will get.

    Attributes:
        pads: Whether the prompts of a batch may differ in length.
        shares_prompts: Whether a prompt's keys and values are stored once for all its samples.
    """

    pads = False
    shares_prompts = False

    def __init__(self, packed: PackedModel, prompts: Sequence[Tokens], parents: np.ndarray, limit: int) -> None:
        self.model = base_model_of(packed.model)
        self.device = packed.runtime.device
        self.prompts = prompts
        self.parents = parents
        self.limit = limit
        self.lengths = np.array([len(prompt) for prompt in prompts])

    def start(self) -> Tensor:
        """Read the prompts, and return the logits of each sample's first token, as (samples, vocabulary)."""
        self._ids = self._upload(np.stack(self.prompts)[self.parents])
        return self._call(input_ids=self._ids, use_cache=False).logits[:, -1]

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        """Drop all but the samples at `kept`, unless that is None. Give each its token, and return the next logits."""
        self._ids = torch.cat([self._ids if kept is None else self._ids[self._upload(kept)], tokens[:, None]], 1)
        return self._call(input_ids=self._ids, use_cache=False).logits[:, -1]

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array.astype(np.int64), self.device)

    def _call(self, wanted: slice | Tensor = slice(-1, None), **inputs: Any) -> Any:
        """Call the model, which computes logits only for the `wanted` columns, by default the last."""

        def narrow(layer: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return arguments[0][:, wanted], *arguments[1:]

        is_plain_cpu = self.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        products = ThinProducts() if is_plain_cpu else nullcontext()
        with self.model.get_output_embeddings().register_forward_pre_hook(narrow), products:
            return self.model(**inputs)


class CacheDecoder(Decoder):
    """Uses the model's own cache, which also holds recurrent states. A prompt is read once, and its cache copied."""

    def start(self) -> Tensor:
        arguments = inspect.signature(self.model.forward).parameters
        self._cache_name = next(name for name in CACHE_ARGUMENTS if name in arguments)
        self._takes_positions = "position_ids" in arguments
        padded = left_padded(self.prompts)
        self._mask = self._upload(padded["attention_mask"])
        logits = self._run(self._upload(padded["input_ids"]), None)
        parents = self._upload(self.parents)
        self._select(parents)
        return logits[parents]

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        if kept is not None:
            self._select(self._upload(kept))
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None], self._cache)

    def _select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def _run(self, ids: Tensor, cache: object) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": self._mask, self._cache_name: cache}
        if self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._call(**inputs, use_cache=True)
        self._cache: Any = next(value for value in output.values() if hasattr(value, "reorder_cache"))
        return output.logits[:, -1]


class PaddedCacheDecoder(CacheDecoder):
    """A `CacheDecoder` for a model to which left padding makes no difference."""

    pads = True


class TreeDecoder(Decoder):
    """Reads the prompts as one token tree, and keeps their keys and values once for all their samples.

    transformers' caches hold a copy for each sample, and copy all of that again for every token.
    """

    pads = shares_prompts = True

    def start(self) -> Tensor:
        tree = TokenTree(self.prompts, self.device)
        self._tree = tree
        self._caches: list[LayerCache] = []
        self._index = 0
        self._width = int(self.lengths.max())
        self._branches = Branches(self.parents, self.lengths, self._width, self.device)
        columns = self._upload(np.stack([np.pad(path, (0, self._width - len(path))) for path in tree.paths]))

        def attend(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
            stored = [part.to(compute_dtype(query))[columns].transpose(1, 2).contiguous() for part in (key, value)]
            room = [part.new_empty(len(self.parents), part.shape[1], self.limit, part.shape[3]) for part in stored]
            self._caches.append(LayerCache(stored, room))
            return tree_attention(query, key, value, tree, options)

        ends = self._upload(np.array([path[-1] for path in tree.paths]))
        return self._run(self._upload(tree.tokens), tree.positions, attend, ends)[self._upload(self.parents)]

    def advance(self, tokens: Tensor, kept: np.ndarray | None) -> Tensor:
        if kept is not None:
            self._keep(kept)
        caches = iter(self._caches)  # The layers attend in the same order in every pass.

        def attend(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
            return decoding_attention(query, key, value, next(caches), self._branches, self._index, options)

        logits = self._run(tokens, self.lengths[self.parents] + self._index, attend, slice(None))
        self._index += 1
        return logits

    def _keep(self, kept: np.ndarray) -> None:
        prompts, self.parents = np.unique(self.parents[kept], return_inverse=True)
        rows = self._upload(kept)
        prompt_rows = self._upload(prompts)
        for cache in self._caches:
            for part in cache.of_samples:
                part[: len(kept), :, : self._index] = part[:, :, : self._index][rows]
            cache.of_samples = [part[: len(kept)] for part in cache.of_samples]
            if len(prompts) < len(self.lengths):
                cache.of_prompts = [part[prompt_rows] for part in cache.of_prompts]
        self.lengths = self.lengths[prompts]
        self._branches = Branches(self.parents, self.lengths, self._width, self.device)

    def _run(self, ids: Tensor, positions: np.ndarray, attend: Attend, wanted: slice | Tensor) -> Tensor:
        inputs = {"input_ids": ids, "position_ids": self._upload(positions), "attention_mask": torch.ones_like(ids)}
        with attending_to(self._tree, attend):
            return self._call(wanted, **{name: row[None] for name, row in inputs.items()}, use_cache=False).logits[0]


def decoder_class(packed: PackedModel) -> type[Decoder]:
    """Return the fastest decoder that gives the plain forward pass's logits.

    It is tested once for each model. The first call must come while the model is in fp32 and not sharded.
    """
    if packed.plan not in _chosen:
        can_try = {
            TreeDecoder: packed.packing == "tree" and packed.recurrence is None,
            PaddedCacheDecoder: packed.packing != "single",
            CacheDecoder: True,
        }
        _chosen[packed.plan] = next((one for one in can_try if can_try[one] and _is_exact(one, packed)), Decoder)
    return _chosen[packed.plan]


@torch.no_grad()
@true_fp32()
@plain_recurrent_kernels()
def _is_exact(candidate: type[Decoder], packed: PackedModel) -> bool:
    """Branch from two prompts, drop a sample on the way, and compare the logits with those of whole sequences."""
    long, other, new, short = probe_sequences(packed.model)
    prompts = [long, short if candidate.pads else other]
    parents = np.array([0, 1, 1])
    kept = np.array([0, 2])
    tokens = upload(new.reshape(2, 3).astype(np.int64), packed.runtime.device)
    with suppress(Exception):  # A model whose cache is of a kind of its own fails in any number of ways.
        decoder = candidate(packed, prompts, parents, 2)
        decoder.start()
        decoder.advance(tokens[0], None)
        logits = decoder.advance(tokens[1, kept], kept)
        sequences = [np.append(prompts[parents[sample]], new[sample::3]) for sample in kept]
        expected = [Decoder(packed, [sequence], np.zeros(1, int), 1).start() for sequence in sequences]
        return is_close(logits, torch.cat(expected))
    return False


def left_padded(prompts: Sequence[Tokens]) -> dict[str, np.ndarray]:
    """Return `input_ids` and `attention_mask`, in which all prompts end in the last column."""
    lengths = np.array([len(prompt) for prompt in prompts])
    is_real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
    # Each prompt is padded with its first token, which a repetition penalty counts anyway.
    ids = np.array([prompt[0] for prompt in prompts], np.int64)[:, None].repeat(is_real.shape[1], 1)
    ids[is_real] = np.concatenate(prompts)
    return {"input_ids": ids, "attention_mask": is_real.astype(np.int64)}


def require_decoder(packed: PackedModel) -> None:
    """Choose the decoder of a model that will sample much, and warn if it is the slow one."""
    if decoder_class(packed) is Decoder:
        warn("this model's cache failed the check of sampling, so every token reads its whole sequence again: slow.")
