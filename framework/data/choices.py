"""Reads the options of a multiple-choice row, and finds the one that its answer names."""

import string
from collections.abc import Mapping
from dataclasses import dataclass

from framework.data.layouts.accounting import remark
from framework.data.layouts.values import RowError, read_cell

CHOICE_FIELDS = "choices", "options"
_LETTERS = string.ascii_uppercase[:10]


@dataclass(frozen=True)
class Choices:
    """The options of a question.

    Attributes:
        options: Each as the row holds it.
        labels: What the row calls them, if it does.
    """

    options: tuple[str | int | float, ...]
    labels: tuple[str, ...] = ()

    @staticmethod
    def of(value: object) -> "Choices | None":
        """Read a list of options, ARC's `{text, label}` or options by their letters. Return None for anything else."""
        options = read_cell(value)
        labels: object = []
        if isinstance(options, Mapping) and options.keys() == {"text", "label"}:
            labels = options["label"]
            options = options["text"]
        elif isinstance(options, Mapping) and "".join(map(str, options)) == _LETTERS[: len(options)]:
            options = [text for text in options.values() if text is not None]
        if not isinstance(options, list) or not isinstance(labels, list) or len(labels) not in (0, len(options)):
            return None
        if len(options) < 2 or not all(isinstance(option, str | int | float) for option in options):
            return None
        return Choices(tuple(options), tuple(map(str, labels)))

    def lettered(self, index: int) -> tuple[str, str]:
        """Return the options as the prompt shows them, and the letter of the one at `index`."""
        if len(self.options) > len(_LETTERS):
            raise RowError(f"it has over {len(_LETTERS)} options. Give the right option's text as the answer.")
        lines = []
        for letter, option in zip(_LETTERS, map(str, self.options), strict=False):
            is_lettered = option.startswith((f"{letter}. ", f"{letter}) ", f"({letter}) ", f"{letter}: "))
            lines.append(option if is_lettered else f"{letter}. {option}")
        return "\n".join(lines), _LETTERS[index]

    def index_of(self, answer: object) -> int | None:
        """Return the place of the option that a label, a letter or an index names. A text names none."""
        name = str(answer).strip()
        texts = [str(option).strip() for option in self.options]
        if name in self.labels:
            return self.labels.index(name)
        if len(name) == 1 and name in _LETTERS[: len(texts)]:
            index = _LETTERS.index(name)
        elif name.isdecimal() and len(name) < 4 and int(name) < len(texts):
            index = int(name)
        elif name.isdecimal() and answer not in self.options:
            raise RowError(
                f"its answer {name} is no index of its {len(texts)} options, which count from 0. Write each row's "
                "answer as a letter, with A for the first option."
            )
        else:
            return None
        if answer in self.options and texts[index] != name:
            other = "a letter, with A for the first option" if name.isdecimal() else "an integer, counted from 0"
            raise RowError(
                f"its answer {name} is the text of one option and the place of another. Write it as {other}."
            )
        if name.isdecimal():
            remark("have an answer that is read as the index of an option, counted from 0")
        return index
