"""Sends a vLLM server only the entries of the weights that have changed, through its `sparse_disk` transfer."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from framework.core import StepNotTaken
from framework.rl.policy_weights import NamedTensor
from framework.rl.vllm import VllmClient

_LABEL = re.compile(r"espalier-(?P<version>\d+)(?P<is_unfinished>-begun)?")


@dataclass(frozen=True)
class Patch:
    """The new `values` of one tensor at these flat and increasing `indices`."""

    name: str
    shape: torch.Size
    indices: Tensor
    values: Tensor


class ServedPatches:
    """Keeps a copy of the server's weights in host memory, from which it finds what has changed. Rank 0 has it.

    A server numbers its patches from its start, whichever run sent them, and tells that number to nobody. So it is
    kept in the label of the server's weights.

    Args:
        client: The server's client.
        folder: Where the server is to look for patches.
    """

    def __init__(self, client: VllmClient, folder: Path) -> None:
        self.client = client
        self.folder = folder
        self._held: dict[str, Tensor] = {}
        label = _LABEL.fullmatch(client.weights_label())
        self._version = int(label["version"]) if label else 0
        self._next_to_read = 1
        if label and label["is_unfinished"]:  # A run was killed in an update, and no other can begin until that ends.
            with suppress(StepNotTaken):
                client.end_update()

    def begin(self, model_folder: Path, weights: Iterable[NamedTensor]) -> bool:
        """Start from the model that the server has just loaded. Return whether its files name the `weights` so."""
        held = {}
        for path in model_folder.glob("*.safetensors"):
            held.update({name: tensor.clone() for name, tensor in load_file(path).items()})
        # All are looked at, since the other ranks take part in making them.
        matches = [_has_place(tensor, held.get(name)) for name, tensor in weights]
        if all(matches):
            self._held = held
            self.client.expect_patches(self.folder)
        return all(matches)

    def changes(self, weights: Iterable[NamedTensor]) -> list[Patch]:
        """Return where the weights differ from the server's, which are from now on taken to be these."""
        patches = []
        for name, tensor in weights:
            held = self._held[name].view(-1)
            present = tensor.reshape(-1)
            indices = (present != held.to(present.device)).nonzero().flatten()
            if len(indices):
                values = present[indices].cpu()
                indices = indices.to("cpu", torch.int32 if len(held) <= 2**31 else torch.int64)
                held[indices] = values
                patches.append(Patch(name, tensor.shape, indices, values))
        return patches

    def write(self, patches: Sequence[Patch], stage: Path) -> None:
        """Write the files of the next version. The server first reads all earlier ones, which are left empty."""
        self._version += 1
        for version in range(self._next_to_read, self._version + 1):
            _write_patches(patches if version == self._version else (), stage / f"patch-{version:012d}.safetensors")

    def send(self) -> None:
        """Make the server apply what has been written, once that is in the folder."""
        label = f"espalier-{self._version}"
        self.client.label_weights(f"{label}-begun")
        self.client.apply_patches(self.folder, self._version, label)
        self._next_to_read = self._version + 1


def _has_place(tensor: Tensor, stored: Tensor | None) -> bool:
    return stored is not None and stored.shape == tensor.shape and stored.dtype == tensor.dtype


def _write_patches(patches: Sequence[Patch], path: Path) -> None:
    """Write vLLM's format, in which the patches of each dtype are joined into a group."""
    tensors = {}
    entries = []
    for group, dtype in enumerate(dict.fromkeys(patch.values.dtype for patch in patches)):
        members = [patch for patch in patches if patch.values.dtype == dtype]
        tensors[f"{group}.indices"] = torch.cat([patch.indices for patch in members])
        tensors[f"{group}.values"] = torch.cat([patch.values for patch in members])
        for patch in members:
            entries.append({"name": patch.name, "shape": patch.shape, "group": group, "count": len(patch.values)})
    save_file(tensors, path, {"format": "sparse_disk/1", "patches": json.dumps(entries)})
