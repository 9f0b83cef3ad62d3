"""Writes and reads a checkpoint's safetensors files.

Each tensor is stored in full, under the model's name for it, so a checkpoint does not depend on how the model was
sharded. Weights go in `model.safetensors`, `model-1.safetensors` and so on. Optimizer state goes in
`optimizer*.safetensors` under `name/key`. Values that are not tensors are JSON in the metadata entry `others`.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from framework.checkpoint.state import TensorKey, TensorPlaceholder, TrainingState, named_tensors
from framework.checkpoint.store import read_state
from framework.core import TrainingError, UserError
from framework.core.files import checksum
from framework.core.runtime import distributed

MAX_FILE_BYTES = 2**31
# A process without others divides those bytes over this many files, since one thread seldom keeps a disk busy.
_FILES_OF_LONE_PROCESS = 4

Entries = dict[TensorKey, Any]
Rename = Callable[[str], str | None]
"""Takes a saved name that the model lacks. Returns the model's name for that tensor, or None to skip it."""


def save_tensors(folder: Path, state: TrainingState) -> None:
    """Write the weights and the optimizer's state into `folder`. All ranks must call this.

    The files are written in rounds. In each round every rank collects about `MAX_FILE_BYTES` of tensors, and then all
    write at the same time.

    Raises:
        TrainingError: If a trained weight or its optimizer state is not finite.
    """
    world_size = distributed.world_size()
    files = _plan_files(folder, state, world_size)
    at_once = world_size if world_size > 1 else _FILES_OF_LONE_PROCESS
    for start in range(0, len(files), at_once):
        _save_round(files[start : start + at_once], state)


def _plan_files(folder: Path, state: TrainingState, world_size: int) -> list[tuple[Path, Entries]]:
    weights: Entries = {(name, None): TensorPlaceholder(tensor.nbytes) for name, tensor in state.whole.items()}
    max_bytes = MAX_FILE_BYTES // _FILES_OF_LONE_PROCESS
    if world_size > 1:
        # Smaller files give every rank some to write, and keep a file small beside the rank's shard of the model.
        model_bytes = sum(placeholder.nbytes for placeholder in weights.values())
        max_bytes = min(MAX_FILE_BYTES, model_bytes // (2 * world_size))
    files = []
    for prefix, entries in (("model", weights), ("optimizer", state.optimizer_entries())):
        for index, file_entries in enumerate(_split_by_size(entries, max_bytes)):
            suffix = f"-{index}" if index else ""
            files.append((folder / f"{prefix}{suffix}.safetensors", file_entries))
    return files


def _split_by_size(entries: Entries, max_bytes: int) -> Iterator[Entries]:
    """Yield consecutive groups of at most `max_bytes`. A larger tensor is not split, and scalars count as 0."""
    group: Entries = {}
    group_bytes = 0
    for key, value in entries.items():
        nbytes = value.nbytes if isinstance(value, TensorPlaceholder) else 0
        if group_bytes and nbytes and group_bytes + nbytes > max_bytes:
            yield group
            group = {}
            group_bytes = 0
        group[key] = value
        group_bytes += nbytes
    yield group


def _save_round(files: Sequence[tuple[Path, Entries]], state: TrainingState) -> None:
    """Have the ranks take turns to collect `files`, and then write them."""
    own_files: dict[Path, dict[str, object]] = {}
    non_finite: list[str] = []
    for index, (path, entries) in enumerate(files):
        is_own = index % distributed.world_size() == distributed.rank()
        if is_own:
            own_files[path] = {}
        for (name, key), value in entries.items():
            if isinstance(value, TensorPlaceholder):
                value = state.read(name, key)  # Gathering is collective, so every rank takes part.
            if is_own:
                if isinstance(value, Tensor):
                    if state.whole[name].requires_grad and not _is_finite(value):
                        non_finite.append(name)
                    value = value.cpu()
                own_files[path][f"{name}/{key}" if key else name] = value
    distributed.run_on_all_ranks(lambda: _write_files(own_files, non_finite))


def _is_finite(tensor: Tensor) -> bool:
    """This reads the tensor once, where `isfinite` makes five passes. A NaN shows in both extremes."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())


def _write_files(files: Mapping[Path, Mapping[str, object]], non_finite: list[str]) -> None:
    if non_finite:
        raise TrainingError(
            f"an update has left {non_finite[0]} not finite, so it is not saved. Lower train.optimizer.lr, and start "
            "anew with --overwrite, or set train.resume_from to an earlier checkpoint in a new train.work_dir."
        )
    with ThreadPoolExecutor() as threads:
        list(threads.map(_write_file, files, files.values()))


def _write_file(path: Path, values: Mapping[str, object]) -> None:
    tensors = {name: value.contiguous() for name, value in values.items() if isinstance(value, Tensor)}
    others = {name: value for name, value in values.items() if name not in tensors}
    try:
        save_file(tensors, path, metadata={"others": json.dumps(others)})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def load_tensors(folder: Path, state: TrainingState, rename: Rename = str) -> None:
    """Restore the weights, and the optimizer's state if `state` has an optimizer. Each rank reads only its shards.

    Raises:
        UserError: If the checkpoint holds other tensors than those that this model trains, or has lost a file.
    """
    weights = _renamed(_map_files(folder, "model"), state.whole, rename)
    optimizer_entries = {} if state.optimizer is None else _map_files(folder, "optimizer")
    mismatched = sorted(weights.keys() ^ state.whole.keys())
    if mismatched:
        raise UserError(
            f"{folder} trained other weights than this model does, such as {mismatched[0]}. Train the same ones, or "
            "start anew in another train.work_dir, without train.resume_from."
        )
    for name in state.whole:
        state.write(name, weights[name])
    if state.optimizer is not None:
        entries: Entries = {}
        for stored_name, value in optimizer_entries.items():
            name, _, key = stored_name.rpartition("/")
            own_name = name if name in state.whole else rename(name)
            if own_name:
                entries[own_name, key] = value
        state.write_optimizer(entries)


def overwrite_weights(folder: Path, model: nn.Module, rename: Rename = str) -> None:
    """Replace the tensors of an unsharded model with the checkpoint's.

    The tensors keep the checkpoint's dtype, and stay memory-mapped from their files.

    Raises:
        UserError: If the model has no tensor of the same name and shape for one in the checkpoint, or a file of the
            checkpoint is gone or has changed.
    """
    targets = named_tensors(model)
    # Nothing here says which tensors were trained, so only the files' checksums can show that none is missing.
    for name, tensor in _renamed(_map_files(folder, "model", verifies=True), targets, rename).items():
        if name not in targets or targets[name].shape != tensor.shape:
            raise UserError(f"{folder} has a weight {name} that this model lacks. Export it from its trainer's class.")
        targets[name].data = tensor


def _renamed(stored: Mapping[str, Tensor], known: Mapping[str, Tensor], rename: Rename) -> dict[str, Tensor]:
    """Return the checkpoint's weights by the model's names.

    A checkpoint may hold an adapter for a layer that the model never calls, and so does not adapt. Its `lora_B` is
    still zero, so it computes nothing and is left out.
    """
    weights = {}
    for name, tensor in stored.items():
        own_name = name if name in known else rename(name)
        if own_name:
            weights[own_name] = tensor
    for name in weights.keys() - known.keys():
        if ".lora_B." in name and not weights[name].any():
            del weights[name], weights[name.replace(".lora_B.", ".lora_A.")]
    return weights


def _map_files(folder: Path, prefix: str, verifies: bool = False) -> dict[str, Any]:
    """Return the entries of all files that the checkpoint lists and whose names start with `prefix`.

    The tensors are memory-mapped, and so outlive their files. If it `verifies`, each file's checksum is compared.
    """
    values: dict[str, Any] = {}
    try:
        listed = {name: value for name, value in read_state(folder)["files"].items() if name.startswith(prefix)}
        if not listed:
            raise ValueError(f"it lists no {prefix}.safetensors")
        for name, expected in listed.items():
            with safe_open(folder / name, "pt") as file:
                values |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                values |= json.loads((file.metadata() or {}).get("others", "{}"))
            if verifies and checksum(folder / name) != expected:
                raise ValueError(f"{name} has changed since it was written")
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise UserError(
            f"{folder} was removed or changed while it was read ({error}). A run that is under way removes its old "
            "checkpoints, so take its newest one."
        ) from None
    return values
