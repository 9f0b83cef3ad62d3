"""A tokenizer, asked for many texts at once."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from framework.data.layouts.dialogue import check_unicode
from framework.data.tokens.segmenter import word_segmenter


class Vocabulary:
    """With `frames`, a text gets the special tokens that the tokenizer puts around it."""

    def __init__(self, tokenizer: Any, frames: bool = False) -> None:
        self.tokenizer, self.frames = tokenizer, frames
        self.segmenter = word_segmenter(tokenizer)
        self._known: dict[str, list[int]] = {}

    def ids(self, text: str) -> list[int]:
        """The list may be shared, and must not be changed."""
        if text not in self._known:
            check_unicode(text)
            return self._encode([text])[0]
        return self._known[text]

    @contextmanager
    def pretokenized(self, texts: Sequence[str]) -> Iterator[None]:
        """Tokenize `texts` in one call, on all cores, so that `ids` only looks them up."""
        sound = [text for text in dict.fromkeys(texts) if text.isascii() or not re.search("[\ud800-\udfff]", text)]
        self._known = dict(zip(sound, self._encode(sound), strict=True)) if sound else {}
        try:
            yield
        finally:
            self._known = {}

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        options = {"add_special_tokens": self.frames, "verbose": False}
        if self.segmenter is None:
            return self.tokenizer(texts, return_attention_mask=False, return_token_type_ids=False, **options)[
                "input_ids"
            ]
        split = map(self.segmenter, texts)
        return [self.tokenizer.encode(words, is_split_into_words=True, **options) if words else [] for words in split]

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        added = {token: str(text) for token, text in self.tokenizer.added_tokens_decoder.items()}
        return {token: text for token, text in added.items() if text.strip()}

    @cached_property
    def identity(self) -> str | None:
        """A hash of the tokenizer, or None for one that is not described by data alone."""
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer") or not type(tokenizer).__module__.startswith("transformers."):
            return None
        # These two hold whatever the latest call asked for.
        rules = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
        settings = [
            getattr(tokenizer, name, None) for name in ("chat_template", "truncation_side", "split_special_tokens")
        ]
        whole = type(tokenizer).__name__, rules, settings, tokenizer.special_tokens_map, self.segmenter is None
        return hashlib.sha256(json.dumps(whole, default=str, sort_keys=True).encode()).hexdigest()
