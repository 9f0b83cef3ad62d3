"""Chooses a classifier's classes from its config, its saved head and its rows, and refuses labels that do not fit."""

from collections.abc import Sequence

from framework.core import ConfigError, DataError, bullets
from framework.data.classes import Classes, LabelReader
from framework.models.loading.text_classifier_source import TextClassifierSource, fits_head, is_unnamed


def choose_classes(source: TextClassifierSource, readers: Sequence[LabelReader]) -> Classes:
    """Return the classes, given the labels of each set that has rows. The first set is the one that is trained."""
    first, *others = readers
    saved = source.saved_classes
    is_multi_label = first.has_lists or bool(saved and saved.is_multi_label and not source.may_replace_head)
    kept = None if saved is None else Classes(saved.names, is_multi_label)
    if source.labels is not None:
        classes = Classes(tuple(source.labels), is_multi_label)
        _require_known([first], classes, "model.labels", "Correct them, or add them there. Positions count from 0.")
    elif kept is not None and _keeps_names(source, kept, first):
        classes = kept
    else:
        first.refuse_doubtful_numbers()
        first.refuse_near_duplicates()
        classes = Classes(first.own_names(), is_multi_label)
        if len(classes.names) < 2:
            raise DataError(f"{first.name} has no other label than {classes or '[]'}. Add rows of other classes.")
    if saved is not None:
        _require_usable_head(source, classes, saved)
    advice = (
        "The model could never predict them. Correct them, add training rows that have them, or list all classes in "
        "model.labels."
    )
    _require_known(others, classes, "the classes that are trained", advice)
    return classes


def takes_chats(readers: Sequence[LabelReader]) -> bool:
    """Return whether the rows go through the chat template. All or none must."""
    places = {one.labels.is_chat: one.place for reader in reversed(readers) for one in reversed(reader.counts)}
    if len(places) > 1:
        raise DataError(
            f"{places[True]} is a chat and {places[False]} is plain text, and a classifier reads one kind. Write all "
            "rows as messages, or all as text."
        )
    return True in places


def _keeps_names(source: TextClassifierSource, saved: Classes, rows: LabelReader) -> bool:
    """Return whether the rows' labels are classes of the saved head, and nothing asks for their own names."""
    if len(saved.names) < 2 or rows.problems(saved):
        return False
    own = set(rows.own_names())
    if source.may_replace_head:
        return own == set(saved.names)
    # A few numbers may as well be the classes of another task as positions in this head.
    return own <= set(saved.names) or len(own) == len(saved.names) or is_unnamed(saved)


def _require_usable_head(source: TextClassifierSource, classes: Classes, saved: Classes) -> None:
    is_fixed = source.loaded is not None or source.files.adapter is not None
    # Nothing says which of a trained head's unnamed outputs is which of the rows' classes.
    is_guess = is_unnamed(saved) and classes.names != saved.names and source.labels is None and source.loaded is None
    if fits_head(classes, saved) and not is_guess:
        return
    problem = f"'{source.name}' has a head for the classes {saved}, and this run has {classes}"
    if is_fixed:
        raise ConfigError(f"model.name_or_path: {problem}. Use those classes, or start from a plain model's folder.")
    if fits_head(classes, saved):
        raise ConfigError(f"model.name_or_path: {problem}. Give model.labels, in the order of that head's outputs.")
    if not source.may_replace_head:
        raise ConfigError(
            f"model.name_or_path: {problem}. Write the labels as the head does, or list its classes in model.labels "
            "if numbers are positions in it. To replace the head, set model.new_head=random."
        )


def _require_known(readers: Sequence[LabelReader], classes: Classes, what: str, advice: str) -> None:
    for reader in readers:
        if problems := reader.problems(classes):
            raise DataError(
                f"{reader.name} has labels that do not fit {what} ({classes}):\n{bullets(problems)}\n{advice}"
            )
