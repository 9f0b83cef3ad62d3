"""Counts the memory that tensors take, which unlike a process's size does not depend on the allocator."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """Records as `peak` the most bytes that the tensors made inside the block held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.total = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if (address := storage.data_ptr()) not in given and address not in self.live:
                self.live[address] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._forget, address)
        self.peak = max(self.peak, self.total)
        return result

    def _forget(self, address: int) -> None:
        self.total -= self.live.pop(address, 0)
