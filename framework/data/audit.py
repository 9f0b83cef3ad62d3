"""Refuses a set of which too much is lost or unreadable, and warns about rows that look wrong, such as duplicates."""

from collections.abc import Iterator

import numpy as np

from framework.core import DataError, bullets
from framework.data.counts import LeftOut
from framework.data.dataset import TokenizedSet, describe_dropped
from framework.data.example import RowFlag
from framework.data.rows import LazyTable
from framework.data.targets import TextRelations
from framework.data.tokens.store import Fate

_FLAG_WARNINGS = {
    RowFlag.TIE: "in {count} rows both answers are the same, first at {place}.",
    RowFlag.TYPED_MARKER: (
        "{count} rows have one of the template's turn markers typed inside a text, first at {place}. It stays "
        "text. If it is meant as the token, set preprocessor.markers=tokens."
    ),
    RowFlag.LOST_REASONING: (
        "{count} rows have reasoning that the chat template does not render, so it is not trained, first at {place}."
    ),
    RowFlag.LOST_TEXT: (
        "in {count} rows the chat template leaves out text beside a call, or a system prompt, a tool or another part "
        "of the prompt, first at {place}. `espalier preview` shows what is left."
    ),
    RowFlag.UNKNOWN_TOKENS: (
        "in {count} rows over a fifth of a text is the tokenizer's unknown token, first at {place}. The model cannot "
        "read it. Use a model that knows this language or script."
    ),
}
_REPEAT_WARNING = "{count} rows repeat an earlier one, first at {place}. dataset.drop_duplicates=true leaves them out."
_LEAK_WARNING = (
    "{count} rows are in the training set too, first at {place}, so its figures will look too good. "
    "dataset.drop_leaks=true leaves them out of training."
)
_CLASS_ADVICE = " If all documents of a category match all its queries, set dataset.columns.category=category."
_MAX_FIELDS_SHOWN = 30
_MAX_ROWS_SHOWN = 3
_MAX_DROPPED_SHARE = 0.01
_MAX_UNREADABLE_SHARE = 0.5


def refuse_many_long_rows(data: TokenizedSet, keeping: str, dropping: str) -> None:
    """Raise `DataError` if over 1% of a set's rows were too long. It says how to keep them, and how to drop them."""
    count = data.left_out.get(LeftOut.TOO_LONG, 0)
    read = data.counts().read if count else 0
    if count > _MAX_DROPPED_SHARE * read:
        assert isinstance(data.dropped, LazyTable)
        long_rows = data.dropped.picked(np.flatnonzero(data.dropped.column("fate") == Fate.LONG))
        verdict = f"{data.name} has no rows left"
        advice = keeping
        if data.examples:
            verdict = f"at most {_MAX_DROPPED_SHARE:.0%} are dropped unasked"
            advice += f" {dropping}"
        raise DataError(
            f"{count:,} of the {read:,} rows of {data.name} are too long, and {verdict}:\n"
            f"{bullets(describe_dropped(long_rows), _MAX_ROWS_SHOWN)}\n{advice}"
        )


def refuse_unreadable(data: TokenizedSet) -> None:
    """Raise `DataError` if the tokenizer does not know the script of most of a set's rows."""
    is_unreadable = data.examples.having(RowFlag.UNKNOWN_TOKENS)
    if is_unreadable.sum() > _MAX_UNREADABLE_SHARE * len(is_unreadable):
        place = data.examples.first(is_unreadable).place
        problem = _FLAG_WARNINGS[RowFlag.UNKNOWN_TOKENS].format(count=f"{is_unreadable.sum():,}", place=place)
        raise DataError(f"{data.name}: {problem}")


def data_warnings(data: TokenizedSet, train: TokenizedSet | None = None) -> Iterator[str]:
    """Yield one warning for each kind of suspicious row in `data`.

    Args:
        data: The set to check.
        train: The training set, if `data` is a validation set. Rows that are in both are then reported.
    """
    masks = {warning: data.examples.having(flag) for flag, warning in _FLAG_WARNINGS.items()}
    masks[_REPEAT_WARNING] = data.repeats()
    if train is not None:
        masks[_LEAK_WARNING] = data.shared_with(train)
    for warning, mask in masks.items():
        if mask.any():
            yield f"{data.name}: " + warning.format(count=f"{mask.sum():,}", place=data.examples.first(mask).place)
    for remark, (count, place) in data.tally.remarks.items():
        yield f"{data.name}: {count:,} rows {remark}, first at {place}."
    if empty := data.empty_sources:
        others = f", and so are {len(empty) - 1:,} more files" if len(empty) > 1 else ""
        yield f"{data.name}: {empty[0]} is empty{others}."
    if unused := data.tally.unused:
        shown = [f"{name} ({count:,} {'row' if count == 1 else 'rows'})" for name, (count, _) in unused.items()]
        more = ", and more" if len(shown) > _MAX_FIELDS_SHOWN else ""
        advice = _CLASS_ADVICE if "category" in unused and _is_for_embedding(data) else ""
        _, first_place = next(iter(unused.values()))
        yield (
            f"{data.name}: these fields are not used: {', '.join(shown[:_MAX_FIELDS_SHOWN])}{more}. The first is at "
            f"{first_place}. To train one, map it to a field that is read in dataset.columns, or list the fields that "
            f"it should replace in dataset.ignore_fields. Those are not reported.{advice}"
        )


def _is_for_embedding(data: TokenizedSet) -> bool:
    return any(isinstance(row.targets, TextRelations) and "labels" not in row.extras for row in data.examples[:1])
