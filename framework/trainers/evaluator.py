"""`Evaluator`: the loss and the metrics of each validation set."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from framework.core import ConfigError, StepNotTaken, warn
from framework.core.progress import ProgressBar
from framework.core.runtime.device import not_finite_error
from framework.core.user_code import is_users
from framework.data import Batch, Example, GlobalBatches, TokenizedSet
from framework.data.image_records import ImageRecorder, marked_text
from framework.engine import Engine
from framework.metrics import Metric
from framework.objectives import Objective
from framework.run.work_folder import WorkFolder
from framework.trainers.row_groups import check_groups, row_groups
from framework.trainers.set_results import EvaluatedSet, Outputs, SetResults

EvaluationStep = Callable[[Batch], dict[str, Any]]
InvokeHook = Callable[[str], None]
# The report shows the first rows of a file of predictions.
_MOST_THUMBNAILS = 32


@dataclass(eq=False)
class Evaluator:
    """Runs the validation sets. Every rank sees all outputs, so the results are the same on any number of ranks.

    Attributes:
        keeps_outputs: Whether an evaluation leaves its outputs in `kept_sets`, by the name of each set.
        takes_training_rows: Whether the training set is evaluated, under the name `train`, in place of the others.
    """

    objective: Objective
    engine: Engine
    folder: WorkFolder
    keeps_outputs: bool = False
    takes_training_rows: bool = False
    kept_sets: dict[str, EvaluatedSet] = field(default_factory=dict)

    @property
    def sets(self) -> dict[str, TokenizedSet]:
        """The validation sets by name. A single one has the name ""."""
        data = self.objective.data
        return {"train": data.train} if self.takes_training_rows else data.val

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
        if self.sets:
            check_groups([data.examples for data in self.sets.values()], self.engine.cfg.evaluation.group_columns)

    def batches(self) -> Iterator[list[Example]]:
        """Yield the batches of all validation sets."""
        for data in self.sets.values():
            yield from self._batches(data)

    def metrics(self, data: TokenizedSet) -> list[Metric]:
        """Build fresh metrics that apply to the validation set."""
        metrics = map(self.objective.build_metric, self.engine.cfg.evaluation.metrics)
        return [metric for metric in metrics if _suits(metric, data)]

    def metric_builder(self, data: TokenizedSet, with_users: bool = True) -> Callable[[], list[Metric]]:
        """Return a function that does the same without looking at the rows again, perhaps for built-in metrics only."""
        sections = []
        for section in self.engine.cfg.evaluation.metrics:
            metric = self.objective.build_metric(section)
            if _suits(metric, data) and (with_users or not is_users(metric)):
                sections.append(section)
        return lambda: list(map(self.objective.build_metric, sections))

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
            results |= {qualified(set_name, key): value for key, value in set_results.items()}
            if predictions:
                self.folder.write_predictions(set_name, step, predictions)
                _warn_of_unfinished_reasoning(predictions)
        return results

    def _batches(self, data: TokenizedSet) -> Iterator[list[Example]]:
        return GlobalBatches(data.examples, self.engine.cfg.evaluation.dataloader.global_batch_size).batches()

    def _run_set(
        self, name: str, data: TokenizedSet, evaluation_step: EvaluationStep, invoke_hook: InvokeHook
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        make_step = partial(self.objective.prepare_step, data.examples, self.engine)
        has_loss = self.objective.has_loss(data)
        whole = SetResults(self.objective, self.engine, self.metrics(data), make_step if has_loss else None)
        group_columns = self.engine.cfg.evaluation.group_columns
        parts: list[tuple[Outputs, Batch]] = []
        predictions = []
        recorder = ImageRecorder(_MOST_THUMBNAILS)
        values_key = self.objective.values_key
        further_outputs = self.objective.whole_set_outputs(data, whole.metrics, self.engine)
        with ProgressBar(f"eval {name}".strip(), len(data.examples)) as bar:
            for batch in map(Batch, self._batches(data)):
                invoke_hook("before_val_iter")
                outputs = evaluation_step(batch)
                values = outputs.get(values_key)
                if isinstance(values, torch.Tensor) and not values.isfinite().all():
                    # A ranking of NaN would even look perfect.
                    raise StepNotTaken(f"in evaluation, {not_finite_error(self.engine.runtime)}")
                if "preds" in outputs:
                    predictions += self._prediction_lines(outputs, batch, recorder)
                if further_outputs is not None:
                    outputs = {**outputs, **further_outputs(batch)}
                whole.add(outputs, batch)
                if group_columns or self.keeps_outputs:
                    parts.append((outputs, batch))
                invoke_hook("after_val_iter")
                bar.advance(len(batch.examples))
        results = whole.results()
        if parts:
            evaluated = EvaluatedSet(self.objective, self.engine, self.metric_builder(data), whole.step, parts)
            for group, mask in row_groups(evaluated.rows, group_columns).items():
                results |= {qualified(group, key): value for key, value in evaluated.results(mask).items()}
            if self.keeps_outputs:
                self.kept_sets[name] = evaluated
        return results, predictions

    def _prediction_lines(
        self, outputs: Mapping[str, Any], batch: Batch, recorder: ImageRecorder
    ) -> list[dict[str, Any]]:
        preds = list(outputs["preds"])
        tgts = outputs.get("tgts", batch.notes.get("tgts", [None] * len(preds)))
        lines = [{"prediction": pred, "target": tgt} for pred, tgt in zip(preds, tgts, strict=True)]
        if len(replies := outputs.get("replies", ())) == len(lines):
            lines = [line | reply for line, reply in zip(lines, replies, strict=True)]
        rows = [row for row in batch.examples if row.has_gold_answer or len(lines) == len(batch.examples)]
        if len(rows) != len(lines):  # A user's `evaluation_step` has answered some other choice of rows.
            return lines
        if len(turns := outputs.get("turns", ())) == len(lines):
            lines = [line | {"turns": one} for line, one in zip(lines, turns, strict=True)]
        return [
            {"place": row.place, "prompt": self._prompt(row), **recorder.field(row.images), **line}
            for row, line in zip(rows, lines, strict=True)
        ]

    def _prompt(self, row: Example) -> str:
        turn = row.answers[0][-1]
        end = None if self.objective.predicts_without_generating else turn.last_answer
        return marked_text(self.objective.data.tokenizer, turn, stop=end)


def _suits(metric: Metric, data: TokenizedSet) -> bool:
    """A user's metric need not derive from `Metric`."""
    return not hasattr(metric, "suits") or metric.suits(data.examples)


def _warn_of_unfinished_reasoning(lines: Sequence[Mapping[str, Any]]) -> None:
    cut_off = [line for line in lines if line.get("finish_reason") == "length"]
    if 2 * sum("reasoning" in line and not line["prediction"] for line in cut_off) >= len(lines):
        warn(
            "at least half of the generated answers were cut off in their reasoning, and so are judged as empty. "
            "Raise evaluation.generation.max_new_tokens."
        )


def qualified(part: str, key: str) -> str:
    """Return the name of a result of the validation set or group of rows `part`, which is "" for the only one."""
    return f"{part}/{key}" if part else key
