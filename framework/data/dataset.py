"""Builds a tokenized data set from its sources, and accounts for every row that is left out."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from framework.core import DataError, bullets, warn
from framework.data.counts import LeftOut, SetCounts
from framework.data.example import RowFlag
from framework.data.layouts.accounting import Tally
from framework.data.layouts.parser import RowParser
from framework.data.readers.row import EmptyFile
from framework.data.readers.sources import Source
from framework.data.rows import LazySequence, LazyTable, Rows, group_together
from framework.data.targets import ClassLabels, TextRelations
from framework.data.tokens.cache import open_store
from framework.data.tokens.store import Dropped, Fate, TokenStore
from framework.data.tokens.tokenizing import RowEncoder, SourceTokenizer

Record = TypeVar("Record")
_MAX_LINES_PER_REASON = 4


@dataclass
class TokenizedSet:
    """A training or validation set after tokenization.

    Attributes:
        name: What messages call the set, such as "dataset.train".
        examples: The rows that were kept. Any sequence of `Example` is accepted.
        dropped: The rows that were left out, each with its reason.
        tally: The fields that were left unused, and what reading the rows had to assume.
        empty_sources: The names of the files that hold no rows.
        source_starts: The index among the examples at which each source begins.
        left_out: The number of rows that were read and are not among the examples, for each reason.
    """

    name: str
    examples: Rows = field(default_factory=lambda: Rows.of([]))
    dropped: Sequence[Dropped] = ()
    tally: Tally = field(default_factory=Tally)
    empty_sources: Sequence[str] = ()
    source_starts: np.ndarray = field(default_factory=lambda: np.zeros(1, int))
    left_out: Mapping[LeftOut, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.examples = Rows.of(self.examples)

    def summary(self) -> str:
        """Describe the set for the console: its size, its lengths, and the first rows that were dropped."""
        examples = self.examples
        text = f"{self.name}: {len(examples):,} rows"
        if examples:
            lengths = examples.column("length")
            text += f" of {lengths.min():,} to {lengths.max():,} tokens (median {np.median(lengths):,.0f})"
            labels = examples.column("labels").sum()
            if labels and "labels" not in examples[0].extras and not isinstance(examples[0].targets, ClassLabels):
                is_pooled = isinstance(examples[0].targets, TextRelations)
                text += f", {labels:,} tokens {'pooled' if is_pooled else 'with a label'}"
        is_weighted = (examples.column("loss_weight") != 1) | examples.having(RowFlag.WEIGHTED_TOKENS)
        masks = {
            "truncated": examples.having(RowFlag.TRUNCATED),
            "come from splitting rows": examples.having(RowFlag.CONTINUES_ROW),
            "have weights": is_weighted,
            "have images": examples.having(RowFlag.IMAGES),
        }
        text += "".join(f"; {mask.sum():,} {what}" for what, mask in masks.items() if mask.any())
        for why in (LeftOut.DUPLICATE, LeftOut.IN_VALIDATION):
            if count := self.left_out.get(why):
                text += f"; {count:,} left out as {why.words}"
        if self.dropped:
            text += f"; {len(self.dropped):,} dropped:\n{bullets(describe_dropped(self.dropped), 3)}"
        return text

    def counts(self) -> SetCounts:
        """Return what has become of the rows that were read."""
        examples = self.examples
        used = _row_count(examples)
        left_out = {why: count for why, count in self.left_out.items() if count}
        return SetCounts(
            self.name,
            read=used + sum(left_out.values()),
            used=used,
            left_out=left_out,
            truncated=_row_count(examples.picked(np.flatnonzero(examples.having(RowFlag.TRUNCATED)))),
            tokens=int(examples.column("tokens").sum()),
            labels=int(examples.column("labels").sum()),
            unused_fields={name: count for name, (count, _) in (self.tally.unused | self.tally.ignored).items()},
        )

    def require_rows(self) -> None:
        """Raise `DataError` if the set has no examples."""
        if not self.examples:
            why = f" All were dropped:\n{bullets(describe_dropped(self.dropped), 5)}" if self.dropped else " Add some."
            raise DataError(f"{self.name} has no rows left.{why}")

    def fingerprint(self) -> str:
        """Return a hash of the examples' content, order and weights, by which a resumed run recognises its data."""
        columns = [self.examples.column(name).tobytes() for name in ("content", "weight")]
        return hashlib.sha256(b"".join(columns)).hexdigest()

    def limited(self, max_rows: int, seed: int | None = None) -> "TokenizedSet":
        """Return `max_rows` examples, to which each source contributes by its size.

        They are a sample that `seed` decides, or without one the first of each source.
        """
        if max_rows >= len(self.examples):
            return self
        starts = np.append(self.source_starts, len(self.examples))
        return self.sampled(np.diff(starts * max_rows // len(self.examples)).tolist(), seed)

    def sampled(self, counts: Sequence[int | None], seed: int | None) -> "TokenizedSet":
        """Return at most so many examples of each source, in their order. None takes all, and `seed` is `limited`'s."""
        parts = np.split(np.arange(len(self.examples)), self.source_starts[1:])
        if seed is not None:
            parts = list(map(np.random.RandomState([seed, 2]).permutation, parts))
        kept = np.sort(np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)]))
        return self._only(kept, LeftOut.MAX_ROWS)

    def repeats(self) -> np.ndarray:
        """Return a mask for the examples that have the tokens, labels and weight of an earlier one."""
        is_repeat = np.ones(len(self.examples), bool)
        is_repeat[np.unique(self.examples.column("content"), return_index=True)[1]] = False
        return is_repeat

    def shared_with(self, other: "TokenizedSet") -> np.ndarray:
        """Return a mask for the examples that the `other` set has too."""
        return np.isin(self.examples.column("content"), other.examples.column("content"))

    def without(self, mask: np.ndarray, why: LeftOut) -> "TokenizedSet":
        """Return the set without the examples that `mask` marks, whose rows count as left out."""
        return self._only(np.flatnonzero(~mask), why) if mask.any() else self

    def _only(self, kept: np.ndarray, why: LeftOut) -> "TokenizedSet":
        """Return the set with the examples at the sorted indices `kept`, and count the other rows as left out."""
        examples = self.examples.picked(kept)
        count = self.left_out.get(why, 0) + _row_count(self.examples) - _row_count(examples)
        starts = kept.searchsorted(self.source_starts)
        return replace(self, examples=examples, source_starts=starts, left_out={**self.left_out, why: count})

    def hold_out(
        self, ratio: float, seed: int, name: str, by: str | None = "prompt"
    ) -> tuple["TokenizedSet", "TokenizedSet"]:
        """Split off a random share of the examples, which is at least one, for validation.

        Args:
            ratio: The share.
            seed: Decides which examples they are.
            name: What the new set is called.
            by: `row` draws each example alone. Otherwise those of one prompt, query, document or image stay together.

        Returns:
            This set without those examples, and a set of them.
        """
        count = max(1, round(ratio * len(self.examples)))
        if count >= len(self.examples):
            raise DataError(f"dataset.val_ratio: {ratio} of {len(self.examples)} rows leaves none to train. Lower it.")
        order = np.random.RandomState(seed).permutation(len(self.examples))
        held_out = order[:count] if by == "row" else _whole_groups(_groups_with_images(self.examples), order, count)
        if len(held_out) == len(order):
            warn(f"all rows of {self.name} have one prompt or are one document, so {name} shares it.")
            held_out = order[:count]
        if abs(len(held_out) - count) > max(2, count / 2):
            warn(
                f"{name} has {len(held_out):,} rows and not {count:,}, because rows with one prompt stay together. Set "
                "dataset.val_split=row to draw each row alone."
            )
        return self.split_off(held_out, name)

    def split_off(self, held_out: np.ndarray, name: str) -> tuple["TokenizedSet", "TokenizedSet"]:
        """Return this set without the examples at the indices `held_out`, and a set of them that is called `name`."""
        kept = np.setdiff1d(np.arange(len(self.examples)), held_out)
        return self._only(kept, LeftOut.HELD_OUT), TokenizedSet(name, self.examples.picked(np.sort(held_out)))


def _row_count(examples: Rows) -> int:
    """Return the number of rows from which these examples come."""
    return len(np.unique(examples.column("row")))


def _groups_with_images(examples: Rows) -> np.ndarray:
    """Return the examples' groups, with those joined that share an image. One that most rows show joins none."""
    groups = examples.column("group")
    users: dict[str, list[int]] = {}
    for index in np.flatnonzero(examples.having(RowFlag.IMAGES)).tolist():
        for digest in {image.picture.digest for image in examples[index].images}:
            users.setdefault(digest, []).append(int(groups[index]))
    joined_to: dict[int, int] = {}

    def root(group: int) -> int:
        while (parent := joined_to.get(group, group)) != group:
            joined_to[group] = joined_to.get(parent, parent)  # This keeps the chains short.
            group = parent
        return group

    for first, *others in (one for one in users.values() if len(one) <= len(groups) / 2):
        joined_to.update(dict.fromkeys(map(root, others), root(first)))
    return np.array(list(map(root, groups.tolist())), groups.dtype) if joined_to else groups


def _whole_groups(groups: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of whole groups, about `count` in all, taken as they first appear in `order`."""
    grouped, sizes = group_together(groups, order)
    # A group that is larger than the whole share stays in training, unless all are.
    fits = sizes <= max(count, sizes.min())
    ends = sizes[fits].cumsum()
    last = min(int(ends.searchsorted(count)), len(ends) - 1)
    if ends[last] == len(order) and last > 0:
        last -= 1
    return grouped[fits.repeat(sizes)][: ends[last]]


def tokenize_sources(
    name: str,
    sources: Sequence[Source],
    parser: RowParser,
    encoder: RowEncoder,
    max_length: int,
    overflow: str = "drop",
    on_bad_row: str = "error",
    needs_columns: bool = True,
    seed: int | None = None,
    keeps_columns: bool = False,
) -> TokenizedSet:
    """Tokenize all rows of the sources, or load their tokens from the cache, and join them into one set.

    Args:
        name: What messages call the set.
        sources: The sources, in order.
        parser: Reads each row by its layout.
        encoder: Turns what the layout has read into tokens.
        max_length: The most tokens that a sequence may have.
        overflow: What to do with a longer row: "truncate", "truncate_prompt", "split", "error", or else drop it.
        on_bad_row: What to do with a malformed row: "skip" or "error".
        needs_columns: Whether each field that the parser renames must occur in some row.
        seed: Decides the sample of a source that has `max_rows`. Without it, the first rows are taken.
        keeps_columns: Whether examples get their `columns` and their `prompt`.

    Raises:
        DataError: Rows or columns are refused. All rows are read first, so that one error lists them together.
    """
    tokenizer = SourceTokenizer(parser, encoder, max_length, overflow, keeps_columns)
    opened: list[tuple[Source, TokenStore]] = []
    tally = Tally()
    empty_sources: list[str] = []
    unseen_fields = list(parser.names.columns)
    for source in sources:
        try:
            write = partial(tokenizer.write, source)
            store, summary = open_store(tokenizer.cache_key(source), source.name, write, source.image_folder)
        except EmptyFile:
            if len(empty_sources) == len(sources) - 1:
                raise
            empty_sources.append(source.name)
            continue
        if not store and len(sources) > 1:
            empty_sources.append(source.name)
        opened.append((source, store))
        tally.add(Tally(**summary["tally"]), source.name)
        unseen_fields = [unseen for unseen in unseen_fields if unseen in summary["unseen"]]
    # Both cover every record, and each is valid only for the records that were kept, or dropped.
    as_examples, as_dropped = _concatenate(opened)
    fates = as_examples.column("fate")

    if unseen_fields and needs_columns and len(fates) > 0:
        unseen = unseen_fields[-1]
        column = parser.names.columns[unseen]
        order = f' Our name comes first: {{"{column}": "{unseen}"}}.' if column in parser.field_names else ""
        raise DataError(
            f"{parser.names.setting.name}.{unseen}: no row of {name} has a field '{column}'. Check its spelling.{order}"
        )

    refused_fates = [fate for fate, action in ((Fate.BAD, on_bad_row), (Fate.LONG, overflow)) if action == "error"]
    if refused := as_dropped.picked(np.flatnonzero(np.isin(fates, refused_fates))):
        raise DataError(
            f"{name} has {len(refused):,} {'row' if len(refused) == 1 else 'rows'} that cannot be used:\n"
            + bullets(describe_dropped(refused))
            + _advice_on_skipping(fates, refused_fates)
        )
    kept = np.flatnonzero(fates == Fate.KEPT)
    starts = np.cumsum([0, *(len(store) for _, store in opened)])[:-1]
    dropped = as_dropped.picked(np.flatnonzero(fates != Fate.KEPT))
    left_out = {fate.reason: int(np.count_nonzero(fates == fate)) for fate in Fate if fate != Fate.KEPT}
    data = TokenizedSet(
        name, as_examples.picked(kept), dropped, tally, empty_sources, kept.searchsorted(starts), left_out
    )
    limits = [source.max_rows for source, _ in opened]
    return data.sampled(limits, seed) if any(limits) else data


def _advice_on_skipping(fates: np.ndarray, refused_fates: Sequence[Fate]) -> str:
    """Say how to train without the refused rows, unless most are refused, which means that the cause is elsewhere."""
    if np.isin(fates, refused_fates).sum() > max(2, len(fates) / 2) or Fate.KEPT not in fates:
        return ""
    settings = {Fate.BAD: "dataset.on_bad_row=skip", Fate.LONG: "preprocessor.overflow=drop"}
    return f"\nTo train without them, set {' and '.join(settings[fate] for fate in refused_fates if fate in fates)}."


def _concatenate(opened: Sequence[tuple[Source, TokenStore]]) -> tuple[Rows, LazyTable[Dropped]]:
    """Join the stores' records, numbered from 1, and return a view of them as examples and one as dropped rows."""
    stores = [store for _, store in opened]
    starts = np.cumsum([0, *map(len, stores)])

    def column(name: str) -> np.ndarray:
        if name == "weight":
            return np.repeat([float(source.weight) for source, _ in opened], np.diff(starts))
        if name == "row":
            return np.cumsum((column("remarks") & RowFlag.CONTINUES_ROW) == 0)
        return np.concatenate([store.column(name) for store in stores])

    continuations = np.flatnonzero(column("remarks") & RowFlag.CONTINUES_ROW)

    def make(read: Callable[[TokenStore, int, int], Record], index: int) -> Record:
        store_index = int(starts.searchsorted(index, "right")) - 1
        number = index + 1 - int(continuations.searchsorted(index, "right"))
        return read(stores[store_index], index - int(starts[store_index]), number)

    return (
        Rows(int(starts[-1]), partial(make, TokenStore.example), column),
        LazyTable(int(starts[-1]), partial(make, TokenStore.dropped), column),
    )


def describe_dropped(dropped: Sequence[Dropped]) -> Sequence[str]:
    """Return a line for each dropped row, except that many rows with one reason share a line, which counts them."""
    if not isinstance(dropped, LazyTable):
        return [f"{row.place}: {row.reason}" for row in dropped]
    order, sizes = group_together(dropped.column("group"), np.arange(len(dropped)))
    lines = []  # Each is where its rows start in `order`, and how many they are.
    for start, size in zip((sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True):
        if size > _MAX_LINES_PER_REASON:
            lines.append((start, size))
        else:
            lines += [(start + step, 1) for step in range(size)]
    lines.sort(key=lambda line: order[line[0]])

    def describe(index: int) -> str:
        start, size = lines[index]
        first, *others = (dropped[int(row)] for row in order[start : start + min(size, _MAX_LINES_PER_REASON)])
        if size == 1:
            return f"{first.place}: {first.reason}"
        file = first.place.rpartition(", ")[0] + ", "
        places = "; ".join(row.place.removeprefix(file) for row in others)
        return f"{first.place}: {first.reason} The same holds for {size - 1:,} more rows, such as {places}."

    return LazySequence(len(lines), describe)
