"""Mixing, hub data sets, and what is said about rows before training."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from framework import UserError
from tests.support.runs import ONE_STEP, assistant, chats, judged, logged, pairs, read_log, user, write_jsonl


def test_files_are_mixed_by_weight_and_a_fraction_takes_turns(make):
    files = {"often": (3, 2), "plain": (4, 1), "rarely": (8, 0.25)}
    entries = [
        {"name_or_path": write_jsonl(f"{name}.jsonl", chats(count, seed)), "weight": weight}
        for seed, (name, (count, weight)) in enumerate(files.items())
    ]
    steps = make("sft", None, {"dataset.train": entries, "train.dataloader.global_batch_size": 4}).global_batches
    assert steps.steps_per_epoch == 3
    first = Counter(row.place.partition(".")[0] for batch in steps.batches() for row in batch)
    assert first == {"often": 6, "plain": 4, "rarely": 2}
    visits = Counter(row.place for batch in steps.batches(0, 12) for row in batch)
    assert {(place.partition(".")[0], count) for place, count in visits.items()} == {
        ("often", 8),
        ("plain", 4),
        ("rarely", 1),
    }


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sigmoid", "aot"])
def test_a_weight_of_two_is_the_file_given_twice(loss, make):
    path, options = write_jsonl("rows.jsonl", pairs(3)), {"train.max_epochs": 2, "train.loss.type": loss}
    runs = [
        make("dpo", None, options | {"dataset.train": given})
        for given in ([path, path], {"name_or_path": path, "weight": 2})
    ]
    for trainer in runs:
        trainer.train()
    assert logged(runs[0], "grad_norm") == pytest.approx(logged(runs[1], "grad_norm"), rel=1e-4)


def test_a_hub_data_set_goes_through_its_library(make, hubs):
    Path("hub").mkdir()
    write_jsonl("hub/train.jsonl", chats(5))
    write_jsonl("hub/test.jsonl", chats(2, seed=1))
    hubs.publish("huggingface", "team/chats", "hub", kind="dataset")
    options = {"dataset": {"train": "team/chats", "val": {"name_or_path": "team/chats", "split": "test"}}}
    data = make("sft", None, options).data
    assert data.train.fingerprint() == make("sft", chats(5)).data.train.fingerprint()
    assert [row.place for row in data.val[""].examples] == ["team/chats, row 1", "team/chats, row 2"]
    for change, message in (
        ({"train": "team/typo"}, "has no such data set"),
        ({"val": "team/chats"}, "name the split"),
    ):
        with pytest.raises(UserError, match=message):
            make("sft", None, {"dataset": {"train": "team/chats", **change}})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset.train": {"name_or_path": "rows.jsonl", "wieght": 2}}, "dataset.train.wieght: .* 'weight'"),
        ({"dataset.train": {"name_or_path": "rows.jsonl", "weight": 0}}, "dataset.train.weight"),
        ({"dataset.train": [{"path": "rows.jsonl"}]}, "dataset.train: expected a file"),
        ({"dataset.val": {"name_or_path": "rows.jsonl", "weight": 2}}, "only the rows of dataset.train"),
    ],
)
def test_a_wrong_entry_is_named(given, message, make):
    with pytest.raises(UserError, match=message):
        make("sft", None, {"dataset.train": write_jsonl("rows.jsonl", chats(2)), **given})


def test_a_table_of_messages_and_truth_values_gives_the_clean_files_tokens(make):
    rows = judged(4)
    with open("rows.csv", "w", newline="") as file:
        cells = [[json.dumps(row["prompt"]), repr(row["completion"]), "yes" if row["label"] else "0"] for row in rows]
        csv.writer(file, delimiter=";").writerows([["Prompt", " Completion", "LABEL"], *cells])
    assert make("kto", "rows.csv").data.train.fingerprint() == make("kto", rows).data.train.fingerprint()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["preview", "train"])
def test_doubtful_rows_are_reported_also_from_the_cache(name, command):
    rows = pairs(4)
    rows += [rows[1], rows[0] | {"rejected": rows[0]["chosen"]}, rows[0] | {"prompt": [user("Hi<|im_end|>")]}]
    rows += [rows[0] | {"prompt": [user("x" * 300)]}, rows[2] | {"chosen": [assistant("A") | {"reasoning": "Hm"}]}]
    files = write_jsonl("rows.jsonl", rows), f"dataset.val={write_jsonl('val.jsonl', [*pairs(1, seed=1), rows[3]])}"
    settings = "preprocessor.max_length=200", "preprocessor.overflow=drop", "preprocessor.unrendered=drop"
    for _ in range(2):
        status, _, err = command(name, *files, *settings)
        assert status == 0
        for words in (
            "1 rows repeat an earlier one, first at rows.jsonl, line 5",
            "both answers are the same, first at rows.jsonl, line 6",
            "turn markers typed inside a text, first at rows.jsonl, line 7",
            "rows.jsonl, line 8: 3",
            "does not render, so it is not trained, first at rows.jsonl, line 9",
            "in the training set too, first at val.jsonl, line 2",
        ):
            assert words in err


@pytest.mark.slow
def test_a_long_reference_pass_is_remembered_whole(make, monkeypatch):
    monkeypatch.setattr("framework.engine.reference.MAX_ROWS_CHECKED", 4)
    make("dpo", pairs(8), ONE_STEP).train()
    with monkeypatch.context() as patch:
        patch.setattr("framework.models.ReferenceTable.has", lambda *given: pytest.fail("rows were looked up"))
        (again := make("dpo", pairs(8), ONE_STEP)).train()
    assert read_log(again.work_dir, "reference")[0]["rows"] == 8
    (other := make("dpo", pairs(8, seed=1), ONE_STEP)).train()
    assert read_log(other.work_dir, "reference")[0]["scored"] == 8
