"""Reads the file of `--replies`, and answers a feed from it in place of a model."""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from framework.core import DataError, bullets
from framework.core.errors import MAX_PROBLEMS_SHOWN
from framework.core.runtime import distributed
from framework.data import Encoder, Row, RowError
from framework.data.layouts.values import kind_of, read_cell
from framework.data.readers.files import read_rows
from framework.data.readers.row import FieldNames
from framework.engine import Feed, Sample

Turns = list[list[int]]
_FIELDS = FieldNames(("row", "replies"))
_FORM = 'A line should be {"row": 1, "replies": [...]}'
_PATIENCE_SECONDS = 0.05


class GivenReplies:
    """The replies of a file as tokens, which wait in a temporary database. The lines may come in any order.

    Args:
        file: Each of its lines has `row` and `replies`. Lines of one row add up.
        encoder: Tokenizes the replies.
        stop_tokens: The tokens that end a turn.
        row_problem: Says why a row's number cannot be answered, or returns None.

    Attributes:
        counts: The number of replies of each row that has any.
        fingerprint: A hash of all of them.

    Raises:
        DataError: Lines are malformed. One error lists them.
    """

    def __init__(
        self, file: Path, encoder: Encoder, stop_tokens: Collection[int], row_problem: Callable[[int], str | None]
    ) -> None:
        self._encoder = encoder
        self._stop_tokens = stop_tokens
        self._row_problem = row_problem
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE replies (row, sample, turns, PRIMARY KEY (row, sample))")
        self.counts = Counter[int]()
        try:
            self.fingerprint = self._read(file)
        except BaseException:
            self.close()
            raise

    def of_row(self, row: int) -> list[Turns]:
        """Return the tokens of each turn of each of a row's replies."""
        found = self._database.execute("SELECT turns FROM replies WHERE row = ? ORDER BY sample", (row,))
        return [json.loads(turns) for (turns,) in found]

    def close(self) -> None:
        self._database.close()

    def _read(self, file: Path) -> str:
        digest = hashlib.sha256()
        problems: list[str] = []
        bad_lines = 0
        for line in read_rows(file, "", _FIELDS):
            try:
                row, replies = self._parse(line)
            except RowError as error:
                bad_lines += 1
                problems += [f"{line.place}: {error}"][: MAX_PROBLEMS_SHOWN - len(problems)]
                continue
            for turns in map(json.dumps, replies):
                self._database.execute("INSERT INTO replies VALUES (?, ?, ?)", (row, self.counts[row], turns))
                self.counts[row] += 1
                digest.update(f"{row}{turns}".encode())
        if problems:
            lines = "1 line" if bad_lines == 1 else f"{bad_lines:,} lines"
            raise DataError(f"--replies: {lines} cannot be used:\n{bullets(problems)}")
        if not self.counts:
            raise DataError(f"--replies: {file} holds no reply. {_FORM}.")
        return digest.hexdigest()

    def _parse(self, line: Row) -> tuple[int, list[Turns]]:
        if line.problem:
            raise RowError(line.problem)
        fields = _FIELDS.renamed(line.fields) if isinstance(line.fields, Mapping) else {}
        for name in _FIELDS.expected:
            if fields.get(name) is None:
                raise RowError(f"field '{name}' is missing. {_FORM}.")
        number = str(fields["row"]).strip().removesuffix(".0")
        if not (number.isdecimal() and len(number) < 19 and int(number)):
            raise RowError(f"field 'row' is {fields['row']!r:.40}. It should be a row's number, counted from 1.")
        if problem := self._row_problem(int(number)):
            raise RowError(problem)
        replies = read_cell(fields["replies"])
        if not isinstance(replies, list):
            raise RowError(f"field 'replies' is {kind_of(replies)}. It should be a list, also of one reply.")
        return int(number), [self._turns(reply, f"reply {index}") for index, reply in enumerate(replies, 1)]

    def _turns(self, reply: object, name: str) -> Turns:
        texts = reply if isinstance(reply, list) else [reply]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise RowError(f"{name} should be text as the model would write it, or a list of such turns.")
        return [self._tokens(str(text), name) for text in texts]

    def _tokens(self, text: str, name: str) -> list[int]:
        """Return a turn's tokens up to the first stop token, where a sampler would end it."""
        tokens = self._encoder.vocabulary.ids(text)
        end = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_tokens), len(tokens))
        decode = self._encoder.tokenizer.decode
        if decode([token for token in tokens[end:] if token not in self._stop_tokens]).strip():
            raise RowError(
                f"{name} goes on after the stop token {decode(tokens[end - 1 : end])!r}. Write several turns as a list."
            )
        return tokens[:end]


class ScriptedPolicy:
    """Stands in for the model on one batch of rows. Each rank answers the episodes that it runs.

    A turn is given whole, whatever its length. Once an episode's turns are used up, it gets a sample without tokens.

    Args:
        replies: By the row's number, the turns of each of its replies.
        stop_tokens: The tokens that end a turn.
    """

    def __init__(self, replies: Mapping[int, Sequence[Turns]], stop_tokens: Collection[int]) -> None:
        self.replies = replies
        self.stop_tokens = stop_tokens
        self.share = distributed.rank(), distributed.world_size()

    def serve(self, feed: Feed) -> None:
        """Answer the feed until it is finished."""
        while not feed.is_finished:
            for key, _ in feed.take(_PATIENCE_SECONDS):
                turns = self.replies[key.row][key.sample]
                feed.give(key, Sample(list(turns[key.turn]) if key.turn < len(turns) else []))
