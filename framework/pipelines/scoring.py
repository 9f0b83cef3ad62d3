"""The pipelines of rerankers and reward models."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from framework.core import Model, UserError
from framework.data import Dialogue, Example, RowError, read_messages, read_text
from framework.data.images.picture import PlacedImage
from framework.data.layouts.documents import JoinedText, read_document, split_instruction
from framework.data.layouts.image_fields import with_own_images
from framework.data.layouts.messages import is_message
from framework.data.layouts.tools import read_tools
from framework.data.layouts.values import read_cell
from framework.data.tokens.as_trained import encoder_as_trained
from framework.data.tokens.pair_encoder import PairEncoder
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.models import ClassifierSource, PackedModel, RerankerSource
from framework.models.manifest import PIPELINE
from framework.pipelines.base import PIPELINES, Pipeline


class ScoringPipeline(Pipeline):
    """The base of the pipelines whose models give one number for each sequence."""

    source: ClassifierSource

    def pack(self, model: Model) -> PackedModel:
        if self.source.has_new_head:
            raise UserError(
                f"model: '{self.source.name}' has no head that scores, so it would give noise. Train it first."
            )
        return self.source.packed(model, self.runtime, self.max_length)

    def keeps_fp32(self, name: str) -> bool:
        return not {"score", "classifier", "pre_classifier", "pooler", "head"}.isdisjoint(name.split("."))

    def values(self, rows: Sequence[Example], options: Mapping[str, Any]) -> Tensor:
        """Return the head's output for each sequence of `rows`, in their order. No option is accepted."""
        if options:
            raise UserError(f"{next(iter(options))}: this pipeline takes no such argument. Remove it.")
        return self.packed.run(rows, 4 * self.runtime.default_max_tokens)


@PIPELINES.register_module("text-ranking", PIPELINE)
class TextRankingPipeline(ScoringPipeline):
    """Takes `source_sentence` and `sentences_to_compare`, and gives the `scores` that `CrossEncoder.predict` would.

    A document may be an object with a `title` and a `text`. An input's `system` is its instruction, as in training.
    """

    model_type = "reranker"
    source: RerankerSource

    @cached_property
    def encoder(self) -> PairEncoder:
        return self.source.encoder(self.tokenizer, truncates=True)

    def preprocess(self, one: object, options: dict[str, Any]) -> list[Example]:
        if not isinstance(one, Mapping) or not one.get("source_sentence") or not one.get("sentences_to_compare"):
            raise RowError('expected {"source_sentence": query, "sentences_to_compare": [documents]}.')
        query = one["source_sentence"]
        documents = read_cell(one["sentences_to_compare"])
        query = query[0] if isinstance(query, list | tuple) and len(query) == 1 else query
        documents = documents if isinstance(documents, list | tuple) else [documents]
        texts = [read_document(document, "sentences_to_compare") for document in documents]
        if isinstance(query, list | tuple) and not all(map(is_message, query)):
            raise RowError("field 'source_sentence' holds several queries. Give each an input of its own.")
        query = read_document(query, "source_sentence")
        if one.get("system") and not split_instruction(query)[0]:
            query = JoinedText(query, instruction=read_text(one["system"], "system"))
        answers, _ = self.encoder.answers(query, texts, self.max_length)
        return [Example(0, "", [answer]) for answer in answers]

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        scores = self.source.document_scores(self.values([row for rows in prepared for row in rows], options))
        scores = scores.sigmoid() if self.source.gives_probabilities else scores
        return [{"scores": part.tolist()} for part in scores.split([len(rows) for rows in prepared])]


@PIPELINES.register_module("reward", PIPELINE)
class RewardPipeline(ScoringPipeline):
    """Takes `messages` that end with an answer, with optional `tools` and `images`, and gives its `score`."""

    model_type = "sequence-classifier"
    takes_images = True

    @cached_property
    def encoder(self) -> RewardEncoder:
        return encoder_as_trained(RewardEncoder, self.tokenizer, self.manifest, self.image_processor)

    def is_one_input(self, inputs: Sequence[object]) -> bool:
        return bool(inputs) and isinstance(inputs[0], Mapping) and "role" in inputs[0]

    def preprocess(self, one: object, options: dict[str, Any]) -> Example:
        fields = one if isinstance(one, Mapping) else {"messages": one}
        messages = read_messages(fields.get("messages"), "messages")
        tools = read_tools(fields.get("tools"), "tools")
        if messages[-1]["role"] != "assistant":
            raise RowError("field 'messages' should end with the answer to score.")
        dialogue = Dialogue(messages, tools=tools, from_text=not self.tokenizer.chat_template)
        sequence = self.encoder.sequence(with_own_images(fields, dialogue))
        if self.source.positions and len(sequence) > self.source.positions:
            raise RowError(
                f"it has {len(sequence):,} tokens, and the model {self.source.positions:,} positions. Shorten it."
            )
        return Example(0, "", [[sequence]])

    def images_of(self, prepared: object) -> tuple[PlacedImage, ...]:
        return prepared.images if isinstance(prepared, Example) else ()

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"score": score} for score in self.values(prepared, options).tolist()]
