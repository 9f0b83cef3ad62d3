"""The sequences in a paged cache, and the indices by which attention finds their tokens.

A `Stem` is a prompt. Each of its samples is a `Branch`, which sees the stem's pages and then its own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from framework.core.runtime.device import upload
from framework.data.images.picture import PlacedImage
from framework.generation.pages import Page, pages_for
from framework.ops import Tokens
from framework.ops.attention_paged import PAGE_SIZE, ExtensionLayout, PageLayout, Visits

_NO_END = 2**62


@dataclass(eq=False)
class Stem:
    """A prompt, whose keys and values are stored once.

    Attributes:
        tokens: Its content keys, which for text are the ids.
        branches: How many branches hold it.
        images: The images among its tokens.
        shift: By how much the position of any later token differs from its index, which is known once it is read.
    """

    tokens: Tokens
    pages: list[Page]
    branches: int = 0
    images: tuple[PlacedImage, ...] = ()
    shift: int = 0


@dataclass(eq=False)
class Branch:
    """A sequence that continues the start of a stem.

    Attributes:
        shared: How many tokens it takes from the stem. That is all of them, unless a later turn has rewritten some.
        length: How many of its tokens have been read, with those of the stem.
        pages: The pages of its own tokens.
        last: The position of the last token that it may draw. Any passes beyond that read their token there too.
    """

    stem: Stem
    shared: int
    length: int
    pages: list[Page] = field(default_factory=list)
    last: int = _NO_END

    @property
    def most_pages(self) -> int:
        """How many pages of its own it can come to need."""
        return pages_for(self.last + 1 - self.shared)

    def advance(self, passes: int) -> None:
        """Note that it has been in this many more passes that decode."""
        self.length = min(self.length + passes, self.last)

    def make_room(self, length: int) -> bool:
        """Take the pages that a sequence of this length needs, and return whether that added any."""
        missing = min(pages_for(length - self.shared), self.most_pages) - len(self.pages)
        self.pages += [Page() for _ in range(missing)]
        return missing > 0

    def places(self, length: int) -> np.ndarray:
        """Return where each of its first `length` tokens lies, counting tokens through the whole pool."""
        return np.concatenate([places_in(self.stem.pages, self.shared), places_in(self.pages, length - self.shared)])


def places_in(pages: Sequence[Page], tokens: int) -> np.ndarray:
    """Return where each of the first `tokens` of these pages lies, counting tokens through the whole pool."""
    starts = np.array([page.index * PAGE_SIZE for page in pages], np.int64)
    return (starts[:, None] + np.arange(PAGE_SIZE)).ravel()[:tokens]


@dataclass(frozen=True)
class LayoutShape:
    """The sizes of a `PageLayout`. They may be larger than its samples need.

    Attributes:
        samples: The rows of the pass.
        width: The most samples of one stem.
        shared_pages: The number of pages at the start of the pool among which the stems' are.
        first_own: The page from which the samples' own are looked for.
        pages: The number of pages at the start of the pool among which all are.
        visits: The most pages that one sample sees.
    """

    samples: int
    width: int
    shared_pages: int
    first_own: int
    pages: int
    visits: int

    @classmethod
    def of(cls, branches: Sequence[Branch], shared_pages: int, own_pages: int) -> "LayoutShape":
        """Return the smallest for these samples, in a pool that begins with so many pages of stems and of branches."""
        width = max(Counter(branch.stem for branch in branches).values())
        visits = max(len(branch.stem.pages) + len(branch.pages) for branch in branches)
        return cls(len(branches), width, shared_pages, shared_pages, shared_pages + own_pages, visits)

    def holds(self, other: "LayoutShape") -> bool:
        """Return whether the samples of a layout of the `other` shape can be laid out in this one."""
        has_rows = self.samples >= other.samples and self.width >= other.width and self.visits >= other.visits
        has_stems = self.width == 1 or (self.shared_pages >= other.shared_pages and self.first_own <= other.first_own)
        return has_rows and has_stems and self.pages >= other.pages


def decoding_layout(branches: Sequence[Branch], shape: LayoutShape, device: torch.device, spare: int = 0) -> PageLayout:
    """Return the layout of a step that decodes one token of each branch.

    Args:
        branches: The step's samples.
        shape: Its sizes. Rows beyond the samples get what the first one attends to.
        device: Where the tensors go.
        spare: The index of a page that nobody reads, to which those rows write their keys and values.
    """
    by_stem: dict[Stem, list[int]] = {}
    for sample, branch in enumerate(branches):
        by_stem.setdefault(branch.stem, []).append(sample)
    if shape.width == 1:
        seatings = [_Seating(0, shape.pages, 1, 0)]
    else:
        own = _Seating(shape.first_own, shape.pages - shape.first_own, 1, shape.shared_pages * shape.width)
        seatings = [_Seating(0, shape.shared_pages, shape.width, 0), own]
    seats = np.full((shape.samples, shape.visits), -1)
    table = np.full((shape.samples, shape.visits), spare, np.int64)
    for stem, samples in by_stem.items():
        stem_pages = np.array([page.index for page in stem.pages])
        for seat, sample in enumerate(samples):
            branch = branches[sample]
            pages = np.array([page.index for page in branch.pages])
            table[sample, : len(pages)] = pages
            in_stem = seatings[0].seat(sample, stem_pages, seat, 0, branch.shared)
            in_own = seatings[-1].seat(sample, pages, 0, branch.shared, _NO_END)
            seats[sample, : len(in_stem) + len(in_own)] = np.concatenate([in_stem, in_own])
    seats[len(branches) :] = seats[0]
    starts = padded_rows([branch.shared for branch in branches], shape.samples)
    visits = [seating.visits(device) for seating in seatings]
    return PageLayout(visits, upload(seats, device), upload(table, device), upload(starts, device))


def padded_rows(values: Sequence[int], rows: int) -> np.ndarray:
    """Return a value for each row of a pass. Those beyond its samples get the first one's."""
    return np.array([*values, *[values[0]] * (rows - len(values))], np.int64)


class _Seating:
    """Fills in the `Visits` to `count` pages from `first` on, whose `width` seats count from `first_seat`."""

    def __init__(self, first: int, count: int, width: int, first_seat: int) -> None:
        self.first = first
        self.first_seat = first_seat
        self.positions = np.zeros(count, np.int64)
        self.samples = np.zeros((count, width), np.int64)
        self.ends = np.zeros((count, width), np.int64)

    def seat(self, sample: int, pages: np.ndarray, seat: int, start: int, end: int) -> np.ndarray:
        """Let `sample` see the positions `start:end` in `pages`, and return the numbers of its seats."""
        rows = pages - self.first
        self.positions[rows] = start + PAGE_SIZE * np.arange(len(pages))
        self.samples[rows, seat] = sample
        self.ends[rows, seat] = end
        return self.first_seat + rows * self.samples.shape[1] + seat

    def visits(self, device: torch.device) -> Visits:
        return Visits(self.first, *(upload(array, device) for array in (self.positions, self.samples, self.ends)))


def extension_layout(places: Sequence[np.ndarray], counts: Sequence[int], device: torch.device) -> ExtensionLayout:
    """Return the layout for sequences whose tokens lie at `places`, and of which the last `counts` are new."""
    longest = max(map(len, places))
    padded = np.stack([np.pad(one, (0, longest - len(one))) for one in places])
    new = np.array(counts)[:, None]
    columns = np.arange(new.max())
    offsets = np.minimum(columns, new - 1)  # Padding repeats a sequence's last query.
    queries = new.cumsum()[:, None] - new + offsets
    positions = np.array([len(one) for one in places])[:, None] - new + offsets
    arrays = padded // PAGE_SIZE, padded % PAGE_SIZE, queries, positions, np.flatnonzero(columns < new)
    return ExtensionLayout(*(upload(array, device) for array in arrays))
