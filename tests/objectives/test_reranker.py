"""Rerankers against sentence-transformers' `CrossEncoder`, and against ms-swift's formula of the listwise loss."""

import pytest
import torch
import torch.nn.functional as F
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sklearn.metrics import ndcg_score

from framework import pipeline
from framework.config.checkpointing import NEVER
from framework.core.errors import DataError
from framework.data.example import RowFlag
from framework.models import RerankerSource
from tests.support import oracle, sentences
from tests.support.runs import ONE_STEP, assert_step_matches, first_step, logged, write_jsonl

TEXTS = iter(sentences.texts(99))
ROWS = [
    {
        "query": next(TEXTS),
        "positive": [next(TEXTS) for _ in range(1 + row % 2)],
        "negatives": [next(TEXTS) for _ in range(1 + row % 3)],
    }
    for row in range(4)
]
PAIRS = [(row["query"], document) for row in ROWS for document in row["positive"] + row["negatives"]]
LABELS = [float(document in row["positive"]) for row in ROWS for document in row["positive"] + row["negatives"]]


def peer_of(folder):
    return CrossEncoder(str(folder), device="cpu").eval()


def as_cross_encoder(family):
    """Save a model as one that has been trained, so that both libraries start from the same weights and template."""
    source = RerankerSource(sentences.save_for_pairs("plain", family))
    source.load_model().save_pretrained("start")
    source.load_tokenizer().save_pretrained("start")
    return "start"


@pytest.mark.slow_except("bert-1")
@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", "mpnet", "qwen3"])
def test_the_pointwise_loss_is_sentence_transformers(family, max_tokens, make):
    peer = peer_of(folder := as_cross_encoder(family))
    loss = BinaryCrossEntropyLoss(peer, pos_weight=torch.tensor(2.0))(
        list(zip(*PAIRS, strict=True)), torch.tensor(LABELS)
    )
    options = {"model.name_or_path": folder, "train.loss.pos_weight": 2, "train.dataloader.max_tokens": max_tokens}
    trainer = make("reranker", ROWS, ONE_STEP | options)
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, peer.model)))
    assert logged(trainer, "packing", "start") == ["padded" if family == "mpnet" else "tree"]


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [1, 4096])
def test_the_listwise_loss_picks_each_document_among_those_below_it(max_tokens, make):
    peer = peer_of(folder := as_cross_encoder("bert"))
    graded = {"query": "the", "documents": ["is", "an", "the an", "st"], "labels": [1, 3, 0, 1]}
    lists = [(row["query"], [positive, *row["negatives"]]) for row in ROWS for positive in row["positive"]]
    lists += [("the", ["is", "the an"]), ("the", ["an", "is", "the an", "st"]), ("the", ["st", "the an"])]
    scores = [
        peer(peer.preprocess([(query, one) for one in documents]))["scores"].view(-1) for query, documents in lists
    ]
    loss = torch.stack([F.cross_entropy(one / 0.5, torch.tensor(0)) for one in scores]).mean()
    options = {"model.name_or_path": folder, "train.loss": {"type": "listwise", "temperature": 0.5}}
    trainer = make("reranker", [*ROWS, graded], ONE_STEP | options | {"train.dataloader.max_tokens": max_tokens})
    (ours, gradients), expected = first_step(trainer), oracle.gradients(loss, peer.model)
    # Adding one number to all scores changes no loss. So this gradient is 0, and either side has only the rounding of
    # terms whose sizes add up to at most 2 / temperature.
    for side in (gradients, expected):
        assert side.pop("classifier.bias").abs() <= 2 / 0.5 * torch.finfo().eps
    assert ours == pytest.approx(loss.item(), rel=1e-4)
    oracle.assert_tensors_match(gradients, expected)


@pytest.mark.slow_except("bert-True")
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert", "qwen3"])
def test_the_export_gives_the_trained_scores(family, lora, make, espalier):
    options = {
        "model.name_or_path": sentences.save_for_pairs("start", family),
        "model.lora": {"r": 4} if lora else None,
    }
    limit = make("reranker", ROWS, options).data.longest - 9
    options |= {
        "preprocessor": {"overflow": "truncate", "max_length": limit},
        "train.checkpoint.period.interval": NEVER,
    }
    options |= {"train.optimizer.lr": 3e-3, "train.max_epochs": 4}
    (trainer := make("reranker", ROWS, options, eval_dataset=ROWS)).train()
    assert trainer.data.train.examples.having(RowFlag.TRUNCATED).any()
    assert logged(trainer, "loss", "eval")[-1] < logged(trainer, "loss", "baseline")[0]
    trained = trainer.source.document_scores(trainer.engine.forward(list(trainer.data.train.examples)).values).sigmoid()
    is_whole = [
        len(answer[0]) < limit or family != "qwen3" for row in trainer.data.train.examples for answer in row.answers
    ]
    assert any(is_whole)
    predicted = peer_of(trainer.folder.output).predict(PAIRS, convert_to_tensor=True)
    torch.testing.assert_close(predicted[is_whole], trained[is_whole], atol=1e-5, rtol=0)
    inputs = [
        {"source_sentence": [row["query"]], "sentences_to_compare": row["positive"] + row["negatives"]} for row in ROWS
    ]
    for folder in (trainer.folder.output, *trainer.folder.output.glob("adapter")):
        scores = [score for result in pipeline(model=folder)(inputs) for score in result["scores"]]
        assert scores == pytest.approx(trained.tolist(), abs=1e-5)
    status, out, _ = espalier("infer", trainer.work_dir, "--input", write_jsonl("rows.jsonl", inputs))
    assert (status, out.count('"scores"')) == (0, 4)
    assert espalier("export", trainer.work_dir, "again")[0] == 0


def test_a_decoder_reads_the_query_once(make):
    trainer = make("reranker", ROWS[2:3], {"model.name_or_path": sentences.save_for_pairs("start", "qwen3")})
    (row,) = trainer.data.train.examples
    assert row.tokens < row.length + 3 * 70 < 2 * row.length


def test_the_metrics_are_those_of_each_querys_list(make):
    peer = peer_of(folder := as_cross_encoder("bert"))
    documents, grades = sentences.texts(6, seed=3), {"a": [0, 2, 0, 1, 0, 3], "b": [0, 0, 1, 0, 0, 0], "c": [0] * 6}
    rows = [
        {"query": query, "document": one, "label": grades[query][at]}
        for at, one in enumerate(documents)
        for query in grades
    ]
    options = {
        "model.name_or_path": folder,
        "train.loss.score_range": [0, 3],
        "evaluation.metrics": {"type": "ranking", "k": 4},
    }
    results = make(
        "reranker", None, options | {"evaluation.dataloader.global_batch_size": 5}, eval_dataset=rows
    ).evaluate()
    scores = [peer.predict([(query, one) for one in documents]) for query in "ab"]
    assert results["ndcg@4"] == pytest.approx(ndcg_score([grades["a"], grades["b"]], scores, k=4))
    firsts = [
        [grades[query][at] > 0 for at in (-one).argsort()].index(True) + 1
        for query, one in zip("ab", scores, strict=True)
    ]
    assert results["mrr@4"] == pytest.approx(sum(1 / first for first in firsts if first <= 4) / 2)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"query": "a", "positive": "b"}], {}, "have one label. Add negatives"),
        ([{"text": "a", "label": "x"}], {}, "espalier mine"),
        ([{"query": "a", "documents": ["b", "c"], "labels": [3, 0]}], {}, "row 1: its label 3 is outside 0 to 1"),
        ([{"query": "a", "documents": ["b", "c"], "labels": [1]}], {}, "1 values for 2 documents"),
        (sentences.scored(4), {"train.loss": "listwise"}, "no row of dataset.train has documents of different labels"),
    ],
)
def test_rows_that_teach_nothing_are_refused(rows, options, message, make, encoder, no_weights):
    with pytest.raises(DataError, match=message):
        make("reranker", rows, {"model.name_or_path": encoder(), **options}).train()


def test_a_range_of_labels_changes_nothing_for_positives_and_negatives(make):
    options = {"model.name_or_path": as_cross_encoder("bert")}
    plain, ranged = (
        make("reranker", None, options | {"train.loss.score_range": ends}, eval_dataset=ROWS).evaluate()
        for ends in ([0, 1], [1, 5])
    )
    assert plain["mrr@10"] < 1
    assert ranged == pytest.approx(plain)


@pytest.mark.slow
def test_a_decoder_is_cut_as_cross_encoder_cuts_it(make):
    options = {"model.name_or_path": sentences.save_for_pairs("start", "qwen3"), "train.optimizer.lr": 1e-2}
    limit = make("reranker", ROWS, options).data.longest
    (trainer := make("reranker", ROWS, options | {"preprocessor.max_length": limit})).train()
    document = " ".join(sentences.texts(200))
    ours = pipeline(model=trainer.folder.output)({"source_sentence": "the", "sentences_to_compare": [document]})
    assert ours["scores"] == pytest.approx(peer_of(trainer.folder.output).predict([("the", document)]), abs=1e-6)
