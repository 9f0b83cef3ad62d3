"""A lazy sequence of examples, with columns of statistics that describe all of them without loading any."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar, overload

import numpy as np

from framework.data.example import Example, RowFlag
from framework.data.targets import ClassLabels, Feedback, TextRelations
from framework.ops import content_bytes

_NO_RELATIONS = TextRelations(())
Item = TypeVar("Item")

COLUMN_TYPES = {
    "answers": np.int32,  # The number of answers.
    "length": np.int32,  # `Example.length`.
    "tokens": np.int64,  # `Example.tokens`.
    "labels": np.int64,  # The number of trained tokens.
    "highest_id": np.int32,
    "largest_image": np.int32,  # The most placeholders of one image.
    "remarks": np.int32,
    "has_gold_answer": np.bool_,
    "desirable": np.int8,  # The first answer's class: 1, 0, or -1 if it has none.
    "score": np.float64,  # NaN if the row has none.
    "loss_weight": np.float64,  # `Example.weight`.
    # These four are hashes. The category's is 0 if the row has none.
    "content": np.int64,
    "prompt": np.int64,
    "group": np.int64,  # Rows that share it are held out together.
    "category": np.int64,
    # These describe the first and the last sequence, so that a pair can be split without loading it.
    "first_length": np.int32,
    "last_length": np.int32,
    "first_labels": np.int64,
}


def _hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little", signed=True)


def _content_hash(example: Example, desirable: tuple[bool, ...], relations: TextRelations) -> int:
    """Hash all that training reads of an example.

    A checkpoint records these hashes to recognise its data, so any change here stops earlier runs from resuming.
    """
    lengths = [list(map(len, answer)) for answer in example.answers]
    parts = [repr((lengths, desirable, relations.score, relations.category)).encode()]
    for sequence in example.sequences:
        parts += [sequence.content, sequence.trained.tobytes()]
        if sequence.weights is not None:
            parts.append(sequence.label_weights.tobytes())
    if example.weight != 1:
        parts.append(repr(example.weight).encode())
    if example.extras:
        parts.append(json.dumps(dict(example.extras), sort_keys=True).encode())
    return _hash(*parts)


def _relations(example: Example) -> TextRelations:
    """Return the row's relations. A row to classify has its text as the query, and all its labels as one category."""
    targets = example.targets
    if isinstance(targets, ClassLabels):
        labels = json.dumps([targets.names, targets.is_list, targets.is_chat])
        return TextRelations((_hash(example.sequences[0].content),), category=labels)
    return targets if isinstance(targets, TextRelations) else _NO_RELATIONS


def _is_tie(example: Example) -> bool:
    if len(example.answers) != 2 or isinstance(example.targets, TextRelations):
        return False
    chosen, rejected = example.answers
    return chosen[-1].content == rejected[-1].content


def column_values(example: Example) -> dict[str, float]:
    """Return the example's value in each column of `COLUMN_TYPES`."""
    sequences = example.sequences
    first = sequences[0]
    label_counts = [sequence.label_count for sequence in sequences]
    prompt_length = first.trained.argmax() if label_counts[0] else len(first)
    desirable = example.targets.desirable if isinstance(example.targets, Feedback) else ()
    relations = _relations(example)
    content = _content_hash(example, desirable, relations)
    prompt = _hash(content_bytes(first.content_keys[:prompt_length]))
    group = content if example.remarks & (RowFlag.DOCUMENT | RowFlag.OPEN_PROMPT) else prompt
    remarks = int(example.remarks)
    if _is_tie(example):
        remarks |= RowFlag.TIE
    if any(sequence.weights is not None for sequence in sequences):
        remarks |= RowFlag.WEIGHTED_TOKENS
    placeholders = [image.form.placeholders for sequence in sequences for image in sequence.images]
    if placeholders:
        remarks |= RowFlag.IMAGES
    return {
        "answers": len(example.answers),
        "length": max(map(len, sequences)),
        "tokens": example.tokens,
        "labels": sum(label_counts),
        "highest_id": max(int(sequence.input_ids.max()) for sequence in sequences),
        "largest_image": max(placeholders, default=0),
        "remarks": int(remarks),
        "has_gold_answer": example.has_gold_answer,
        "desirable": int(desirable[0]) if desirable else -1,
        "score": np.nan if relations.score is None else relations.score,
        "loss_weight": example.weight,
        "content": content,
        "prompt": prompt,
        "group": relations.text_hashes[0] if relations.text_hashes else group,
        "category": 0 if relations.category is None else _hash(relations.category.encode(errors="replace")),
        "first_length": len(first),
        "last_length": len(sequences[-1]),
        "first_labels": label_counts[0],
    }


class LazySequence(Sequence[Item]):
    """A sequence of `count` items, which calls `make(index)` each time that one is read."""

    def __init__(self, count: int, make: Callable[[int], Item]) -> None:
        self._count = count
        self._make = make

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        return map(self._make, range(self._count))

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...

    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return list(map(self._make, range(self._count)[index]))
        return self._make(range(self._count)[index])


class LazyTable(LazySequence[Item]):
    """A lazy sequence with columns of statistics, which describe all of its items without loading any.

    Args:
        count: The number of items.
        make: Returns the item at an index.
        column: Takes a name from `COLUMN_TYPES`, or "weight" or "row", and returns that value for every item, as an
            array of shape [count]. It is kept as the attribute `column`.
    """

    def __init__(self, count: int, make: Callable[[int], Item], column: Callable[[str], np.ndarray]) -> None:
        super().__init__(count, make)
        self.column = column

    def picked(self, indices: np.ndarray) -> Self:
        """Return a lazy view of the items at `indices`, in that order."""
        return type(self)(
            len(indices), lambda index: self[int(indices[index])], lambda name: self.column(name)[indices]
        )


class Rows(LazyTable[Example]):
    """A data set's tokenized rows: a sequence of `Example`, each of which is loaded only when it is read.

    It holds no `Row`, which is a record of a file before it is tokenized. `column(name)` gives a statistic of every
    example, such as its "length", and `picked(indices)` selects some of the examples.
    """

    @staticmethod
    def of(examples: Sequence[Example]) -> "Rows":
        """Return the examples as `Rows`. Those of a plain sequence get the weight 1."""
        if isinstance(examples, Rows):
            return examples
        records = [column_values(example) | {"weight": 1.0, "row": example.row} for example in examples]

        def column(name: str) -> np.ndarray:
            return np.array([record[name] for record in records], COLUMN_TYPES.get(name, np.float64))

        return Rows(len(examples), examples.__getitem__, column)

    def largest(self, name: str) -> int:
        """Return the maximum of a column, or 0 if there are no examples."""
        return int(self.column(name).max(initial=0))

    def first(self, chosen: np.ndarray) -> Example:
        """Return the first example for which the mask `chosen`, of shape [count], is true."""
        return self[int(chosen.argmax())]

    def having(self, remark: RowFlag) -> np.ndarray:
        """Return a mask of shape [count] for the examples that have this flag."""
        return (self.column("remarks") & int(remark)) > 0


def group_together(groups: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reorder indices so that the members of each group are neighbours.

    Args:
        groups: The group of every example.
        order: Indices into `groups`.

    Returns:
        The reordered indices, and the size of each group. Groups follow their first appearance in `order`.
    """
    _, first, inverse, counts = np.unique(groups[order], return_index=True, return_inverse=True, return_counts=True)
    return order[first[inverse].argsort(kind="stable")], counts[first.argsort()]
