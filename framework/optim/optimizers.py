"""OPTIMIZERS holds torch's classes. They run fused where they can."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.core.errors import ConfigError
from framework.core.registry import Registry

OPTIMIZERS = Registry("OPTIMIZERS")
for _name, _class in vars(torch.optim).items():
    if isinstance(_class, type) and issubclass(_class, Optimizer) and _class is not Optimizer:
        OPTIMIZERS.register_module(module_name=_name, module_cls=_class)

_UNUSABLE = {
    "LBFGS": "runs the model again inside a step",
    "SparseAdam": "takes sparse gradients only",
}


def build_optimizer(cfg: Mapping[str, Any], parameters: Sequence[Tensor]) -> Optimizer:
    kind = cfg["type"]
    if kind in _UNUSABLE:
        raise ConfigError(f"train.optimizer.type: {kind} {_UNUSABLE[kind]}, so it cannot train here. Use AdamW.")
    component = OPTIMIZERS.require(kind)
    arguments = {key: value for key, value in cfg.items() if key not in ("type", "options")}
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    device = parameters[0].device.type
    undecided = all(arguments.get(key) is None for key in ("fused", "foreach")) and not arguments.get("differentiable")
    has_kernel = device in ("cpu", "cuda") and component in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
    if undecided and has_kernel:
        arguments["fused"] = True
    try:
        return component(parameters, **arguments)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"train.optimizer: {kind} refuses its arguments: {error}") from None
