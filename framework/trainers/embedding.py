"""Training a retrieval or similarity model."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from framework.core.console import say, warn
from framework.core.errors import ConfigError, DataError, bullets
from framework.data import Batch, Example, Rows, TextEncoder, TokenizedSet
from framework.data.example import RowFlag
from framework.data.text_pairs import pair_classmates, split_texts
from framework.losses import EmbeddingLoss, InfoNce, Totals
from framework.metrics import METRICS, AtSizes, Metric
from framework.models import Embedder, EmbeddingSource
from framework.objectives.base import Objective
from framework.ops import Vectors
from framework.trainers.builder import TRAINERS
from framework.trainers.loop import EpochBasedTrainer


@TRAINERS.register_module(module_name="embedding-trainer")
class EmbeddingTrainer(EpochBasedTrainer):
    """Tunes an encoder or a decoder for retrieval or similarity."""

    objective = Objective(
        rows="embedding",
        loss_family=EmbeddingLoss,
        dropout=True,
        loss="infonce",
        metrics=("infonce",),
        lr=2e-5,
        lora_lr=2e-4,
        global_batch_size=64,
        unit_size="length",
        model="embedding",
        gives="embeddings",
    )
    outputs_key = "embeddings"
    loss: EmbeddingLoss
    source: EmbeddingSource

    def build_loss(self) -> EmbeddingLoss:
        loss, width = super().build_loss(), self.source.width
        assert isinstance(loss, EmbeddingLoss)
        if too_large := [size for size in loss.sizes if size > width]:
            loss.sizes = {size: weight for size, weight in loss.sizes.items() if size <= width}
            if not any(loss.sizes.values()):
                raise ConfigError(
                    f"train.loss.mrl_dims: the model's vectors have {width} entries. Give sizes up to that."
                )
            warn(f"train.loss.mrl_dims: skipping {', '.join(map(str, too_large))}, above the model's size of {width}.")
        return loss

    def build_encoder(self, tokenizer: Any) -> TextEncoder:
        if self.cfg.preprocessor.chat_template is not None and self.source.text_format.chat is None:
            raise ConfigError("preprocessor.chat_template: this model embeds plain text. Use model.query_prompt.")
        if self.cfg.evaluation.generation is not None:
            raise ConfigError(
                "evaluation.generation: an embedding model generates nothing. Remove it and text metrics."
            )
        if self.cfg.preprocessor.chat_template_kwargs:
            raise ConfigError("preprocessor.chat_template_kwargs: an embedding model's folder has its own. Remove it.")
        return TextEncoder(tokenizer, self.source.text_format)

    def pack(self, model: Any) -> Embedder:
        return self.source.embedder(model, self.runtime, self.data.longest)

    @property
    def default_max_tokens(self) -> int:
        """These models are small and have no logits, and a step that fits one micro-batch saves a pass."""
        return 4 * self.runtime.default_max_tokens

    def prepare_rows(self, examples: Rows) -> Sequence[Example]:
        return pair_classmates(examples, self.cfg.train.seed, 0)

    def epoch_rows(self, epoch: int) -> Sequence[Example]:
        """A text with a class gets another positive in each epoch."""
        return pair_classmates(self.data.unprepared, self.cfg.train.seed, epoch)

    def units(self, examples: Sequence[Example]) -> Sequence[Example]:
        return split_texts(examples)

    def totals(self, examples: Sequence[Example]) -> Totals:
        return Totals(len(examples), ())

    def scores(self, token_logps: Tensor, batch: Batch) -> Vectors:
        return Vectors.of_rows(token_logps, batch.examples)

    def evaluation_step(self, data: Batch) -> dict[str, Any]:
        """`embeddings` has a vector for each text, row after row: the query, the positive, any negatives."""
        return {"embeddings": self.outputs(data.examples, self.evaluation_tokens)}

    def has_loss(self, data: TokenizedSet) -> bool:
        return not self._objections(data)

    def build_metric(self, section: Mapping[str, Any]) -> Metric:
        sizes = [size for size in self.loss.sizes if size < self.source.width]
        build = partial(METRICS.build_from_cfg, section)
        return AtSizes(build, sizes) if sizes else build()

    @property
    def stop_tokens(self) -> list[int]:
        return []

    def report_evaluation(self) -> None:
        for data in self.data.val.values():
            fix = "Pairs with a score take the metric paired; matching pairs and classes take infonce or retrieval."
            if not self.metrics(data) and not self.has_loss(data):
                raise ConfigError(f"evaluation.metrics: neither these nor the loss suit the rows of {data.name}. {fix}")
            if len(self.metrics(data)) < len(self.cfg.evaluation.metrics):
                warn(f"{data.name} gets only the metrics that suit its rows. {fix}")

    def report(self) -> None:
        super().report()
        rows = self.data.train.examples
        if objections := self._objections(self.data.train):
            raise DataError(f"the rows of dataset.train do not suit the loss:\n{bullets(objections, 3)}")
        categories = rows.column("category")
        classes, members, sizes = np.unique(categories, return_inverse=True, return_counts=True)
        if classes.any():
            say(
                f"dataset.train has {np.count_nonzero(classes):,} classes, whose texts are never each other's negatives"
            )
        if (alone := (self.data.unprepared.column("answers") == 1) & (sizes[members] == 1)).any():
            place = rows.first(alone).place
            warn(f"{alone.sum():,} texts are alone in their class and serve as their own positive, first at {place}.")
        symmetric = np.concatenate([data.examples.having(RowFlag.SYMMETRIC) for data in self.data.sets])
        for name, prompt in self.source.given_prompts.items():
            if prompt and not (symmetric if name == "default_prompt" else ~symmetric).any():
                warn(
                    f"no row takes model.{name}. Queries and their documents take query_prompt and document_prompt; "
                    "pairs with a score and texts with a class take default_prompt."
                )
        self._check_contrast(rows, is_one_class=len(classes) == 1 and bool(classes.any()))

    def _check_contrast(self, rows: Rows, is_one_class: bool) -> None:
        """Refuse a run whose loss would be 0 at every step."""
        one_a_step = min(self.sampler.batch_size, len(rows)) == 1
        if isinstance(self.loss, InfoNce) and rows.largest("answers") == 2:
            if one_a_step:
                raise ConfigError("train.dataloader.global_batch_size: one pair a step has no negative. Use more rows.")
            if is_one_class:
                raise DataError(
                    f"every row of dataset.train has the class {rows[0].category!r}, so none has a negative."
                )
        if self.cfg.train.loss.type == "cosent" and (one_a_step or np.ptp(rows.column("score")) == 0):
            raise DataError("cosent ranks the pairs of a step by score. It needs several a step, with unequal scores.")

    def _objections(self, data: TokenizedSet) -> list[str]:
        """Of the first few rows that the loss cannot take."""
        shapes = zip(data.examples.column("answers").tolist(), data.examples.column("score").tolist(), strict=True)
        found = (self.loss.objection(texts, None if math.isnan(score) else score) for texts, score in shapes)
        lines = (f"{data.examples[index].place}: {objection}" for index, objection in enumerate(found) if objection)
        return list(itertools.islice(lines, 3))
