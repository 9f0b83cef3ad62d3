"""Warns about rows that can be trained but look wrong, such as duplicates."""

from collections.abc import Iterator

import numpy as np

from framework.data.dataset import TokenizedSet
from framework.data.example import RowFlag

_FLAG_WARNINGS = {
    RowFlag.TIE: "in {count} rows both answers are the same, first at {place}.",
    RowFlag.TYPED_MARKER: (
        "{count} rows have one of the template's special tokens typed inside a message, first at {place}. "
        "The model reads it as that token."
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
    RowFlag.MARKED_BAD: (
        "{count} rows have the label false, first at {place}. Only kto-trainer reads labels; here their answers count "
        "as good ones."
    ),
}
_REPEAT_WARNING = "{count} rows repeat an earlier one, first at {place}."
_LEAK_WARNING = "{count} rows are in the training set too, first at {place}, so its figures will look too good."
_MAX_FIELDS_SHOWN = 30


def data_warnings(data: TokenizedSet, train: TokenizedSet | None = None) -> Iterator[str]:
    """Yield one warning for each kind of suspicious row in `data`.

    Args:
        data: The set to check.
        train: The training set, if `data` is a validation set. Rows that are in both are then reported.
    """
    contents = data.examples.column("content")
    _, first_occurrences = np.unique(contents, return_index=True)
    is_repeat = np.ones(len(contents), bool)
    is_repeat[first_occurrences] = False

    masks = {warning: data.examples.having(flag) for flag, warning in _FLAG_WARNINGS.items()}
    masks[_REPEAT_WARNING] = is_repeat
    if train is not None:
        masks[_LEAK_WARNING] = np.isin(contents, train.examples.column("content"))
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
        _, first_place = next(iter(unused.values()))
        yield (
            f"{data.name}: these fields are not used: {', '.join(shown[:_MAX_FIELDS_SHOWN])}{more}. The first is at "
            f"{first_place}. If one should be trained, name it in dataset.columns. If one is meant as a mask, call it "
            "'weight' and give it 0 or 1."
        )
