"""Tokenizes a source's rows in batches, applies the length limit, and records why each dropped row was dropped."""

import hashlib
import itertools
import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from framework.core import Capability, has_capability, say
from framework.core.progress import SECONDS_BETWEEN_LINES
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.images.finder import FileRecord, ImageFinder, finding_with
from framework.data.layouts.accounting import RowAccount, Tally, accounting
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.parser import ParsedRow, RowParser
from framework.data.layouts.unread_images import unread_image_field
from framework.data.layouts.values import MaskedRow, RowError, UndesirableRow, as_list
from framework.data.prompts import as_json
from framework.data.readers.bounds import within_limits
from framework.data.readers.row import Row
from framework.data.readers.sources import Source
from framework.data.tokens.other_cuts import CUTS
from framework.data.tokens.prompt_cut import cut_prompts
from framework.data.tokens.store import Dropped, Fate, to_batch, write_batches
from framework.data.tokens.vocabulary import Vocabulary
from framework.data.tokens.workers import map_in_order

Parsed = TypeVar("Parsed", contravariant=True)
Draft = TypeVar("Draft")

BATCH_ROWS = 512
BATCH_CHARACTERS = 2**19
_MAX_UNKNOWN_SHARE = 0.2
_FETCH_ADVICE = "To have such images downloaded, set dataset.fetch_images=true."
_IMAGE_ADVICE = "Raise the limit, or give its images fewer tokens with preprocessor.image"
_LENGTH_ADVICE = "Shorten it, or raise the limit if the model has more positions"


class RowEncoder(Protocol[Parsed, Draft]):
    """Turns what a layout has read into an `Example`. `Encoder` and `TextEncoder` are the built-in ones.

    A row takes two calls, so that the texts of many rows can be tokenized at once between them: `draft` renders the
    texts, and `example` looks up their tokens in `vocabulary`. Either may raise `RowError` to drop the row. The type
    parameters are what the encoder takes from a layout, and what it keeps between the two calls.

    Tokens are cached between runs only if the class itself has `@declares(Capability.CACHEABLE)`. The cache notices
    no change in code outside this package, so such a class should put a version of its code in `settings`.
    """

    vocabulary: Vocabulary

    def settings(self) -> object:
        """Return, as a JSON value for the cache key, all that decides the tokens besides the tokenizer."""

    def draft(self, answers: Parsed, max_length: int) -> tuple[Draft, list[str]]:
        """Do the work on one row that needs no tokens.

        Args:
            answers: What `Layout.read` returned.
            max_length: The length limit in tokens. Work on a row that is past it may stop early.

        Returns:
            A draft, which is passed on to `example`, and the texts whose tokens `example` will need.
        """

    def example(self, number: int, place: str, draft: Draft) -> Example | list[Example]:
        """Build the example, or several, from a draft. `number` and `place` become its `row` and `place`."""

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Return the sequence cut to at most `max_length` tokens, or None if nothing to train would be left."""


class _DraftedRow(NamedTuple):
    number: int
    row: Row
    draft: object
    parsed: ParsedRow


@dataclass(frozen=True)
class SourceTokenizer:
    """Takes the rows of a source through the parser and the encoder into a token store.

    Attributes:
        overflow: What happens to a row past `max_length`: one of the kinds of `truncate`, `split` for running text, and
            otherwise it is dropped.
        keeps_columns: Whether examples get their `columns` and their `prompt`.
    """

    parser: RowParser
    encoder: RowEncoder
    max_length: int
    overflow: str
    keeps_columns: bool = False

    @property
    def _runs_no_users_code(self) -> bool:
        is_built_in = all(layout.is_built_in for layout in self.parser.layouts)
        is_declared = has_capability(type(self.encoder), Capability.CACHEABLE)
        return is_built_in and is_declared and self.encoder.vocabulary.identity is not None

    def cache_key(self, source: Source) -> str | None:
        """Return a hash of the data and settings that decide the source's tokens.

        Return None if the tokens cannot be cached, as when a user's layout or encoder takes part in making them, or
        images may be downloaded.
        """
        content_hash = source.identity() if self._runs_no_users_code and not source.fetches_images else None
        if content_hash is None:
            return None
        parts = {
            "cut": self.overflow if self.overflow in CUTS else None,
            "content": content_hash,
            "tokenizer": self.encoder.vocabulary.identity,
            "encoder": [repr(type(self.encoder)), self.encoder.settings()],
            "parser": self.parser.settings(),
            "max_length": self.max_length,
            "keeps_columns": self.keeps_columns,
            "overflow": self.overflow if self.overflow in ("truncate", "truncate_prompt", "split") else "drop",
        }
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def write(self, source: Source, file: IO[bytes]) -> dict[str, Any]:
        """Write the source's token store to `file`.

        Returns:
            `unseen`, the fields of `dataset.columns` that no row has, `tally`, the fields of a `Tally` whose places
            lack the source's name, and `image_files`, the `ImageFinder.files` of all rows.
        """
        names = self.parser.names
        unseen = list(names.columns)
        total = Tally()
        image_files: dict[str, FileRecord] = {}

        def rows() -> Iterator[Row]:
            for row in _with_progress(source.read(names), source.name):
                if unseen and isinstance(row.fields, dict):
                    unseen[:] = [field for field in unseen if not names.is_in_row(field, row.fields)]
                yield row

        def encode(batch: list[tuple[int, Row]]) -> tuple[pa.RecordBatch, Tally, dict[str, FileRecord]]:
            tally = Tally()
            finder = ImageFinder(source.image_folder, source.fetches_images, _FETCH_ADVICE, "dataset.image_folder")
            with finding_with(finder):
                return to_batch(self._encode_batch(batch, tally, source.name), source.name), tally, finder.files

        def record_batches() -> Iterator[pa.RecordBatch]:
            # The user's code may keep state or hold objects that cannot be sent to another process.
            in_parallel = self._runs_no_users_code and source.has_plain_rows
            for record_batch, tally, files in map_in_order(encode, _batches(rows()), in_parallel):
                total.add(tally)
                image_files.update(files)
                yield record_batch

        write_batches(file, record_batches())
        return {"unseen": unseen, "tally": asdict(total), "image_files": image_files}

    def _encode_batch(
        self, batch: Sequence[tuple[int, Row]], tally: Tally, source_name: str
    ) -> list[Example | Dropped]:
        drafted: list[_DraftedRow | Dropped] = []
        texts: list[str] = []
        # The end of a row is kept when its prompt is cut, so the work on it cannot stop early.
        draft_length = sys.maxsize if self.overflow in ("truncate_prompt", *CUTS) else self.max_length
        with self.encoder.vocabulary.remembering():
            for number, row in batch:
                try:
                    if row.problem:
                        raise RowError(row.problem)
                    with accounting() as account:
                        parsed = self.parser.parse(row.fields)
                    self._refuse_unread_image(account, parsed)
                    draft, row_texts = self.encoder.draft(parsed.answers, draft_length)
                except RowError as error:
                    drafted.append(Dropped(number, row.place, str(error), _fate_of(error)))
                    continue
                if row.remark:
                    account.remarks.append(row.remark)
                tally.add_row(account, row.place.removeprefix(source_name))
                drafted.append(_DraftedRow(number, row, draft, parsed))
                texts += row_texts
            with self.encoder.vocabulary.pretokenized(texts):
                return list(itertools.chain.from_iterable(map(self._encode_row, drafted)))

    def _refuse_unread_image(self, account: RowAccount, parsed: ParsedRow) -> None:
        rules = self.parser.rules
        sees = getattr(self.encoder, "image_processor", None) is not None
        if not (account.unused and sees and rules.is_strict and rules.reads_native_forms):
            return
        dialogues = [one for one in as_list(parsed.answers) if isinstance(one, Dialogue)]
        unread = {key.path: key.value for key in account.unused}
        if dialogues and (name := unread_image_field(unread, bool(dialogues[0].images))):
            raise RowError(
                f"field '{name}' holds an image that the model would not see. List all of a row's images in one field, "
                f"and name that in dataset.columns.images. To train without it, set {rules.ignoring([name])}."
            )

    def _encode_row(self, drafted: _DraftedRow | Dropped) -> Sequence[Example | Dropped]:
        if isinstance(drafted, Dropped):
            return [drafted]
        number, row, draft, parsed = drafted
        try:
            built = self.encoder.example(number, row.place, draft)
        except RowError as error:
            return [Dropped(number, row.place, str(error))]
        examples: list[Example] = []
        for example in as_list(built):
            if self.keeps_columns:
                assert isinstance(row.fields, Mapping)
                kept = as_json({"columns": self.parser.all_columns(row.fields), "prompt": _prompt_of(parsed.answers)})
                example = replace(example, **kept)
            fitted = self._fit(self._annotated(example, parsed))
            if isinstance(fitted, Dropped):
                return [fitted]
            examples += fitted
        return [examples[0], *(replace(one, remarks=one.remarks | RowFlag.CONTINUES_ROW) for one in examples[1:])]

    def _annotated(self, example: Example, parsed: ParsedRow) -> Example:
        if parsed.extras or parsed.weight != 1:
            example = replace(
                example, extras={**example.extras, **parsed.extras}, weight=example.weight * parsed.weight
            )
        vocabulary = self.encoder.vocabulary
        if vocabulary.unknown_id is not None:
            texts = (one.input_ids[one.trained] for one in example.sequences)
            if any(is_mostly_unknown(ids, vocabulary) for ids in texts):
                example = replace(example, remarks=example.remarks | RowFlag.UNKNOWN_TOKENS)
        return example

    def _fit(self, example: Example) -> list[Example] | Dropped:
        if example.length <= self.max_length:
            return [example]
        is_document = RowFlag.DOCUMENT in example.remarks
        if is_document and self.overflow == "split" and self.max_length > 1:
            return _split(example, self.max_length)
        length = f"at least {example.length:,}" if RowFlag.UNMEASURED in example.remarks else f"{example.length:,}"
        reason = f"{length} tokens, more than preprocessor.max_length ({self.max_length:,})"
        if self.overflow == "truncate":
            answers = [self._truncate_answer(answer) for answer in example.answers]
            if all(answers):
                return [replace(example, answers=answers, remarks=example.remarks | RowFlag.TRUNCATED)]
            reason += ", and truncating leaves no answer"
        if self.overflow == "truncate_prompt" and not is_document:
            if cut := cut_prompts(example.answers, self.max_length, self.encoder.vocabulary.added_tokens):
                return [replace(example, answers=cut, remarks=example.remarks | RowFlag.TRUNCATED)]
            reason += ", even with its prompt cut"
        if self.overflow in CUTS:
            try:
                cut = CUTS[self.overflow](example.answers, self.max_length)
            except ValueError:
                reason += ", and truncating would cut an image"
                return Dropped(example.row, example.place, f"{reason}. {_IMAGE_ADVICE}.", Fate.LONG)
            shortened = replace(example, answers=cut, remarks=example.remarks | RowFlag.TRUNCATED)
            pairs = zip(example.sequences, shortened.sequences, strict=False)
            if all(len(after) and after.trained.any() == before.trained.any() for before, after in pairs):
                return [shortened]
            reason += ", and truncating leaves no answer"
        advice = "Set preprocessor.overflow=split to train all of it" if is_document else _LENGTH_ADVICE
        advice = _IMAGE_ADVICE if example.images else advice
        return Dropped(example.row, example.place, f"{reason}. {advice}.", Fate.LONG)

    def _truncate_answer(self, answer: list[TokenSequence]) -> list[TokenSequence]:
        return list(filter(None, (self.encoder.truncate(sequence, self.max_length) for sequence in answer)))


def is_mostly_unknown(ids: np.ndarray, vocabulary: Vocabulary) -> bool:
    """Return whether so much of a text has become the tokenizer's unknown token that the model cannot read it."""
    unknown = vocabulary.unknown_id
    return unknown is not None and bool(np.count_nonzero(ids == unknown) > _MAX_UNKNOWN_SHARE * len(ids))


def _prompt_of(answers: object) -> object:
    """Return what comes before the last answer of a row's first dialogue, or None if the row has no dialogue."""
    dialogue = answers[0] if isinstance(answers, list | tuple) and answers else None
    if not isinstance(dialogue, Dialogue):
        return None
    messages = dialogue.messages[: max(dialogue.trained_turns, default=None)]
    return messages[0]["content"] if dialogue.from_text and len(messages) == 1 else messages


def _fate_of(error: RowError) -> Fate:
    if isinstance(error, UndesirableRow):
        return Fate.UNDESIRABLE
    return Fate.MASKED if isinstance(error, MaskedRow) else Fate.BAD


def _batches(rows: Iterable[Row]) -> Iterator[list[tuple[int, Row]]]:
    """Number the rows, refuse those that are past a limit of size, and group them."""
    batch: list[tuple[int, Row]] = []
    characters = 0
    for number, (row, size) in enumerate(within_limits(rows), 1):
        batch.append((number, row))
        characters += size
        if len(batch) == BATCH_ROWS or characters > BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _split(example: Example, max_length: int) -> list[Example]:
    """Cut a document into parts. Each begins with the last token of the one before, so every token is a label once."""
    starts = [(whole, start) for whole in example.sequences for start in range(0, len(whole) - 1, max_length - 1)]
    parts = []
    for number, (whole, start) in enumerate(starts, 1):
        part = whole[start : start + max_length]
        part = replace(part, trained=part.trained & (np.arange(len(part)) > 0))
        parts.append(replace(example, place=f"{example.place}, part {number}", answers=[[part]]))
    return parts


def _with_progress(rows: Iterable[Row], source_name: str) -> Iterator[Row]:
    last_report = time.monotonic()
    for number, row in enumerate(rows, 1):
        if time.monotonic() - last_report > SECONDS_BETWEEN_LINES:
            last_report = time.monotonic()
            say(f"tokenizing {source_name}: {number:,} rows so far")
        yield row
