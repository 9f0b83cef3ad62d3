"""Wraps a tokenizer so that many texts are tokenized in one call, and gives it an identity for the token cache."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from framework.core import Tokenizer
from framework.data.layouts.values import check_unicode
from framework.data.tokens.markers import Disguises
from framework.data.tokens.segmenter import word_segmenter

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")
MAX_SECTION_CHARACTERS = 2**20
_CHARACTERS_PER_CALL = 2**18
_CHARACTERS_PER_TOKEN = 16


class Vocabulary:
    """Turns texts into token ids.

    Args:
        tokenizer: A transformers tokenizer.
        add_special_tokens: Whether a text gets the special tokens that the tokenizer puts around it.

    Attributes:
        disguises: The forms in which a text may hold markers that are to be tokenized as ordinary characters.
    """

    def __init__(self, tokenizer: Tokenizer, add_special_tokens: bool = False) -> None:
        self.tokenizer = tokenizer
        self.add_special_tokens = add_special_tokens
        self.segmenter = word_segmenter(tokenizer)
        self.disguises = Disguises()
        self._known: dict[str, list[int]] | None = None
        self._cuts: re.Pattern[str] | None = None

    def cut_before(self, tokens: Collection[str]) -> None:
        """Tokenize texts in sections that begin at these added tokens, so that texts share the work on equal sections.

        A fast tokenizer first splits a text at its added tokens, and treats each part alone, so this changes no
        result. Tokens for which that does not hold are left out.
        """
        if self.segmenter or self.add_special_tokens or not self._is_stock or self.tokenizer.split_special_tokens:
            return
        added = {str(token): token for token in self.tokenizer.backend_tokenizer.get_added_tokens_decoder().values()}
        plain = {text for text, token in added.items() if not (token.lstrip or token.normalized or token.single_word)}
        # No other token may begin earlier and reach into one.
        safe = [text for text in tokens if text in plain and not any(_reaches_into(other, text) for other in added)]
        if safe:
            self._cuts = re.compile(f"(?={'|'.join(map(re.escape, safe))})")

    def ids(self, text: str) -> list[int]:
        """Return the token ids of a text. The list may be shared between calls, and must not be changed."""
        known = {} if self._known is None else self._known
        sections = self._sections(text)
        if missing := [section for section in dict.fromkeys(sections) if section not in known]:
            check_unicode(text)
            self._learn(missing, known)
        if len(sections) == 1:
            return known[sections[0]]
        return list(itertools.chain.from_iterable(map(known.__getitem__, sections)))

    def enough_of(self, text: str, max_length: int, from_end: bool = False) -> str:
        """Return a part of a huge text that has well over `max_length` tokens, or else the whole text."""
        size = _CHARACTERS_PER_TOKEN * max_length
        while len(text) > max(MAX_SECTION_CHARACTERS, size):
            part = text[-size:] if from_end else text[:size]
            if len(self.ids(part)) > 2 * max_length:
                return part
            size *= 4
        return text

    @contextmanager
    def remembering(self) -> Iterator[dict[str, list[int]]]:
        """Tokenize no section twice inside the block. Yield the ids of each section that is known so far."""
        outer = self._known
        self._known = {} if outer is None else outer
        try:
            yield self._known
        finally:
            self._known = outer

    @contextmanager
    def pretokenized(self, texts: Sequence[str]) -> Iterator[None]:
        """Tokenize `texts` in few calls, so that inside the block `ids` only looks them up."""
        with self.remembering() as known:
            sections = dict.fromkeys(itertools.chain.from_iterable(map(self._sections, texts)))
            # One lone surrogate would fail the whole call. Left out, it fails only its own row, in `ids`.
            new = [one for one in sections if one not in known and (one.isascii() or not _SURROGATE.search(one))]
            self._learn(new, known)
            yield

    def _sections(self, text: str) -> list[str]:
        sections = [text] if self._cuts is None else self._cuts.split(text)
        if len(text) <= MAX_SECTION_CHARACTERS or self.add_special_tokens:
            return sections
        return [part for section in sections for part in _cut_between_words(section)]

    def _learn(self, sections: Sequence[str], known: dict[str, list[int]]) -> None:
        known.update({one: self._encode_disguised(one) for one in sections if self.disguises.may_be_in(one)})
        sections = [section for section in sections if section not in known]
        # A tokenizer takes some hundred bytes for each character of a call, so a call gets a limited number.
        start = characters = 0
        for end, section in enumerate(sections, 1):
            characters += len(section)
            if characters > _CHARACTERS_PER_CALL or end == len(sections):
                known.update(zip(sections[start:end], self._encode(sections[start:end]), strict=True))
                start = end
                characters = 0

    def _encode_disguised(self, text: str) -> list[int]:
        """Tokenize a text with disguised markers, to the ids that transformers' `sanitize_control_tokens` gives."""
        first, *pieces = self.disguises.pattern.split(text)
        ids = self._encode_one(first)
        known: dict[str, list[int]] = {}
        for disguised, following in zip(pieces[::2], pieces[1::2], strict=True):
            if disguised not in known:
                known[disguised] = self._spelled_out(self.disguises.originals[disguised])
            ids += known[disguised] + self._within_text(following, self._encode_one)
        return ids

    def _spelled_out(self, marker: str) -> list[int]:
        """Return the ids of a marker's characters, among which is not the marker's own."""
        if self._is_stock:
            ids = self._within_text(marker, self._encode_without_added_tokens)
            if self.added_tokens.keys().isdisjoint(ids):
                return ids
        return self._within_text(marker[0], self._encode_one) + self._within_text(marker[1:], self._encode_one)

    def _within_text(self, piece: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Tokenize a piece without the space that some tokenizers put at the start of a text."""
        newline = self._encode_one("\n")
        ids = encode("\n" + piece)
        return ids[len(newline) :] if ids[: len(newline)] == newline else encode(piece)

    def _encode_without_added_tokens(self, text: str) -> list[int]:
        backend = self.tokenizer.backend_tokenizer
        if backend.normalizer is not None:
            text = backend.normalizer.normalize_str(text)
        words = [text]
        if backend.pre_tokenizer is not None:
            words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in backend.model.tokenize(word)]

    def _encode_one(self, text: str) -> list[int]:
        return self._encode([text])[0]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        options = {"add_special_tokens": self.add_special_tokens, "verbose": False}
        if self.segmenter is None and self.inherits("__call__", "_encode_plus"):
            # The first call sets the back end's padding and truncation. The second computes no offsets, unlike it.
            self.tokenizer("", **options)
            fast = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=self.add_special_tokens)
            return [encoding.ids for encoding in fast]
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
        return {token: str(text) for token, text in self.tokenizer.added_tokens_decoder.items() if str(text).strip()}

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of the token for text that the tokenizer does not know, unless it has another job too."""
        unknown, *others = (getattr(self.tokenizer, f"{kind}_token_id", None) for kind in ("unk", "bos", "eos"))
        return None if unknown in others else unknown

    def inherits(self, *methods: str) -> bool:
        """Return whether these methods of the tokenizer are those of transformers' plain fast tokenizer."""
        from transformers import PreTrainedTokenizerFast

        own = (getattr(getattr(self.tokenizer, name, None), "__func__", None) for name in methods)
        return self._is_stock and list(own) == [getattr(PreTrainedTokenizerFast, name) for name in methods]

    @property
    def _is_stock(self) -> bool:
        """Whether it is a fast tokenizer of transformers. Any other class, such as a user's, has code of its own."""
        import transformers

        kind = type(self.tokenizer)
        return hasattr(self.tokenizer, "backend_tokenizer") and getattr(transformers, kind.__name__, None) is kind

    @cached_property
    def identity(self) -> str | None:
        """A hash of the tokenizer, or None if its files and the version of transformers do not fully describe it."""
        if not self._is_stock:
            return None
        tokenizer = self.tokenizer
        # Padding and truncation hold whatever the latest call asked for.
        backend = {**json.loads(tokenizer.backend_tokenizer.to_str()), "padding": None, "truncation": None}
        settings = [
            getattr(tokenizer, name, None) for name in ("chat_template", "truncation_side", "split_special_tokens")
        ]
        description = type(tokenizer).__name__, backend, settings, tokenizer.special_tokens_map, self.segmenter is None
        return hashlib.sha256(json.dumps(description, default=str, sort_keys=True).encode()).hexdigest()


def _reaches_into(earlier: str, token: str) -> bool:
    """Return whether `token` can begin inside `earlier`."""
    tails = (earlier[start:] for start in range(1, len(earlier)) if earlier[start] == token[0])
    return any(tail.startswith(token) or token.startswith(tail) for tail in tails)


def _cut_between_words(text: str) -> Iterator[str]:
    """Cut a book into parts that can be tokenized in little memory, before a space where there is one."""
    start = 0
    while len(text) - start > MAX_SECTION_CHARACTERS:
        limit = start + MAX_SECTION_CHARACTERS
        space = _SPACE_BETWEEN_WORDS.search(text, limit - MAX_SECTION_CHARACTERS // 2, limit)
        end = space.start() if space else limit
        yield text[start:end]
        start = end
    yield text[start:]
