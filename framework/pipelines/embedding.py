"""Embedding texts, without padding where the model allows it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from framework.core.errors import UserError, suggest
from framework.data import Example, RowError, TextEncoder
from framework.data.layouts.dialogue import kind_of, read_text
from framework.models import EmbeddingSource, PackedModel
from framework.models.export.manifest import PIPELINE
from framework.models.forward.embedder import AFTER_POOLING
from framework.pipelines.base import PIPELINES, Pipeline, count_option

_OPTIONS = "batch_size", "truncate_dim"


@PIPELINES.register_module("sentence-embedding", PIPELINE)
class SentenceEmbeddingPipeline(Pipeline):
    """Takes `source_sentence` and optional `sentences_to_compare`, and gives `text_embedding` and `scores`.

    The vectors are the sources' and then the others'. The scores are the cosines of the first source to the others.
    """

    model_type = "embedding"
    source: EmbeddingSource

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.source.text_format)

    @cached_property
    def max_length(self) -> int:
        return self.source.default_max_length(self.tokenizer)

    def pack(self, model: Any) -> PackedModel:
        return self.source.embedder(model, self.runtime, self.max_length)

    def keeps_fp32(self, name: str) -> bool:
        return AFTER_POOLING in name

    def preprocess(self, one: Any, options: dict[str, Any]) -> tuple[list[Example], int]:
        """A row for each text, and how many of them are sources."""
        form = self.source.text_format
        if isinstance(one, str):
            return [self._row(one, "text", form.default_prompt)], 1
        if not isinstance(one, Mapping) or not one.get("source_sentence"):
            raise RowError(f'expected text or {{"source_sentence": [...]}}, got {kind_of(one)} without any.')
        rows = []
        for name, prompt in (("source_sentence", form.query_prompt), ("sentences_to_compare", form.document_prompt)):
            texts = one.get(name) or []
            listed = texts if isinstance(texts, list | tuple) else [texts]
            rows.append([self._row(text, name, prompt or form.default_prompt) for text in listed])
        return rows[0] + rows[1], len(rows[0])

    @torch.no_grad()
    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        for name in options.keys() - _OPTIONS:
            raise UserError(f"{name}: embedding takes no such argument. {suggest(name, _OPTIONS)}")
        rows = [row for own, _ in prepared for row in own]
        size = count_option(options, "batch_size") or len(rows)
        groups = (rows[first : first + size] for first in range(0, len(rows), size))
        batches = [batch for group in groups for batch in self.packed.cut(group, 4 * self.runtime.default_max_tokens)]
        order = torch.cat(self.packed.places(rows, batches)).argsort().cpu()
        vectors = torch.cat([self.packed(batch).cpu() for batch in batches])[order]
        if width := count_option(options, "truncate_dim"):
            if width > vectors.shape[1]:
                raise UserError(f"truncate_dim: the model's vectors have {vectors.shape[1]} entries. Ask for fewer.")
            vectors = F.normalize(vectors[:, :width], dim=1)
        return [
            {"text_embedding": own.numpy(), "scores": F.cosine_similarity(own[:1], own[sources:]).tolist()}
            for own, (_, sources) in zip(vectors.split([len(own) for own, _ in prepared]), prepared, strict=True)
        ]

    def _row(self, text: Any, name: str, prompt: str) -> Example:
        """Cut at the model's limit, as sentence-transformers does."""
        sequence = self.encoder.truncate(self.encoder.sequence(read_text(text, name), prompt), self.max_length)
        if sequence is None:
            raise RowError(f"the model's prompt leaves no room for a text within {self.max_length} tokens.")
        return Example(0, name, [[sequence]])
