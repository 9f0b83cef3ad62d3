"""Splits a global batch across data-parallel ranks, and cuts a rank's share into micro-batches under a token budget."""

import heapq
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.images.picture import PlacedImage
from framework.ops.tree import common_prefix

# Computing a shorter prefix again costs too little to be worth more memory.
_MIN_LONG_PREFIX = 64
# Once a micro-batch is this many times as long as its prefix, starting another one repeats little work.
MAX_TOKENS_PER_PREFIX_TOKEN = 8


@dataclass(frozen=True)
class Batch:
    """Examples that go through the model together. An example is never split across batches.

    A model's per-token outputs are in the order of `sequences`, and within a sequence in the order of its labels.

    Attributes:
        examples: The tokenized rows.
        notes: What an evaluation step tells the metrics about these examples. `batch["tgts"]` reads and writes it.
        prepared: A cache of the input tensors that models have built from this batch.
    """

    examples: Sequence[Example]
    notes: dict[str, Any] = field(default_factory=dict)
    prepared: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)

    def __getitem__(self, key: str) -> Any:
        return self.notes[key]

    def __setitem__(self, key: str, value: object) -> None:
        self.notes[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self.notes

    @cached_property
    def sequences(self) -> list[TokenSequence]:
        """The sequences of all examples, in order."""
        return [sequence for example in self.examples for sequence in example.sequences]

    @cached_property
    def images(self) -> tuple[PlacedImage, ...]:
        """The distinct images of all sequences, in order."""
        return tuple(dict.fromkeys(image for sequence in self.sequences for image in sequence.images))

    @cached_property
    def label_counts(self) -> list[list[int]]:
        """The number of labels in each answer of each example."""
        return [
            [sum(sequence.label_count for sequence in answer) for answer in example.answers]
            for example in self.examples
        ]

    @cached_property
    def label_weights(self) -> np.ndarray | None:
        """The weight of each label within its row, of shape [labels], or None if all are 1."""
        if all(sequence.weights is None for sequence in self.sequences):
            return None
        return np.concatenate([sequence.label_weights for sequence in self.sequences])


@dataclass(frozen=True)
class TokenBudget:
    """The size of a micro-batch, which it may outgrow for the sake of a long shared prefix, such as a system prompt.

    Attributes:
        max_tokens: The usual limit. An example that exceeds it gets a micro-batch of its own.
        ceiling: The most tokens that memory has room for.
        is_firm: Whether the user chose `max_tokens`. If so, only examples that each exceed it may grow a micro-batch
            beyond it.
    """

    max_tokens: int
    ceiling: int = 0
    is_firm: bool = True

    def limit(self, example: Example, shared: int) -> int:
        """Return the size up to which `example` joins a micro-batch with which it shares `shared` tokens."""
        is_long = shared >= max(_MIN_LONG_PREFIX, self.max_tokens // 2)
        if not is_long or (self.is_firm and example.tokens <= self.max_tokens):
            return self.max_tokens
        return max(self.max_tokens, min(self.ceiling, MAX_TOKENS_PER_PREFIX_TOKEN * shared))


def deal_rows(examples: Sequence[Example], replicas: int) -> list[Sequence[Example]]:
    """Split examples across data-parallel ranks, so that each gets about the same number of tokens.

    The largest example goes first, and each goes to the rank with the fewest tokens so far.

    Returns:
        The examples of each of the `replicas` ranks. A rank may get none.
    """
    if replicas == 1:
        return [examples]
    shares: list[list[Example]] = [[] for _ in range(replicas)]
    if examples and all(RowFlag.SAMPLED in example.remarks for example in examples):
        # Consecutive shares split few groups of samples, and so compute few prompts twice.
        sizes = np.array([example.tokens for example in examples])
        for example, middle in zip(examples, sizes.cumsum() - sizes / 2, strict=True):
            shares[int(middle * replicas / sizes.sum())].append(example)
    else:
        loads = [(0, replica) for replica in range(replicas)]
        for example in sorted(examples, key=lambda example: -example.tokens):
            load, replica = loads[0]
            heapq.heapreplace(loads, (load + example.tokens, replica))
            shares[replica].append(example)
    return list(shares)


def cut_batch(
    examples: Sequence[Example],
    budget: TokenBudget,
    padded: bool = False,
    shared: bool = True,
) -> list[Batch]:
    """Sort examples and group them into micro-batches.

    Args:
        examples: One rank's share of a global batch.
        budget: The size of a micro-batch.
        padded: Whether the model pads all sequences to the longest, so that padding counts too.
        shared: Whether the model packs sequences into a prefix tree, so that a common prefix counts once.
    """
    if padded or not shared:
        ordered = sorted(examples, key=lambda example: -example.length)
    else:
        # Examples that begin alike become neighbours, and so share their prefix.
        ordered = sorted(examples, key=lambda example: example.sequences[0].content)
    groups: list[list[Example]] = []
    used = 0
    for index, example in enumerate(ordered):
        limit = budget.max_tokens
        if groups:
            added = _added_tokens(groups[-1], example, padded, shared)
            used += added
            if shared and not padded:
                limit = budget.limit(example, example.tokens - added)
            if RowFlag.SAMPLED in example.remarks and example.row != groups[-1][-1].row and not padded:
                limit -= _tokens_of_siblings(ordered[index:])  # A group joins a micro-batch whole, or begins one.
        if not groups or used > limit:
            groups.append([])
            used = _added_tokens([], example, padded, shared)
        groups[-1].append(example)
    return [Batch(group) for group in groups]


def _tokens_of_siblings(examples: Sequence[Example]) -> int:
    """Return how many tokens are added to a tree by the examples that follow the first and come from its row."""
    group = itertools.takewhile(lambda example: example.row == examples[0].row, examples)
    return sum(
        _added_tokens([before], example, padded=False, shared=True) for before, example in itertools.pairwise(group)
    )


def _added_tokens(group: list[Example], example: Example, padded: bool, shared: bool) -> int:
    """Return by how many tokens a micro-batch grows when `example` joins it, in the order of `cut_batch`."""
    if padded:
        longest = group[0] if group else example
        return len(example.sequences) * longest.length
    if not shared:
        return sum(map(len, example.sequences))
    if not group:
        return example.tokens
    return example.tokens - common_prefix(group[-1].sequences[0].content_keys, example.sequences[0].content_keys)
