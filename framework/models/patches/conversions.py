"""Keeps what transformers converts out of memory: it fuses experts as it loads them, and splits them to save them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.core.private.torch_names import tree_map_only
from framework.core.runtime import distributed
from framework.core.runtime.spill import ScratchFile, spilled, spilling_to
from framework.models.patches.replace import replacing


@contextmanager
def holding_no_whole_model(folder: Path) -> Iterator[None]:
    """Inside the block, the weights that this process gathers, rounds or converts go to scratch files in `folder`."""
    with spilling_to(folder), _converting_through(lambda convert: tree_map_only(Tensor, spilled, convert())):
        yield


def converting_once_per_machine(folder: Path) -> AbstractContextManager[None]:
    """Inside the block, one rank of each machine converts into scratch files, which all of them map.

    All ranks must load the same model in it.
    """
    return _converting_through(partial(_convert_for_machine, folder))


def _converting_through(wrapper: Callable[[Callable[[], Any]], Any]) -> AbstractContextManager[None]:
    from transformers.core_model_loading import WeightConverter

    stock = WeightConverter.convert

    def convert(converter: object, *arguments: Any, **options: Any) -> Any:
        return wrapper(partial(stock, converter, *arguments, **options))

    return replacing(WeightConverter, "convert", convert)


def _convert_for_machine(folder: Path, convert: Callable[[], dict[str, Any]]) -> dict[str, Tensor]:
    is_first = distributed.local_rank() == 0

    def write() -> dict[str, ScratchFile]:
        converted = convert() if is_first else {}
        return {
            name: ScratchFile.of(one[0] if isinstance(one, list) else one, folder) for name, one in converted.items()
        }

    files = distributed.run_on_all_ranks(write)[distributed.rank() - distributed.local_rank()]
    try:
        return {name: file.mapped() for name, file in files.items()}
    finally:
        distributed.barrier()
        for file in files.values() if is_first else ():
            file.remove()
