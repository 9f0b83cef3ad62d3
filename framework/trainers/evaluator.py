"""`Evaluator`: the loss and the metrics of each validation set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from framework.core import ConfigError, StepNotTaken, warn
from framework.core.contracts import checked_metrics
from framework.core.progress import ProgressBar
from framework.core.runtime.device import not_finite_error
from framework.data import Batch, Example, GlobalBatches, TokenizedSet
from framework.engine import Engine, Step
from framework.engine.step import weighted_share
from framework.metrics import Metric
from framework.models import ModelOutput
from framework.objectives import Objective
from framework.run.work_folder import WorkFolder

EvaluationStep = Callable[[Batch], dict[str, Any]]
InvokeHook = Callable[[str], None]


@dataclass(eq=False)
class Evaluator:
    """Runs the validation sets. Every rank sees all outputs, so the results are the same on any number of ranks."""

    objective: Objective
    engine: Engine
    folder: WorkFolder

    @property
    def sets(self) -> dict[str, TokenizedSet]:
        """The validation sets by name. A single one has the name ""."""
        return self.objective.data.val

    def require_sets(self) -> None:
        """Raise a UserError if there is nothing to evaluate."""
        if not self.sets:
            raise ConfigError("dataset.val: there is nothing to evaluate. Set it, or dataset.val_ratio.")
        for data in self.sets.values():
            data.require_rows()

    def require_held_out(self, run: Mapping[str, Any], model: Path) -> None:
        """Refuse rows that `dataset.val_ratio` has drawn otherwise than for the run that trained `model`.

        Args:
            run: That run's identity, or the state of one of its checkpoints.
            model: The checkpoint or export that is about to be evaluated.
        """
        trained = run["contents"].get("dataset.train")
        if self.engine.cfg.dataset.val_ratio and trained not in (None, self.objective.data.train.fingerprint()):
            raise ConfigError(
                f"dataset.val_ratio: it does not leave the rows that {model} was trained on, so trained rows could "
                "count as held out. Restore that run's data, train.seed and the sections dataset and preprocessor, or "
                "set dataset.val_ratio=0 and name other rows in dataset.val."
            )

    def check_sets(self) -> None:
        """Let the objective name the metrics that a validation set cannot give."""
        for data in self.sets.values():
            self.objective.check_validation_data(data, self.metrics(data))

    def batches(self) -> Iterator[list[Example]]:
        """Yield the batches of all validation sets."""
        for data in self.sets.values():
            yield from self._batches(data)

    def metrics(self, data: TokenizedSet) -> list[Metric]:
        """Build fresh metrics that apply to the validation set. A user's metric need not derive from `Metric`."""
        metrics = map(self.objective.build_metric, self.engine.cfg.evaluation.metrics)
        return [metric for metric in metrics if not hasattr(metric, "suits") or metric.suits(data.examples)]

    @contextmanager
    def evaluating(self, invoke_hook: InvokeHook) -> Iterator[None]:
        """Turn dropout off, and call the hooks that come before and after an evaluation."""
        was_training = self.engine.strategy.training
        self.engine.strategy.eval()
        invoke_hook("before_val")
        invoke_hook("before_val_epoch")
        yield
        invoke_hook("after_val_epoch")
        invoke_hook("after_val")
        self.engine.strategy.train(was_training)

    @torch.no_grad()
    def run(self, evaluation_step: EvaluationStep, invoke_hook: InvokeHook, step: int) -> dict[str, float]:
        """Evaluate every set, and write any generated answers. A named set's results are called `name/result`."""
        results: dict[str, float] = {}
        for set_name, data in self.sets.items():
            set_results, predictions = self._run_set(set_name, data, evaluation_step, invoke_hook)
            results |= {_qualified(set_name, key): value for key, value in set_results.items()}
            if predictions:
                self.folder.write_predictions(set_name, step, predictions)
                _warn_of_unfinished_reasoning(predictions)
        return results

    def _batches(self, data: TokenizedSet) -> Iterator[list[Example]]:
        return GlobalBatches(data.examples, self.engine.cfg.evaluation.dataloader.global_batch_size).batches()

    def _run_set(
        self, name: str, data: TokenizedSet, evaluation_step: EvaluationStep, invoke_hook: InvokeHook
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        metrics = self.metrics(data)
        predictions = []
        loss = _SetLoss(self.objective, self.engine, data.examples)
        has_loss = self.objective.has_loss(data)
        values_key = self.objective.values_key
        with ProgressBar(f"eval {name}".strip(), len(data.examples)) as bar:
            for batch in map(Batch, self._batches(data)):
                invoke_hook("before_val_iter")
                outputs = evaluation_step(batch)
                values = outputs.get(values_key)
                if isinstance(values, torch.Tensor) and not values.isfinite().all():
                    # A ranking of NaN would even look perfect.
                    raise StepNotTaken(f"in evaluation, {not_finite_error(self.engine.runtime)}")
                if has_loss and values_key in outputs:
                    extras = {name: outputs[name] for name in self.engine.loaded.packed.head.extra_names}
                    loss.add(ModelOutput(outputs[values_key], extras), batch)
                if "preds" in outputs:
                    predictions += self._prediction_lines(outputs, batch)
                for metric in metrics:
                    if "preds" in outputs or not getattr(metric, "needs_text", False):
                        metric.add(outputs, batch)
                invoke_hook("after_val_iter")
                bar.advance(len(batch.examples))
        self.objective.complete_metrics(data, metrics, self.engine)
        results = loss.results()
        for metric in metrics:
            results.update(checked_metrics(metric.evaluate))
        return results, predictions

    def _prediction_lines(self, outputs: Mapping[str, Any], batch: Batch) -> list[dict[str, Any]]:
        preds = list(outputs["preds"])
        tgts = outputs.get("tgts", batch.notes.get("tgts", [None] * len(preds)))
        lines = [{"prediction": pred, "target": tgt} for pred, tgt in zip(preds, tgts, strict=True)]
        if len(replies := outputs.get("replies", ())) == len(lines):
            lines = [line | reply for line, reply in zip(lines, replies, strict=True)]
        rows = [row for row in batch.examples if row.has_gold_answer or len(lines) == len(batch.examples)]
        if len(rows) != len(lines):  # A user's `evaluation_step` has answered some other choice of rows.
            return lines
        last_turns = [row.answers[0][-1] for row in rows]
        prompts = [self.objective.data.tokenizer.decode(turn.input_ids[: turn.last_answer]) for turn in last_turns]
        return [
            {"place": row.place, "prompt": prompt, **line}
            for row, prompt, line in zip(rows, prompts, lines, strict=True)
        ]


@dataclass(eq=False)
class _SetLoss:
    """The loss of a validation set that is taken as one global batch, so that no batch size changes it.

    Only a loss that couples rows needs the outputs of all rows in memory.
    """

    objective: Objective
    engine: Engine
    rows: Sequence[Example]
    step: Step | None = None
    kept: list[ModelOutput] = field(default_factory=list)
    sums: dict[str, float] = field(default_factory=dict)

    def add(self, output: ModelOutput, batch: Batch) -> None:
        self.step = self.step or self.objective.prepare_step(self.rows, self.engine)
        if self.step.couples_rows:
            self.kept.append(output)
        else:
            self._add_share(output, batch, self.step)

    def results(self) -> dict[str, float]:
        if self.step is not None and self.step.couples_rows:
            self._add_share(ModelOutput.concatenate(self.kept), Batch(list(self.rows)), self.step)
        return self.sums

    def _add_share(self, output: ModelOutput, batch: Batch, step: Step) -> None:
        share = weighted_share(self.objective.loss, self.engine.loaded.packed.head, output, batch, step)
        for key, value in {"loss": share.loss, **share.metrics}.items():
            self.sums[key] = self.sums.get(key, 0.0) + float(value)


def _warn_of_unfinished_reasoning(lines: Sequence[Mapping[str, Any]]) -> None:
    cut_off = [line for line in lines if line.get("finish_reason") == "length"]
    if 2 * sum("reasoning" in line and not line["prediction"] for line in cut_off) >= len(lines):
        warn(
            "at least half of the generated answers were cut off in their reasoning, and so are judged as empty. "
            "Raise evaluation.generation.max_new_tokens."
        )


def _qualified(set_name: str, key: str) -> str:
    return f"{set_name}/{key}" if set_name else key
