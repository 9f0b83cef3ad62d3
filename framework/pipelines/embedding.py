"""The pipeline that embeds texts, without padding where the model allows it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from framework.core import Model, UserError, suggest
from framework.data import Example, RowError, TextEncoder, read_text
from framework.data.layouts.documents import is_document, read_document
from framework.data.layouts.values import kind_of
from framework.models import EmbeddingSource, PackedModel
from framework.models.forward.heads.pooling import AFTER_POOLING
from framework.models.manifest import PIPELINE
from framework.pipelines.base import PIPELINES, Pipeline, count_option

_OPTIONS = "batch_size", "truncate_dim"


@PIPELINES.register_module("sentence-embedding", PIPELINE)
class SentenceEmbeddingPipeline(Pipeline):
    """Takes `source_sentence` and optional `sentences_to_compare`, and gives `text_embedding` and `scores`.

    `text_embedding` holds the vectors of the source sentences, and then those of the sentences to compare. `scores`
    holds the cosine similarity of the first source sentence to each sentence to compare.
    """

    model_type = "embedding"
    source: EmbeddingSource

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.source.text_format)

    def pack(self, model: Model) -> PackedModel:
        return self.source.embedder(model, self.runtime, self.max_length)

    def keeps_fp32(self, name: str) -> bool:
        return AFTER_POOLING in name  # The layers after pooling run outside autocast.

    def preprocess(self, one: object, options: dict[str, Any]) -> tuple[list[Example], int]:
        """Tokenize one input, putting the model's query or document prompt before each text.

        Args:
            one: A text, a document as a mapping with `title` and `text`, or a mapping with `source_sentence` and
                optionally `sentences_to_compare`.
            options: The call's options.

        Returns:
            An example for each text, with the source sentences first, and the number of source sentences.
        """
        text_format = self.source.text_format
        if isinstance(one, str):
            return [self._example(one, "text", text_format.default_prompt)], 1
        if isinstance(one, Mapping) and "source_sentence" not in one and "title" in one and is_document(one):
            return self._field_examples({"text": one}, "text", text_format.document_prompt), 1
        if not isinstance(one, Mapping) or not one.get("source_sentence"):
            raise RowError(f'expected text or {{"source_sentence": [...]}}, got {kind_of(one)} without any.')
        queries = self._field_examples(one, "source_sentence", text_format.query_prompt)
        documents = self._field_examples(one, "sentences_to_compare", text_format.document_prompt)
        return queries + documents, len(queries)

    @torch.no_grad()
    def forward(self, prepared: list[tuple[list[Example], int]], options: dict[str, Any]) -> list[dict[str, Any]]:
        """Embed the texts of all inputs together.

        Args:
            prepared: What `preprocess` returned for each input.
            options: `batch_size` limits the texts in one forward pass. `truncate_dim` keeps that many leading
                dimensions of each vector, and normalizes it again.

        Returns:
            For each input, `text_embedding`, an array of shape `[texts, dimensions]`, and the list `scores`.
        """
        for name in options:
            if name not in _OPTIONS:
                raise UserError(f"{name}: embedding takes no such argument. {suggest(name, _OPTIONS)}")
        all_examples = [example for examples, _ in prepared for example in examples]
        vectors = self._embed(all_examples, count_option(options, "batch_size") or len(all_examples))
        if dimensions := count_option(options, "truncate_dim"):
            if dimensions > vectors.shape[1]:
                raise UserError(f"truncate_dim: the model's vectors have {vectors.shape[1]} entries. Ask for fewer.")
            vectors = F.normalize(vectors[:, :dimensions], dim=1)
        results = []
        vectors_by_input = vectors.split([len(examples) for examples, _ in prepared])
        for embeddings, (_, source_count) in zip(vectors_by_input, prepared, strict=True):
            scores = F.cosine_similarity(embeddings[:1], embeddings[source_count:])
            results.append({"text_embedding": embeddings.numpy(), "scores": scores.tolist()})
        return results

    def _embed(self, examples: list[Example], batch_size: int) -> torch.Tensor:
        """Return the vectors on the CPU, in the order of `examples`, with shape `[examples, dimensions]`."""
        max_tokens = 4 * self.runtime.default_max_tokens  # No activations are kept, so more fit than in training.
        starts = range(0, len(examples), batch_size)
        return torch.cat([self.packed.run(examples[start : start + batch_size], max_tokens) for start in starts])

    def unit_vectors(self, texts: Sequence[str], are_queries: bool) -> torch.Tensor:
        """Return the vectors of queries or of documents, scaled to unit length."""
        form = self.source.text_format
        examples = self._field_examples(
            {"text": texts}, "text", form.query_prompt if are_queries else form.document_prompt
        )
        return F.normalize(self._embed(examples, len(examples)).float(), dim=1)

    def _field_examples(self, fields: Mapping[str, Any], name: str, prompt: str) -> list[Example]:
        texts = fields.get(name) or []
        if not isinstance(texts, list | tuple):
            texts = [texts]
        form = self.source.text_format
        if not (form.query_prompt or form.document_prompt):  # Such a model takes all texts to be of one kind.
            prompt = form.default_prompt
        return [self._example(text, name, prompt) for text in texts]

    def _example(self, text: object, name: str, prompt: str) -> Example:
        """Tokenize a text of the field `name`, truncated at the model's limit as sentence-transformers does."""
        whole = read_document(text, name) if is_document(text) else read_text(text, name)
        sequence = self.encoder.truncate(self.encoder.sequence(whole, prompt), self.max_length)
        if sequence is None:
            raise RowError(f"the model's prompt leaves no room for a text within {self.max_length} tokens.")
        return Example(0, name, [[sequence]])
