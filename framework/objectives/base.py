"""`Objective` defines a kind of training: its rows, head, loss and evaluation. It does not depend on the strategy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from torch import Tensor

from framework.checkpoint import Checkpoint
from framework.config import Checker, RunConfig
from framework.core import Capability, ConfigError, DataError, Model, declares, has_capability, warn
from framework.core.runtime.device import Runtime, upload
from framework.data import Batch, Example, Feedback, Rows, RunData, TokenizedSet
from framework.engine import CachedReference, Engine, LiveReference, Step, Workload
from framework.generation.generator import Generator
from framework.hooks import Display, Hook
from framework.losses import AnswerScores, Loss, LossOutput, Totals, build_loss
from framework.losses.base import checked_share
from framework.metrics import Metric
from framework.models import ModelOutput, ModelSource, PackedModel, pack_language_model
from framework.models.forward.probe import require_backward
from framework.models.forward.tree_support import rope_switch
from framework.objectives.metric_inputs import MetricInputs, build_metric
from framework.objectives.row_reader import RowReader
from framework.objectives.second_model import second_model


@dataclass(frozen=True)
class Defaults:
    """The values that an objective gives to keys that a config leaves out.

    Attributes:
        loss: The name in `LOSSES` for `train.loss`.
        lr: The learning rate when all weights are trained.
        lora_lr: The learning rate with LoRA.
        metrics: The names in `METRICS` for `evaluation.metrics`.
        global_batch_size: The rows of a step.
        max_epochs: The length of a run.
        model: The name in `MODELS` for `model.type`.
    """

    loss: str
    lr: float
    lora_lr: float
    metrics: tuple[str, ...] = ()
    global_batch_size: int = 8
    max_epochs: int = 1
    model: str = "causal-lm"


class Lookahead(Protocol):
    """What an objective prepares for a step during the one before, and a checkpoint must therefore hold.

    Attributes:
        next_rows: The rows of the step after the one under way, even if the run ends before it. The trainer sets it.
    """

    next_rows: Sequence[Example]

    def save(self, folder: Path, step: int) -> None:
        """Add files to the checkpoint after `step` steps. Only rank 0 calls it."""

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Go on from this checkpoint. None stands for one that was made with other settings."""


class Objective:
    """The base of every objective. As it stands, it gives a language model's label log-probabilities to a `Loss`.

    A subclass sets `layouts`, `loss_family` and `defaults`, and overrides what differs. The trainer calls
    `prepare_dataset` once for each data set. In each step it calls `prepare_step` once, and then `loss` for each
    micro-batch. Evaluation calls `eval_outputs` for each batch, and `prepare_step` and `loss` on the whole set.

    Args:
        cfg: The run's config.
        source: The model that is trained.
        runtime: The device and the precision.
        tokenized: The tokenizer, and the data sets as they are before `prepare_dataset`.

    Attributes:
        criterion: The `Loss` that `train.loss` configures.
    """

    layouts: ClassVar[str]
    """The group of LAYOUTS that reads its rows: `sft`, `dpo`, `kto`, `embedding`, or one that a plug-in registers."""
    extra_fields: ClassVar[tuple[str, ...]] = ()
    """Further fields that every row must have. Their values are kept in `Example.extras`."""
    reader_class: ClassVar[type[RowReader]] = RowReader
    """What parses and tokenizes its rows."""
    loss_family: ClassVar[type[Loss]]
    """The class that `train.loss` must derive from."""
    defaults: ClassVar[Defaults]
    extra_keys: ClassVar[type | None] = None
    """A dataclass whose fields become further keys of the config's section `train`, and so of `cfg.train`."""
    optional_keys: ClassVar[tuple[str, ...]] = ()
    """Which it takes of the built-in keys that only some trainers use, such as `train.rollout`."""
    metric_input: ClassVar[str] = "logps"
    """What its evaluation gives to metrics. A metric that `reads` something else is refused."""
    values_key: ClassVar[str] = "token_logps"
    """The key under which `eval_outputs` returns `ModelOutput.values`."""
    predicts_without_generating: ClassVar[bool] = False
    """Whether `eval_outputs` gives `preds` and `tgts` from its forward pass."""
    display: ClassVar[Display] = Display()
    uses_dropout: bool = True
    """Whether the model's dropout is on in training."""
    samples_rows: bool = False
    """Whether `prepare_step` makes the rows that are trained. A loss's reference is then `live_reference`."""
    lookahead: Lookahead | None = None

    def __init__(self, cfg: RunConfig, source: ModelSource, runtime: Runtime, tokenized: RunData) -> None:
        self.cfg = cfg
        self.source = source
        self.runtime = runtime
        self.tokenized = tokenized
        self.criterion = self.build_loss()

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        """Check how its keys fit together, and fill in those that depend on others. `cfg` is not frozen yet."""

    @classmethod
    def reader(cls, cfg: RunConfig) -> RowReader:
        """Return what turns the run's files into the constructor's `tokenized`."""
        return cls.reader_class(cfg, cls.layouts, cls.extra_fields)

    def hooks(self) -> list[Hook]:
        """Return the hooks that a run of this objective needs besides the config's."""
        return []

    def users_components(self) -> list[object]:
        """Return further functions or objects that shape the result. A run resumes only with the same code in them."""
        return []

    # Data

    @cached_property
    def data(self) -> RunData:
        """The tokenizer, and the data sets with the rows that `prepare_dataset` has returned."""
        self.data = self.tokenized  # This is what `prepare_dataset` sees.
        data = self.tokenized.mapped(self.prepare_dataset)
        for data_set in data.sets if self.criterion.couples_rows else ():
            if (is_weighted := data_set.examples.column("loss_weight") != 1).any():
                raise DataError(
                    f"{data_set.examples.first(is_weighted).place}: the row has a weight, and this loss compares rows "
                    "with one another, so it has no term for one row. Remove the weights, or choose another train.loss."
                )
        return data

    def prepare_dataset(self, rows: Rows) -> Sequence[Example]:
        """Return the rows to train or evaluate on, given those of one of the sets in `tokenized`."""
        return rows

    def epoch_rows(self, epoch: int) -> Sequence[Example]:
        """Return the training rows of `epoch`, which counts from 0. Their number must not change."""
        return self.data.train.examples

    def check_training_data(self) -> None:
        """Warn of rows that do not suit the objective, or refuse them with a DataError. No weights are loaded yet."""

    # The models

    def pack(self, model: Model) -> PackedModel:
        """Give `model`, which is in fp32 on its device, a head, and check how its batches can be packed."""
        return self._pack_with_temperature(model)

    def _pack_with_temperature(self, model: Model, temperature: float = 1.0) -> PackedModel:
        packed = pack_language_model(model, self.runtime, self.longest_sequence(), temperature)
        require_backward(packed)
        self.source.check_end_token(model, self.data.encoder)
        if self.cfg.evaluation.generation is not None:
            Generator(packed, [], None).check_model()
        return packed

    def longest_sequence(self) -> int:
        """Return a length that no sequence given to the model exceeds."""
        generation = self.cfg.evaluation.generation
        # Under LongRoPE, an answer that outgrows the rows would change the rotation of its whole batch.
        if generation is not None and rope_switch(self.source.config.get_text_config()):
            return min(self.data.longest + generation.max_new_tokens, self.source.positions or 2**62)
        return self.data.longest

    def workload(self) -> Workload:
        """Return what the engine must know to load the model and to plan its memory."""
        return Workload(
            pack=self.pack,
            longest_sequence=self.longest_sequence(),
            largest_unit=max(data.examples.largest("tokens") for data in self.data.sets),
            ideal_tokens=self.runtime.default_max_tokens,
            stop_tokens=self.source.stop_tokens(self.data.encoder),
            uses_dropout=self.uses_dropout,
            samples_rows=self.samples_rows,
            companions=(*filter(None, [self.live_reference]), *self.metric_inputs.companions),
            largest_image=max(data.examples.largest("largest_image") for data in self.data.sets),
        )

    @cached_property
    def reference(self) -> CachedReference | None:
        """The reference's scores of the run's rows, if the loss uses them. `ReferencePass` fills them in beforehand."""
        if not self.criterion.uses_reference or self.samples_rows:
            return None
        return CachedReference(second_model(self.cfg, "ref_model", self.data), self.pack)

    @cached_property
    def live_reference(self) -> LiveReference | None:
        """The reference model, if the loss uses one on rows that are made in their step."""
        if not (self.criterion.uses_reference and self.samples_rows):
            return None
        return LiveReference(second_model(self.cfg, "ref_model", self.data), self.pack)

    def reference_row(self, example: Example) -> Example:
        """Return `example` with every answer that `reference` must score for it."""
        return example

    # A step

    def build_loss(self) -> Loss:
        """Return the `criterion`."""
        return build_loss(self.cfg.train.loss)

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

    @declares(Capability.LINEAR)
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
        feedback = [row.targets for row in batch.examples if isinstance(row.targets, Feedback)]
        is_desirable = [desirable for targets in feedback for desirable in targets.desirable]
        weights = None if batch.label_weights is None else upload(batch.label_weights, values.device)
        return AnswerScores(values, batch.label_counts, reference, is_desirable or None, weights)

    # Evaluation

    @cached_property
    def metric_inputs(self) -> MetricInputs:
        """What generates answers and computes rewards for the metrics of a language model."""
        return MetricInputs(self.cfg, self.data)

    def step_of_part(self, rows: Sequence[Example], whole: Step, engine: Engine) -> Step:
        """Return the `Step` of some rows of a validation set, given that of the `whole` set."""
        return self.prepare_step(rows, engine)

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return what the metrics are given for one batch of validation rows.

        Returns:
            `logps` and `lengths`, each of shape (rows, answers), `token_logps` of shape (labels,), and the head's
            extras. With generation there are also `preds` and `tgts`: lists of text for the rows that have a gold
            answer, without reasoning. `replies` has the reasoning, calls and `finish_reason` of each of `preds`.
            If the head does not give a value for each label, there are only its extras and, under `values_key`, its
            values.
        """
        output = engine.forward(batch.examples, engine.eval_max_tokens)
        if output.values.shape != (sum(sequence.label_count for sequence in batch.sequences),):
            self._refuse_logps_metrics()
            return {self.values_key: output.values, **output.extras}
        scores = self.scores(output.values, batch)
        outputs = {"logps": scores.logps, "lengths": scores.lengths, "token_logps": scores.token_logps, **output.extras}
        return outputs | self.metric_inputs.outputs(batch, engine)

    def _refuse_logps_metrics(self) -> None:
        for section in self.cfg.evaluation.metrics:
            if getattr(self.build_metric(section), "reads", None) == "logps":
                raise ConfigError(
                    f"evaluation.metrics: '{section.type}' needs the log-probability of each label, which the head of "
                    f"{type(self).__name__} does not give. Remove it."
                )

    def build_metric(self, section: Mapping[str, Any]) -> Metric:
        """Build one entry of `evaluation.metrics`."""
        return build_metric(section)

    def whole_set_outputs(
        self, data: TokenizedSet, metrics: Sequence[Metric], engine: Engine
    ) -> Callable[[Batch], dict[str, Any]] | None:
        """Do any work that the metrics need once for a validation set, and return what gives each batch its share."""
        return None

    def has_loss(self, data: TokenizedSet) -> bool:
        """Return whether the loss can be computed on this validation set. That of sampled rows cannot."""
        return not self.samples_rows

    def check_validation_data(self, data: TokenizedSet, metrics: Sequence[Metric]) -> None:
        """Warn if `metrics`, the ones that apply to a validation set, are fewer than the user asked for."""
        self.metric_inputs.check(data)
        sections = self.cfg.evaluation.metrics
        is_users_choice = [section.type for section in sections] != list(self.defaults.metrics)
        if is_users_choice and len(metrics) < len(sections):
            warn(f"{data.name} gets only the metrics that suit its rows: some need a target to generate, or pairs.")


def _has_weights(row: Example) -> bool:
    return row.weight != 1 or any(sequence.weights is not None for sequence in row.sequences)
