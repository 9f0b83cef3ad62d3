"""`PagePool`, which holds the keys and values of all layers in pages, and keeps those that a step reads together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import compute_dtype, upload
from framework.ops.attention_paged import PAGE_SIZE

_GROWTH = 1.5


@dataclass(eq=False)
class Page:
    """Room for `PAGE_SIZE` tokens in every layer.

    Attributes:
        index: Where it lies in the pool's tensors. It is -1 until the page is first arranged.
    """

    index: int = -1


def pages_for(tokens: int) -> int:
    """Return how many pages hold this many tokens."""
    return -(-tokens // PAGE_SIZE)


class PagePool:
    """The tensors of a paged cache. They grow with what is stored.

    Args:
        device: Where the tensors are.
        most_pages: The size beyond which the pool grows only as far as it must.

    Attributes:
        layers: The pages of keys and the pages of values, for each attention that a pass has called so far.
    """

    def __init__(self, device: torch.device, most_pages: int) -> None:
        self.device = device
        self.most_pages = most_pages
        self.layers: list[list[Tensor]] = []
        self._occupants: list[Page | None] = []

    @property
    def size(self) -> int:
        """How many pages its tensors hold."""
        return len(self._occupants)

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the pages of a pass's attention with this `number`, whose new (tokens, heads, size) are these."""
        if number == len(self.layers):
            # Hidden values are multiplied by 0, so none may be NaN.
            shapes = [(len(self._occupants), part.shape[1], PAGE_SIZE, part.shape[2]) for part in (key, value)]
            self.layers.append([key.new_zeros(shape, dtype=compute_dtype(key)) for shape in shapes])
        return self.layers[number]

    def release(self, pages: Sequence[Page]) -> None:
        """Let other pages take the place of these."""
        for page in pages:
            if page.index >= 0:
                self._occupants[page.index] = None

    def arrange(self, runs: Sequence[Sequence[Page]]) -> None:
        """Put the pages of each run together, in any order, run after run from the start. Few pages are moved."""
        destinations: dict[Page, int] = {}
        end = 0
        for run in runs:
            span = range(end, end + len(run))
            taken = {page.index for page in run}
            strays = [page for page in run if page.index not in span]
            destinations.update(zip(strays, (index for index in span if index not in taken), strict=True))
            end = span.stop
        wanted = {page for run in runs for page in run}
        resting = [page for page in self._occupants if page is not None and page not in wanted]
        self.grow_to(end + len(resting))
        kept = {page.index for page in resting}
        vacancies = (index for index in range(end, len(self._occupants)) if index not in kept)
        destinations.update(zip((page for page in resting if page.index < end), vacancies, strict=False))
        self._move(destinations)

    def grow_to(self, pages: int) -> None:
        """Make the pool hold at least this many pages. If it does not yet, its tensors are replaced."""
        if pages <= len(self._occupants):
            return
        added = max(pages, min(self.most_pages, int(_GROWTH * pages))) - len(self._occupants)
        self._occupants += [None] * added
        for layer in self.layers:
            layer[:] = [torch.cat([part, part.new_zeros(added, *part.shape[1:])]) for part in layer]

    def _move(self, destinations: dict[Page, int]) -> None:
        moves = [(page.index, index) for page, index in destinations.items() if page.index >= 0]
        if moves:
            sources, targets = upload(np.array(moves).T.copy(), self.device)
            for layer in self.layers:
                for part in layer:
                    part[targets] = part[sources]
        self.release(list(destinations))
        for page, index in destinations.items():
            page.index = index
            self._occupants[index] = page
