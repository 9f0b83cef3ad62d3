"""`Objective` defines a kind of training: its rows, head, loss and evaluation. It does not depend on the strategy."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from framework.core.capabilities import Capability, declares, has_capability
from framework.core.config.checker import Checker
from framework.core.config.resolved import RunConfig
from framework.core.console import warn
from framework.core.errors import ConfigError, DataError
from framework.core.runtime.device import Runtime, upload
from framework.data import Batch, Encoder, Example, RowEncoder, RowParser, Rows, TokenizedSet
from framework.data.run_data import RunData
from framework.engine import CachedReference, Engine, GenerationSettings, ReferenceScores, Step
from framework.engine.live_reference import LiveReference
from framework.engine.model_setup import ModelSetup
from framework.hooks import Hook
from framework.losses import AnswerScores, Loss, LossOutput, Totals, build_loss
from framework.losses.base import checked_share
from framework.metrics import METRICS, Metric
from framework.models import Fingerprint, Generator, ModelOutput, ModelSource, PackedModel, build_scorer, model_source
from framework.models.end_token import cannot_learn_token
from framework.models.forward.probe import require_backward
from framework.models.lora import has_adapter


@dataclass(frozen=True)
class Defaults:
    """The values that an objective gives to keys that a config leaves out."""

    loss: str
    lr: float
    lora_lr: float
    metrics: tuple[str, ...] = ()
    global_batch_size: int = 8
    max_epochs: int = 1
    model: str = "causal-lm"


class Objective:
    """The base of every objective. As it stands, it gives a language model's label log-probabilities to a `Loss`.

    A subclass sets `layouts`, `loss_family` and `defaults`, and overrides what differs. The trainer calls
    `prepare_dataset` once for each data set. In each step it calls `prepare_step` once, and then `loss` for each
    micro-batch. Evaluation calls `eval_outputs` for each batch, and `prepare_step` and `loss` on the whole set.

    Attributes:
        criterion: The `Loss` that `train.loss` configures.
        data: The tokenizer and the data sets.
        reference: The reference model's scores, if the loss uses them.
    """

    layouts: ClassVar[str]
    """The group of LAYOUTS that reads its rows: `sft`, `dpo`, `kto`, `embedding`, or one that a plug-in registers."""
    extra_fields: ClassVar[tuple[str, ...]] = ()
    """Further fields that every row must have. Their values are kept in `Example.extras`."""
    loss_family: ClassVar[type[Loss]]
    """The class that `train.loss` must derive from."""
    defaults: ClassVar[Defaults]
    uses_dropout: bool = True
    """Whether the model's dropout is on in training."""
    unit_size: ClassVar[str] = "tokens"
    """The column of `Rows` that gives the number of tokens in a row's largest unit."""
    metric_input: ClassVar[str] = "logps"
    """What its evaluation gives to metrics. A metric that `reads` something else is refused."""
    values_key: ClassVar[str] = "token_logps"
    """The key under which `eval_outputs` returns `ModelOutput.values`."""
    progress_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    """The training metrics that the progress bar shows."""
    detail_metrics: ClassVar[str | None] = None
    """A regular expression for the metrics that are logged, but left out of the terminal."""
    marks: ClassVar[str] = "trained"
    """What `espalier preview` says of the tokens that `TokenSequence.trained` marks."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """Which of the config's keys for some trainers only, such as `train.rollout`, it takes."""
    samples_rows: bool = False
    """Whether `prepare_step` makes the rows that are trained. A loss's reference is then `live_reference`."""

    criterion: Loss
    data: RunData
    reference: ReferenceScores | None = None
    live_reference: LiveReference | None = None
    other_model: Fingerprint | None = None
    """The hash of a reference or a teacher that stays loaded, for the run's identity."""

    def __init__(self, cfg: RunConfig, source: ModelSource, runtime: Runtime) -> None:
        self.cfg, self.source, self.runtime = cfg, source, runtime

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        """Check the `own_keys`, and fill in their defaults. The rest of `cfg` has its defaults already."""

    def hooks(self) -> list[Hook]:
        """Return the hooks that a run of this objective needs besides the config's."""
        return []

    def users_components(self) -> list[Any]:
        """Return further functions or objects that shape the result. A run resumes only with the same code in them."""
        return []

    # Data

    @classmethod
    def field_names(cls, cfg: Mapping[str, Any]) -> set[str]:
        """Return the fields to which `dataset.columns` may give a column."""
        return cls.row_parser().field_names

    def set_up(self, tokenizer: Any = None, train_rows: Any = None, val_rows: Any = None) -> None:
        """Build the loss, and tokenize and prepare the data sets. The arguments replace those of the config."""
        self.criterion = self.build_loss()
        if tokenizer is None:
            tokenizer = self.source.load_tokenizer()
        elif self.source.new_tokens:
            raise ConfigError("model.new_tokens: they are added to the model's own tokenizer. Do not pass another.")
        parser = self.build_parser()
        self.data = RunData(self.cfg, self.source, tokenizer, parser, self.build_encoder, train_rows, val_rows)
        self.data.prepare(self.prepare_dataset)
        for rows in (data.examples for data in self.data.sets if self.criterion.couples_rows):
            if (is_weighted := rows.column("loss_weight") != 1).any():
                raise DataError(
                    f"{rows.first(is_weighted).place}: the row has a weight, and this loss compares rows with one "
                    "another, so it has no term for one row. Remove the weights, or choose another train.loss."
                )

    @classmethod
    def row_parser(cls, columns: Any = None) -> RowParser:
        return RowParser(cls.layouts, columns, cls.extra_fields)

    def build_parser(self) -> RowParser:
        """Return what reads this run's rows."""
        return self.row_parser(self.cfg.dataset.columns)

    def build_encoder(self, tokenizer: Any) -> RowEncoder:
        """Return what turns a parsed row into tokens."""
        section = self.cfg.to_dict()["preprocessor"]
        return Encoder(
            tokenizer, section["chat_template_kwargs"], section["train_turns"], section["overflow"] == "split"
        )

    def prepare_dataset(self, rows: Rows) -> Sequence[Example]:
        """Return the rows to train or evaluate on, given a data set's tokenized rows."""
        return rows

    def epoch_rows(self, epoch: int) -> Sequence[Example]:
        """Return the training rows of `epoch`, which counts from 0. Their number must not change."""
        return self.data.train.examples

    def check_training_data(self) -> None:
        """Warn of rows that do not suit the objective, or refuse them with a DataError. No weights are loaded yet."""

    # The model

    def pack(self, model: Any) -> PackedModel:
        """Give `model`, which is in fp32 on its device, a head, and check how its batches can be packed."""
        scorer = build_scorer(model, self.runtime, self.longest_sequence())
        require_backward(scorer)
        self._warn_of_untrained_end(model)
        if self.cfg.evaluation.generation is not None:
            Generator(scorer, [], None).check_model()
        return scorer

    def _warn_of_untrained_end(self, model: Any) -> None:
        for token in self.stop_tokens()[:1] if has_adapter(model) else ():
            if cannot_learn_token(model, token):
                warn(
                    f"model.lora: the end token {self.data.tokenizer.convert_ids_to_tokens(token)} was never trained "
                    "in this model, and the adapter leaves the output layer frozen, so it will not learn to stop. "
                    "Name the token in model.new_tokens, which trains its row, or start from an instruct model."
                )

    def units(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Return the pieces of which micro-batches are made. Only a loss that couples rows may have rows split."""
        return examples

    def largest_unit(self) -> int:
        """Return the number of tokens in the largest unit of any data set."""
        return max(data.examples.largest(self.unit_size) for data in self.data.sets)

    def longest_sequence(self) -> int:
        """Return a length that no sequence given to the model exceeds."""
        return self.data.longest

    def default_max_tokens(self) -> int:
        """Return the micro-batch size, in tokens, beyond which a larger one gains no speed."""
        return self.runtime.default_max_tokens

    def reserved_bytes(self, setup: ModelSetup) -> int:
        """Return the memory that other models than the trained one will take on each device."""
        return 0

    def load_other_models(self, engine: Engine) -> None:
        """Load those models. This is called once, after the memory is planned and before the trained one loads."""

    def stop_tokens(self) -> list[int]:
        """Return the tokens that end a generated answer."""
        return self.data.encoder.stop_tokens

    # A step

    def build_loss(self) -> Loss:
        return build_loss(self.cfg.train.loss)

    def cached_reference(self, engine: Engine) -> CachedReference | None:
        """Return what scores the run's rows before training, if anything does. It becomes `reference`."""
        if not self.criterion.uses_reference or self.samples_rows:
            return None
        return CachedReference(engine, self.other_source("ref_model"))

    def other_source(self, key: str) -> ModelSource | None:
        """Return the model of the config's section `key`, if it has that, after checking that it can read the rows."""
        if self.cfg[key] is None:
            return None
        source = model_source(self.cfg[key], key)
        vocabulary = source.load_tokenizer().get_vocab()
        own = self.data.tokenizer.get_vocab()
        if differing := [token for token in own if vocabulary.get(token) != own[token]]:
            token = min(differing, key=own.get)
            is_new = token in self.source.new_tokens
            raise ConfigError(
                f"{key}.name_or_path: its tokenizer differs from the model's, as for the token {token!r}. "
                + (f"Set {key}.new_tokens as well." if is_new else "Use one with the same vocabulary.")
            )
        self.data.check_model(source)
        return source

    def reference_row(self, example: Example) -> Example:
        """Return `example` with every answer that the reference model must score for it."""
        return example

    def prepare_step(self, rows: Sequence[Example], engine: Engine) -> Step:
        """Return all that the loss must know about the global batch `rows` before it sees any part of it.

        This runs once for each step, on every rank and with the same rows. It may call `engine.forward` and
        `engine.generate`. In evaluation, `rows` is a whole validation set, whose rows are loaded as they are read.
        """
        passes_outputs_on = all(has_capability(method, Capability.LINEAR) for method in (self.loss, self.scores))
        is_linear = passes_outputs_on and self.criterion.is_sum_of_outputs and not any(map(_has_weights, rows))
        return Step(rows, self.totals(rows, engine), self.criterion.couples_rows, is_linear)

    def totals(self, rows: Sequence[Example], engine: Engine) -> Totals:
        """Return the `totals` of `prepare_step`: the numbers of rows and of labels in the global batch."""
        row_count: float = 0
        labels: list[float] = []
        for row in rows:
            weight = 1 if row.weight == 1 else row.weight  # Without weights, the counts stay whole numbers.
            counts = [weight * sum(sequence.label_weight for sequence in answer) for answer in row.answers]
            labels = [sum(pair) for pair in zip(labels, counts, strict=True)] if labels else counts
            row_count += weight
        return Totals(row_count, tuple(labels))

    @declares(Capability.LINEAR, Capability.KNOWN_METRICS)
    def loss(self, output: ModelOutput, batch: Batch, step: Step) -> LossOutput:
        """Return a micro-batch's share of the step's loss and metrics.

        The shares of all micro-batches are added up. So divide sums by the counts in `step`, never by those of
        `batch`, and the result will not depend on how the global batch was split. The caller applies the rows' weights.

        Args:
            output: The model's output for `batch`. For a language model, `output.values` has the shape (labels,).
            batch: The rows of the micro-batch, or all rows if `step.couples_rows`.
            step: What `prepare_step` returned.
        """
        return checked_share(self.criterion.__call__, self.scores(output.values, batch), step.totals)

    @declares(Capability.LINEAR)
    def scores(self, values: Tensor, batch: Batch) -> Any:
        """Return the first argument of the `Loss`: here an `AnswerScores`, with the reference's scores if any."""
        reference = None if self.reference is None else upload(self.reference.logprobs(batch), values.device)
        is_desirable = [desirable for example in batch.examples for desirable in example.desirable]
        weights = None if batch.label_weights is None else upload(batch.label_weights, values.device)
        return AnswerScores(values, batch.label_counts, reference, is_desirable or None, weights)

    # Evaluation

    @declares(Capability.KNOWN_METRICS)
    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return what the metrics are given for one batch of validation rows.

        Returns:
            `logps` and `lengths`, each of shape (rows, answers), `token_logps` of shape (labels,), and the head's
            extras. With generation there are also `preds` and `tgts`: lists of text for the rows that have a target.
            If the head does not give a value for each label, there are only its extras and, under `values_key`, its
            values.
        """
        max_tokens = self.eval_max_tokens(engine)
        output = engine.forward(batch.examples, max_tokens)
        if output.values.shape != (sum(sequence.label_count for sequence in batch.sequences),):
            self._refuse_logps_metrics()
            return {self.values_key: output.values, **output.extras}
        scores = self.scores(output.values, batch)
        outputs = {"logps": scores.logps, "lengths": scores.lengths, "token_logps": scores.token_logps, **output.extras}
        return outputs | self.generated_outputs(batch, engine)

    def generated_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `preds` and `tgts`, if evaluation generates and any row has a target."""
        outputs, max_tokens = {}, self.eval_max_tokens(engine)
        last_turns = [example.answers[0][-1] for example in batch.examples if example.has_target]
        if self.cfg.evaluation.generation is not None and last_turns:
            prompts = [turn.input_ids[: turn.last_answer] for turn in last_turns]
            targets = [engine.generator.until_stop(turn.input_ids[turn.last_answer :].tolist()) for turn in last_turns]
            settings = GenerationSettings(self.cfg.evaluation.generation.max_new_tokens, max_tokens)
            outputs["preds"] = [self.data.decode(answer) for answer in engine.generate(prompts, settings)]
            outputs["tgts"] = batch["tgts"] = [self.data.decode(target) for target in targets]
        return outputs

    def _refuse_logps_metrics(self) -> None:
        sections: Any = self.cfg.evaluation.metrics
        for section in sections:
            if getattr(self.build_metric(section), "reads", None) == "logps":
                raise ConfigError(
                    f"evaluation.metrics: '{section.type}' needs the log-probability of each label, which the head of "
                    f"{type(self).__name__} does not give. Remove it."
                )

    def eval_max_tokens(self, engine: Engine) -> int:
        """Return the size of evaluation's micro-batches, in tokens."""
        configured = self.cfg.evaluation.dataloader.max_tokens
        return engine.budget.plan.max_tokens if configured == "auto" else configured

    def build_metric(self, section: Mapping[str, Any]) -> Metric:
        """Build one entry of `evaluation.metrics`."""
        return METRICS.build_from_cfg(section)

    def has_loss(self, data: TokenizedSet) -> bool:
        """Return whether the loss can be computed on this validation set."""
        return True

    def loss_metric_names(self, data: TokenizedSet) -> list[str]:
        """Return the names of the metrics that the loss reports on this validation set."""
        return list(self.criterion.metric_names)

    def check_validation_data(self, data: TokenizedSet, metrics: Sequence[Metric]) -> None:
        """Warn if `metrics`, the ones that apply to a validation set, are fewer than the user asked for."""
        sections: Any = self.cfg.evaluation.metrics
        is_users_choice = [section.type for section in sections] != list(self.defaults.metrics)
        if is_users_choice and len(metrics) < len(sections):
            warn(f"no row of {data.name} has a target to generate, so it gets no metric on generated text.")

    def is_detail(self, metric_name: str) -> bool:
        """Return whether this metric is left out of the terminal."""
        return self.detail_metrics is not None and re.search(self.detail_metrics, metric_name) is not None


def _has_weights(row: Example) -> bool:
    return row.weight != 1 or any(sequence.weights is not None for sequence in row.sequences)
