"""A data set's rows, made only when they are asked for. Questions about all of them go to its columns."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from framework.data.example import Example, RowFlag

Column = Callable[[str], np.ndarray]

FACTS = {
    "answers": np.int32,
    "length": np.int32,
    "tokens": np.int64,
    "labels": np.int64,
    "highest_id": np.int32,
    "remarks": np.int32,
    "has_target": np.bool_,
    "desirable": np.int8,  # Of the first answer: 1, 0, or -1 where it has no class.
    "score": np.float64,  # NaN where it has none.
    # Hashes. That of the category is 0 where there is none.
    "content": np.int64,
    "prompt": np.int64,
    "category": np.int64,
    # With these, a pair can be split without reading it.
    "first_length": np.int32,
    "last_length": np.int32,
    "first_labels": np.int64,
}


def _hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little", signed=True)


def facts_of(example: Example) -> dict[str, Any]:
    sequences, first, labels = example.sequences, example.sequences[0], [s.label_count for s in example.sequences]
    shape = repr(
        ([list(map(len, answer)) for answer in example.answers], example.desirable, example.score, example.category)
    )
    last = [answer[-1].input_ids for answer in example.answers]
    is_tie = len(last) == 2 and not example.keys and np.array_equal(last[0], last[1])
    return {
        "answers": len(example.answers),
        "length": example.length,
        "tokens": example.tokens,
        "labels": sum(labels),
        "highest_id": max(int(sequence.input_ids.max()) for sequence in sequences),
        "remarks": int(example.remarks | RowFlag.TIE * is_tie),
        "has_target": example.has_target,
        "desirable": int(example.desirable[0]) if example.desirable else -1,
        "score": np.nan if example.score is None else example.score,
        "content": _hash(shape.encode(), *(a.tobytes() for s in sequences for a in (s.input_ids, s.trained))),
        "prompt": _hash(first.input_ids[: first.trained.argmax()].tobytes()),
        "category": 0 if example.category is None else _hash(example.category.encode(errors="replace")),
        "first_length": len(first),
        "last_length": len(sequences[-1]),
        "first_labels": labels[0],
    }


class Lazy(Sequence[Any]):
    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return map(self._make, range(self._count))

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...

    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(self._count)[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)


class Rows(Lazy):
    """A sequence of `Example`. `column(name)` gives one of FACTS, or `weight`, for every row."""

    def __init__(self, count: int, make: Callable[[int], Example], column: Column) -> None:
        super().__init__(count, make)
        self.column = column

    @staticmethod
    def of(examples: Sequence[Example]) -> "Rows":
        if isinstance(examples, Rows):
            return examples
        facts = [facts_of(example) | {"weight": 1.0} for example in examples]

        def column(name: str) -> np.ndarray:
            return np.array([row[name] for row in facts], FACTS.get(name, np.float64))

        return Rows(len(examples), examples.__getitem__, column)

    def picked(self, indices: np.ndarray) -> "Rows":
        return Rows(len(indices), lambda index: self[int(indices[index])], lambda name: self.column(name)[indices])

    def largest(self, name: str) -> int:
        return int(self.column(name).max(initial=0))

    def first(self, chosen: np.ndarray) -> Example:
        """The first row for which `chosen` is true."""
        return self[int(chosen.argmax())]

    def having(self, remark: RowFlag) -> np.ndarray:
        return self.column("remarks") & int(remark) > 0


def group_together(groups: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`order` with the members of each of its `groups` brought together, and the size of each run that gives."""
    _, first, inverse, counts = np.unique(groups[order], return_index=True, return_inverse=True, return_counts=True)
    return order[first[inverse].argsort(kind="stable")], counts[first.argsort()]
