"""What looks wrong with rows that can be trained."""

from collections.abc import Iterator

import numpy as np

from framework.data.dataset import TokenizedSet
from framework.data.example import RowFlag

_REMARKS = {
    RowFlag.TIE: "in {count} rows both answers are the same, first at {place}.",
    RowFlag.TYPED_MARKER: (
        "{count} rows have one of the template's special tokens typed inside a message, first at {place}. "
        "The model reads it as that token."
    ),
    RowFlag.LOST_REASONING: (
        "{count} rows have reasoning that the chat template does not render, so it is not trained, first at {place}."
    ),
    RowFlag.MARKED_BAD: (
        "{count} rows have the label false, first at {place}. Only kto-trainer reads labels; here their answers count "
        "as good ones."
    ),
}


def data_warnings(data: TokenizedSet, train: TokenizedSet | None = None) -> Iterator[str]:
    """`train` is the training set, if `data` is for validation."""
    rows = data.examples
    contents = rows.column("content")
    repeated = np.ones(len(rows), bool)
    repeated[np.unique(contents, return_index=True)[1]] = False
    found = {text: rows.having(remark) for remark, text in _REMARKS.items()}
    found["{count} rows repeat an earlier one, first at {place}."] = repeated
    if train is not None:
        text = "{count} rows are in the training set too, first at {place}, so its figures will look too good."
        found[text] = np.isin(contents, train.examples.column("content"))
    for text, chosen in found.items():
        if chosen.any():
            yield f"{data.name}: " + text.format(count=f"{chosen.sum():,}", place=rows.first(chosen).place)
