"""The reference table is reused exactly when it would hold the same numbers."""

import math
from pathlib import Path

import pytest

from framework.core import ConfigError
from tests.support import tiny
from tests.support.runs import logged, pairs


def scored(trainer):
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), rel=1e-4)
    return logged(trainer, "scored", "reference")[0]


@pytest.mark.slow
def test_later_runs_pay_nothing(make):
    assert scored(make("dpo", pairs(6))) == 6
    for options in ({"train.loss.beta": 0.3, "train.seed": 7}, {"model.lora": {}}):
        again = make("dpo", pairs(6), options)
        assert scored(again) == 0
        assert logged(again, "cached", "reference") == [True]


@pytest.mark.slow
def test_the_cache_misses_when_anything_changes(make, saved):
    rows = pairs(6)
    first = make("dpo", rows)
    scored(first)
    assert scored(make("dpo", rows, {"model.name_or_path": saved(seed=1)})) == 6
    assert scored(make("dpo", rows, {"model.name_or_path": saved(rms_norm_eps=0.1)})) == 6
    assert scored(make("dpo", rows, {"train.precision": "bf16"})) == 6
    assert scored(make("dpo", rows, {"preprocessor.chat_template": "Hello" + tiny.CHATML})) == 6
    assert scored(make("dpo", [*rows[:5], rows[5] | {"chosen": "changed"}])) == 1
    shorter = {"preprocessor": {"max_length": first.data.longest - 1, "overflow": "truncate"}}
    assert scored(make("dpo", rows, shorter)) == 1


@pytest.mark.slow
def test_new_weights_in_the_same_folder_miss(make):
    for seed in (0, 1):
        assert scored(make("dpo", pairs(3), model=tiny.save("model", seed=seed))) == 3


def test_only_rows_that_the_run_uses_are_scored(make):
    assert scored(make("dpo", pairs(20), {"train.max_iters": 2, "train.dataloader.global_batch_size": 3})) == 6


@pytest.mark.slow
def test_a_damaged_table_is_named_and_filled_again(make, capsys):
    scored(make("dpo", pairs(3)))
    (table,) = Path("cache/reference").iterdir()
    table.write_bytes(b"not a database" * 100)
    assert scored(make("dpo", pairs(3))) == 3
    assert f"{table.name} is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_a_changed_entry_is_scored_again(make):
    trainer = make("dpo", pairs(3))
    scored(trainer)
    entry = trainer.objective.reference.table.lookup(trainer.data.train.examples[0].sequences[:1]).numpy().tobytes()
    table = trainer.objective.reference.table.path
    table.write_bytes(table.read_bytes().replace(entry, bytes(len(entry))))
    assert scored(make("dpo", pairs(3))) == 1


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(make, capsys):
    Path("cache").write_text("a file")
    assert scored(make("dpo", pairs(3))) == 3
    assert "Set ESPALIER_CACHE" in capsys.readouterr().err


@pytest.mark.usefixtures("no_weights")
def test_a_reference_with_another_vocabulary_is_refused(make):
    other = tiny.save("other", tokens=tiny.tokenizer(merges=[("x", "y")]))
    with pytest.raises(ConfigError, match=r"ref_model\.name_or_path: its tokenizer differs"):
        make("dpo", pairs(3), {"ref_model.name_or_path": other})
