"""`torch.cuda.CUDAGraph` for the simulated card.

A capture records operations, with their numbers and the addresses of their tensors. To learn the shapes it runs them,
but it then undoes what they wrote, so that it has computed nothing. A replay is one launch, and runs none of the Python
that was captured. Where a card would read freed memory, it raises.
"""

import ctypes
import threading
import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulator import counters

LAUNCH = "CUDA graph"


class _Pool:
    """The graphs that share their memory, in the order of their capture."""

    def __init__(self):
        self.graphs = []


class CUDAGraph:
    """Has the methods of torch's class that capture and replay."""

    def __init__(self, keep_graph=False):
        self._capturing = None
        self._recording = None
        self._pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode: {capture_error_mode}")
        if self._recording is not None or torch.cuda.is_current_stream_capturing():
            raise RuntimeError("This CUDAGraph instance already owns a captured graph, or a capture is under way.")
        if pool is not None and pool.graphs and not any(_is_live(graph()) for graph in pool.graphs):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: all graphs of this pool have been freed.")
        self._pool = pool or _Pool()
        counters.waits_in_captures[threading.get_ident()] = []
        self._capturing = _Recording()
        self._capturing.__enter__()

    def capture_end(self):
        recording = self._capturing
        self._capturing = None
        recording.__exit__(None, None, None)
        recording.undo()
        if waits := counters.waits_in_captures.pop(threading.get_ident()):
            raise RuntimeError(f"CUDA error: operation failed due to a previous error during capture: {waits[0]}")
        self._recording = recording
        self._pool.graphs.append(weakref.ref(self))

    def replay(self):
        if self._recording is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with counters.one_launch(LAUNCH), torch.no_grad(), torch.autocast("cuda", enabled=False):
            self._recording.replay()
        # Graphs that were captured later may keep their outputs where this one keeps what it needs only meanwhile.
        graphs = [graph() for graph in self._pool.graphs]
        for later in filter(_is_live, graphs[graphs.index(self) + 1 :]):
            later._recording.spoil()

    def pool(self):
        if self._recording is None:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def reset(self):
        self._recording = None


def _is_live(graph):
    return graph is not None and graph._recording is not None


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []
        # By address: the storages that the capture made, weak references to the others, and what it overwrote.
        self._own = {}
        self._foreign = {}
        self._overwritten = {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        inputs = _tensors_in((arguments, options))
        if operation in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            _refuse_pageable_copy(inputs, options.get("device"))
        written = _written_by(operation, arguments, options)
        for storage in (tensor.untyped_storage() for tensor in written if tensor.is_cuda):
            if storage.data_ptr() not in self._own and storage.data_ptr() not in self._overwritten:
                self._overwritten[storage.data_ptr()] = storage, ctypes.string_at(storage.data_ptr(), storage.nbytes())
        result = operation(*arguments, **options)
        known = set(map(_address, inputs))
        made = {index: one for index, one in enumerate(_tensors_in(result)) if _address(one) not in known}
        self._own |= {_address(one): one.untyped_storage() for one in made.values() if one.is_cuda}
        if (written or made) and any(tensor.is_cuda for tensor in (*inputs, *made.values())):
            self._calls.append((operation, *tree_map_only(Tensor, self._fixed, (arguments, options, made))))
        return result

    def _fixed(self, tensor):
        """Return a tensor at the same address, which does not keep that alive. A number on the host is copied."""
        if tensor.is_cpu:
            return tensor if tensor.is_pinned() else tensor.clone()
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._own:
            self._foreign[storage.data_ptr()] = weakref.ref(storage)
        view = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        return tensor.new_empty(0).set_(view, tensor.storage_offset(), tensor.shape, tensor.stride())

    def undo(self):
        for address, (_, content) in self._overwritten.items():
            ctypes.memmove(address, content, len(content))
        self._overwritten = {}
        self.spoil()

    def spoil(self):
        for address, storage in self._own.items():
            ctypes.memset(address, 0xFF, storage.nbytes())

    def replay(self):
        if any(storage() is None or storage().data_ptr() != address for address, storage in self._foreign.items()):
            raise RuntimeError("CUDA error: an illegal memory access was encountered: a graph's input has been freed.")
        for operation, arguments, options, made in self._calls:
            results = _tensors_in(operation(*arguments, **options))
            for index, target in made.items():
                target.copy_(results[index])


def _tensors_in(values):
    if isinstance(values, Tensor):
        return [values]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _written_by(operation, arguments, options):
    declared = operation._schema.arguments
    values = dict(zip((argument.name for argument in declared), arguments, strict=False)) | options
    return _tensors_in([values.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write])


def _refuse_pageable_copy(tensors, target):
    kinds = {tensor.device.type for tensor in tensors} | ({target.type} if target else set())
    if len(kinds) > 1 and not any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned."
        )


def install() -> None:
    """Give `torch.cuda` its graphs."""
    torch.cuda.CUDAGraph = CUDAGraph
    torch.cuda.graph_pool_handle = _Pool
