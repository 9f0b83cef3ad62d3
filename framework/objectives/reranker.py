"""Training a reranker, which reads a query together with each of its documents."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from framework.core.capabilities import Capability, declares
from framework.core.console import warn
from framework.core.errors import ConfigError, DataError
from framework.data import Batch, Example, RowEncoder
from framework.engine import Engine
from framework.losses import RankingLoss, RankingScores, Totals
from framework.models import PackedModel, RerankerSource
from framework.objectives.base import Defaults, Objective


class RerankerObjective(Objective):
    """Each row has a query and labelled documents. A decoder computes the query once for all of them."""

    layouts = "reranker"
    loss_family = RankingLoss
    defaults = Defaults(loss="pointwise", lr=2e-5, lora_lr=2e-4, metrics=("ranking",), model="reranker")
    marks = "marked"
    metric_input = "scores"
    values_key = "model_outputs"
    criterion: RankingLoss
    source: RerankerSource

    def build_encoder(self, tokenizer: Any) -> RowEncoder:
        if self.cfg.evaluation.generation is not None:
            raise ConfigError("evaluation.generation: a reranker generates nothing. Remove it and text metrics.")
        if self.cfg.preprocessor.chat_template_kwargs:
            raise ConfigError("preprocessor.chat_template_kwargs: a reranker's folder has its own. Remove it.")
        if self.source.is_shifted_by_padding:
            warn(
                f"model.name_or_path: '{self.source.name}' has absolute positions, which CrossEncoder shifts when it "
                "pads a batch. Score the export with the pipeline text-ranking, or there with batch_size=1."
            )
        label_range = self.criterion.lowest, self.criterion.highest
        return self.source.encoder(tokenizer, self.cfg.preprocessor.overflow == "truncate", label_range)

    def check_training_data(self) -> None:
        for data in self.data.sets:
            labels, without_terms = set(), []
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

    def pack(self, model: Any) -> PackedModel:
        return self.source.packed(model, self.runtime, self.longest_sequence())

    def largest_unit(self) -> int:
        if self.source.is_decoder:
            return super().largest_unit()
        sizes = (data.examples.column("answers") * data.examples.column("length") for data in self.data.sets)
        return max(int(size.max(initial=0)) for size in sizes)

    def default_max_tokens(self) -> int:
        """An encoder is small and has no logits."""
        return super().default_max_tokens() * (1 if self.source.is_decoder else 2)

    def stop_tokens(self) -> list[int]:
        return []

    def totals(self, rows: Sequence[Example], engine: Engine) -> Totals:
        weights, counts = zip(
            *((row.weight, self.criterion.term_count(row.extras["labels"])) for row in rows), strict=True
        )
        return Totals(sum(weights), (sum(map(operator.mul, weights, counts)),))

    def scores(self, values: Tensor, batch: Batch) -> RankingScores:
        return RankingScores(self.source.document_scores(values), [row.extras["labels"] for row in batch.examples])

    @declares(Capability.KNOWN_METRICS)
    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `scores`, which has one for each document, row after row."""
        values = engine.forward(batch.examples, self.eval_max_tokens(engine)).values
        return {self.values_key: values, "scores": self.source.document_scores(values)}
