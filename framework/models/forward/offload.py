"""Lets each layer's activation checkpoint wait in pinned host memory between the forward and the backward pass.

The copies run on a stream of their own. One goes to the host while its layer computes, and comes back while the layer
after it is in backward. torch's `save_on_cpu` copies on the computing stream, which waits meanwhile.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two, and keeps it for that size. Chunks of one size waste
# nothing, and serve micro-batches of any length.
CHUNK_BYTES = 2**26


class ActivationOffload:
    """Offloads the checkpoints of one model's layers, and remembers their order."""

    _latest: "weakref.ref[_Offloaded] | None" = None

    @contextmanager
    def keeping_on_host(self, states: Tensor) -> Iterator[None]:
        """Wrap a layer's call of `checkpoint`, so that the `states` which it saves leave the device."""
        address = states.data_ptr()  # Autograd keeps the hooks, which must not keep `states`.

        def pack(tensor: Tensor) -> Tensor | _Offloaded:
            if tensor.data_ptr() != address or not tensor.numel():
                return tensor.detach()
            offloaded = _Offloaded(tensor.detach(), self._latest)
            self._latest = weakref.ref(offloaded)
            return offloaded

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        finally:
            _wait_for_copies(states.device)  # From here on, the memory of `states` may be reused.


class _Offloaded:
    """A tensor in host memory. `previous` is the one that backward will need after it."""

    def __init__(self, tensor: Tensor, previous: "weakref.ref[_Offloaded] | None") -> None:
        self.fetched: Tensor | None = None
        self.shape = tensor.shape
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.previous = previous
        parts = _chunks(tensor.contiguous())
        self.chunks = [host_buffer(part) for part in parts]
        _start_copies(self.chunks, parts, self.device)
        if not tensor.is_contiguous():  # Nothing keeps the contiguous copy.
            _wait_for_copies(self.device)

    def prefetch(self) -> None:
        if self.fetched is None:
            self.fetched = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            _start_copies(_chunks(self.fetched), self.chunks, self.device)

    def take(self) -> Tensor:
        """Return the tensor on its device, and start fetching the previous one."""
        self.prefetch()
        _wait_for_copies(self.device)
        tensor = self.fetched
        self.fetched = None
        previous = None if self.previous is None else self.previous()
        if previous is not None:
            previous.prefetch()
        assert tensor is not None
        return tensor

    def __del__(self) -> None:
        if self.fetched is not None:  # Backward has failed, and the copy must not write into reused memory.
            _wait_for_copies(self.device)


def host_buffer(like: Tensor) -> Tensor:
    """Return room for a tensor on the host, pinned if the tensor is on an accelerator."""
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.device.type != "cpu")


def _unpack(saved: Tensor | _Offloaded) -> Tensor:
    return saved.take() if isinstance(saved, _Offloaded) else saved


def _chunks(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).split(CHUNK_BYTES // tensor.itemsize))


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)


def _start_copies(targets: list[Tensor], sources: list[Tensor], device: torch.device) -> None:
    """Queue the copies on their own stream, behind the work that is queued on the computing stream so far."""
    module = torch.get_device_module(device)
    _copy_stream(device).wait_stream(module.current_stream(device))
    with module.stream(_copy_stream(device)):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)


def _wait_for_copies(device: torch.device) -> None:
    """Make the computing stream wait. The host does not."""
    torch.get_device_module(device).current_stream(device).wait_stream(_copy_stream(device))
