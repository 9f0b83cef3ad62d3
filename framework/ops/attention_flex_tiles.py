"""Chooses the tiles of flex attention's kernels, so that they fit a GPU's shared memory.

torch's defaults are tuned on data-centre GPUs for heads of up to 256. They are too large for wider heads, and for
consumer cards, which have less than half the shared memory.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Tiles:
    """The sizes in which the kernels walk over queries and keys.

    Attributes:
        rows: The shared memory that the larger of the two kernels is expected to need, in vectors of one head's size.
        forward: The queries and the keys in a tile, and the stages of the pipeline that loads them.
        backward: The tokens that a program steps by, those whose gradient it holds, and the stages.
    """

    rows: int
    forward: tuple[int, int, int] | None = None
    backward: tuple[int, int, int] | None = None

    def kernel_options(self) -> dict[str, int]:
        """Return the tiles under flex attention's names. What is left out takes torch's default."""
        options: dict[str, int] = {}
        if self.forward is not None:
            queries, keys, stages = self.forward
            options.update(fwd_BLOCK_M=queries, fwd_BLOCK_N=keys, fwd_num_stages=stages, fwd_num_warps=4)
        if self.backward is not None:
            step, held, stages = self.backward
            options.update(
                bwd_BLOCK_M1=step,
                bwd_BLOCK_N1=held,
                bwd_BLOCK_M2=held,
                bwd_BLOCK_N2=step,
                bwd_num_stages=stages,
                bwd_num_warps=4,
            )
        return options


_SMALLEST_BACKWARD = 16, 16, 1
_ON_TENSOR_CORES = (
    Tiles(rows=450),
    Tiles(rows=300, forward=(64, 64, 2), backward=(32, 64, 2)),
    Tiles(rows=160, forward=(32, 32, 2), backward=(32, 32, 1)),
    Tiles(rows=72, forward=(16, 16, 1), backward=_SMALLEST_BACKWARD),
)
# In fp32, and before Ampere, Triton multiplies without tensor cores. Large tiles then only overflow the registers.
_WITHOUT_TENSOR_CORES = (
    Tiles(rows=160, forward=(32, 32, 1), backward=_SMALLEST_BACKWARD),
    Tiles(rows=72, forward=(16, 16, 1), backward=_SMALLEST_BACKWARD),
)


def fitting_tiles(dtype: torch.dtype, width: int) -> list[Tiles]:
    """Return the tiles that should fit this process's GPU for heads of this size, the largest first, if any do."""
    card = torch.cuda.get_device_properties()
    # torch's builds for ROCm may not report it, and their GPUs have at least 64 KiB.
    shared_memory = getattr(card, "shared_memory_per_block_optin", 2**16)
    # The kernels round the size of a head up to a power of two.
    row_bytes = dtype.itemsize << (width - 1).bit_length()
    has_tensor_cores = dtype != torch.float32 and card.major >= 8
    choices = _ON_TENSOR_CORES if has_tensor_cores else _WITHOUT_TENSOR_CORES
    return [tiles for tiles in choices if tiles.rows * row_bytes <= shared_memory]


def has_fast_tiles(dtype: torch.dtype, width: int) -> bool:
    """Return whether the kernels would run on tensor cores, and in more than the smallest tiles."""
    return any(tiles in _ON_TENSOR_CORES[:-1] for tiles in fitting_tiles(dtype, width))
