"""Muon for a model's hidden matrices and AdamW for its other parameters, as one optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import AdamW, Muon, Optimizer


class MuonWithAdamW(Optimizer):
    """Lets torch's two optimizers step on one list of groups and one state, which schedules and checkpoints use.

    Args:
        matrices: The parameter groups for Muon.
        others: Those for AdamW, which takes Muon's `lr` and `weight_decay`.
        arguments: Muon's arguments.
    """

    def __init__(self, matrices: list[dict[str, Any]], others: list[dict[str, Any]], **arguments: Any) -> None:
        muon = Muon(matrices, **arguments)
        adamw = AdamW(others, lr=muon.defaults["lr"], betas=(0.9, 0.95), weight_decay=muon.defaults["weight_decay"])
        self.parts = muon, adamw
        self.muon_groups = len(matrices)
        super().__init__([*muon.param_groups, *adamw.param_groups], {})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        # Loading a state dict replaces both the groups and the state.
        groups = self.param_groups[: self.muon_groups], self.param_groups[self.muon_groups :]
        for part, own_groups in zip(self.parts, groups, strict=True):
            part.param_groups = own_groups
            part.state = self.state
            part.step()
