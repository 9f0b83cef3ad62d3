"""Finds the fastest decoder that gives a model's plain logits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from framework.core import warn
from framework.core.runtime.device import upload
from framework.core.runtime.true_fp32 import true_fp32
from framework.data.images.picture import content_keys
from framework.generation.batch_decoders import CacheDecoder, Decoder, PaddedCacheDecoder
from framework.generation.branches import Branch
from framework.generation.tree_decoder import TreeDecoder
from framework.models.forward.closeness import is_close
from framework.models.forward.image_check import probe_sequence, shortened
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.models.forward.probe import probe_sequences
from framework.models.forward.tree_support import groups_keys_by_column
from framework.models.layers import decoder_layers
from framework.models.patches.recurrent import plain_recurrent_kernels
from framework.models.vision.inputs import Shown
from framework.ops import Tokens


@dataclass(frozen=True)
class DecoderChoice:
    """The decoder that has passed its test on a model.

    Attributes:
        values_per_layer: For a `TreeDecoder`, the most numbers that one layer caches for a token.
    """

    decoder: type[Decoder] | type[TreeDecoder]
    values_per_layer: int = 0


_TEST_TOKENS = 2**10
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
    long, other, _, short = map(Shown, probe_sequences(packed.model))
    prompts = long, other, short
    # A model whose cache is of a kind of its own fails in any number of ways.
    if packed.packing == "tree" and packed.recurrence is None and packed.plan.unfolds is None:
        with suppress(Exception):
            decoder = TreeDecoder(packed, _TEST_TOKENS)
            on_new_pages = partial(_is_exact_on_pages, TreeDecoder(packed, _TEST_TOKENS))
            if _is_exact_on_pages(decoder, prompts) and _passes_with_images(packed, on_new_pages):
                sizes = [sum(part[0, :, 0].numel() for part in layer) for layer in decoder.pool.layers]
                calls_per_layer = -(-len(sizes) // max(1, len(decoder_layers(packed.model))))
                return DecoderChoice(TreeDecoder, max(sizes) * calls_per_layer)
    may_pad = packed.packing != "single" and not groups_keys_by_column(packed.model.config.get_text_config())
    for candidate in [PaddedCacheDecoder, CacheDecoder] if may_pad else [CacheDecoder]:
        with suppress(Exception):
            test = partial(_is_exact, candidate, packed)
            if test(prompts) and _passes_with_images(packed, test):
                return DecoderChoice(candidate)
    return DecoderChoice(Decoder)


def _passes_with_images(packed: PackedModel, test: Callable[[Sequence[Shown]], bool]) -> bool:
    """Return whether a decoder passes its `test` on prompts with images too, if the model sees any."""
    if packed.vision is None or packed.vision.problem:
        return True
    first, second = packed.vision.processor.probe_images
    texts = ("A {} or a 1", [first]), ("A {} or a 2", [first]), ("A {} it", [second])
    with shortened(packed):
        return test([Shown.of(probe_sequence(packed.vision, *text)) for text in texts])


def _is_exact_on_pages(decoder: TreeDecoder, prompts: Sequence[Shown]) -> bool:
    """Let a sample leave and come back with a further turn, in a pass that also decodes and reads a new prompt."""
    long, other, short = prompts
    new = probe_sequences(decoder.model)[2]
    tokens = upload(new, decoder.device, torch.int64)

    def join(prompt: Shown, limit: int, dialogue: str | None = None) -> Branch:
        return decoder.join(content_keys(prompt.ids, prompt.images), dialogue, limit=limit, images=prompt.images)

    branches = [join(prompt, 3) for prompt in (long, short, short)]
    decoder.step(None)
    decoder.step(tokens[:3])
    decoder.leave(branches[1], "dialogue", np.append(content_keys(short.ids, short.images), new[1]))
    next_turn = _extended(short, new[1:4])
    join(next_turn, 1, "dialogue")
    join(other, 1)
    logits = decoder.step(tokens[3::2])
    sequences = [_extended(long, new[::3]), _extended(short, new[2::3]), next_turn, other]
    return _equals_plain(logits, sequences, decoder.packed)


def _is_exact(candidate: type[Decoder], packed: PackedModel, given: Sequence[Shown]) -> bool:
    """Branch from two prompts, and drop a sample on the way."""
    long, other, short = given
    prompts = [long, short if candidate.pads else other]
    new = probe_sequences(packed.model)[2]
    parents = np.array([0, 1, 1])
    kept = np.array([0, 2])
    tokens = upload(new.reshape(2, 3), packed.runtime.device, torch.int64)
    decoder = candidate(packed, prompts, parents)
    decoder.start()
    decoder.advance(tokens[0], None)
    logits = decoder.advance(tokens[1, kept], kept)
    return _equals_plain(logits, [_extended(prompts[parents[sample]], new[sample::3]) for sample in kept], packed)


def _extended(prompt: Shown, tokens: Tokens) -> Shown:
    return Shown(np.append(prompt.ids, tokens), prompt.images)


def _equals_plain(logits: Tensor, sequences: Sequence[Shown], packed: PackedModel) -> bool:
    expected = [Decoder(packed, [sequence], np.zeros(1, int)).start() for sequence in sequences]
    return is_close(logits, torch.cat(expected))
