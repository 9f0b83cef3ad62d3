"""Registers the optimizers of `torch.optim` and `AdamW8bit`, and builds the one that a config names."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.config import OptimizerSection
from framework.core import ConfigError, Registry
from framework.core.runtime.device import has_bf16
from framework.optim.adamw8bit import AdamW8bit
from framework.optim.muon import MuonWithAdamW

OPTIMIZERS = Registry("OPTIMIZERS")
for _name, _class in inspect.getmembers(torch.optim, inspect.isclass):
    if issubclass(_class, Optimizer) and _class is not Optimizer:
        OPTIMIZERS.register_module(module_name=_name, module_cls=_class)
OPTIMIZERS.register_module(module_name="AdamW8bit", module_cls=AdamW8bit)

_FUSED_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_UNSUPPORTED_REASONS = {
    "LBFGS": "runs the model again inside a step",
    "SparseAdam": "takes sparse gradients only",
}


class Role(NamedTuple):
    """What decides how a parameter is updated.

    Attributes:
        group: Its index in `train.optimizer.options.groups`, if it belongs to one.
        is_hidden_matrix: Whether it is a matrix inside a layer or of an adapter, which is what Muon is made for.
    """

    group: int | None = None
    is_hidden_matrix: bool = True


def build_optimizer(
    section: OptimizerSection, parameters: Sequence[Tensor], roles: Sequence[Role] | None = None
) -> Optimizer:
    """Build the optimizer of a checked `train.optimizer` section.

    Adam, AdamW and SGD use their fused kernels on CPU and CUDA, unless the section chooses an implementation.

    Args:
        section: The section. Every key but `type` and `options` is passed to the optimizer's constructor.
        parameters: The tensors to train.
        roles: The role of each of them. Without these, all are in one group.

    Raises:
        ConfigError: If the optimizer cannot be used in this training loop, or refuses its arguments.
    """
    name = section.type
    if name in _UNSUPPORTED_REASONS:
        raise ConfigError(
            f"train.optimizer.type: {name} {_UNSUPPORTED_REASONS[name]}, so it cannot train here. Use AdamW."
        )
    if not parameters:
        raise ConfigError(
            "model: none of its parameters requires a gradient, so nothing would be trained. Unfreeze some, or load a "
            "peft adapter with is_trainable=True."
        )
    optimizer_class = OPTIMIZERS.require(name)
    arguments = {key: value for key, value in section.items() if key not in ("type", "options")}
    # JSON has no tuples, which torch expects for arguments such as `betas`.
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    has_fused_kernel = _has_fused_kernel(optimizer_class, parameters[0].device.type)
    # torch cannot run fused SGD on FSDP's sharded tensors.
    is_sharded_sgd = optimizer_class is torch.optim.SGD and hasattr(parameters[0], "to_local")
    chooses_kernel = any(arguments.get(key) is not None for key in ("fused", "foreach"))
    if has_fused_kernel and not (is_sharded_sgd or chooses_kernel or arguments.get("differentiable")):
        arguments["fused"] = True
    members = list(zip(parameters, roles or [Role()] * len(parameters), strict=True))
    try:
        if optimizer_class is torch.optim.Muon and not all(role.is_hidden_matrix for _, role in members):
            matrices = [(parameter, role) for parameter, role in members if role.is_hidden_matrix]
            others = [(parameter, role) for parameter, role in members if not role.is_hidden_matrix]
            return MuonWithAdamW(_groups(section, matrices), _groups(section, others), **arguments)
        is_grouped = roles and section.options.groups
        return optimizer_class(_groups(section, members) if is_grouped else parameters, **arguments)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"train.optimizer: {name} refuses its arguments: {error}") from None


def _has_fused_kernel(optimizer_class: type, device_type: str) -> bool:
    if device_type == "npu":
        # AdamW's is the only one in every release of torch-npu, and it needs a 910B or later, as bf16 does. It neither
        # unscales gradients nor skips a step that overflows, so the strategy must do both before it steps.
        return optimizer_class is torch.optim.AdamW and has_bf16(device_type)
    return device_type in ("cpu", "cuda") and optimizer_class in _FUSED_OPTIMIZERS


def _groups(section: OptimizerSection, members: Sequence[tuple[Tensor, Role]]) -> list[dict[str, Any]]:
    """Return torch's parameter groups. The default one comes first even if it is empty, since its rate is logged."""
    groups: list[dict[str, Any]] = [{"params": [parameter for parameter, role in members if role.group is None]}]
    for index, group in enumerate(section.options.groups):
        parameters = [parameter for parameter, role in members if role.group == index]
        if parameters:
            settings = {"params": parameters, "lr": group.lr, "weight_decay": group.weight_decay}
            groups.append({name: value for name, value in settings.items() if value is not None})
    return groups
