"""Packs a tensor in one of bitsandbytes' formats, and unpacks it through an operation that `torch.compile` traces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

NF4_BLOCK = 64
_ALIGNMENT = 16
# Quantizing takes several fp32 copies of what it is given.
_QUANTIZED_AT_ONCE = 2**24
# bitsandbytes' CUDA kernels count entries in 32 bits.
_DEQUANTIZED_AT_ONCE = 2**30


@dataclass(frozen=True)
class QuantizedTensor:
    """A quantized tensor.

    Attributes:
        data: The codes and then an fp32 scale for each block, as one flat tensor of bytes, viewed in any dtype.
        kind: `nf4`, `fp4` or `int8`.
        block: How many consecutive entries share a scale. In int8 that is a row.
        shape: The shape of the tensor that it stands for.
    """

    data: Tensor
    kind: str
    block: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, kind: str, block: int, shape: Sequence[int]) -> "QuantizedTensor":
        """Join the codes and the scales that bitsandbytes has made."""
        codes = codes.flatten().view(torch.uint8)
        padded = F.pad(codes, (0, _scales_offset(kind, block, len(scales)) - len(codes)))
        return cls(torch.cat([padded, scales.float().view(torch.uint8)]), kind, block, tuple(shape))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Return the tensor that this stands for."""
        return dequantize(self.data, self.kind, self.block, self.shape, dtype, None)


def quantize(tensor: Tensor, kind: str, device: torch.device) -> QuantizedTensor:
    """Return `tensor` in `nf4` or `int8` on `device`, which holds only a slice of it unquantized at any time."""
    from bitsandbytes.functional import int8_vectorwise_quant, quantize_4bit

    block = NF4_BLOCK if kind == "nf4" else tensor.shape[-1]
    codes = []
    scales = []
    for part in tensor.detach().flatten().split(max(1, _QUANTIZED_AT_ONCE // block) * block):
        if kind == "nf4":
            part_codes, state = quantize_4bit(part.to(device).float(), blocksize=block, quant_type=kind)
            part_scales = state.absmax
        else:
            part_codes, part_scales, _ = int8_vectorwise_quant(part.to(device).half().view(-1, block))
        codes.append(part_codes.flatten())
        scales.append(part_scales)
    return QuantizedTensor.of(torch.cat(codes), torch.cat(scales), kind, block, tensor.shape)


@torch.library.custom_op("espalier::dequantize", mutates_args=())
def dequantize(
    data: Tensor, kind: str, block: int, shape: Sequence[int], dtype: torch.dtype, after: Tensor | None
) -> Tensor:
    """Return the tensor that the fields of a `QuantizedTensor` stand for.

    `after` is not read. It keeps a compiler from making the result before that tensor exists, and so from keeping the
    forward pass's result for the backward pass.
    """
    from bitsandbytes.functional import QuantState, dequantize_4bit

    entries = math.prod(shape)
    blocks = -(-entries // block)
    data = data.view(torch.uint8)
    scales = data[_scales_offset(kind, block, blocks) :].view(torch.float32)
    codes = data[: blocks * _block_bytes(kind, block)].view(blocks, -1)
    if kind == "int8":
        product = torch.empty(codes.shape, dtype=dtype, device=data.device)
        return torch.mul(codes.view(torch.int8), scales[:, None] / 127, out=product).view(shape)
    parts = []
    step = _DEQUANTIZED_AT_ONCE // block
    for part_codes, part_scales in zip(codes.split(step), scales.split(step), strict=True):
        state = QuantState(part_scales, (len(part_scales), block), blocksize=block, quant_type=kind, dtype=dtype)
        parts.append(dequantize_4bit(part_codes.reshape(-1, 1), state).flatten())
    return (parts[0] if len(parts) == 1 else torch.cat(parts))[:entries].view(shape)


@dequantize.register_fake
def _(data: Tensor, kind: str, block: int, shape: Sequence[int], dtype: torch.dtype, after: Tensor | None) -> Tensor:
    return data.new_empty(shape, dtype=dtype)


def _block_bytes(kind: str, block: int) -> int:
    return block if kind == "int8" else block // 2


def _scales_offset(kind: str, block: int, blocks: int) -> int:
    return -(-blocks * _block_bytes(kind, block) // _ALIGNMENT) * _ALIGNMENT
