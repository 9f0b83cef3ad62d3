"""A checkpoint's tensor files. Each tensor is stored whole, under the model's own name for it, whatever the layout."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from framework.checkpoint.state import Large, TensorKey, TrainingState
from framework.core.errors import TrainingError, UserError
from framework.core.runtime import distributed

FILE_BYTES = 2**31


def save_tensors(folder: Path, state: TrainingState) -> None:
    """The ranks take turns to collect a file's tensors, and then write at once. None holds more than one file's."""
    ranks = distributed.world_size()
    model: dict[TensorKey, Any] = {(name, None): Large(tensor.nbytes) for name, tensor in state.whole.items()}
    limit = FILE_BYTES if ranks == 1 else min(FILE_BYTES, sum(value.nbytes for value in model.values()) // (2 * ranks))
    files = [
        (folder / f"{kind}{f'-{number}' if number else ''}.safetensors", entries)
        for kind, values in (("model", model), ("optimizer", state.optimizer_entries()))
        for number, entries in enumerate(_runs(values, limit))
    ]
    for first in range(0, len(files), ranks):
        own: dict[Path, dict[str, Any]] = {}
        damaged: list[str] = []
        for writer, (path, entries) in enumerate(files[first : first + ranks]):
            kept = own.setdefault(path, {}) if writer == distributed.rank() else None
            for (name, key), value in entries.items():
                value = state.read(name, key) if isinstance(value, Large) else value
                if kept is not None:
                    if isinstance(value, Tensor) and state.whole[name].requires_grad and not value.isfinite().all():
                        damaged.append(name)
                    kept[f"{name}/{key}" if key else name] = value.cpu() if isinstance(value, Tensor) else value
        distributed.run_on_all_ranks(partial(_write, own, damaged))


def _runs(values: Mapping[TensorKey, Any], limit: int) -> Iterator[dict[TensorKey, Any]]:
    run: dict[TensorKey, Any] = {}
    size = 0
    for entry, value in values.items():
        nbytes = value.nbytes if isinstance(value, Large) else 0
        if size and nbytes and size + nbytes > limit:
            yield run
            run, size = {}, 0
        run[entry], size = value, size + nbytes
    yield run


def _write(files: Mapping[Path, Mapping[str, Any]], damaged: list[str]) -> None:
    if damaged:
        raise TrainingError(
            f"an update has left {damaged[0]} not finite, so it is not saved. Lower train.optimizer.lr."
        )
    for path, values in files.items():
        tensors = {name: value.contiguous() for name, value in values.items() if isinstance(value, Tensor)}
        others = {name: value for name, value in values.items() if name not in tensors}
        try:
            save_file(tensors, path, metadata={"others": json.dumps(others)})
        except SafetensorError as error:
            raise OSError(str(error)) from None


def load_tensors(folder: Path, state: TrainingState) -> None:
    """Restore the weights, and the optimizer's state if there is an optimizer. A rank reads only its own parts."""
    weights = _mapped(folder, "model")
    if odd := sorted(weights.keys() ^ state.whole.keys()):
        raise UserError(f"{folder} trained other weights than this model does, such as {odd[0]}. Use a new folder.")
    for name in state.whole:
        state.write(name, weights[name])
    if state.optimizer is not None:
        entries = ((entry.rpartition("/"), value) for entry, value in _mapped(folder, "optimizer").items())
        state.write_optimizer({(name, key): value for (name, _, key), value in entries})


def overwrite_weights(folder: Path, model: nn.Module) -> None:
    """Give a whole model the checkpoint's tensors, whatever dtype its own have. They stay mapped from their files."""
    own = dict(model.named_buffers()) | dict(model.named_parameters())
    for name, tensor in _mapped(folder, "model").items():
        if name not in own or own[name].shape != tensor.shape:
            raise UserError(f"{folder} has a weight {name} that this model lacks. Export it from its trainer's class.")
        own[name].data = tensor


def _mapped(folder: Path, kind: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path in sorted(folder.glob(f"{kind}*.safetensors")):
        with safe_open(path, "pt") as file:
            values |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            values |= json.loads((file.metadata() or {}).get("others", "{}"))
    return values
