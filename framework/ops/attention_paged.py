"""Attention to keys and values that lie in pages, for one new token of each sample or for a few.

A layer's keys and values each have the shape (pages, key heads, `PAGE_SIZE`, head size). A decoded token *visits* each
page that it sees, and the visits' results are merged by their softmax denominators. The pages that a step visits are
consecutive, so they are read where they lie, and a prompt's page is read once for all the samples that visit it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.private import torch_names
from framework.ops.attention_reference import AttentionOptions, explicit_attention

PAGE_SIZE = 32
# This is added to a hidden score. With minus infinity, a visit that sees nothing would give NaN.
_HIDDEN = -1e30


@dataclass(frozen=True)
class Visits:
    """Which samples visit some consecutive pages. Every page has the same number of seats, and some may be empty.

    Attributes:
        first: The index of the first page.
        positions: (pages,) The position of each page's first token in its sequence.
        samples: (pages, seats) The sample in each seat.
        ends: (pages, seats) The position from which that sample sees nothing of the page. An empty seat has 0.
    """

    first: int
    positions: Tensor
    samples: Tensor
    ends: Tensor


@dataclass(frozen=True)
class PageLayout:
    """Where the samples of a decoding step find their past. It holds until one of them needs a page that it lacks.

    Attributes:
        visits: The visits to the prompts' pages and to the samples' own, which are one if no prompt is shared.
        seats: (samples, most visits) Each sample's seats, counted through all `visits`, and then -1.
        own_pages: (samples, most pages) The pages that hold each sample's own tokens.
        own_starts: (samples,) The position of each sample's first own token.
    """

    visits: Sequence[Visits]
    seats: Tensor
    own_pages: Tensor
    own_starts: Tensor


class DecodingAttention:
    """The attention of one decoding step. All layers share its indices and masks.

    Args:
        layout: Where the samples' keys and values are.
        positions: (samples,) The position of each sample's new token.
    """

    def __init__(self, layout: PageLayout, positions: Tensor) -> None:
        self.layout = layout
        self.positions = positions
        own = positions - layout.own_starts
        self._pages = layout.own_pages.gather(1, own[:, None] // PAGE_SIZE)[:, 0]
        self._slots = own % PAGE_SIZE
        self._seats = layout.seats.clamp(min=0).flatten()
        self._unused_seats = torch.where(layout.seats < 0, _HIDDEN, 0.0)[..., None]
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Store each sample's new key and value, and attend from its new token to all of its tokens.

        Args:
            query: (samples, heads, head size) The new tokens' queries.
            key: (samples, key heads, head size) Their keys.
            value: (samples, key heads, value size) Their values.
            keys: The layer's pages of keys.
            values: Its pages of values.
            options: Its scale, window, soft cap and sinks.

        Returns:
            A tensor of shape (samples, heads, value size).
        """
        keys[self._pages, :, self._slots] = key.to(keys.dtype)
        values[self._pages, :, self._slots] = value.to(values.dtype)
        query = query.to(keys.dtype).unflatten(1, (key.shape[1], -1))
        masks = self._masks_for(options.window, query.shape[2])
        parts = [
            _visit(visits, query, keys, values, mask, options)
            for visits, mask in zip(self.layout.visits, masks, strict=True)
        ]
        outputs, log_sums = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        outputs = outputs.index_select(0, self._seats).view(len(query), -1, *outputs.shape[1:])
        log_sums = log_sums.index_select(0, self._seats).view(outputs.shape[:3]) + self._unused_seats
        if options.sinks is not None:
            log_sums = torch.cat([log_sums, options.sinks.float().expand(len(query), 1, -1)], 1)
        shares = log_sums.softmax(1)[:, : outputs.shape[1], :, None]
        return (outputs * shares).sum(1).to(values.dtype)

    def _masks_for(self, window: int | None, group: int) -> list[Tensor]:
        """Return what is added to the scores of each `Visits`, as (pages, 1, seats * group, `PAGE_SIZE`)."""
        if (window, group) not in self._masks:
            masks = []
            for visits in self.layout.visits:
                key_positions = visits.positions[:, None, None] + torch.arange(PAGE_SIZE, device=self.positions.device)
                distances = self.positions[visits.samples][..., None] - key_positions
                is_seen = (distances >= 0) & (key_positions < visits.ends[..., None])
                if window is not None:
                    is_seen &= distances < window
                mask = torch.where(is_seen, 0.0, _HIDDEN)
                masks.append(mask[:, :, None].expand(-1, -1, group, -1).flatten(1, 2)[:, None])
            self._masks[window, group] = masks
        return self._masks[window, group]


def _visit(
    visits: Visits, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Return each seat's attention to its page alone (seats, heads, value size), and the log of its denominator."""
    count, seats = visits.samples.shape
    keys = keys[visits.first : visits.first + count]
    values = values[visits.first : visits.first + count]
    key_heads, group, size = query.shape[1:]
    query = query.index_select(0, visits.samples.view(-1))
    if seats > 1:
        query = query.view(count, seats, key_heads, group, size).transpose(1, 2).reshape(count, key_heads, -1, size)
    if query.is_cpu and options.softcap is None and keys.shape == values.shape:
        output, log_sums = torch_names.cpu_flash_attention(query, keys, values, attn_mask=mask, scale=options.scale)
    else:
        scores = (query @ keys.mT).float() * options.scale
        if options.softcap is not None:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        scores = scores + mask
        log_sums = scores.logsumexp(-1)
        output = scores.softmax(-1).to(values.dtype) @ values
    if seats > 1:
        output = output.unflatten(2, (seats, group)).transpose(1, 2)
        log_sums = log_sums.unflatten(2, (seats, group)).transpose(1, 2)
    return output.reshape(count * seats, key_heads * group, -1), log_sums.reshape(count * seats, -1)


@dataclass(frozen=True)
class ExtensionLayout:
    """Where some sequences that each get several new tokens have their keys and values. Rows are padded on the right.

    Attributes:
        pages: (sequences, longest) The page of each token, old or new.
        slots: (sequences, longest) Its place in that page.
        queries: (sequences, most new) The index of each new token among all the new tokens.
        positions: (sequences, most new) Its position in its sequence.
        real: (new tokens,) Which entries of the flattened `queries` are no padding.
    """

    pages: Tensor
    slots: Tensor
    queries: Tensor
    positions: Tensor
    real: Tensor


def extension_attention(
    query: Tensor, keys: Tensor, values: Tensor, layout: ExtensionLayout, options: AttentionOptions
) -> Tensor:
    """Attend from new tokens (tokens, heads, head size) to their sequences, which the pages hold whole already."""
    distances = layout.positions[..., None] - torch.arange(layout.pages.shape[1], device=query.device)
    is_seen = distances >= 0
    if options.window is not None:
        is_seen &= distances < options.window
    inputs = (
        query.to(keys.dtype)[layout.queries],
        keys[layout.pages, :, layout.slots],
        values[layout.pages, :, layout.slots],
    )
    if options.reshapes_scores:
        output = explicit_attention(*inputs, torch.where(is_seen, 0.0, _HIDDEN)[:, None], options)
    else:
        query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
        output = F.scaled_dot_product_attention(
            query, key, value, is_seen[:, None], scale=options.scale, enable_gqa=True
        )
        output = output.transpose(1, 2)
    return output.flatten(0, 1)[layout.real]
