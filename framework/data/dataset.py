"""A data set as tokens, with an account of every row that is left out."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from framework.core.errors import MAX_PROBLEMS_SHOWN, DataError, bullets
from framework.data.example import RowFlag
from framework.data.layouts.parser import RowParser
from framework.data.readers.row import Row
from framework.data.readers.sources import Source
from framework.data.rows import LazySequence, Rows
from framework.data.tokens.cache import stored
from framework.data.tokens.store import Dropped, Fate
from framework.data.tokens.tokenizing import RowEncoder, SourceTokenizer


@dataclass
class TokenizedSet:
    name: str
    examples: Rows = field(default_factory=lambda: Rows.of([]))
    dropped: Sequence[Dropped] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.examples = Rows.of(self.examples)

    def summary(self) -> str:
        rows = self.examples
        text = f"{self.name}: {len(rows):,} rows"
        if rows:
            lengths = rows.column("length")
            text += f" of {lengths.min():,} to {lengths.max():,} tokens (median {np.median(lengths):,.0f})"
            text += f", {rows.column('labels').sum():,} tokens {'pooled' if rows[0].keys else 'with a label'}"
        if truncated := rows.having(RowFlag.TRUNCATED).sum():
            text += f"; {truncated:,} truncated"
        if self.dropped:
            text += f"; {len(self.dropped):,} dropped:\n{_listed(self.dropped, 3)}"
        return text

    def require_rows(self) -> None:
        if not self.examples:
            why = f" All were dropped:\n{_listed(self.dropped, 5)}" if self.dropped else " Add some."
            raise DataError(f"{self.name} has no rows left.{why}")

    def fingerprint(self) -> str:
        return hashlib.sha256(
            b"".join(self.examples.column(name).tobytes() for name in ("content", "weight"))
        ).hexdigest()

    def hold_out(self, ratio: float, seed: int, name: str) -> tuple["TokenizedSet", "TokenizedSet"]:
        """This set without a random share of its rows, and that share: at least one row."""
        count = max(1, round(ratio * len(self.examples)))
        if count >= len(self.examples):
            raise DataError(f"dataset.val_ratio: {ratio} of {len(self.examples)} rows leaves none to train. Lower it.")
        held, rest = np.split(np.random.RandomState(seed).permutation(len(self.examples)), [count])
        return (
            TokenizedSet(self.name, self.examples.picked(np.sort(rest)), self.dropped),
            TokenizedSet(name, self.examples.picked(np.sort(held))),
        )


def tokenize_sources(
    name: str,
    sources: Sequence[Source],
    parser: RowParser,
    encoder: RowEncoder,
    max_length: int,
    overflow: str = "drop",
    on_bad_row: str = "error",
    needs_columns: bool = True,
) -> TokenizedSet:
    """Tokenize all rows, then raise one error for all that are bad or, with `overflow="error"`, too long.

    With `needs_columns`, each field that the parser renames must occur in some row.
    """
    tokenizing = SourceTokenizer(parser, encoder, max_length, overflow == "truncate")
    found = [stored(tokenizing.cache_key(source), source.name, partial(tokenizing.write, source)) for source in sources]
    stores = [store for store, _ in found]
    starts = np.cumsum([0, *map(len, stores)])

    def make(index: int) -> Any:
        number = int(starts.searchsorted(index, "right")) - 1
        return stores[number].row(index - int(starts[number]), index + 1)

    def column(name: str) -> np.ndarray:
        if name == "weight":
            return np.repeat([float(source.weight) for source in sources], np.diff(starts))
        return np.concatenate([store.column(name) for store in stores])

    every, fates = Rows(int(starts[-1]), make, column), column("fate")
    unseen = [ours for ours in parser.names.columns if all(ours in missing for _, missing in found)]
    if unseen and needs_columns and every:
        theirs = parser.names.columns[unseen[-1]]
        raise DataError(f"dataset.columns.{unseen[-1]}: no row of {name} has a field '{theirs}'. Check its spelling.")
    fatal = [Fate.BAD] * (on_bad_row == "error") + [Fate.LONG] * (overflow == "error")
    if refused := every.picked(np.flatnonzero(np.isin(fates, fatal))):
        raise DataError(
            f"{name} has {len(refused):,} {'row' if len(refused) == 1 else 'rows'} that cannot be used:\n"
            f"{_listed(refused, MAX_PROBLEMS_SHOWN)}\n"
            "To train without broken rows, set dataset.on_bad_row=skip; without long ones, preprocessor.overflow=drop."
        )
    return TokenizedSet(
        name, *(every.picked(np.flatnonzero(which)) for which in (fates == Fate.KEPT, fates != Fate.KEPT))
    )


def tokenize_rows(name: str, rows: Iterable[Row], *settings: Any, **options: Any) -> TokenizedSet:
    """`tokenize_sources`, for rows that have been read already."""
    return tokenize_sources(name, [Source("", lambda names: iter(rows))], *settings, **options)


def _listed(dropped: Sequence[Dropped], most: int) -> str:
    return bullets(LazySequence(len(dropped), lambda index: f"{dropped[index].place}: {dropped[index].reason}"), most)
