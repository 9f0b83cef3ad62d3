"""Classifiers against plain transformers: the loss and its gradient, the classes, and the export."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from framework import pipeline
from framework.core import ConfigError, DataError
from framework.data.classes import Classes
from framework.models import TextClassifierSource
from tests.support import oracle, sentences
from tests.support.runs import ONE_STEP, KillBefore, Killed, assert_step_matches, logged, user, weights, write_jsonl

NAMES = ["north", "plan", "rest"]
ROWS = sentences.labelled(8)
SEVERAL = [{"text": row["text"], "labels": NAMES[: number % 4]} for number, row in enumerate(ROWS)]
PAIRS = [row | {"text_pair": ROWS[number - 1]["text"]} for number, row in enumerate(ROWS)]
CHATS = [{"messages": [user(row["text"])], "label": row["label"]} for row in ROWS]


def with_head(family, names=NAMES, **settings):
    folder = sentences.save_for_pairs("start", family)
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
    model = AutoModelForSequenceClassification.from_pretrained(folder, **labels, **settings)
    model.save_pretrained(folder)
    return folder


def plain_inputs(folder, rows):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if "messages" in rows[0]:
        return tokenizer.apply_chat_template([row["messages"] for row in rows], padding=True, return_tensors="pt")
    sides = [[row[name] for row in rows] for name in ("text", "text_pair") if name in rows[0]]
    return tokenizer(*sides, padding=True, return_tensors="pt")


@pytest.mark.slow_except("bert-one-*")
@pytest.mark.parametrize(
    ("family", "kind", "max_tokens"),
    [
        ("bert", "one", 4096),
        ("bert", "pairs", 1),
        ("distilbert", "several", 4096),
        ("modernbert", "one", 40),
        ("roberta", "several", 40),
        ("llama", "chats", 4096),
        ("qwen3", "several", 1),
    ],
)
def test_the_loss_and_the_gradient_are_transformers(family, kind, max_tokens, make):
    rows = {"one": ROWS, "pairs": PAIRS, "several": SEVERAL, "chats": CHATS}[kind]
    folder = with_head(family)
    if kind == "several":
        labels = torch.tensor([[float(name in row["labels"]) for name in NAMES] for row in rows])
    else:
        labels = torch.tensor([NAMES.index(row["label"]) for row in rows])
    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()
    loss = model(**plain_inputs(folder, rows), labels=labels).loss
    options = {"model.name_or_path": folder, "train.dataloader.max_tokens": max_tokens}
    assert_step_matches(make("classification", rows, ONE_STEP | options), (loss.item(), oracle.gradients(loss, model)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rows", "lora"), [("bert", ROWS, None), ("bert", SEVERAL, {"r": 4}), ("llama", ROWS, {"r": 4})]
)
def test_transformers_pipeline_gives_the_trained_scores(family, rows, lora, make, espalier):
    options = {"model.name_or_path": sentences.save_for_pairs("start", family), "model.lora": lora}
    options |= {"train.optimizer.lr": 1e-2, "train.max_epochs": 24, "train.checkpoint.period.interval": 24}
    (trainer := make("classification", rows, options | {"evaluation.period.interval": 24}, eval_dataset=rows)).train()
    assert logged(trainer, "loss", "eval")[-1] < 0.8 * logged(trainer, "loss", "baseline")[0]
    logits = trainer.engine.forward(list(trainer.data.train.examples)).values
    trained = logits.sigmoid() if rows is SEVERAL else logits.softmax(1)
    expected = [pytest.approx(dict(zip(NAMES, scores, strict=True)), abs=1e-4) for scores in trained.tolist()]
    texts = [row["text"] for row in rows]

    folders = [trainer.folder.output, "from-checkpoint"]
    assert espalier("export", trainer.work_dir, "from-checkpoint")[0] == 0
    if lora:
        assert espalier("export", trainer.folder.output / "adapter", "from-adapter")[0] == 0
        folders.append("from-adapter")
    for folder in folders:
        results = transformers.pipeline("text-classification", str(folder), top_k=None)(texts)
        assert [{one["label"]: one["score"] for one in result} for result in results] == expected
    for folder in (trainer.folder.output, *trainer.folder.output.glob("adapter")):
        results = pipeline(model=folder)(texts)
        assert [dict(zip(result["labels"], result["scores"], strict=True)) for result in results] == expected
        assert all(result["scores"] == sorted(result["scores"], reverse=True) for result in results)

    Path("new.csv").write_bytes("".join(f"{text}\r\n" for text in ["Text", *texts]).encode("cp1252"))
    _, out, _ = espalier("infer", trainer.work_dir, "--input", "new.csv", "top_k=1")
    assert [json.loads(line)["labels"] for line in out.splitlines()] == [[NAMES[best]] for best in trained.argmax(1)]


@pytest.mark.slow
def test_a_resumed_run_has_the_same_weights(make, encoder):
    options = {"model.name_or_path": encoder(), "train.dataloader.global_batch_size": 4}
    (whole := make("classification", ROWS, options)).train()
    killed = make("classification", ROWS, options | {"train.work_dir": "killed"})
    killed.register_hook(KillBefore(5))
    with pytest.raises(Killed):
        killed.train()
    (resumed := make("classification", ROWS, options | {"train.work_dir": "killed"})).train()
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("labels", "names", "is_multi_label"),
    [
        ([10, 2, 1.0], ("1", "2", "10"), False),
        ([True, False], ("false", "true"), False),
        (["b ", "a", "b"], ("a", "b"), False),
        ([["b"], [], '["a", "b"]'], ("a", "b"), True),
        ([[0, 0, 1], [1, 0, 1]], ("0", "1", "2"), True),
        (["['b' 'a']", "['a'\n \"it's\"]"], ("a", "b", "it's"), True),
        (["[0 1 1]", "[1. 0. 0.]"], ("0", "1", "2"), True),
        ([-1, 0, 1], ("-1", "0", "1"), False),
    ],
)
def test_the_classes_come_from_the_rows(labels, names, is_multi_label, make, encoder, no_weights):
    rows = [{"text": f"the {number}", "label": label} for number, label in enumerate(labels)]
    classes = make("classification", rows, {"model.name_or_path": encoder()}).objective.classes
    assert (classes.names, classes.is_multi_label) == (names, is_multi_label)


@pytest.mark.parametrize(
    ("labels", "val", "message"),
    [
        (["a", "b"], ["a", "c"], "'c', in 1 row, first at val.jsonl, line 2"),
        (["a", "b"], [["a", "b"]], "no label or several"),
        (["a", "a"], ["a"], "no other label than 'a'"),
        (["top up", "Top_up", "b"], ["b"], "differ only in their spelling"),
        (["caf\u00e9", "cafe\u0301.", "b"], ["b"], "differ only in their spelling"),
        ([0.5, 1], [1], "a score and no class"),
        ([0, 1, 2, -1], [1], "a row without a label"),
        (["[0 0 ... 1 0]"], ["a"], "shortened"),
        (["a", "b", " "], ["a"], "is empty"),
    ],
)
def test_labels_that_cannot_be_learnt_are_named(labels, val, message, make, encoder, no_weights):
    train, val = ([{"text": f"the {one}", "label": one} for one in part] for part in (labels, val))
    with pytest.raises(DataError, match=message):
        make("classification", train, {"model.name_or_path": encoder()}, eval_dataset=write_jsonl("val.jsonl", val))


@pytest.mark.slow
def test_a_saved_head_keeps_its_order_and_is_never_used_for_other_classes(make):
    options = {"model.name_or_path": with_head("bert", ["rest", "north", "plan"])}
    assert make("classification", ROWS[:2], options).objective.classes.names == ("rest", "north", "plan")
    others = [row | {"label": row["label"] + "s"} for row in ROWS]
    with pytest.raises(ConfigError, match="has a head for the classes 'rest', 'north', 'plan'"):
        make("classification", others, options)
    numbered = [row | {"label": number % 2} for number, row in enumerate(ROWS)]
    with pytest.raises(ConfigError, match="and this run has '0', '1'"):
        make("classification", numbered, options)
    (trainer := make("classification", others, options | {"model.new_head": "zero", "train.max_iters": 1})).train()
    assert logged(trainer, "loss") == pytest.approx([math.log(3)])
    assert pipeline(model=trainer.folder.output).source.classes.names == ("norths", "plans", "rests")


def test_a_head_that_replaces_another_is_a_new_draw(encoder):
    heads = []
    for start, names in ((encoder(), ("a", "b")), ("first", ("c", "d"))):
        source = TextClassifierSource(start, new_head="random")
        source.use_classes(Classes(names), takes_chats=False)
        model = source.load_model()
        heads.append(model.classifier.weight.detach().flatten().clone())
        model.save_pretrained("first" if start != "first" else "second")
    assert abs(torch.cosine_similarity(*heads, dim=0)) < 0.5


def test_listed_classes_may_look_like_scores(make, encoder, no_weights):
    rows = [{"text": "the", "label": label} for label in ("1.10", "2.0", "1.1")]
    trainer = make("classification", rows, {"model.name_or_path": encoder(), "model.labels": ["1.1", "1.10", "2.0"]})
    assert [row.targets.indices for row in trainer.data.train.examples] == [(1,), (2,), (0,)]


def test_the_name_of_the_task_leads_to_the_trainer(make):
    with pytest.raises(ConfigError, match="Did you mean 'classification-trainer'"):
        make("text-classification", ROWS)
