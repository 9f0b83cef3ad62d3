"""Evaluation: forward over each validation set, and by generation where a metric wants text."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from framework.checkpoint import Checkpoint, open_checkpoint
from framework.core.console import say, warn
from framework.core.errors import ConfigError, UserError
from framework.core.progress import ProgressBar
from framework.data import Batch, Example, Sampler, TokenizedSet
from framework.metrics import METRICS, Metric
from framework.models import Generator
from framework.trainers.base import BaseTrainer


class EvaluatingTrainer(BaseTrainer):
    metric_values: dict[str, float] | None = None
    """The results of the latest evaluation."""
    baseline_values: dict[str, float] | None = None
    evaluated_step: int | None = None
    """The latest step after which the run evaluated."""
    outputs_key = "token_logps"
    """Where `evaluation_step` puts what the loss is computed from."""

    def evaluate(self, checkpoint_path: str | os.PathLike[str] | Checkpoint | None = None) -> dict[str, float]:
        """The loss, the objective's figures and the metrics, of the present weights or of a checkpoint's.

        The results of a named validation set are called `name/result`.
        """
        self.require_validation()
        checkpoint = checkpoint_path
        if isinstance(checkpoint, str | os.PathLike):
            checkpoint = open_checkpoint(Path(checkpoint))
        self.fill_reference(self.val_batches(), sum(len(data.examples) for data in self.data.val.values()))
        if checkpoint is not None:
            self._load_weights(checkpoint)
        was_training = self.strategy.training
        self.strategy.eval()
        self.invoke_hook("before_val")
        self.invoke_hook("before_val_epoch")
        self.metric_values = {
            _qualified(name, key): value
            for name, data in self.data.val.items()
            for key, value in self._evaluate_set(name, data).items()
        }
        self.invoke_hook("after_val_epoch")
        self.invoke_hook("after_val")
        self.strategy.train(was_training)
        return self.metric_values

    def evaluate_baseline(self) -> dict[str, float]:
        """The same results for the summary alone, which no hook sees."""
        hooks, kept, self.hooks = self.hooks, self.metric_values, []
        try:
            self.baseline_values = self.evaluate()
            return self.baseline_values
        finally:
            self.hooks, self.metric_values = hooks, kept

    def evaluation_step(self, data: Batch) -> dict[str, Any]:
        """What the metrics get for one batch of rows. `preds` and `tgts` cover the rows that have a target."""
        budget = self.evaluation_tokens
        scores = self.scores(self.outputs(data.examples, budget), data)
        outputs: dict[str, Any] = {"logps": scores.logps, "lengths": scores.lengths, "token_logps": scores.token_logps}
        last = [example.answers[0][-1] for example in data.examples if example.has_target]
        if self.cfg.evaluation.generation is not None and last:
            prompts = [sequence.input_ids[: sequence.last_answer] for sequence in last]
            targets = [
                self.generator.until_stop(sequence.input_ids[sequence.last_answer :].tolist()) for sequence in last
            ]
            limits = {"max_new_tokens": self.cfg.evaluation.generation.max_new_tokens, "max_tokens": budget}
            answers = self.strategy.generate(partial(self.generator, **limits), prompts)
            outputs["preds"] = [self._text(answer) for answer in answers]
            outputs["tgts"] = data["tgts"] = [self._text(target) for target in targets]
        return outputs

    @property
    def evaluation_tokens(self) -> int:
        budget = self.cfg.evaluation.dataloader.max_tokens
        return self.max_tokens if budget == "auto" else budget

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.scorer, self.stop_tokens, self.data.positions)

    @property
    def stop_tokens(self) -> list[int]:
        return self.data.encoder.stop_tokens

    def require_validation(self) -> None:
        if not self.data.val:
            raise ConfigError("dataset.val: there is nothing to evaluate. Set it, or dataset.val_ratio.")
        for data in self.data.val.values():
            data.require_rows()

    def report_evaluation(self) -> None:
        """Name the metrics that the user asked for and that a validation set cannot give."""
        sections = self.cfg.evaluation.metrics
        if [section.type for section in sections] == list(self.objective.metrics):
            return
        for data in self.data.val.values():
            if len(self.metrics(data)) < len(sections):
                warn(f"no row of {data.name} has a target to generate, so it gets no metric on generated text.")

    def metric_names(self) -> list[str] | None:
        """The keys that `evaluate` will return, or None if users' code has a say in them."""
        deciding = type(self).evaluate, type(self).evaluation_step, type(self.loss).__call__
        if not all(method.__module__.startswith("framework.") for method in deciding):
            return None
        names = []
        for name, data in self.data.val.items():
            keys = ["loss", *self.loss_metric_names(data)] if self.has_loss(data) else []
            for metric in self.metrics(data):
                if not isinstance(metric, Metric) or not metric.declared_names():
                    return None
                keys += metric.names
            names += [_qualified(name, key) for key in keys]
        return names

    def has_loss(self, data: TokenizedSet) -> bool:
        """Whether the loss can be computed on a validation set."""
        return True

    def loss_metric_names(self, data: TokenizedSet) -> list[str]:
        return list(self.loss.metric_names)

    def val_batches(self) -> Iterator[list[Example]]:
        return (batch for data in self.data.val.values() for batch in self._batches(data))

    def started_from_this_model(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.state["contents"]["model.name_or_path"] == self.initial_model.weights

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        if not self.started_from_this_model(checkpoint):
            raise UserError(f"{checkpoint.path} was trained from another model. Set model.name_or_path to that one.")
        if (lora := checkpoint.state["config"]["model"].get("lora")) != self.cfg.to_dict()["model"].get("lora"):
            raise ConfigError(f"model.lora: {checkpoint.path} was trained with {json.dumps(lora)}. Set it to that.")
        self.strategy.load_tensors(checkpoint.path, self.model)
        self.step = checkpoint.state["step"]
        say(f"evaluating {checkpoint.path}")

    def _batches(self, data: TokenizedSet) -> Iterator[list[Example]]:
        return Sampler(data.examples, self.cfg.evaluation.dataloader.global_batch_size).batches()

    def metrics(self, data: TokenizedSet) -> list[Metric]:
        """New ones, for an evaluation of `data`. A user's need not derive from `Metric`."""
        metrics = map(self.build_metric, self.cfg.evaluation.metrics)
        return [metric for metric in metrics if not hasattr(metric, "suits") or metric.suits(data.examples)]

    def build_metric(self, section: Mapping[str, Any]) -> Metric:
        return METRICS.build_from_cfg(section)

    @torch.no_grad()
    def _evaluate_set(self, name: str, data: TokenizedSet) -> dict[str, float]:
        metrics, parts, predictions = self.metrics(data), [], []
        with ProgressBar(f"eval {name}".strip(), len(data.examples)) as bar:
            for batch in map(Batch, self._batches(data)):
                self.invoke_hook("before_val_iter")
                outputs = self.evaluation_step(batch)
                if self.outputs_key in outputs:
                    parts.append(outputs[self.outputs_key])
                if "preds" in outputs:
                    predictions += self._prediction_lines(outputs, batch)
                for metric in metrics:
                    if "preds" in outputs or not getattr(metric, "needs_text", False):
                        metric.add(outputs, batch)
                self.invoke_hook("after_val_iter")
                bar.advance(len(batch.examples))
        results = {}
        if parts and self.has_loss(data):
            # The whole set is one global batch, so that losses that couple rows do not depend on the batch size.
            rows = list(data.examples)
            whole = self.loss(self.scores(torch.cat(parts), Batch(rows)), self.totals(rows))
            results = {key: float(value) for key, value in {"loss": whole.loss, **whole.metrics}.items()}
        for metric in metrics:
            results.update(metric.evaluate())
        if predictions:
            self.folder.write_predictions(name, self.step, predictions)
        return results

    def _prediction_lines(self, outputs: Mapping[str, Any], batch: Batch) -> list[dict[str, Any]]:
        preds = list(outputs["preds"])
        tgts = outputs.get("tgts", batch.notes.get("tgts", [None] * len(preds)))
        lines = [{"prediction": pred, "target": tgt} for pred, tgt in zip(preds, tgts, strict=True)]
        rows = [row for row in batch.examples if row.has_target or len(lines) == len(batch.examples)]
        if len(rows) != len(lines):  # An override that answers other rows than ours.
            return lines
        sequences = [row.answers[0][-1] for row in rows]
        prompts = [self.tokenizer.decode(sequence.input_ids[: sequence.last_answer]) for sequence in sequences]
        return [
            {"place": row.place, "prompt": prompt, **line}
            for row, prompt, line in zip(rows, prompts, lines, strict=True)
        ]

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def _qualified(set_name: str, key: str) -> str:
    return f"{set_name}/{key}" if set_name else key
