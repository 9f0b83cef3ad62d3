"""Builds a tokenized data set from its sources, and accounts for every row that is left out."""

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
from framework.data.tokens.cache import open_store
from framework.data.tokens.store import Dropped, Fate, TokenStore
from framework.data.tokens.tokenizing import RowEncoder, SourceTokenizer


@dataclass
class TokenizedSet:
    """A training or validation set after tokenization."""

    name: str
    """What messages call the set, such as "dataset.train"."""
    examples: Rows = field(default_factory=lambda: Rows.of([]))
    """The rows that were kept. Any sequence of `Example` is accepted."""
    dropped: Sequence[Dropped] = field(default_factory=list)
    """The rows that were left out, each with its reason."""

    def __post_init__(self) -> None:
        self.examples = Rows.of(self.examples)

    def summary(self) -> str:
        """Describe the set for the console: its size, its lengths, and the first rows that were dropped."""
        examples = self.examples
        text = f"{self.name}: {len(examples):,} rows"
        if examples:
            lengths = examples.column("length")
            text += f" of {lengths.min():,} to {lengths.max():,} tokens (median {np.median(lengths):,.0f})"
            text += f", {examples.column('labels').sum():,} tokens {'pooled' if examples[0].keys else 'with a label'}"
        if truncated := examples.having(RowFlag.TRUNCATED).sum():
            text += f"; {truncated:,} truncated"
        if self.dropped:
            text += f"; {len(self.dropped):,} dropped:\n{_list_reasons(self.dropped, 3)}"
        return text

    def require_rows(self) -> None:
        """Raise `DataError` if the set has no examples."""
        if not self.examples:
            why = f" All were dropped:\n{_list_reasons(self.dropped, 5)}" if self.dropped else " Add some."
            raise DataError(f"{self.name} has no rows left.{why}")

    def fingerprint(self) -> str:
        """Return a hash of the examples' content, order and weights, by which a resumed run recognises its data."""
        contents, weights = self.examples.column("content"), self.examples.column("weight")
        return hashlib.sha256(contents.tobytes() + weights.tobytes()).hexdigest()

    def hold_out(self, ratio: float, seed: int, name: str) -> tuple["TokenizedSet", "TokenizedSet"]:
        """Split off a random share of the examples, which is at least one, for validation.

        Returns:
            This set without those examples, and a set of them that is called `name`.
        """
        count = max(1, round(ratio * len(self.examples)))
        if count >= len(self.examples):
            raise DataError(f"dataset.val_ratio: {ratio} of {len(self.examples)} rows leaves none to train. Lower it.")
        held_out, rest = np.split(np.random.RandomState(seed).permutation(len(self.examples)), [count])
        return (
            TokenizedSet(self.name, self.examples.picked(np.sort(rest)), self.dropped),
            TokenizedSet(name, self.examples.picked(np.sort(held_out))),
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
    """Tokenize all rows of the sources, or load their tokens from the cache, and join them into one set.

    Args:
        name: What messages call the set.
        sources: The sources, in order.
        parser: Reads each row by its layout.
        encoder: Turns what the layout has read into tokens.
        max_length: The most tokens that a sequence may have.
        overflow: What to do with a longer row: "drop", "truncate" or "error".
        on_bad_row: What to do with a malformed row: "skip" or "error".
        needs_columns: Whether each field that the parser renames must occur in some row.

    Raises:
        DataError: Rows or columns are refused. All rows are read first, so that one error lists them together.
    """
    tokenizer = SourceTokenizer(parser, encoder, max_length, truncates=overflow == "truncate")
    stores = []
    unseen_fields = list(parser.names.columns)
    for source in sources:
        store, unseen_here = open_store(tokenizer.cache_key(source), source.name, partial(tokenizer.write, source))
        stores.append(store)
        unseen_fields = [unseen for unseen in unseen_fields if unseen in unseen_here]
    all_rows = _concatenate(stores, [source.weight for source in sources])

    if unseen_fields and needs_columns and all_rows:
        unseen = unseen_fields[-1]
        column = parser.names.columns[unseen]
        raise DataError(f"dataset.columns.{unseen}: no row of {name} has a field '{column}'. Check its spelling.")

    fates = all_rows.column("fate")
    refused_fates = []
    if on_bad_row == "error":
        refused_fates.append(Fate.BAD)
    if overflow == "error":
        refused_fates.append(Fate.LONG)
    if refused := all_rows.picked(np.flatnonzero(np.isin(fates, refused_fates))):
        raise DataError(
            f"{name} has {len(refused):,} {'row' if len(refused) == 1 else 'rows'} that cannot be used:\n"
            f"{_list_reasons(refused, MAX_PROBLEMS_SHOWN)}\n"
            "To train without broken rows, set dataset.on_bad_row=skip; without long ones, preprocessor.overflow=drop."
        )
    is_kept = fates == Fate.KEPT
    return TokenizedSet(name, all_rows.picked(np.flatnonzero(is_kept)), all_rows.picked(np.flatnonzero(~is_kept)))


def tokenize_rows(name: str, rows: Iterable[Row], *settings: Any, **options: Any) -> TokenizedSet:
    """Tokenize rows that have been read already, without the cache. Other arguments go to `tokenize_sources`."""
    return tokenize_sources(name, [Source("", lambda names: iter(rows))], *settings, **options)


def _concatenate(stores: Sequence[TokenStore], weights: Sequence[float]) -> Rows:
    """Return the rows of all stores, dropped ones included, numbered from 1. Each has the weight of its store."""
    starts = np.cumsum([0, *map(len, stores)])

    def make(index: int) -> Any:
        store_index = int(starts.searchsorted(index, "right")) - 1
        return stores[store_index].row(index - int(starts[store_index]), index + 1)

    def column(name: str) -> np.ndarray:
        if name == "weight":
            return np.repeat([float(weight) for weight in weights], np.diff(starts))
        return np.concatenate([store.column(name) for store in stores])

    return Rows(int(starts[-1]), make, column)


def _list_reasons(dropped: Sequence[Dropped], limit: int) -> str:
    reasons = LazySequence(len(dropped), lambda index: f"{dropped[index].place}: {dropped[index].reason}")
    return bullets(reasons, limit)
