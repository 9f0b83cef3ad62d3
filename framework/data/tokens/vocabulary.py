"""Wraps a tokenizer so that many texts are tokenized in one call, and gives it an identity for the token cache."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from framework.data.layouts.dialogue import check_unicode
from framework.data.tokens.segmenter import word_segmenter

_SURROGATE = re.compile("[\ud800-\udfff]")


class Vocabulary:
    """Turns texts into token ids.

    Args:
        tokenizer: A transformers tokenizer.
        add_special_tokens: Whether a text gets the special tokens that the tokenizer puts around it.
    """

    def __init__(self, tokenizer: Any, add_special_tokens: bool = False) -> None:
        self.tokenizer = tokenizer
        self.add_special_tokens = add_special_tokens
        self.segmenter = word_segmenter(tokenizer)
        self._pretokenized: dict[str, list[int]] = {}

    def ids(self, text: str) -> list[int]:
        """Return the token ids of a text. The list may be shared between calls, and must not be changed."""
        if text in self._pretokenized:
            return self._pretokenized[text]
        check_unicode(text)
        return self._encode([text])[0]

    @contextmanager
    def pretokenized(self, texts: Sequence[str]) -> Iterator[None]:
        """Tokenize `texts` in one call, on all cores, so that inside the block `ids` only looks them up."""
        # One lone surrogate would fail the whole call. Left out, it fails only its own row, in `ids`.
        valid = [text for text in dict.fromkeys(texts) if text.isascii() or not _SURROGATE.search(text)]
        if valid:
            self._pretokenized = dict(zip(valid, self._encode(valid), strict=True))
        try:
            yield
        finally:
            self._pretokenized = {}

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        options = {"add_special_tokens": self.add_special_tokens, "verbose": False}
        if self.segmenter is None:
            encoded = self.tokenizer(texts, return_attention_mask=False, return_token_type_ids=False, **options)
            return encoded["input_ids"]
        return [
            self.tokenizer.encode(words, is_split_into_words=True, **options) if words else []
            for words in map(self.segmenter, texts)
        ]

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each of the tokenizer's added tokens, by id, without those that are only whitespace."""
        added = {token: str(text) for token, text in self.tokenizer.added_tokens_decoder.items()}
        return {token: text for token, text in added.items() if text.strip()}

    @cached_property
    def identity(self) -> str | None:
        """A hash of the tokenizer, or None if its files and the version of transformers do not fully describe it."""
        import transformers

        tokenizer = self.tokenizer
        class_name = type(tokenizer).__name__
        if not hasattr(tokenizer, "backend_tokenizer"):
            return None
        # Any class that transformers does not export, such as a user's subclass, has code that no hash covers.
        if getattr(transformers, class_name, None) is not type(tokenizer):
            return None
        # Padding and truncation hold whatever the latest call asked for.
        backend = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
        settings = [
            getattr(tokenizer, name, None) for name in ("chat_template", "truncation_side", "split_special_tokens")
        ]
        description = class_name, backend, settings, tokenizer.special_tokens_map, self.segmenter is None
        return hashlib.sha256(json.dumps(description, default=str, sort_keys=True).encode()).hexdigest()
