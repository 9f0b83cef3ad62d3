"""Checks of whole training runs. A real trainer takes a few steps, and its first is compared with the reference."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.core.files import cache_dir
from framework.core.log import read_log
from framework.core.private import torch_names
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.doctor import reference
from framework.doctor.check import Measurement
from framework.doctor.samples import sample_rows, write_model
from framework.engine import Engine
from framework.hooks import Hook, Trainer
from framework.models.towers import PEFT_PREFIX
from framework.ops.attention import choose_attention
from framework.ops.head import choose_head
from framework.trainers import EpochBasedTrainer, build_trainer

# A model's gradient has been through many roundings, so half precision gets twice the tolerance of one kernel.
TOLERANCES = {"fp32": 1e-4, "fp16": 8e-3, "bf16": 6e-2}
_OBJECTIVE_SETTINGS: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {"train.loss.beta": reference.BETA},
    "kto": {"train.loss.beta": reference.BETA},
    "embedding": {"train.loss.temperature": reference.TEMPERATURE, "model.pooling": "mean"},
}
# The first update is then the gradient itself, which can so be read from the weights under any strategy.
_OPTIMIZER = {"type": "SGD", "lr": 1.0, "weight_decay": 0.0, "options": {"grad_clip": None}}


@dataclass(frozen=True)
class TrainingRun:
    """A short run on a tiny model. Calling it runs it, on all ranks together.

    Attributes:
        runtime: The kind of device, and the precision.
        objective: `sft`, `dpo`, `kto` or `embedding`.
        model: The name of one of `samples.MODELS`.
        settings: Further config keys.
        promised: What the `start` line of the log must say. Anything else means that the run fell back.
        grouped_experts: Whether the experts must use torch's grouped product, in the run's precision.
    """

    runtime: Runtime
    objective: str = "sft"
    model: str = "dense"
    settings: Mapping[str, Any] = field(default_factory=dict)
    promised: Mapping[str, Any] = field(default_factory=dict)
    grouped_experts: bool = False

    def __call__(self) -> Measurement:
        # Each run makes its own choice of kernels, and so meets its own failures.
        choose_attention.cache_clear()
        choose_head.cache_clear()
        with distributed.entered_on_main(temporary_folder()) as name:
            folder = Path(name)
            distributed.run_on_main(lambda: write_model(self.model, folder / "model"))
            trainer = self._trainer(folder)
            first_step = _FirstStep(trainer.engine, self.grouped_experts)
            trainer.register_hook(first_step)
            trainer.train()
            (start,) = read_log(trainer.log.path, mode="start")
            steps = list(read_log(trainer.log.path, mode="train"))
            plain = reference.load_plain_model(self.objective, folder / "model", trainer.cfg.model.get("quantization"))
            loss, gradients = reference.loss_and_gradients(self.objective, plain, list(trainer.data.train.examples))
        if lora := trainer.cfg.model.get("lora"):
            gradients = _adapter_gradients(gradients, first_step.weights, lora["alpha"] / lora["r"])
        errors = {"the loss": abs(steps[0]["loss"] / loss - 1), **_gradient_errors(first_step.gradients, gradients)}
        path = ", ".join(str(start[part]) for part in ("attention", "head", "recurrence") if start[part])
        problems = self._fallbacks(start, first_step.products.dtypes)
        return Measurement(path, errors, TOLERANCES[self.runtime.precision], steps[-1]["tokens_per_second"], problems)

    def _trainer(self, folder: Path) -> EpochBasedTrainer:
        rows = sample_rows(self.objective)
        train = {
            "work_dir": str(folder / "run"),
            "max_epochs": 2,
            "precision": self.runtime.precision,
            "compile": False,
            "activation_checkpointing": False,
            "dataloader": {"global_batch_size": len(rows), "max_tokens": 128},  # Each rank gets several micro-batches.
            "optimizer": _OPTIMIZER,
            "lr_scheduler": {"type": "constant"},
            "checkpoint": {"period": {"interval": 2}},
            "logging": {"tensorboard": False},
        }
        cfg = {"device": self.runtime.device.type, "model": {"name_or_path": str(folder / "model")}, "train": train}
        options = {**_OBJECTIVE_SETTINGS[self.objective], **self.settings}
        return build_trainer(
            f"{self.objective}-trainer", {"cfg_file": cfg, "cfg_options": options, "train_dataset": rows}
        )

    def _fallbacks(self, start: Mapping[str, Any], grouped_dtypes: set[torch.dtype]) -> list[str]:
        found = [
            f"the run fell back: its {key} is {start[key]}, not {value}"
            for key, value in {"packing": "tree", **self.promised}.items()
            if start[key] != value
        ]
        if self.grouped_experts and grouped_dtypes != {self.runtime.dtype}:
            found.append(f"the experts did not run as grouped products in {self.runtime.precision}")
        return found


@contextmanager
def temporary_folder() -> Iterator[str]:
    """Make the folder only when the block is entered, which rank 0 alone does."""
    cache_dir().mkdir(parents=True, exist_ok=True)  # A worker's cache is removed even if the worker dies.
    with tempfile.TemporaryDirectory(dir=cache_dir()) as name:
        yield name


class _GroupedProducts(torch_names.TorchDispatchMode):
    """Notes the dtypes in which torch's grouped product is called."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(
        self,
        operation: Callable[..., object],
        types: object,
        arguments: tuple[Tensor, ...] = (),
        options: Mapping[str, object] | None = None,
    ) -> object:
        if operation is torch_names.grouped_mm.default:
            self.dtypes.add(arguments[0].dtype)
        return operation(*arguments, **options or {})


@dataclass(eq=False)
class _FirstStep(Hook):
    """Keeps the initial weights and the first gradients, whole and on the CPU."""

    engine: Engine
    watches_products: bool
    products: _GroupedProducts = field(default_factory=_GroupedProducts)
    watching: ExitStack = field(default_factory=ExitStack)

    def before_run(self, trainer: Trainer) -> None:
        self.weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.engine.named_weights()}
        if self.watches_products:
            trainer.cleanup.enter_context(self.watching).enter_context(self.products)

    def after_train_iter(self, trainer: Trainer) -> None:
        if trainer.step == 1:
            self.watching.close()
            updated = self.engine.named_weights()
            self.gradients = {name: self.weights[name] - tensor.detach().cpu() for name, tensor in updated}


def _adapter_gradients(
    gradients: Mapping[str, Tensor], adapter: Mapping[str, Tensor], scale: float
) -> dict[str, Tensor]:
    """Derive a new adapter's gradients from those of the full weights. B starts at 0, so A has none."""
    derived = {}
    for name, down in adapter.items():
        layer, is_down, _ = name.removeprefix(PEFT_PREFIX).partition(".lora_A.")
        if is_down:
            derived[name] = torch.zeros_like(down)
            derived[name.replace(".lora_A.", ".lora_B.")] = scale * gradients[f"{layer}.weight"] @ down.T
    return derived


def _gradient_errors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return each tensor's error. One whose gradient nearly vanishes is measured against a tenth of the mean norm."""
    floor = 0.1 * torch.stack([gradient.norm() for gradient in expected.values()]).mean()
    return {
        f"the gradient of {name}": float((actual[name] - gradient).norm() / gradient.norm().clamp(min=floor))
        for name, gradient in expected.items()
    }
