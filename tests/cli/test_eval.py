import json
import math

import pytest

from tests.support import oracle, tiny
from tests.support.runs import ROWS, chats, pairs, read_log, write_jsonl

RUN = "dataset.val=val.jsonl", "train.max_epochs=2", "train.optimizer.lr=1e-3", "train.precision=fp32"


def results(outcome):
    status, out, err = outcome
    assert status == 0, err
    return json.loads(out.splitlines()[-1])


def logged_evaluations():
    return [{k: v for k, v in line.items() if k not in ("mode", "step", "epoch")} for line in read_log("run", "eval")]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "extra"), [("sft", []), ("dpo", ["model.lora={}"]), ("kto", [])])
def test_it_evaluates_the_runs_checkpoints(kind, extra, command, monkeypatch):
    write_jsonl("val.jsonl", ROWS[kind](4, seed=1))
    arguments = write_jsonl("rows.jsonl", ROWS[kind](4)), *RUN, *extra
    command("train", *arguments, "evaluation.at_start=true", kind=kind)
    monkeypatch.setenv("ESPALIER_CACHE", "cold")
    choices = ["--untrained"], ["--checkpoint", "run/checkpoints/step-00000001"], []
    for choice, expected in zip(choices, logged_evaluations(), strict=True):
        assert results(command("eval", *arguments, *choice, kind=kind)) == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.slow
def test_it_evaluates_an_export(command, saved):
    write_jsonl("val.jsonl", pairs(4, seed=1))
    arguments = write_jsonl("rows.jsonl", pairs(4)), *RUN
    command("train", *arguments)
    alone = command("eval", *arguments, "model.name_or_path=run/output")
    assert results(alone)["loss"] == pytest.approx(math.log(2))
    assert "started from another model" in alone[2]
    assert "this model is its own reference" in alone[2]
    compared = command("eval", *arguments, "model.name_or_path=run/output", f"ref_model={saved()}")
    assert results(compared) == pytest.approx(logged_evaluations()[-1], rel=1e-4, abs=1e-5)

    status, _, err = command("eval", *arguments, "model.lora={}")
    assert (status, "model.lora: run/checkpoints/step-00000002 was trained with null" in err) == (2, True)


def test_it_needs_no_training_set_but_training_does(command, saved):
    write_jsonl("val.jsonl", chats(3))
    loss = oracle.sft_loss(oracle.load(saved()), tiny.tokenizer(), chats(3)).item()
    assert results(command("eval", "gone.jsonl", *RUN, kind="sft")) == pytest.approx(
        {"loss": loss, "ppl": math.exp(loss)}, rel=1e-5
    )
    status, _, err = command("train", "gone.jsonl", *RUN, "dataset.train=null", kind="sft")
    assert (status, "dataset.train: missing" in err) == (2, True)


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "nothing to evaluate"), (["dataset.val_ratio=0.5", "--checkpoint", "."], ". is not a whole checkpoint")],
)
def test_mistakes_exit_with_2(arguments, message, command):
    status, _, err = command("eval", write_jsonl("rows.jsonl", pairs(2)), *arguments)
    assert (status, message in err) == (2, True)
