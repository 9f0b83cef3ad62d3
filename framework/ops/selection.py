"""The keys that sparse attention selects for each query: finding them, and turning them into a mask."""

import torch
from torch import Tensor


def earliest_top_indices(scores: Tensor, budget: int) -> Tensor:
    """Return the indices of the `budget` highest scores in each row, and -1 for a score of minus infinity.

    Among equal scores the earliest wins, so that nothing after a row's own entries can change its choice.
    """
    top, indices = scores.sort(dim=-1, descending=True, stable=True)
    return indices[..., :budget].masked_fill(top[..., :budget] == -torch.inf, -1)


def mask_of_selected(selected: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """Return the additive mask over `keys` positions that shows each query the `selected` ones. It ignores -1."""
    mask = torch.full((*selected.shape[:-1], keys + 1), -torch.inf, dtype=dtype, device=selected.device)
    return mask.scatter_(-1, selected.long() + 1, 0)[..., 1:].contiguous()
