"""Training a classifier of texts, pairs of texts or chats, for one label or several."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from framework.config import RunConfig
from framework.core import ConfigError, Model, Tokenizer, say, warn
from framework.core.runtime.device import Runtime, upload
from framework.data import Batch, Example, Rows, RunData
from framework.data.classes import Classes, LabelReader
from framework.data.layouts import class_layouts
from framework.data.targets import ClassLabels
from framework.data.tokens.class_encoder import ClassEncoder
from framework.engine import Engine, Workload
from framework.hooks import Display
from framework.losses import ClassLoss, ClassScores
from framework.models import ModelSource, PackedModel, TextClassifierSource
from framework.objectives.base import Defaults, Objective
from framework.objectives.class_choice import choose_classes, takes_chats
from framework.objectives.row_reader import TextsReader

_FEWEST_ROWS_TO_DOUBT = 20


@dataclass(frozen=True)
class KnownLabels(ClassLabels):
    """A row's labels, with the `indices` of those classes among the model's."""

    indices: tuple[int, ...] = ()


class ClassificationReader(TextsReader):
    """Reads a text, a pair or a chat with its labels."""

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> ClassEncoder:
        assert isinstance(source, TextClassifierSource)
        section = self.cfg.preprocessor
        if self.cfg.evaluation.generation is not None:
            raise ConfigError("evaluation.generation: a classifier generates nothing. Remove it and text metrics.")
        if section.overflow == "split" or section.overflow.startswith("truncate_"):
            raise ConfigError(f"preprocessor.overflow: '{section.overflow}' is for language models. Remove it.")
        was_trained_on_chats = source.loaded is None and source.takes_chats
        makes_chats = was_trained_on_chats or bool(section.system_prompt or section.chat_template)
        truncates = self.overflow == "truncate"
        return ClassEncoder(tokenizer, truncates, section.chat_template_kwargs, section.system_prompt, makes_chats)


class ClassificationObjective(Objective):
    """Each row is one sequence, which gets a score for each class. The classes are settled before the model loads."""

    layouts = class_layouts.GROUP
    reader_class = ClassificationReader
    loss_family = ClassLoss
    defaults = Defaults(
        loss="classification", lr=5e-5, lora_lr=5e-4, metrics=("classification",), max_epochs=3, model="text-classifier"
    )
    metric_input = values_key = "logits"
    predicts_without_generating = True
    display = Display(("loss", "accuracy"), detail_metrics="precision|recall|(micro|weighted)_f1", marks="second-text")
    source: TextClassifierSource

    def __init__(self, cfg: RunConfig, source: ModelSource, runtime: Runtime, tokenized: RunData) -> None:
        super().__init__(cfg, source, runtime, tokenized)
        if tokenized.has_training_set:
            tokenized.train.require_rows()
        self._readers = {id(data.examples): LabelReader(data) for data in tokenized.sets if data.examples}
        if not self._readers:
            tokenized.sets[-1].require_rows()
        readers = list(self._readers.values())
        self.classes: Classes = choose_classes(self.source, readers)
        self.source.use_classes(self.classes, takes_chats(readers))

    def prepare_dataset(self, rows: Rows) -> Sequence[Example]:
        def with_indices(index: int) -> Example:
            row = rows[index]
            labels = row.targets_of(ClassLabels)
            indices = self._readers[id(rows)].indices(labels, self.classes)
            return replace(row, targets=KnownLabels(labels.names, labels.is_list, labels.is_chat, tuple(indices)))

        return Rows(len(rows), with_indices, rows.column)

    def check_training_data(self) -> None:
        reader = self._readers[id(self.tokenized.train.examples)]
        sizes: Counter[int] = Counter()
        for one in reader.counts:
            sizes.update(dict.fromkeys(reader.indices(one.labels, self.classes), one.rows))
        kind = "any number" if self.classes.is_multi_label else "one"
        say(f"each row has {kind} of {len(self.classes.names):,} classes: {self.classes}")
        if not self.source.has_new_head:
            say("the model has a head for these classes already, which is trained further")
        if absent := tuple(name for index, name in enumerate(self.classes.names) if index not in sizes):
            warn(f"no row of dataset.train has {Classes(absent)}, so the model learns never to predict that.")
        rows = len(self.data.train.examples)
        if rows >= _FEWEST_ROWS_TO_DOUBT and 2 * sum(size == 1 for size in sizes.values()) > rows:
            warn("most rows of dataset.train are alone in their class. Check that the right column is the label.")

    def pack(self, model: Model) -> PackedModel:
        return self.source.packed(model, self.runtime, self.longest_sequence())

    def workload(self) -> Workload:
        workload = super().workload()
        # An encoder is small, and has no logits over a vocabulary.
        return workload if self.source.is_decoder else replace(workload, ideal_tokens=2 * workload.ideal_tokens)

    def scores(self, values: Tensor, batch: Batch) -> ClassScores:
        targets = np.zeros(values.shape, np.float32)
        for marks, row in zip(targets, batch.examples, strict=True):
            marks[list(row.targets_of(KnownLabels).indices)] = 1
        return ClassScores(values, upload(targets, values.device, values.dtype), self.classes.is_multi_label)

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `logits` of shape (rows, classes), and in `preds` and `tgts` each row's class, or its list of them."""
        scores = self.scores(engine.forward(batch.examples, engine.eval_max_tokens).values, batch)
        outputs = {"preds": self._named(scores.predictions), "tgts": self._named(scores.targets)}
        if not scores.is_multi_label:
            outputs["replies"] = [{"score": score} for score in scores.logits.softmax(1).amax(1).tolist()]
        return {"logits": scores.logits, **outputs}

    def _named(self, marks: Tensor) -> list[Any]:
        named = [[self.classes.names[index] for index in np.flatnonzero(row)] for row in marks.cpu().numpy()]
        return named if self.classes.is_multi_label else [names[0] for names in named]
