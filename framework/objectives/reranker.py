"""Training a reranker, which reads a query together with each of its documents."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from framework.core import ConfigError, DataError, Model, Tokenizer, warn
from framework.data import Batch, Example, RowEncoder
from framework.engine import Engine, Workload
from framework.hooks import Display
from framework.losses import RankingLoss, RankingScores, Totals, build_loss
from framework.models import ModelSource, PackedModel, RerankerSource
from framework.objectives.base import Defaults, Objective
from framework.objectives.row_reader import TextsReader


class RerankerReader(TextsReader):
    """Reads a query with its labelled documents."""

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> RowEncoder:
        assert isinstance(source, RerankerSource)
        if self.cfg.evaluation.generation is not None:
            raise ConfigError("evaluation.generation: a reranker generates nothing. Remove it and text metrics.")
        if self.cfg.preprocessor.chat_template_kwargs:
            raise ConfigError("preprocessor.chat_template_kwargs: a reranker's folder has its own. Remove it.")
        self.refuse_dialogue_settings()
        loss = build_loss(self.cfg.train.loss)
        assert isinstance(loss, RankingLoss)
        label_range = loss.lowest, loss.highest
        return source.encoder(tokenizer, self.overflow == "truncate", label_range)


class RerankerObjective(Objective):
    """Each row has a query and labelled documents. A decoder computes the query once for all of them."""

    layouts = "reranker"
    reader_class = RerankerReader
    loss_family = RankingLoss
    defaults = Defaults(loss="pointwise", lr=2e-5, lora_lr=2e-4, metrics=("ranking",), model="reranker")
    display = Display(marks="marked")
    metric_input = "scores"
    values_key = "model_outputs"
    criterion: RankingLoss
    source: RerankerSource

    def check_training_data(self) -> None:
        for data in self.data.sets:
            labels = set()
            without_terms = []
            for row in data.examples:
                if objection := self.criterion.objection(row.extras["labels"]):
                    raise DataError(f"{row.place}: {objection}")
                labels.update(row.extras["labels"])
                if not self.criterion.term_count(row.extras["labels"]):
                    without_terms.append(row.place)
            if len(labels) == 1:
                raise DataError(f"all documents of {data.name} have one label. Add negatives, as `espalier mine` does.")
            if len(without_terms) == len(data.examples):
                raise DataError(f"no row of {data.name} has documents of different labels. Use train.loss=pointwise.")
            if without_terms:
                warn(f"{len(without_terms):,} rows have nothing to rank and add no loss, first at {without_terms[0]}.")

    def pack(self, model: Model) -> PackedModel:
        self.source.check_left_padding(model)
        return self.source.packed(model, self.runtime, self.longest_sequence())

    def workload(self) -> Workload:
        workload = super().workload()
        if self.source.is_decoder:
            return workload
        # An encoder shares no tokens. It is small, and has no logits.
        sizes = (data.examples.column("answers") * data.examples.column("length") for data in self.data.sets)
        largest = max(int(size.max(initial=0)) for size in sizes)
        return replace(workload, largest_unit=largest, ideal_tokens=2 * workload.ideal_tokens)

    def totals(self, rows: Sequence[Example], engine: Engine) -> Totals:
        weights, counts = zip(
            *((row.weight, self.criterion.term_count(row.extras["labels"])) for row in rows), strict=True
        )
        return Totals(sum(weights), (sum(map(operator.mul, weights, counts)),))

    def scores(self, values: Tensor, batch: Batch) -> RankingScores:
        return RankingScores(self.source.document_scores(values), [row.extras["labels"] for row in batch.examples])

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `scores`, which has one for each document, row after row."""
        values = engine.forward(batch.examples, engine.eval_max_tokens).values
        return {self.values_key: values, "scores": self.source.document_scores(values)}
