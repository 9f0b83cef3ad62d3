"""The interface between the loop and the devices, and its form for one process. It knows no objective."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.checkpoint.tensors import load_tensors, save_tensors
from framework.core.registry import Registry
from framework.losses import LossOutput

PARALLEL = Registry("PARALLEL")

LossFunction = Callable[[Any, Any], LossOutput]
"""From the module's output for a micro-batch, and that micro-batch, to its share of the step's loss."""


@PARALLEL.register_module(module_name="SingleProcess")
class Strategy(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Any) -> Any:
        return self.module(batch)

    def forward_backward(
        self, micro_batches: Sequence[Any], loss_function: LossFunction, scaler: torch.amp.GradScaler
    ) -> dict[str, float]:
        """Add the global batch's gradient to the parameters, and return its loss and logged figures."""
        sums: dict[str, Tensor] = {}
        for batch in micro_batches:
            share = loss_function(self(batch), batch)
            scaler.scale(share.loss).backward()
            for name, value in {"loss": share.loss, **share.figures}.items():
                sums[name] = value.detach() + sums.get(name, 0)
        return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))

    def clip_gradients(self, max_norm: float | None, norm_type: float = 2.0) -> float:
        """Clip by the norm of all gradients together, and return that norm as it was before."""
        parameters = [parameter for parameter in self.parameters() if parameter.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type)
        if max_norm is not None and norm > max_norm:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return float(norm)

    def save_tensors(self, folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
        """`model` is the part of `module` whose names the checkpoint uses, whatever wraps it."""
        save_tensors(folder, model, optimizer)

    def load_tensors(self, folder: Path, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        load_tensors(folder, model, optimizer)


def build_parallel(cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None) -> nn.Module:
    """Wrap `cfg["module"]` in the strategy that `cfg["type"]` names."""
    return PARALLEL.build_from_cfg(cfg, default_args=default_args)
