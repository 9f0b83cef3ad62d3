"""Keeps tensors in unnamed scratch files, for a model that is too large for a process to hold.

The system reads such a tensor as it is needed, and drops it again when memory is short. Its file goes with it.
"""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from framework.core.files import writing
from framework.core.runtime.host_memory import ALLOCATOR

# A process may have only some tens of thousands of mappings, which small tensors are not worth.
SMALLEST_BYTES = 2**20
_folder: ContextVar[Path | None] = ContextVar("spill_folder", default=None)


class ScratchFile(NamedTuple):
    """A tensor's bytes in a file, which any process on the machine can map."""

    path: str
    shape: torch.Size
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, folder: Path) -> "ScratchFile":
        """Write `tensor` into a new file in `folder`. The caller removes it."""
        ALLOCATOR.release()  # The heap would seldom reuse the holes that earlier tensors have left.
        data = np.from_dlpack(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8))
        with writing(folder, "A model with divided experts needs scratch space there. Free some, and run again."):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".scratch-", delete=False) as file:
                try:
                    file.write(data.data)
                    file.flush()
                except BaseException:
                    Path(file.name).unlink()
                    raise
        return cls(file.name, tensor.shape, tensor.dtype)

    def mapped(self) -> Tensor:
        """Return the tensor. Writing to it changes only this process's copy, and it outlives the file's name."""
        return torch.from_file(self.path, shared=False, size=self.shape.numel(), dtype=self.dtype).view(self.shape)

    def remove(self) -> None:
        Path(self.path).unlink()


@contextmanager
def spilling_to(folder: Path) -> Iterator[None]:
    """Let `spilled` use files in `folder` inside the block."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def spilled(tensor: Tensor) -> Tensor:
    """Return a large tensor of the host as a mapping of a scratch file. Outside `spilling_to`, return it as it is."""
    folder = _folder.get()
    is_in_memory = tensor.is_cpu and tensor.untyped_storage().resizable()
    if folder is None or not is_in_memory or tensor.nbytes < SMALLEST_BYTES:
        return tensor
    file = ScratchFile.of(tensor, folder)
    try:
        return file.mapped()
    finally:
        file.remove()


def spilled_views(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Do what `spilled` does for tensors that may be views of a few large ones, with one file for each of those."""
    wholes: dict[int, Tensor] = {}
    result = {}
    for name, view in views.items():
        storage = view.untyped_storage()
        if storage.data_ptr() not in wholes:
            wholes[storage.data_ptr()] = spilled(view.new_empty(0).set_(storage))
        result[name] = wholes[storage.data_ptr()].as_strided(view.shape, view.stride(), view.storage_offset())
    return result
