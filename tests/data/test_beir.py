"""A folder in BEIR's form, against sentence-transformers' evaluator and scikit-learn's nDCG."""

import json
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn.metrics import ndcg_score

from framework.core import UserError
from framework.data import RowParser
from framework.data.readers.sources import sources_of
from tests.support import sentences
from tests.support.runs import write_jsonl

QUERIES = {f"q{index}": text for index, text in enumerate(sentences.texts(5, 1))}
CORPUS = {str(index): (f"T{index}" * (index % 2), text) for index, text in enumerate(sentences.texts(14, 2))}
DOCUMENTS = {key: f"{title} {text}".strip() for key, (title, text) in CORPUS.items()}
QRELS = {
    "train": {"q0": {"0": 1, "1": 2, "2": 0, "3": 0, "4": -1}, "q1": {"5": 1}},
    "test": {"q2": {"6": 1, "7": 2, "8": 0}, "q3": {"9": 1}, "q4": {"1": 3, "10": 1, "11": 1, "12": 2}},
}
TEST = {"name_or_path": "beir", "split": "test"}


@pytest.fixture(autouse=True)
def folder():
    Path("beir/qrels").mkdir(parents=True)
    corpus = [{"_id": key, "title": title, "text": text, "metadata": {}} for key, (title, text) in CORPUS.items()]
    write_jsonl("beir/corpus.jsonl", [*corpus, {"_id": "empty", "title": "", "text": ""}])
    write_jsonl("beir/queries.jsonl", [{"_id": key, "text": text} for key, text in QUERIES.items()])
    for split, judged in QRELS.items():
        lines = [f"{query}\t{key}\t{grade}\n" for query, grades in judged.items() for key, grade in grades.items()]
        Path(f"beir/qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))


def add_line(name, line):
    with Path("beir", name).open("a") as file:
        file.write(line + "\n")


def read(group, entry="beir", key="dataset.train"):
    parser = RowParser(group)
    rows = [row for source in sources_of(entry, key) for row in source.read(parser.names)]
    return [f"{row.place}: {row.problem}" if row.problem else parser(row.fields) for row in rows]


def documents(*keys):
    return [DOCUMENTS[str(key)] for key in keys]


@pytest.mark.parametrize("has_header", [True, False])
def test_each_judgment_is_trained_once(has_header):
    qrels = Path("beir/qrels/train.tsv")
    qrels.write_text(qrels.read_text().split("\n", 1)[1] if not has_header else qrels.read_text())
    assert [row.texts for row in read("embedding")] == [
        [QUERIES["q0"], *documents(0, 2, 4)],
        [QUERIES["q0"], *documents(1, 3)],
        [QUERIES["q1"], *documents(5)],
    ]
    graded = read("reranker")[0]
    assert (graded.texts, graded.labels) == ([QUERIES["q0"], *documents(0, 1, 2, 3, 4)], (1, 2, 0, 0, 0))


@pytest.mark.parametrize(
    ("line", "problem"),
    [("q1\t99\t1", "line 8: no document has the id '99'"), ("q9\t1\t1", "line 8: no query has the id 'q9'")],
)
def test_a_judgment_without_its_text_is_a_bad_row(line, problem):
    add_line("qrels/train.tsv", line)
    assert [problem in row for row in read("embedding") if isinstance(row, str)] == [True]


@pytest.mark.parametrize(
    ("name", "line", "problem"),
    [
        ("qrels/train.tsv", "q1\t5\t2", "line 8: an earlier line gives"),
        ("qrels/train.tsv", "q1\t6\thigh", "line 8: field 'score'"),
        ("corpus.jsonl", '{"_id": 5, "text": "other"}', "line 16: an earlier row has the id '5'"),
        ("corpus.jsonl", '{"text": "other"}', "line 16: it should have an '_id'"),
        ("corpus.csv", "_id,text", "both 'corpus.csv' and 'corpus.jsonl'"),
    ],
)
def test_what_is_ambiguous_is_refused(name, line, problem):
    add_line(name, line)
    with pytest.raises(UserError, match=problem):
        read("embedding")


def test_what_an_entry_must_say():
    with pytest.raises(UserError, match=r"the splits test, train\. Name one"):
        read("embedding", key="dataset.val")
    with pytest.raises(UserError, match="a set of its own"):
        read("embedding", [TEST, TEST], "dataset.val")
    with pytest.raises(UserError, match="embedding-trainer and reranker-trainer only"):
        read("sft")


@pytest.mark.slow
def test_retrieval_searches_the_whole_corpus(embedding, encoder, monkeypatch):
    monkeypatch.setattr("framework.objectives.embedding.TEXTS_AT_ONCE", 4)
    # As in Quora and ArguAna, a query is in the corpus too, where it must not find itself.
    add_line("corpus.jsonl", json.dumps({"_id": "q3", "text": QUERIES["q3"]}))
    prompts = {"model.query_prompt": "q: ", "model.document_prompt": "d: "}
    options = {"dataset.train": "beir", "dataset.val": TEST, "train.loss.mrl_dims": [32, 8], **prompts}
    trainer = embedding(None, options)
    found = trainer.evaluate()
    for size, prefix in ((32, ""), (8, "dim8/")):
        peer = sentences.peer(encoder(), prompts={"query": "q: ", "document": "d: "}, truncate_dim=size)
        expected = []
        for query, grades in QRELS["test"].items():
            corpus = DOCUMENTS | ({} if query == "q3" else {"q3": QUERIES["q3"]})
            relevant = {query: {key for key, grade in grades.items() if grade}}
            scores = InformationRetrievalEvaluator({query: QUERIES[query]}, corpus, relevant, write_csv=False)(peer)
            cosines = peer.similarity(peer.encode_query(QUERIES[query]), peer.encode_document(list(corpus.values())))
            ndcg = ndcg_score([[grades.get(key, 0) for key in corpus]], cosines.numpy(), k=10)
            expected.append([*(scores[f"cosine_{name}"] for name in ("recall@5", "accuracy@5", "mrr@10")), ndcg])
        ours = [found[prefix + name] for name in ("recall@5", "accuracy@5", "mrr@10", "ndcg@10")]
        assert ours == pytest.approx(np.mean(expected, 0))
    assert trainer.train()["step"] == 1


@pytest.mark.slow
def test_a_part_of_the_queries_searches_the_whole_corpus_too(embedding):
    add_line("qrels/one.tsv", "q3\t9\t1")
    trainer = embedding(None, {"dataset.train": "beir", "dataset.val": {"all": TEST, "one": TEST | {"split": "one"}}})
    trainer.evaluator.keeps_outputs = True
    alone = trainer.evaluate()
    of_part = trainer.evaluator.kept_sets["all"].results(np.array([False, True, False]))
    assert of_part["ndcg@10"] == pytest.approx(alone["one/ndcg@10"])
    assert of_part["ndcg@10"] < 1


@pytest.mark.slow
def test_a_reranker_trains_on_the_judged_documents(make):
    options = {"model.name_or_path": sentences.save_for_pairs("plain", "qwen3"), "train.loss.type": "listwise"}
    trainer = make("reranker", "beir", options, eval_dataset=TEST)
    assert [row.extras["labels"] for row in trainer.data.val[""].examples] == [[1, 2, 0], [1], [3, 1, 1, 2]]
    assert trainer.train()["step"] == 1


@pytest.mark.slow
def test_max_rows_samples_the_queries_and_leaves_the_corpus(embedding, capsys):
    trainer = embedding("beir", {"evaluation.metrics": "retrieval"}, eval_dataset=TEST | {"max_rows": 2})
    trainer.report()
    assert "2 queries search 14 documents" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="Add retrieval"):
        embedding("beir", eval_dataset=TEST).report()


def test_mining_takes_its_negatives_from_the_corpus(espalier, encoder):
    add_line("qrels/test.tsv", "q0\tempty\t1")
    status, _, err = espalier(
        "mine", encoder(), "--input", "beir", "--split", "test", "--output", "o.jsonl", "--negatives", 20
    )
    assert (status, "1 queries have no relevant document" in err) == (0, True)
    rows = [json.loads(line) for line in Path("o.jsonl").read_text().splitlines()]
    assert [row["positive"] for row in rows] == documents(6, 7, 9, 1, 10, 11, 12)
    assert sorted(rows[0]["negatives"]) == sorted(set(DOCUMENTS.values()) - set(documents(6, 7)))
