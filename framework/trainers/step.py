"""One optimizer step on a global batch."""

import gc
import math
import operator
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework.core.errors import TrainingError, bullets
from framework.core.runtime import distributed
from framework.core.runtime.device import is_out_of_memory, seed_everything
from framework.data import Batch, Example
from framework.losses import LossOutput
from framework.models.forward.activation_checkpointing import enable_activation_checkpointing
from framework.parallel import LossFunction, Strategy
from framework.trainers.base import BaseTrainer
from framework.trainers.output import ExportingTrainer

Cut = tuple[Sequence[Example], list[Batch]]
"""A global batch's units, and this rank's micro-batches of them."""


class SteppingTrainer(ExportingTrainer):
    train_outputs: dict[str, float]
    """The loss and figures of the latest step. A hook may add its own before they are logged."""
    optimizer: Optimizer
    scaler: torch.amp.GradScaler
    _ahead: tuple[tuple[list[Example], int, Future[Cut]], ...] = ()

    def train_step(self, model: Strategy, inputs: list[Example]) -> dict[str, float]:
        """One optimizer step on the global batch `inputs`. Sets `train_outputs`, and returns them."""
        while True:
            metrics = self._gradients(model, inputs)
            try:
                norm = model.update(self.scaler) if math.isfinite(metrics["loss"]) else math.nan
            except RuntimeError as error:
                raise self.budget.exhausted(self.step + 1) if is_out_of_memory(error) else error from None
            if math.isfinite(norm):
                break
            model.zero_grad()
            if not math.isfinite(metrics["loss"]) or self.scaler.get_scale() <= 1:
                raise TrainingError(
                    f"step {self.step + 1} gave loss {metrics['loss']} and gradient norm {norm}, so the weights were "
                    "not updated. Lower train.optimizer.lr, or look at the step's rows:\n"
                    + bullets([row.place for row in inputs])
                )
            # fp16 overflowed. The step is taken again at a smaller scale, rather than skipped with its rows.
            self.scaler.update(self.scaler.get_scale() / 2)
        lr = float(self.optimizer.param_groups[0]["lr"])
        self.train_outputs = {"loss": metrics.pop("loss"), "grad_norm": norm, "lr": lr, **metrics}
        return self.train_outputs

    def prepare_ahead(self, rows: list[Example], pool: ThreadPoolExecutor) -> None:
        """Lay the next step's micro-batches out, in pinned memory, while the present step runs."""
        self._ahead = *self._ahead[-1:], (list(rows), self.max_tokens, pool.submit(self._cut, self.strategy, rows))

    def _cut(self, model: Strategy, rows: list[Example]) -> Cut:
        units = self.units(rows)
        micro_batches = model.cut(units, self.max_tokens)
        for batch in micro_batches:
            self.scorer.prepared(batch)
        return units, micro_batches

    def _prepared(self, model: Strategy, rows: list[Example]) -> Cut:
        for theirs, max_tokens, cut in self._ahead:
            if max_tokens == self.max_tokens and len(theirs) == len(rows) and all(map(operator.is_, theirs, rows)):
                return cut.result()
        return self._cut(model, rows)

    def _gradients(self, model: Strategy, rows: list[Example]) -> dict[str, float]:
        while True:
            units, micro_batches = self._prepared(model, rows)
            try:
                loss_function = self._loss_function(rows, units, micro_batches)
                with self.scorer.summed(self.loss.is_sum_of_outputs and type(self).scores is BaseTrainer.scores):
                    return model.forward_backward(micro_batches, loss_function, self.scaler)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            if distributed.world_size() > 1 or model.shards:  # The other ranks are in the middle of this step.
                raise self.budget.exhausted(self.step + 1)
            model.zero_grad()
            gc.collect()
            self.runtime.empty_cache()
            self.budget.shrink(micro_batches, self.step + 1)
            if self.budget.plan.recompute:
                enable_activation_checkpointing(self.model)
            self.seed_step()

    def _loss_function(
        self, rows: Sequence[Example], units: Sequence[Example], micro_batches: Sequence[Batch]
    ) -> LossFunction:
        """Gives each micro-batch its share of the global batch's loss."""
        totals = self.totals(rows)
        if not self.loss.couples_rows:
            return lambda outputs, batch: self.loss(self.scores(outputs, batch), totals)

        places = dict(zip(map(id, micro_batches), self.scorer.places(units, micro_batches), strict=True))

        def differentiate(all_outputs: Tensor) -> tuple[LossOutput, Tensor]:
            output = self.loss(self.scores(all_outputs.requires_grad_(), Batch(rows)), totals)
            return output.detached(), torch.autograd.grad(output.loss, all_outputs)[0]

        def share(whole: LossOutput, slopes: Tensor, outputs: Tensor, batch: Batch) -> LossOutput:
            """Carries the loss's gradient in the outputs back. One micro-batch reports the loss for all."""
            carrier = ((outputs - outputs.detach()) * slopes[places[id(batch)]]).sum()
            counted = any(unit is units[0] for unit in batch.examples)
            metrics = {name: value * counted for name, value in whole.metrics.items()}
            return LossOutput(carrier + whole.loss * counted, metrics)

        if set(distributed.gather(len(micro_batches))) == {1}:
            return lambda outputs, batch: share(
                *differentiate(self.strategy.gather(units, [batch], [outputs.detach()])), outputs, batch
            )
        # Otherwise a first pass collects the outputs, with the same dropout as the second.
        self.seed_step()
        all_outputs = self.strategy.collect(units, micro_batches)
        self.seed_step()
        return partial(share, *differentiate(all_outputs))

    def seed_step(self) -> None:
        stream = self.strategy.dropout_stream
        seed_everything(self.cfg.train.seed, self.step, *[stream] * bool(stream))
