"""What the config says about the fields of rows. Layouts ask for it while they read one."""

import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from framework.config.data_sections import Dataset


@dataclass(frozen=True)
class FieldRules:
    """How the fields beside those of a row's layout are treated.

    Attributes:
        is_strict: Whether such a field is used or refused if it bears on training. Otherwise it is only reported.
        ignored: The fields that are not read, and the keys inside them that may be left unread.
        named: The fields to which the config gives a column.
        edition: The run's `dataset.rules`.
    """

    is_strict: bool = True
    ignored: tuple[str, ...] = ()
    named: tuple[str, ...] = ()
    edition: int = Dataset.rules

    @property
    def reads_native_forms(self) -> bool:
        """Whether other tools' forms are read as their makers do. Earlier runs took them as text, or refused them."""
        return self.edition > 3

    def ignoring(self, names: Iterable[str]) -> str:
        """Return the setting, as it is typed in a shell, that also ignores these fields."""
        return "dataset.ignore_fields=" + shlex.quote(json.dumps([*self.ignored, *names], ensure_ascii=False))


_DEFAULT_RULES = FieldRules()
_RULES = ContextVar("rules", default=_DEFAULT_RULES)


def present_rules() -> FieldRules:
    """Return the rules under which the present row is read."""
    return _RULES.get()


@contextmanager
def following(rules: FieldRules) -> Iterator[None]:
    """Make these the `present_rules` inside the block."""
    token = _RULES.set(rules)
    try:
        yield
    finally:
        _RULES.reset(token)
