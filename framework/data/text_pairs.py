"""Splits examples to embed into single texts, and pairs single texts that share a class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from framework.data.example import Example
from framework.data.rows import Rows, group_together
from framework.data.targets import TextRelations


def split_texts(examples: Sequence[Example]) -> list[Example]:
    """Return a separate example for each text of the given ones."""
    return [Example(example.row, example.place, [answer]) for example in examples for answer in example.answers]


def is_of_corpus(examples: Rows) -> np.ndarray:
    """Return a mask of shape [rows] for the documents of a corpus. They are single texts, and end their set."""
    has_corpus = len(examples) > 0 and "document_id" in examples[-1].extras
    return (examples.column("answers") == 1) & has_corpus


def classmates(classes: np.ndarray, is_lone: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Draw for each single text a partner of the same class. Each text is a partner exactly once.

    Args:
        classes: The class of each row, of shape [rows].
        is_lone: A mask of shape [rows] for the rows that hold a single text.
        seed: The run's seed.
        epoch: The epoch. Each one has a different draw.

    Returns:
        The index of each row's partner, of shape [rows]. A row with several texts, or the only single text of its
        class, is its own partner.
    """
    shuffled = np.random.RandomState([seed, epoch, 1]).permutation(np.flatnonzero(is_lone))
    grouped, class_sizes = group_together(classes, shuffled)
    # Each text takes the next one of its class, and the last takes the first.
    following = np.arange(1, len(grouped) + 1)
    following[class_sizes.cumsum() - 1] -= class_sizes
    partners = np.arange(len(classes))
    partners[grouped] = grouped[following]
    return partners


def pair_classmates(examples: Rows, seed: int, epoch: int) -> Rows:
    """Return the examples of an epoch, where each single text has another text of its class as its positive."""
    is_lone = examples.column("answers") == 1
    partners = classmates(examples.column("category"), is_lone, seed, epoch)

    def make(index: int) -> Example:
        example = examples[index]
        if not is_lone[index]:
            return example
        partner = examples[int(partners[index])]
        relations = example.targets_of(TextRelations)
        targets = replace(relations, text_hashes=relations.text_hashes + partner.targets_of(TextRelations).text_hashes)
        return replace(example, answers=example.answers + partner.answers, targets=targets)

    def column(name: str) -> np.ndarray:
        if name == "answers":
            return np.where(is_lone, 2, examples.column(name))
        return examples.column(name)

    return Rows(len(examples), make, column)
