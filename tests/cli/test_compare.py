"""`espalier eval` on several models, and on each row."""

import json
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

from tests.support import oracle, sentences, tiny
from tests.support.runs import chats, pairs, read_log, write_jsonl

RUN = "dataset.val=val.jsonl", "train.precision=fp32"


def lines_of(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.mark.slow
def test_a_difference_has_the_paired_t_interval(command, saved):
    val = pairs(9, seed=1)
    write_jsonl("val.jsonl", val)
    arguments = write_jsonl("rows.jsonl", pairs(4)), *RUN
    for name, extra in (("full", "train.export=false"), ("lora", "model.lora={}")):
        assert command("train", *arguments, f"train.work_dir={name}", "train.optimizer.lr=1e-3", extra)[0] == 0
    status, out, err = command(
        "eval", *arguments, "--models", "base", "full", "lora", "--json", "all.json", "--rows", "by.jsonl"
    )
    assert status == 0, err
    found = json.loads(Path("all.json").read_text())
    logged = {name: read_log(name, "eval")[-1]["loss"] for name in ("full", "lora")}
    assert {name: found["results"][name]["loss"] for name in logged} == pytest.approx(logged, rel=1e-4)
    assert found["best"]["loss"] == min(logged, key=logged.get)

    by_row = sorted(lines_of("by.jsonl"), key=lambda line: line["row"])
    losses = {name: [line["loss"] for line in by_row if line["model"] == name] for name in found["results"]}
    models = oracle.load("lora/output"), oracle.load(saved())
    expected = [oracle.dpo_loss(*models, tiny.tokenizer(), [row]).item() for row in val]
    assert losses["lora"] == pytest.approx(expected, abs=1e-4)
    differences = [one for one in found["differences"] if one["metric"] == "loss"]
    assert [(one["model"], one["minus"]) for one in differences] == [
        ("full", "base"),
        ("lora", "base"),
        ("lora", "full"),
    ]
    for one in differences:
        interval = ttest_rel(losses[one["model"]], losses[one["minus"]]).confidence_interval()
        assert (one["low"], one["high"]) == pytest.approx(tuple(interval), abs=1e-5)
    assert f"{found['results']['lora']['loss']:.4f}" in out


def test_the_training_rows_are_ranked_by_their_loss(command, saved):
    rows = chats(5)
    arguments = write_jsonl("rows.jsonl", rows), "train.precision=fp32", "--split", "train", "--rows", "by.jsonl"
    assert command("eval", *arguments, kind="sft")[0] == 0
    losses = [oracle.sft_loss(oracle.load(saved()), tiny.tokenizer(), [row]).item() for row in rows]
    expected = sorted(zip(losses, range(1, 6), strict=True), reverse=True)
    assert [(line["loss"], line["place"]) for line in lines_of("by.jsonl")] == [
        (pytest.approx(loss, rel=1e-5), f"rows.jsonl, line {number}") for loss, number in expected
    ]
    assert "--rows: 'by.jsonl' exists" in command("eval", *arguments, kind="sft")[2]


@pytest.mark.slow
def test_the_training_rows_are_those_that_are_not_held_out(command):
    arguments = write_jsonl("rows.jsonl", pairs(8)), "dataset.val_ratio=0.25", "dataset.drop_leaks=true"
    assert command("train", *arguments)[0] == 0
    for split in ("train", "val"):
        assert command("eval", *arguments, "--split", split, "--rows", f"{split}.jsonl")[0] == 0
    train, val = ([line["row"] for line in lines_of(f"{split}.jsonl")] for split in ("train", "val"))
    assert (sorted(train + val), len(val)) == (list(range(1, 9)), 2)
    _, _, err = command("eval", "other.jsonl", "dataset.val=./rows.jsonl", "--models", "run")
    assert "was trained on 'rows.jsonl'" in err


@pytest.mark.slow
def test_a_model_is_compared_with_the_system_prompt_that_it_is_served_with(command):
    write_jsonl("val.jsonl", chats(3, seed=1))
    arguments = write_jsonl("rows.jsonl", chats(4)), *RUN
    assert command("train", *arguments, "train.work_dir=own", "preprocessor.system_prompt=Plan.", kind="sft")[0] == 0
    names = "own", "own/checkpoints/step-00000001"
    assert command("eval", *arguments, "--models", *names, "--json", "all.json", kind="sft")[0] == 0
    found = json.loads(Path("all.json").read_text())["results"]
    assert [found[name]["loss"] for name in names] == pytest.approx([read_log("own", "eval")[-1]["loss"]] * 2, rel=1e-5)


@pytest.mark.slow
def test_classifiers_are_compared_only_on_rows_that_none_was_trained_on(command, encoder):
    arguments = (
        write_jsonl("rows.jsonl", sentences.labelled(30)),
        f"model.name_or_path={encoder()}",
        "dataset.val_ratio=0.3",
    )
    for name, extra in (("one", "train.optimizer.lr=1e-2"), ("other", "train.seed=1")):
        assert command("train", *arguments, f"train.work_dir={name}", extra, kind="classification")[0] == 0
    status, _, err = command("eval", *arguments, "--models", "base", "one", "--json", "all.json", kind="classification")
    assert status == 0, err
    found = json.loads(Path("all.json").read_text())["results"]["one"]
    assert found == pytest.approx({key: read_log("one", "eval")[-1][key] for key in found}, rel=1e-4)
    status, _, err = command("eval", *arguments, "--models", "one", "other", kind="classification")
    assert (status, "val_ratio" in err) == (2, True)


@pytest.mark.usefixtures("no_weights")
def test_a_work_folder_is_no_model(command):
    Path("earlier").mkdir()
    Path("earlier/log.jsonl").write_text("")
    Path("earlier/config.json").write_text(json.dumps({"train": {"work_dir": "earlier"}}))
    status, _, err = command("train", write_jsonl("rows.jsonl", pairs(2)), "model.name_or_path=earlier")
    assert (status, "Name its model, 'earlier/output'" in err) == (2, True)
