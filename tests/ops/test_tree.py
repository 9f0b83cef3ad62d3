"""Tests that a token tree stores each distinct prefix once, and describes itself to attention kernels."""

import numpy as np
import pytest

from framework.ops import TokenTree
from framework.ops.attention_pieces import segment_runs


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once(seed):
    generator = np.random.default_rng(seed)
    # Few tokens, so that sequences share prefixes, repeat and contain each other. 256 and 1 differ in byte order.
    sequences = [generator.choice([1, 2, 256], generator.integers(1, 7)).astype(np.int32) for _ in range(12)]
    tree = TokenTree(sequences)

    index_of_prefix = {}
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        for depth, index in enumerate(path):
            assert index_of_prefix.setdefault(tuple(sequence[: depth + 1]), index) == index
    assert sorted(index_of_prefix.values()) == list(range(len(tree)))


def test_the_arguments_of_variable_length_attention():
    tree = TokenTree([np.array(tokens, np.int32) for tokens in ([1, 2, 3], [1, 2, 4, 5], [6])])
    assert tree.tokens.tolist() == [1, 2, 3, 4, 5, 6]
    (run,) = segment_runs(tree, max_segments=3, max_keys=8)
    assert run.keys.tolist() == [0, 1, 2, 0, 1, 3, 4, 5]
    assert run.boundaries.tolist() == [[0, 3, 5, 6], [0, 3, 7, 8]]
