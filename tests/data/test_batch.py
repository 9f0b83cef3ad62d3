import pytest

from framework.data import GlobalBatches, cut_batch
from framework.data.batch import TokenBudget
from framework.ops import TokenTree
from tests.support.rows import load
from tests.support.runs import pairs


def examples(rows):
    return load(rows, kind="dpo").examples


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("budget", [1, 150, 400, 10**6])
def test_micro_batches_hold_every_row_once_and_keep_to_the_budget(budget, padded):
    batches = cut_batch(examples(pairs(30)), TokenBudget(budget), padded)
    assert sorted(example.row for batch in batches for example in batch.examples) == list(range(1, 31))
    for batch in batches:
        ids = [sequence.input_ids for sequence in batch.sequences]
        size = len(ids) * max(map(len, ids)) if padded else len(TokenTree(ids))
        assert size <= budget or len(batch.examples) == 1
    assert (len(batches) == 1) == (budget == 10**6)


def test_a_common_system_prompt_counts_once():
    rows = [
        {"system": letter * 500, "prompt": str(n), "chosen": "A", "rejected": "B"} for n, letter in enumerate("XY" * 3)
    ]
    batches = cut_batch(examples(rows), TokenBudget(700))
    assert [[example.row for example in batch.examples] for batch in batches] == [[1, 3, 5], [2, 4, 6]]


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def steps(seed, start=0):
        return list(GlobalBatches(range(10), 4, shuffle=True, seed=seed).batches(start, 6))

    first, second = ([row for batch in epoch for row in batch] for epoch in (steps(1)[:3], steps(1)[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert steps(1) != steps(2)
    assert steps(1, start=4) == steps(1)[4:]
