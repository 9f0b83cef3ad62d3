"""Turns a source's rows into tokens a batch at a time, applies the length limit, and gives every other row a reason."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol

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
    vocabulary: Vocabulary

    def settings(self) -> Any:
        """Whatever decides its tokens, besides the tokenizer."""

    def draft(self, answers: Any, max_length: int) -> tuple[Any, list[str]]:
        """What a layout has read, as far as it can be taken without tokens, and the texts that `example` will need."""

    def example(self, number: int, place: str, draft: Any) -> Example: ...

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """None if nothing to train is left."""


@dataclass(frozen=True)
class Tokenizing:
    parser: RowParser
    encoder: RowEncoder
    max_length: int
    truncates: bool

    def key(self, source: Source) -> str | None:
        """None where the result cannot be known again, as when a user's code has a say in it."""
        is_ours = type(self.encoder).__module__.startswith("framework.") and all(
            layout.is_built_in for layout in self.parser.layouts
        )
        tokenizer = self.encoder.vocabulary.identity if is_ours else None
        if tokenizer is None or (content := source.identity()) is None:
            return None
        reading = self.parser.group, dict(self.parser.names.columns), self.max_length, self.truncates
        return hashlib.sha256(json.dumps([content, tokenizer, self.encoder.settings(), reading]).encode()).hexdigest()

    def write(self, source: Source, file: IO[bytes]) -> list[str]:
        """Returns the fields of `dataset.columns` that no row has."""
        names = self.parser.names
        unseen = dict(names.columns)

        def watched() -> Iterator[Row]:
            spoke = time.monotonic()
            for number, row in enumerate(source.read(names), 1):
                for ours, theirs in list(unseen.items()) if isinstance(row.fields, dict) else ():
                    spellings = [theirs, ours] if ours in names.positions else [theirs]
                    if any(find_key(row.fields, name) is not None for name in spellings):
                        del unseen[ours]
                if time.monotonic() - spoke > SECONDS_BETWEEN_LINES:
                    spoke = time.monotonic()
                    say(f"tokenizing {source.name}: {number:,} rows so far")
                yield row

        write_rows(file, self._batches(watched()), source.name)
        return list(unseen)

    def _batches(self, rows: Iterable[Row]) -> Iterator[list[Example | Dropped]]:
        drafts: list[tuple[int, Row, Any]] = []
        texts: list[str] = []
        characters = 0
        for number, row in enumerate(rows, 1):
            try:
                if problem := row.problem or exceeded_limit(row.fields):
                    raise RowError(problem)
                draft, own = self.encoder.draft(self.parser(row.fields), self.max_length)
            except RowError as error:
                draft, own = error, []
            drafts.append((number, row, draft))
            texts += own
            characters += sum(map(len, own))
            if len(drafts) == BATCH_ROWS or characters > BATCH_CHARACTERS:
                yield self._finished(drafts, texts)
                drafts, texts, characters = [], [], 0
        if drafts:
            yield self._finished(drafts, texts)

    def _finished(self, drafts: Sequence[tuple[int, Row, Any]], texts: Sequence[str]) -> list[Example | Dropped]:
        with self.encoder.vocabulary.knowing(texts):
            return [self._one(*draft) for draft in drafts]

    def _one(self, number: int, row: Row, draft: Any) -> Example | Dropped:
        try:
            if isinstance(draft, RowError):
                raise draft
            example = self.encoder.example(number, row.place, draft)
        except RowError as error:
            return Dropped(number, row.place, str(error))
        labels = (str(row.fields.get(key)).lower() for key in ("label", "kto_tag"))
        if not (example.desirable or example.keys) and "false" in labels:
            example = replace(example, remarks=example.remarks | RowFlag.MARKED_BAD)
        if example.length <= self.max_length:
            return example
        reason = f"{example.length:,} tokens, more than preprocessor.max_length ({self.max_length:,})"
        if self.truncates:
            answers = [
                [cut for s in own if (cut := self.encoder.truncate(s, self.max_length))] for own in example.answers
            ]
            if all(answers):
                return replace(example, answers=answers, truncated=True, remarks=example.remarks | RowFlag.TRUNCATED)
            reason += ", and truncating leaves no answer"
        return Dropped(number, row.place, f"{reason}. Raise the limit to keep it.", Fate.LONG)
