"""One of each kind of component that you can add. `custom.json` trains with all of them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from framework import HOOKS, LAYOUTS, LOSSES, METRICS, PARALLEL, TRAINERS
from framework.data import Dialogue, Layout, RowError
from framework.hooks import Hook
from framework.losses import PreferenceLoss
from framework.metrics import Metric
from framework.parallel import DistributedDataParallel, Strategy
from framework.trainers import DpoTrainer


@LOSSES.register_module(module_name="squared-hinge")
class SquaredHinge(PreferenceLoss):
    """The square of what a pair's margin lacks of 1."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:  # Log-ratios to the reference.
        return torch.relu(1 - self.beta * (chosen - rejected)) ** 2


@METRICS.register_module(module_name="win-rate")
class WinRate(Metric):
    """How often the chosen answer is the more likely one, per token."""

    def __init__(self) -> None:
        self.wins: list[bool] = []

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        chosen, rejected = (outputs["logps"] / outputs["lengths"]).unbind(1)
        self.wins += (chosen > rejected).tolist()

    def merge(self, other: Self) -> None:
        self.wins += other.wins

    def evaluate(self) -> dict[str, float]:
        return {"win_rate": sum(self.wins) / len(self.wins)}


@HOOKS.register_module()
class SpikeHook(Hook):
    """Lists the steps whose gradient norm is above `limit`, in spikes.json."""

    def __init__(self, limit: float = 10.0) -> None:
        self.limit = limit
        self.steps: list[int] = []

    def after_train_iter(self, trainer: Any) -> None:
        if trainer.train_outputs["grad_norm"] > self.limit:
            self.steps.append(trainer.step)

    def after_run(self, trainer: Any) -> None:
        if trainer.is_main:  # A hook runs on every rank.
            Path(trainer.work_dir, "spikes.json").write_text(json.dumps(self.steps))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps = state_dict["steps"]


@TRAINERS.register_module(module_name="top-layer-dpo-trainer")
class TopLayerDpoTrainer(DpoTrainer):
    """DPO that trains only the last layer."""

    def build_model(self) -> nn.Module:
        model: Any = super().build_model()
        last = model.config.num_hidden_layers - 1
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(bool(re.search(rf"\.{last}\.", name)))
        return model


@LAYOUTS.register_module("dpo", "vote")
class Vote(Layout):
    """Two answers to a question, and which of them won: a or b."""

    fields = ("question", "a", "b", "winner")

    def read(self, row: Mapping[str, Any]) -> list[Any]:
        if row["winner"] not in ("a", "b"):
            raise RowError(f"field 'winner' is {row['winner']!r}. It should be a or b.")
        question = {"role": "user", "content": row["question"]}
        ranked = "ab" if row["winner"] == "a" else "ba"
        return [Dialogue([question, {"role": "assistant", "content": row[key]}]) for key in ranked]


@PARALLEL.register_module(module_name="HalfTrafficDDP")
def half_traffic_ddp(module: nn.Module, bucket_cap_mb: int = 25) -> Strategy:
    """DDP that sends its gradients in fp16."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    strategy = DistributedDataParallel(module, bucket_cap_mb=bucket_cap_mb)
    strategy.engine.register_comm_hook(None, fp16_compress_hook)
    return strategy
