"""Keeps what transformers converts out of memory: it fuses experts as it loads them, and splits them to save them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.core.runtime import distributed
from framework.core.runtime.spill import ScratchFile, spilled_views, spilling_to
from framework.models.patches.replace import replacing

Tensors = dict[str, Tensor]


@contextmanager
def holding_no_whole_model(folder: Path) -> Iterator[None]:
    """Inside the block, the weights that this process gathers, rounds or converts go to scratch files in `folder`."""
    with spilling_to(folder), _converting_through(lambda convert: spilled_views(convert())):
        yield


def converting_once_per_machine(folder: Path) -> AbstractContextManager[None]:
    """Inside the block, one rank of each machine converts into scratch files, which all of them map.

    All ranks must load the same model in it.
    """
    return _converting_through(partial(_convert_for_machine, folder))


def _converting_through(wrapper: Callable[[Callable[[], Tensors]], Tensors]) -> AbstractContextManager[None]:
    from transformers.core_model_loading import WeightConverter

    stock = WeightConverter.convert

    def tensors(*arguments: Any, **options: Any) -> Tensors:
        converted = stock(*arguments, **options)
        return {name: one[0] if isinstance(one, list) else one for name, one in converted.items()}

    def convert(converter: object, *arguments: Any, **options: Any) -> Tensors:
        return wrapper(partial(tensors, converter, *arguments, **options))

    return replacing(WeightConverter, "convert", convert)


def _convert_for_machine(folder: Path, convert: Callable[[], Tensors]) -> Tensors:
    is_first = distributed.local_rank() == 0

    def write() -> dict[str, ScratchFile]:
        converted = convert() if is_first else {}
        return {name: ScratchFile.of(tensor, folder) for name, tensor in converted.items()}

    files = distributed.run_on_all_ranks(write)[distributed.rank() - distributed.local_rank()]
    try:
        return {name: file.mapped() for name, file in files.items()}
    finally:
        distributed.barrier()
        for file in files.values() if is_first else ():
            file.remove()
