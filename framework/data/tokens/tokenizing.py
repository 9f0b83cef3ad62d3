"""Tokenizes a source's rows in batches, applies the length limit, and records why each dropped row was dropped."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, Protocol

from framework.core.capabilities import Capability, has_capability
from framework.core.console import say
from framework.core.limits import exceeded_limit
from framework.core.progress import SECONDS_BETWEEN_LINES
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import RowError
from framework.data.layouts.parser import RowParser
from framework.data.readers.row import Row, find_key
from framework.data.readers.sources import Source
from framework.data.tokens.store import Dropped, Fate, write_rows
from framework.data.tokens.vocabulary import Vocabulary

BATCH_ROWS = 1024
BATCH_CHARACTERS = 2**20


class RowEncoder(Protocol):
    """Turns what a layout has read into an `Example`. `Encoder` and `TextEncoder` are the built-in ones.

    A row takes two calls, so that the texts of many rows can be tokenized at once between them: `draft` renders the
    texts, and `example` looks up their tokens in `vocabulary`. Either may raise `RowError` to drop the row.

    Tokens are cached between runs only if the class itself has `@declares(Capability.CACHEABLE)`. The cache notices
    no change in code outside this package, so such a class should put a version of its code in `settings`.
    """

    vocabulary: Vocabulary

    def settings(self) -> Any:
        """Return, as a JSON value for the cache key, all that decides the tokens besides the tokenizer."""

    def draft(self, answers: Any, max_length: int) -> tuple[Any, list[str]]:
        """Do the work on one row that needs no tokens.

        Args:
            answers: What `Layout.read` returned.
            max_length: The length limit in tokens. Work on a row that is past it may stop early.

        Returns:
            A draft of any type, which is passed on to `example`, and the texts whose tokens `example` will need.
        """

    def example(self, number: int, place: str, draft: Any) -> Example:
        """Build the example from a draft. `number` and `place` become its `row` and `place`."""

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Return the sequence cut to at most `max_length` tokens, or None if nothing to train would be left."""


class _DraftedRow(NamedTuple):
    """A row that waits for its batch to be tokenized."""

    number: int
    row: Row
    draft: Any
    extras: dict[str, Any]


@dataclass(frozen=True)
class SourceTokenizer:
    """Takes the rows of a source through the parser and the encoder into a token store."""

    parser: RowParser
    encoder: RowEncoder
    max_length: int
    truncates: bool
    """Whether a row past `max_length` is truncated, rather than dropped."""

    def cache_key(self, source: Source) -> str | None:
        """Return a hash of the data and settings that decide the source's tokens.

        Return None if the tokens cannot be cached, as when a user's layout or encoder takes part in making them.
        """
        encoder_class = type(self.encoder)
        if not has_capability(encoder_class, Capability.CACHEABLE):
            return None
        if not all(layout.is_built_in for layout in self.parser.layouts):
            return None
        tokenizer_hash = self.encoder.vocabulary.identity
        if tokenizer_hash is None:
            return None
        content_hash = source.identity()
        if content_hash is None:
            return None
        parts = {
            "content": content_hash,
            "tokenizer": tokenizer_hash,
            "encoder": [repr(encoder_class), self.encoder.settings()],
            "layouts": self.parser.group,
            "columns": dict(self.parser.names.columns),
            "max_length": self.max_length,
            "truncates": self.truncates,
        }
        if self.parser.extra_fields:
            parts["extra_fields"] = self.parser.extra_fields
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def write(self, source: Source, file: IO[bytes]) -> list[str]:
        """Write the source's token store to `file`, and return the fields of `dataset.columns` that no row has."""
        names = self.parser.names
        unseen = list(names.columns)

        def is_in_row(field: str, row: Row) -> bool:
            if find_key(row.fields, names.columns[field]) is not None:
                return True
            # A table that is read by position may still have a header, which then names the field itself.
            return field in names.positions and find_key(row.fields, field) is not None

        def rows() -> Iterator[Row]:
            for row in _with_progress(source.read(names), source.name):
                if unseen and isinstance(row.fields, dict):
                    unseen[:] = [field for field in unseen if not is_in_row(field, row)]
                yield row

        write_rows(file, self._batches(rows()), source.name)
        return unseen

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[Example | Dropped]]:
        batch: list[_DraftedRow | Dropped] = []
        texts: list[str] = []
        characters = 0
        for number, row in enumerate(rows, 1):
            drafted, row_texts = self._draft(number, row)
            batch.append(drafted)
            texts += row_texts
            characters += sum(map(len, row_texts))
            if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS:
                yield self._encode_batch(batch, texts)
                batch, texts, characters = [], [], 0
        if batch:
            yield self._encode_batch(batch, texts)

    def _draft(self, number: int, row: Row) -> tuple[_DraftedRow | Dropped, list[str]]:
        if problem := row.problem or exceeded_limit(row.fields):
            return Dropped(number, row.place, problem), []
        try:
            answers = self.parser(row.fields)
            extras = self.parser.read_extras(row.fields)
            draft, texts = self.encoder.draft(answers, self.max_length)
        except RowError as error:
            return Dropped(number, row.place, str(error)), []
        return _DraftedRow(number, row, draft, extras), texts

    def _encode_batch(self, batch: Sequence[_DraftedRow | Dropped], texts: Sequence[str]) -> list[Example | Dropped]:
        with self.encoder.vocabulary.pretokenized(texts):
            return [item if isinstance(item, Dropped) else self._encode_row(item) for item in batch]

    def _encode_row(self, drafted: _DraftedRow) -> Example | Dropped:
        number, row, draft, extras = drafted
        try:
            example = self.encoder.example(number, row.place, draft)
        except RowError as error:
            return Dropped(number, row.place, str(error))
        if extras:
            example = replace(example, extras={**example.extras, **extras})
        # Rows for KTO, which have `desirable`, and rows to embed, which have `keys`, do make use of their label.
        if not example.desirable and not example.keys and _has_false_label(row):
            example = replace(example, remarks=example.remarks | RowFlag.MARKED_BAD)
        if example.length <= self.max_length:
            return example
        reason = f"{example.length:,} tokens, more than preprocessor.max_length ({self.max_length:,})"
        if self.truncates:
            answers = [self._truncate_answer(answer) for answer in example.answers]
            if all(answers):
                return replace(example, answers=answers, truncated=True, remarks=example.remarks | RowFlag.TRUNCATED)
            reason += ", and truncating leaves no answer"
        return Dropped(number, row.place, f"{reason}. Raise the limit to keep it.", Fate.LONG)

    def _truncate_answer(self, answer: list[TokenSequence]) -> list[TokenSequence]:
        truncated = (self.encoder.truncate(sequence, self.max_length) for sequence in answer)
        return [sequence for sequence in truncated if sequence]


def _has_false_label(row: Row) -> bool:
    return any(str(row.fields.get(name)).lower() == "false" for name in ("label", "kto_tag"))


def _with_progress(rows: Iterable[Row], source_name: str) -> Iterator[Row]:
    last_report = time.monotonic()
    for number, row in enumerate(rows, 1):
        if time.monotonic() - last_report > SECONDS_BETWEEN_LINES:
            last_report = time.monotonic()
            say(f"tokenizing {source_name}: {number:,} rows so far")
        yield row
