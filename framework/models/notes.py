"""Keeps what this package knows about a parameter, a model or a tokenizer with that object.

These objects pass through users' code and through peft, so no record of ours could travel beside them.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Note(Generic[T]):
    """One kind of value that is kept in an attribute of another library's objects.

    A deep copy of a model or a tokenizer has its notes. A deep copy of a parameter does not.
    """

    attribute: str

    def get(self, owner: object) -> T | None:
        """Return the value that `owner` itself has, if any. A peft model does not answer for the model inside it."""
        return vars(owner).get(self.attribute)

    def set(self, owner: object, value: T | None) -> None:
        """Give `owner` this value, or with None take its value away."""
        setattr(owner, self.attribute, value)


STORAGE_DTYPE: Note[torch.dtype] = Note("storage_dtype")
