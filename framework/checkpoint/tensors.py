"""A model's trained tensors and its optimizer's state, stored under the model's own names for them."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.core.errors import UserError

MODEL_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"


def save_tensors(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    save_file({name: tensor.detach().contiguous() for name, tensor in _changing(model).items()}, folder / MODEL_FILE)
    tensors, others = {}, {}
    for name, parameter in model.named_parameters():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = value.contiguous()
            else:
                others[f"{name}/{key}"] = value
    save_file(tensors, folder / OPTIMIZER_FILE, metadata={"others": json.dumps(others)})


@torch.no_grad()
def load_tensors(folder: Path, model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Restore weights and optimizer state. The optimizer keeps its present settings, such as the learning rate."""
    targets = _changing(model)
    with safe_open(folder / MODEL_FILE, "pt") as file:
        if odd := sorted(set(file.keys()) ^ set(targets)):
            raise UserError(f"{folder} trained other weights than this model does, such as {odd[0]}. Use a new folder.")
        for name, target in targets.items():
            target.copy_(file.get_tensor(name))
    if optimizer is None:
        return

    with safe_open(folder / OPTIMIZER_FILE, "pt") as file:
        # Cloned, or the state would stay mapped to a file that pruning is about to delete.
        values = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        values |= json.loads(file.metadata()["others"])
    ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = {id(parameter): number for number, parameter in enumerate(ordered)}
    parameters = dict(model.named_parameters())
    state: dict[int, dict[str, Any]] = {}
    for entry, value in values.items():
        name, _, key = entry.rpartition("/")
        state.setdefault(numbers[id(parameters[name])], {})[key] = value
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """What training can change. Frozen weights are read from the base model again."""
    persistent = model.state_dict().keys()
    tensors: dict[str, Tensor] = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return tensors | {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
