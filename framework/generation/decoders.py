"""Finds the fastest decoder that gives a model's plain logits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from framework.core import warn
from framework.core.runtime.device import upload
from framework.core.runtime.true_fp32 import true_fp32
from framework.generation.batch_decoders import CacheDecoder, Decoder, PaddedCacheDecoder
from framework.generation.tree_decoder import TreeDecoder
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.models.forward.probe import is_close, probe_sequences
from framework.models.layers import decoder_layers
from framework.models.patches.recurrent import plain_recurrent_kernels
from framework.ops import Tokens


@dataclass(frozen=True)
class DecoderChoice:
    """The decoder that has passed its test on a model.

    Attributes:
        values_per_layer: For a `TreeDecoder`, the most numbers that one layer caches for a token.
    """

    decoder: type[Decoder] | type[TreeDecoder]
    values_per_layer: int = 0


# A model's plan outlasts the small copy on which the test may run.
_chosen: WeakKeyDictionary[PackingPlan, DecoderChoice] = WeakKeyDictionary()


def choose_decoder(packed: PackedModel) -> DecoderChoice:
    """Return the model's decoder, which is tested once. The first call must come while it is in fp32 and unsharded."""
    if packed.plan not in _chosen:
        _chosen[packed.plan] = _fastest_exact(packed)
    return _chosen[packed.plan]


def require_decoder(packed: PackedModel) -> None:
    """Choose the decoder of a model that will sample much, and warn if it is the slow one."""
    if choose_decoder(packed).decoder is Decoder:
        warn("this model's cache failed the check of sampling, so every token reads its whole sequence again: slow.")


@torch.no_grad()
@true_fp32()
@plain_recurrent_kernels()
def _fastest_exact(packed: PackedModel) -> DecoderChoice:
    # A model whose cache is of a kind of its own fails in any number of ways.
    if packed.packing == "tree" and packed.recurrence is None:
        with suppress(Exception):
            decoder = TreeDecoder(packed, 2**10)
            if _is_exact_on_pages(decoder, packed):
                sizes = [sum(part[0, :, 0].numel() for part in layer) for layer in decoder.pool.layers]
                calls_per_layer = -(-len(sizes) // max(1, len(decoder_layers(packed.model))))
                return DecoderChoice(TreeDecoder, max(sizes) * calls_per_layer)
    for candidate in [CacheDecoder] if packed.packing == "single" else [PaddedCacheDecoder, CacheDecoder]:
        with suppress(Exception):
            if _is_exact(candidate, packed):
                return DecoderChoice(candidate)
    return DecoderChoice(Decoder)


def _is_exact_on_pages(decoder: TreeDecoder, packed: PackedModel) -> bool:
    """Let a sample leave and come back with a further turn, in a pass that also decodes and reads a new prompt."""
    long, other, new, short = probe_sequences(packed.model)
    tokens = upload(new, packed.runtime.device, torch.int64)
    branches = [decoder.join(prompt, limit=3) for prompt in (long, short, short)]
    decoder.step(None)
    decoder.step(tokens[:3])
    decoder.leave(branches[1], "dialogue", np.append(short, new[1]))
    next_turn = np.concatenate([short, new[1:4]])
    decoder.join(next_turn, "dialogue", limit=1)
    decoder.join(other, limit=1)
    logits = decoder.step(tokens[3::2])
    return _equals_plain(logits, [np.append(long, new[::3]), np.append(short, new[2::3]), next_turn, other], packed)


def _is_exact(candidate: type[Decoder], packed: PackedModel) -> bool:
    """Branch from two prompts, and drop a sample on the way."""
    long, other, new, short = probe_sequences(packed.model)
    prompts = [long, short if candidate.pads else other]
    parents = np.array([0, 1, 1])
    kept = np.array([0, 2])
    tokens = upload(new.reshape(2, 3), packed.runtime.device, torch.int64)
    decoder = candidate(packed, prompts, parents)
    decoder.start()
    decoder.advance(tokens[0], None)
    logits = decoder.advance(tokens[1, kept], kept)
    return _equals_plain(logits, [np.append(prompts[parents[sample]], new[sample::3]) for sample in kept], packed)


def _equals_plain(logits: Tensor, sequences: Sequence[Tokens], packed: PackedModel) -> bool:
    expected = [Decoder(packed, [sequence], np.zeros(1, int)).start() for sequence in sequences]
    return is_close(logits, torch.cat(expected))
