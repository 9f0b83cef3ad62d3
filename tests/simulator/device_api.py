"""The functions of `torch.cuda` and `torch.npu`, for the simulated card. They report its properties and its memory."""

import contextlib
import threading
import types

import torch

from tests.simulator import counters, native
from tests.simulator.cards import Card, current_card, device_count

_core = native.library()


def device() -> torch.device:
    """Return this process's simulated device."""
    return torch.device(current_card().kind, _core.get_device_index())


class Event(torch.Event):
    """An event that has always happened already, since nothing runs asynchronously."""

    def __new__(cls, *arguments, **options):
        return super().__new__(cls, device())  # torch's own streams read it in C++.

    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        counters.add_wait("synchronize")

    def elapsed_time(self, end_event):
        return 1.0


class Stream(torch.Stream):
    """Another name for the one stream that there is."""

    cuda_stream = 0

    def __new__(cls, *arguments, **options):
        default = torch.Stream(device())
        return super().__new__(cls, stream_id=0, device_index=default.device_index, device_type=default.device_type)

    def __init__(self, *arguments, **options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


class _Functions:
    """Each public method takes the place of the device module's function of that name."""

    def __init__(self, card: Card):
        self._card = card
        self._generator = torch.Generator(card.kind)
        _core.set_default_generator(self._generator._cdata)

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def init(self):
        pass

    def device_count(self):
        # A worker may learn of its siblings only after it has imported torch.
        _core.set_device_count(device_count())
        return device_count()

    def current_device(self):
        return _core.get_device_index()

    def set_device(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        if index is None or index < 0:
            return
        if index >= self.device_count():
            raise RuntimeError(f"invalid device ordinal: {index}")
        _core.set_device_index(index)

    def get_device_name(self, device=None):
        return self._card.name

    def get_device_properties(self, device=None):
        card = self._card
        properties = types.SimpleNamespace(name=card.name, total_memory=_core.get_capacity())
        if card.capability is not None:
            properties.major, properties.minor = card.capability
            properties.gcnArchName = card.name
            properties.multi_processor_count = card.multiprocessors
            properties.max_threads_per_multi_processor = card.threads_per_multiprocessor
            properties.max_threads_per_block = 1024
            properties.regs_per_multiprocessor = 65536
            properties.warp_size = 32
            properties.shared_memory_per_block = 49152
            properties.shared_memory_per_block_optin = card.shared_memory_per_block
            properties.shared_memory_per_multiprocessor = card.shared_memory_per_multiprocessor
            properties.L2_cache_size = card.l2_cache
            properties.memory_clock_rate = card.memory_clock_khz
            properties.memory_bus_width = card.memory_bus_bits
        return properties

    def is_bf16_supported(self, including_emulation=True):
        return self._card.has_bf16 or including_emulation

    def synchronize(self, device=None):
        counters.add_wait("synchronize")

    def set_sync_debug_mode(self, debug_mode):
        counters.set_sync_debug_mode(debug_mode)

    def current_stream(self, device=None):
        return Stream()

    def default_stream(self, device=None):
        return Stream()

    def stream(self, stream):
        return contextlib.nullcontext()

    def set_stream(self, stream):
        pass

    def is_current_stream_capturing(self):
        return threading.get_ident() in counters.waits_in_captures

    def mem_get_info(self, device=None):
        return _core.get_capacity() - _core.get_live_bytes(), _core.get_capacity()

    def memory_allocated(self, device=None):
        return _core.get_live_bytes()

    def memory_reserved(self, device=None):
        return _core.get_live_bytes()

    def max_memory_allocated(self, device=None):
        return _core.get_peak_bytes()

    def max_memory_reserved(self, device=None):
        return _core.get_peak_bytes()

    def memory_stats(self, device=None):
        return {
            "allocated_bytes.all.current": _core.get_live_bytes(),
            "allocated_bytes.all.peak": _core.get_peak_bytes(),
        }

    def reset_peak_memory_stats(self, device=None):
        _core.reset_peak_bytes()

    def empty_cache(self):
        pass

    def manual_seed(self, seed):
        self._generator.manual_seed(int(seed))

    def manual_seed_all(self, seed):
        self._generator.manual_seed(int(seed))

    def initial_seed(self):
        return self._generator.initial_seed()

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, new_state, device=None):
        self._generator.set_state(new_state)


def install(card: Card) -> None:
    """Give torch the module of the card's type of device."""
    _core.set_device_count(device_count())
    module = torch.cuda if card.kind == "cuda" else types.ModuleType("torch.npu")
    module.Stream = Stream
    module.Event = Event
    # Activation checkpointing restores a device's random state only if this is set.
    module._initialized = True
    module._lazy_init = lambda: None
    module._is_in_bad_fork = lambda: False
    module._exchange_device = lambda index: _core.get_device_index()
    module._maybe_exchange_device = lambda index: _core.get_device_index()
    if card.kind == "cuda":
        _complete_cuda(card)
    else:
        _complete_npu(module)
    functions = _Functions(card)
    for name in dir(functions):
        if not name.startswith("_"):
            setattr(module, name, _as_function(getattr(functions, name)))
    _replace_storage_methods(card)


def _as_function(method):
    """Dynamo keeps tables of the device module's functions, and takes only plain ones, each a different object."""

    def function(*arguments, **options):
        return method(*arguments, **options)

    function.__name__ = method.__name__
    return function


def _complete_cuda(card: Card) -> None:
    torch.cuda.get_device_capability = lambda device=None: card.capability
    torch.cuda.nvtx.range_push = lambda message: 0
    torch.cuda.nvtx.range_pop = lambda: 0


def _complete_npu(module: types.ModuleType) -> None:
    module.is_available = lambda: True
    module.device = lambda device: contextlib.nullcontext()
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch._register_device_module("npu", module)
    torch.utils.generate_methods_for_privateuse1_backend()


def _replace_storage_methods(card: Card) -> None:
    """torch's CPU build cannot clone or resize a device's storage, as `copy.deepcopy` and FSDP do."""
    resize = torch.UntypedStorage.resize_
    clone = torch.UntypedStorage.clone

    def resize_storage(storage, size):
        if storage.device.type != card.kind:
            return resize(storage, size)
        if not _core.try_resize_storage(storage._cdata, size):
            raise torch.OutOfMemoryError(f"{card.kind.upper()} out of memory. Tried to allocate {size} bytes.")
        return storage

    def clone_storage(storage):
        if storage.device.type != card.kind:
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize_storage
    torch.UntypedStorage.clone = clone_storage
