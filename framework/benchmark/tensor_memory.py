"""Counts the memory that tensors take, which unlike a process's size does not depend on the allocator."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import torch

from framework.core.private.torch_names import TorchDispatchMode, tree_leaves


class PeakMemory(TorchDispatchMode):
    """Records as `peak` the most bytes that the tensors made inside the block held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.total = 0
        self.peak = 0

    def __torch_dispatch__(
        self,
        operation: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = operation(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in _storages(args)}
        for storage in _storages(result):
            address = storage.data_ptr()
            if address not in given and address not in self.live:
                self.live[address] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self._forget, address)
        self.peak = max(self.peak, self.total)
        return result

    def _forget(self, address: int) -> None:
        self.total -= self.live.pop(address, 0)


def _storages(values: object) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
