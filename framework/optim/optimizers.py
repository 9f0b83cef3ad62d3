"""Registers the optimizers of `torch.optim` and `AdamW8bit`, and builds the one that a config names."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.core.errors import ConfigError
from framework.core.registry import Registry
from framework.optim.adamw8bit import AdamW8bit

OPTIMIZERS = Registry("OPTIMIZERS")
for _name, _class in vars(torch.optim).items():
    if isinstance(_class, type) and issubclass(_class, Optimizer) and _class is not Optimizer:
        OPTIMIZERS.register_module(module_name=_name, module_cls=_class)
OPTIMIZERS.register_module(module_name="AdamW8bit", module_cls=AdamW8bit)

_FUSED_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_UNSUPPORTED_REASONS = {
    "LBFGS": "runs the model again inside a step",
    "SparseAdam": "takes sparse gradients only",
}


def build_optimizer(cfg: Mapping[str, Any], parameters: Sequence[Tensor]) -> Optimizer:
    """Build the optimizer of a checked `train.optimizer` section.

    Adam, AdamW and SGD use their fused kernels on CPU and CUDA, unless the section chooses an implementation.

    Args:
        cfg: The section. Every key but `type` and `options` is passed to the optimizer's constructor.
        parameters: The tensors to train.

    Raises:
        ConfigError: If the optimizer cannot be used in this training loop, or refuses its arguments.
    """
    name = cfg["type"]
    if name in _UNSUPPORTED_REASONS:
        raise ConfigError(
            f"train.optimizer.type: {name} {_UNSUPPORTED_REASONS[name]}, so it cannot train here. Use AdamW."
        )
    optimizer_class = OPTIMIZERS.require(name)
    arguments = {key: value for key, value in cfg.items() if key not in ("type", "options")}
    # JSON has no tuples, which torch expects for arguments such as `betas`.
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
    device_type = parameters[0].device.type
    has_fused_kernel = device_type in ("cpu", "cuda") and optimizer_class in _FUSED_OPTIMIZERS
    # torch cannot run fused SGD on FSDP's sharded tensors.
    is_sharded_sgd = optimizer_class is torch.optim.SGD and hasattr(parameters[0], "to_local")
    if has_fused_kernel and not is_sharded_sgd and not _chooses_implementation(arguments):
        arguments["fused"] = True
    try:
        return optimizer_class(parameters, **arguments)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"train.optimizer: {name} refuses its arguments: {error}") from None


def _chooses_implementation(arguments: Mapping[str, Any]) -> bool:
    if arguments.get("differentiable"):
        return True
    return arguments.get("fused") is not None or arguments.get("foreach") is not None
