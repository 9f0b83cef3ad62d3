"""Training an embedding model for retrieval or similarity."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.config import Checker
from framework.config.data_entries import entries_of, is_entry
from framework.core import ConfigError, DataError, Model, StepNotTaken, Tokenizer, UserError, bullets, say, warn
from framework.core.progress import ProgressBar
from framework.core.runtime.device import not_finite_error
from framework.data import Batch, Example, RowFlag, Rows, TextEncoder, TextRelations, TokenizedSet
from framework.data.text_pairs import is_of_corpus, pair_classmates, split_texts
from framework.engine import Engine, Workload
from framework.hooks import Display
from framework.losses import LOSSES, EmbeddingLoss, InfoNce, Totals
from framework.metrics import METRICS, AtSizes, Metric
from framework.metrics.corpus_search import FOUND_GRADES, CorpusSearch
from framework.metrics.embedding import search_depth
from framework.models import Embedder, EmbeddingSource, ModelSource
from framework.objectives.base import Defaults, Objective
from framework.objectives.row_reader import TextsReader
from framework.ops import Vectors

_MAX_ROWS_SHOWN = 3
TEXTS_AT_ONCE = 1024


class EmbeddingReader(TextsReader):
    """Reads texts that belong together, and refuses the settings that are for language models."""

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> TextEncoder:
        assert isinstance(source, EmbeddingSource)
        if self.cfg.preprocessor.chat_template is not None and source.text_format.chat is None:
            raise ConfigError("preprocessor.chat_template: this model embeds plain text. Use model.query_prompt.")
        if self.cfg.evaluation.generation is not None:
            raise ConfigError(
                "evaluation.generation: an embedding model generates nothing. Remove it and text metrics."
            )
        if self.cfg.preprocessor.chat_template_kwargs:
            raise ConfigError("preprocessor.chat_template_kwargs: an embedding model's folder has its own. Remove it.")
        for key, value in (("train_turns", "last"), ("overflow", "split")):
            if getattr(self.cfg.preprocessor, key) == value:
                raise ConfigError(f"preprocessor.{key}: '{value}' is for language models. Remove it.")
        self.refuse_dialogue_settings()
        return TextEncoder(tokenizer, source.text_format)


class EmbeddingObjective(Objective):
    """Each row has a query, its positive and any negatives. The loss compares the vectors of the whole global batch."""

    layouts = "embedding"
    reader_class = EmbeddingReader
    loss_family = EmbeddingLoss
    defaults = Defaults(
        loss="infonce", lr=2e-5, lora_lr=2e-4, metrics=("infonce",), global_batch_size=64, model="embedding"
    )
    metric_input = values_key = "embeddings"
    display = Display(
        detail_metrics=r"_(euclidean|manhattan|dot_product)|\bdim\d+/(?!margin|ndcg|spearman_cosine)", marks="pooled"
    )
    criterion: EmbeddingLoss
    source: EmbeddingSource

    @classmethod
    def check_config(cls, checker: Checker, cfg: dict[str, Any]) -> None:
        """Add `retrieval` to the default metrics if a validation set has a corpus to search."""
        if cfg["evaluation"]["metrics"] is None and _names_a_corpus(cfg["dataset"]["val"]):
            of_loss = getattr(LOSSES.get(str(cfg["train"]["loss"]["type"])), "default_metrics", None)
            names = [*(cls.defaults.metrics if of_loss is None else of_loss), "retrieval"]
            cfg["evaluation"]["metrics"] = [checker.component(METRICS, name, "evaluation.metrics") for name in names]

    def build_loss(self) -> EmbeddingLoss:
        """Build the loss, without the Matryoshka sizes that exceed the model's."""
        loss = super().build_loss()
        width = self.source.width
        assert isinstance(loss, EmbeddingLoss)
        if too_large := [size for size in loss.sizes if size > width]:
            loss.sizes = {size: weight for size, weight in loss.sizes.items() if size <= width}
            if not any(loss.sizes.values()):
                raise ConfigError(
                    f"train.loss.mrl_dims: the model's vectors have {width} entries. Give sizes up to that."
                )
            warn(f"train.loss.mrl_dims: skipping {', '.join(map(str, too_large))}, above the model's size of {width}.")
        return loss

    def prepare_dataset(self, rows: Rows) -> Sequence[Example]:
        """The documents of a corpus are no rows. They wait in `tokenized` for `whole_set_outputs`."""
        return pair_classmates(rows.picked(np.flatnonzero(~is_of_corpus(rows))), self.cfg.train.seed, 0)

    def epoch_rows(self, epoch: int) -> Sequence[Example]:
        """A text that has only a class gets another text of that class as its positive in each epoch."""
        return pair_classmates(self.tokenized.train.examples, self.cfg.train.seed, epoch)

    def pack(self, model: Model) -> Embedder:
        return self.source.embedder(model, self.runtime, self.data.longest)

    def workload(self) -> Workload:
        """Each text is a unit of its own."""
        return replace(
            super().workload(),
            units=split_texts,
            largest_unit=max(data.examples.largest("length") for data in self.tokenized.sets),
            # These models are small and have no logits, and a step that fits one micro-batch saves a forward pass.
            ideal_tokens=4 * self.runtime.default_max_tokens,
        )

    def totals(self, rows: Sequence[Example], engine: Engine) -> Totals:
        return Totals(len(rows), ())

    def scores(self, values: Tensor, batch: Batch) -> Vectors:
        return Vectors.of_rows(values, [row.targets_of(TextRelations) for row in batch.examples])

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `embeddings` of shape (texts, width): each row's query, positive and negatives, row after row."""
        output = engine.forward(batch.examples, engine.eval_max_tokens)
        return {"embeddings": output.values, **output.extras}

    def whole_set_outputs(
        self, data: TokenizedSet, metrics: Sequence[Metric], engine: Engine
    ) -> Callable[[Batch], dict[str, Any]] | None:
        """Search the set's corpus, if it has one. Each row then has its own hits, so any rows can be measured alone."""
        corpus = self._corpus_of(data)
        depth = max(map(search_depth, metrics), default=0)
        if not (corpus and depth):
            return None
        queries = torch.cat([vectors for _, vectors in self._first_vectors(data.examples, engine)])
        searches = [row.extras["search"] for row in data.examples]
        sizes = {queries.shape[1], *self.criterion.sizes}
        by_size = {size: CorpusSearch(queries[:, :size], searches, depth) for size in sizes}
        with ProgressBar("corpus", len(corpus)) as bar:
            for documents, vectors in self._first_vectors(corpus, engine):
                for size, search in by_size.items():
                    search.add(vectors[:, :size], [document.extras["document_id"] for document in documents])
                bar.advance(len(documents))

        def outputs(batch: Batch) -> dict[str, Any]:
            ids = [row.extras["search"]["id"] for row in batch.examples]
            return {FOUND_GRADES: {size: search.found_grades(ids) for size, search in by_size.items()}}

        return outputs

    def _first_vectors(self, rows: Rows, engine: Engine) -> Iterator[tuple[list[Example], Tensor]]:
        """Yield some rows at a time, with the vector of each one's first text."""
        for start in range(0, len(rows), TEXTS_AT_ONCE):
            part = list(rows[start : start + TEXTS_AT_ONCE])
            texts = [Example(row.row, row.place, row.answers[:1]) for row in part]
            vectors = engine.forward(texts, engine.eval_max_tokens).values
            if not vectors.isfinite().all():
                raise StepNotTaken(f"in evaluation, {not_finite_error(engine.runtime)}")
            yield part, vectors

    def _corpus_of(self, data: TokenizedSet) -> Rows:
        rows = next((one.examples for one in self.tokenized.val.values() if one.name == data.name), Rows.of([]))
        return rows.picked(np.flatnonzero(is_of_corpus(rows)))

    def build_metric(self, section: Mapping[str, Any]) -> Metric:
        """Build a metric that is also measured at each Matryoshka size."""
        sizes = [size for size in self.criterion.sizes if size < self.source.width]
        build = partial(METRICS.build_from_cfg, section)
        return AtSizes(build, sizes) if sizes else build()

    def has_loss(self, data: TokenizedSet) -> bool:
        return not self._unsuitable_rows(data)

    def check_validation_data(self, data: TokenizedSet, metrics: Sequence[Metric]) -> None:
        fix = "Pairs with a score take the metric paired; matching pairs and classes take infonce or retrieval."
        if corpus := self._corpus_of(data):
            if not any(map(search_depth, metrics)):
                raise ConfigError(
                    f"evaluation.metrics: none of them searches the corpus of {data.name}. Add retrieval."
                )
            say(f"{data.name}: {len(data.examples):,} queries search {len(corpus):,} documents")
        if not metrics and not self.has_loss(data):
            raise ConfigError(f"evaluation.metrics: neither these nor the loss suit the rows of {data.name}. {fix}")
        if len(metrics) < len(self.cfg.evaluation.metrics):
            warn(f"{data.name} gets only the metrics that suit its rows. {fix}")

    def check_training_data(self) -> None:
        rows = self.data.train.examples
        if problems := self._unsuitable_rows(self.data.train):
            raise DataError(f"the rows of dataset.train do not suit the loss:\n{bullets(problems, _MAX_ROWS_SHOWN)}")
        # The column holds a hash of each row's class, or 0 where it has none.
        classes, class_of_row, sizes = np.unique(rows.column("category"), return_inverse=True, return_counts=True)
        if count := np.count_nonzero(classes):
            say(f"dataset.train has {count:,} classes, whose texts are never each other's negatives")
        is_alone = (self.tokenized.train.examples.column("answers") == 1) & (sizes[class_of_row] == 1)
        if is_alone.any():
            warn(
                f"{is_alone.sum():,} texts are alone in their class and serve as their own positive, "
                f"first at {rows.first(is_alone).place}."
            )
        if self.data.is_strict:
            self._refuse_unused_prompts()
        self._require_contrast(rows, is_one_class=len(classes) == 1 and count == 1)

    def _refuse_unused_prompts(self) -> None:
        """Refuse a prompt that the export would apply, and with which no text is trained."""
        is_symmetric = np.concatenate([data.examples.having(RowFlag.SYMMETRIC) for data in self.data.sets])
        for name, prompt in self.source.given_prompts.items():
            takes_it = is_symmetric if name == "default_prompt" else ~is_symmetric
            if prompt and not takes_it.any():
                raise ConfigError(
                    f"model.{name}: no row takes it. Queries and their documents take query_prompt and "
                    "document_prompt; pairs with a score and texts with a class take default_prompt. Move or remove it."
                )

    def _require_contrast(self, rows: Rows, is_one_class: bool) -> None:
        """Refuse a run whose loss would be 0 at every step."""
        has_one_row_a_step = 1 in (self.cfg.train.dataloader.global_batch_size, len(rows))
        if isinstance(self.criterion, InfoNce) and rows.largest("answers") == 2:
            if has_one_row_a_step:
                raise ConfigError("train.dataloader.global_batch_size: one pair a step has no negative. Use more rows.")
            if is_one_class:
                category = rows[0].targets_of(TextRelations).category
                raise DataError(f"every row of dataset.train has the class {category!r}, so none has a negative.")
        if self.cfg.train.loss.type == "cosent" and (has_one_row_a_step or np.ptp(rows.column("score")) == 0):
            raise DataError("cosent ranks the pairs of a step by score. It needs several a step, with unequal scores.")

    def _unsuitable_rows(self, data: TokenizedSet) -> list[str]:
        """Return a message for each of the first few rows that the loss cannot take."""
        rows = data.examples
        shapes = zip(rows.column("answers").tolist(), rows.column("score").tolist(), strict=True)
        reasons = (self.criterion.objection(texts, None if math.isnan(score) else score) for texts, score in shapes)
        messages = (f"{rows[index].place}: {reason}" for index, reason in enumerate(reasons) if reason)
        return list(itertools.islice(messages, _MAX_ROWS_SHOWN))


def _names_a_corpus(val: object) -> bool:
    """Return whether the config's `dataset.val` has a folder in BEIR's form."""
    for given in val.values() if isinstance(val, Mapping) and not is_entry(val) else [val]:
        with suppress(UserError):  # The check of the entries reports it.
            if any(entry.is_beir for entry in entries_of(given, "dataset.val") or ()):
                return True
    return False
