"""`TreeDecoder`, whose samples join and leave at any token, and share their prompts' keys and values."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import upload
from framework.data.images.picture import PlacedImage
from framework.generation.branches import Branch, LayoutShape, Stem, decoding_layout, extension_layout, places_in
from framework.generation.model_call import call_model
from framework.generation.pages import Page, PagePool, pages_for
from framework.generation.routes import RouteRecorder
from framework.models.forward.packed import PackedModel
from framework.models.lora import base_model_of
from framework.models.patches.attention import attending_to
from framework.models.vision.inputs import POSITIONS, ImageTable, Shown
from framework.ops import AttentionOptions, Tokens, TokenTree, content_bytes, tree_attention
from framework.ops.attention_paged import PAGE_SIZE, DecodingAttention, PageLayout, extension_attention
from framework.ops.attention_spans import Attend, with_spans
from framework.ops.tree import common_prefix

# Every stem's pages get as many seats as the widest one has, so more samples than this get a copy of their stem.
_MOST_BRANCHES = 16


@dataclass(frozen=True)
class Arrival:
    """A sample that joins the batch with its prompt. The pass reads the prompt from `branch.length` on."""

    branch: Branch
    prompt: Tokens


class TreeDecoder:
    """Decodes on a paged cache. One pass reads a token of each running sample, and the prompts of any that join.

    A prompt is given by its content keys. Only a new stem reads images, so all that follows a stem is text.

    Args:
        packed: The language model, which must take a token tree.
        most_tokens: The size of the cache, within which it keeps dialogues between their turns.
        routes: What keeps the experts behind the logits of each `step`. By default none are kept.

    Attributes:
        running: The samples whose next token the coming pass reads, in the order of their logits.
    """

    pads = True

    def __init__(self, packed: PackedModel, most_tokens: int, routes: RouteRecorder | None = None) -> None:
        self.packed = packed
        self.routes = routes or RouteRecorder()
        self.model = base_model_of(packed.model)
        self.device = packed.runtime.device
        self.pool = PagePool(self.device, pages_for(most_tokens))
        self.running: list[Branch] = []
        self._arrivals: list[Arrival] = []
        self._stems: dict[bytes, Stem] = {}
        self._unread_stems: list[Stem] = []
        self._resting: dict[Hashable, tuple[Branch, Tokens]] = {}
        self._layout: PageLayout | None = None
        self._no_tree = TokenTree([np.zeros(1, np.int32)], self.device)

    @property
    def has_arrivals(self) -> bool:
        """Whether the coming pass reads a prompt, and so does more than decode."""
        return bool(self._arrivals)

    def has_dialogue(self, dialogue: Hashable) -> bool:
        """Return whether an earlier turn of this dialogue is kept."""
        return dialogue in self._resting

    def known_tokens(self, prompt: Tokens, dialogue: Hashable | None) -> int:
        """Return how many tokens of `prompt` need not be read again if it joins."""
        if dialogue in self._resting and (known := _reusable(self._resting[dialogue][1], prompt)):
            return known
        stem = self._stems.get(content_bytes(prompt))
        if stem is None or stem.branches == _MOST_BRANCHES or stem in self._unread_stems:
            return 0
        return _reusable(prompt, prompt)

    def join(
        self, prompt: Tokens, dialogue: Hashable | None = None, *, limit: int, images: tuple[PlacedImage, ...] = ()
    ) -> Branch:
        """Add a sample of up to `limit` tokens to the coming pass. It takes over what is kept of its `dialogue`."""
        known = self.known_tokens(prompt, dialogue)
        branch = None
        if dialogue in self._resting:
            branch, earlier = self._resting.pop(dialogue)
            if not _reusable(earlier, prompt):
                self._release(branch)
                branch = None
        if branch is None:
            stem = self._stem_for(prompt, images)
            stem.branches += 1
            branch = Branch(stem, known or len(prompt), known or len(prompt))
        else:
            branch.shared = min(branch.shared, known)
            branch.length = known
        branch.last = len(prompt) + limit - 1
        self._arrivals.append(Arrival(branch, prompt))
        return branch

    def leave(self, branch: Branch, dialogue: Hashable | None = None, tokens: Tokens | None = None) -> None:
        """Take a sample out of the batch. With a `dialogue`, the `tokens` that it has read stay cached."""
        self.running.remove(branch)
        self._layout = None
        if dialogue is None or tokens is None:
            self._release(branch)
            return
        if dialogue in self._resting:
            self._release(self._resting.pop(dialogue)[0])
        self._resting[dialogue] = branch, tokens

    def step(self, tokens: Tensor | None, ahead: int = 1) -> Tensor:
        """Make a pass, and return the next logits of the running samples and then of those that have joined.

        Args:
            tokens: The latest token of each running sample, or None if there is no such sample.
            ahead: For how many passes from this one on room is made at once.
        """
        self._make_room(ahead)
        parts: list[_Part] = []
        if tokens is not None:
            assert self._layout is not None
            positions = upload(np.array([branch.length for branch in self.running]), self.device)
            shifts = [branch.stem.shift for branch in self.running]
            parts.append(
                _Decoding(tokens, positions, self._layout, upload(shifts, self.device) if any(shifts) else None)
            )
        extended = [one for one in self._arrivals if one.branch.length < len(one.prompt)]
        begun = [one for one in self._arrivals if one.branch.length == len(one.prompt)]
        if extended:
            parts.append(_Extension(extended, self.device))
        if begun:
            parts.append(_Prompts(self._unread_stems, [one.branch.stem for one in begun], self.packed))
        logits = self._run(parts)
        self.routes.keep(self.routes.latest)
        for branch in self.running:
            branch.advance(1)
        for one in extended:
            one.branch.length = len(one.prompt)
        if self._arrivals:
            self.running += [one.branch for one in (*extended, *begun)]
            self._arrivals = []
            self._unread_stems = []
            self._layout = None
        return logits

    def prepare_passes(self, count: int) -> LayoutShape:
        """Make room for `count` calls of `decode`, and return the shape that they need. Its last page is a spare."""
        for branch in self.running:
            branch.make_room(branch.length + count)
        spare = [Page()]
        shared_pages, own_pages = self._arrange(self.running, spare)
        self.pool.release(spare)
        self._layout = None
        return LayoutShape.of(self.running, shared_pages, own_pages + 1)

    def decode(self, tokens: Tensor, positions: Tensor, layout: PageLayout, shifts: Tensor | None = None) -> Tensor:
        """Return the logits of a pass that only decodes. It changes nothing on the host, so it can be replayed."""
        return self._run([_Decoding(tokens, positions, layout, shifts)])

    def _stem_for(self, prompt: Tokens, images: tuple[PlacedImage, ...]) -> Stem:
        content = content_bytes(prompt)
        stem = self._stems.get(content)
        # A stem that has been read gives no logits, so its last token is read again, which needs a token before it.
        is_of_use = stem in self._unread_stems or _reusable(prompt, prompt)
        if stem is None or stem.branches == _MOST_BRANCHES or not is_of_use:
            stem = Stem(prompt, [Page() for _ in range(pages_for(len(prompt)))], images=images)
            self._stems[content] = stem
            self._unread_stems.append(stem)
        return stem

    def _release(self, branch: Branch) -> None:
        self.pool.release(branch.pages)
        stem = branch.stem
        stem.branches -= 1
        if not stem.branches:
            self.pool.release(stem.pages)
            if self._stems.get(content_bytes(stem.tokens)) is stem:
                del self._stems[content_bytes(stem.tokens)]

    def _make_room(self, ahead: int) -> None:
        """Give every sample the pages that the pass writes to, and lay out anew if anything has changed."""
        has_grown = [branch.make_room(branch.length + ahead) for branch in self.running]
        for one in self._arrivals:
            one.branch.make_room(len(one.prompt))
        if self._layout is not None and not self._arrivals and not any(has_grown):
            return
        sizes = self._arrange([*self.running, *(one.branch for one in self._arrivals)])
        if self.running:
            self._layout = decoding_layout(self.running, LayoutShape.of(self.running, *sizes), self.device)

    def _arrange(self, active: Sequence[Branch], spare: Sequence[Page] = ()) -> tuple[int, int]:
        """Begin the pool with the pages of these samples' stems and then their own, and return the number of each."""
        self._forget_oldest_dialogues(active)
        shared = [page for stem in dict.fromkeys(branch.stem for branch in active) for page in stem.pages]
        own = [page for branch in active for page in branch.pages]
        self.pool.arrange([shared, own, spare])
        return len(shared), len(own)

    def _forget_oldest_dialogues(self, active: Sequence[Branch]) -> None:
        if not self._resting:
            return
        held = [*active, *(branch for branch, _ in self._resting.values())]
        pages = sum(len(one.pages) for one in held) + sum(len(stem.pages) for stem in {one.stem for one in held})
        while self._resting and pages > self.pool.most_pages:
            branch, _ = self._resting.pop(next(iter(self._resting)))
            self._release(branch)
            pages -= len(branch.pages) + (0 if branch.stem.branches else len(branch.stem.pages))

    def _run(self, parts: Sequence["_Part"]) -> Tensor:
        starts = list(itertools.accumulate((len(part.ids) for part in parts[:-1]), initial=0))
        numbers = itertools.count()  # The layers attend in the same order in every pass.

        def attend(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
            keys, values = self.pool.layer(next(numbers), key, value)
            if len(parts) == 1:
                return parts[0].attend(query, key, value, keys, values, options)
            outputs = []
            for part, start in zip(parts, starts, strict=True):
                own = slice(start, start + len(part.ids))
                outputs.append(part.attend(query[own], key[own], value[own], keys, values, options).to(keys.dtype))
            return torch.cat(outputs)

        ids = torch.cat([part.ids for part in parts])[None]
        axes = max(part.positions.shape[:-1] for part in parts)
        positions = torch.cat([part.positions.expand(*axes, -1) for part in parts], -1).unsqueeze(-2)
        wanted = torch.cat([part.ends + start for part, start in zip(parts, starts, strict=True)])
        inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
        last = parts[-1]
        of_images = last.of_images if isinstance(last, _Prompts) else {}
        with attending_to(self._no_tree, attend):
            logits = call_model(self.model, self.routes, wanted, **inputs, **of_images, use_cache=False).logits[0]
        if not isinstance(last, _Prompts):
            return logits
        others = len(logits) - len(last.ends)
        rows = upload(np.concatenate([np.arange(others), others + last.parents]), self.device)
        self.routes.select(rows)
        return logits[rows]


def _reusable(earlier: Tokens, prompt: Tokens) -> int:
    """Return how many tokens of `prompt`, short of its last, `earlier` has too, or 0 if any image comes later."""
    known = common_prefix(earlier, prompt[:-1])
    return 0 if (prompt[known:] < 0).any() or (earlier[known:] < 0).any() else known


class _Part(Protocol):
    """Consecutive tokens of a pass, which attend in one way.

    Attributes:
        ids: The tokens.
        positions: Their positions in their sequences, of shape (tokens,) or (axes, tokens).
        ends: Which of them need logits.
    """

    ids: Tensor
    positions: Tensor
    ends: Tensor

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Store the tokens' `key` and `value` in a layer's pages, and return the attention of their `query`."""


class _Decoding:
    """The latest token of each running sample."""

    def __init__(self, tokens: Tensor, positions: Tensor, layout: PageLayout, shifts: Tensor | None) -> None:
        self.ids = tokens
        self.positions = positions if shifts is None else positions + shifts
        self.ends = torch.arange(len(tokens), device=tokens.device)
        self.attend = DecodingAttention(layout, positions)


class _Extension:
    """What some prompts add to sequences that the cache holds, such as the results of tools."""

    def __init__(self, arrivals: Sequence[Arrival], device: torch.device) -> None:
        spans = [np.arange(one.branch.length, len(one.prompt)) for one in arrivals]
        places = [one.branch.places(len(one.prompt)) for one in arrivals]
        ids = np.concatenate([one.prompt[span] for one, span in zip(arrivals, spans, strict=True)])
        self.ids = upload(ids, device, torch.int64)
        positions = [span + one.branch.stem.shift for one, span in zip(arrivals, spans, strict=True)]
        self.positions = upload(np.concatenate(positions), device)
        self.ends = upload(np.cumsum([len(span) for span in spans]) - 1, device)
        self._writer = _Writer(np.concatenate([one[span] for one, span in zip(places, spans, strict=True)]), device)
        self._layout = extension_layout(places, [len(span) for span in spans], device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        self._writer(keys, key)
        self._writer(values, value)
        return extension_attention(query, keys, values, self._layout, options)


class _Prompts:
    """New stems, which are read as one token tree.

    Attributes:
        parents: For each sample that begins on one of them, the index of its stem.
        of_images: The model's arguments for their images.
    """

    def __init__(self, stems: Sequence[Stem], of_samples: Sequence[Stem], packed: PackedModel) -> None:
        device = packed.runtime.device
        shown = [Shown(_ids_of(stem), stem.images) for stem in stems]
        table = ImageTable(image for stem in stems for image in stem.images)
        keys = [table.keys(one.ids, one.images) for one in shown]
        self._tree = TokenTree([one.ids for one in shown], device, content_keys=keys)
        self.ids = upload(self._tree.tokens, device, torch.int64)
        self.positions = upload(self._tree.positions, device)
        self.ends = upload(np.array([path[-1] for path in self._tree.paths]), device)
        numbers = {stem: number for number, stem in enumerate(stems)}
        self.parents = np.array([numbers[stem] for stem in of_samples])
        self._sources = upload(np.concatenate(self._tree.paths), device)
        self._writer = _Writer(np.concatenate([places_in(stem.pages, len(stem.tokens)) for stem in stems]), device)
        self._attend: Attend = tree_attention
        self.of_images: dict[str, Any] = {}
        features = packed.image_features(table.images)
        if images := packed.image_inputs(table, shown, self._tree.paths, self._tree):
            self._attend = with_spans(tree_attention, images.spans, packed.plan.span_layers)
            self.of_images = images.arguments(features)
            self.positions = self.of_images.pop(POSITIONS, self.positions[None]).squeeze(-2)
            for stem, shift in zip(stems, images.shifts.tolist(), strict=True):
                stem.shift = shift

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        self._writer(keys, key[self._sources])
        self._writer(values, value[self._sources])
        return self._attend(query, key, value, self._tree, options)


def _ids_of(stem: Stem) -> Tokens:
    return np.where(stem.tokens < 0, stem.images[0].form.token, stem.tokens) if stem.images else stem.tokens


class _Writer:
    """Stores (tokens, heads, size) at some places of a layer's pages."""

    def __init__(self, places: np.ndarray, device: torch.device) -> None:
        self.pages = upload(places // PAGE_SIZE, device)
        self.slots = upload(places % PAGE_SIZE, device)

    def __call__(self, stored: Tensor, new: Tensor) -> None:
        stored[self.pages, :, self.slots] = new.to(stored.dtype)
