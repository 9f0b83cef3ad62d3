"""Lets an emulated kernel reach the bytes of the simulated device's tensors, unseen by the counters."""

import torch
from torch import Tensor

from tests.simulator.cards import current_card
from tests.simulator.device_api import device

# These are the names that the core gives the dtypes of launches.
_DTYPE_NAMES = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"}


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the same bytes, which does not keep them alive. Anything else is returned as it is."""
    if not isinstance(tensor, Tensor) or tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    view = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        view, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def on_device(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a copy of a CPU tensor on the device."""
    result = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device())
    on_host(result).copy_(tensor)
    return result


def require_on_device(*tensors: Tensor | None) -> None:
    """Raise, as a kernel would, if one of the tensors is not on the device."""
    for tensor in tensors:
        if tensor is not None and tensor.device.type != current_card().kind:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found one on {tensor.device}.")


def dtype_name(tensor: Tensor) -> str:
    """Return the name under which a launch on this tensor is counted."""
    return _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
