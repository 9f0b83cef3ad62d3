"""Reads and writes single files of a model's folder, without loading the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from framework.core.files import read_json_file, write_json_file

# Takes the name of a file in a model's folder, and returns its local path, or None if there is no such file.
FindFile = Callable[[str], Path | None]


def read_settings(path: Path | None) -> dict[str, Any]:
    """Return the JSON object in a file, or `{}` if there is no such file or it holds another kind of value."""
    content = read_json_file(path) if path and path.is_file() else None
    return content if isinstance(content, dict) else {}


def write_json_files(folder: Path, contents: Mapping[str, object]) -> None:
    """Write each of `contents` under its name in `folder`. A name may begin with a subfolder."""
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_json_file(folder / name, content)


def tensor_headers(paths: Iterable[Path | None]) -> Iterator[tuple[str, str, list[int]]]:
    """Yield the name, the dtype such as "BF16", and the shape of each tensor in those paths that are safetensors."""
    for path in paths:
        if path and path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    yield name, header.get_dtype(), header.get_shape()


def stored_tensors(paths: Iterable[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and the memory-mapped value of each tensor in the files."""
    for path in paths:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        else:
            # A pickle's tensors may share memory, which safetensors refuses.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            yield from ((name, tensor.clone()) for name, tensor in tensors.items())
