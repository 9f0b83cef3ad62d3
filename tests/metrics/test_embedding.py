"""Compares the embedding metrics with SciPy, with sentence-transformers and with their definitions."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn.metrics import pairwise

from framework.data.batch import Batch
from framework.data.example import Example
from framework.data.targets import TextRelations
from framework.metrics import AtSizes, Contrast, Correlation, Retrieval

TEXTS = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))


def measured(build, keys, classes=None, scores=None):
    """Evaluate a metric on these rows, each in a batch of its own."""
    none = [None] * len(keys)
    metric = build()
    for row, name, score in zip(keys, classes or none, scores or none, strict=True):
        example = Example(1, "", [], targets=TextRelations(tuple(row), score, name))
        metric.add({"embeddings": TEXTS[row]}, Batch([example]))
    return metric.evaluate()


def correlations(first, second, scores):
    similarities = {
        name: -pairwise.paired_distances(first, second, metric=name) for name in ("cosine", "euclidean", "manhattan")
    }
    similarities["dot_product"] = (first * second).sum(1).numpy()
    tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    return {
        f"{kind}_{name}": test(scores, values)[0]
        for kind, test in tests.items()
        for name, values in similarities.items()
    }


def test_paired_matches_scipy_at_every_size():
    keys, scores = [[i, 30 + i] for i in range(30)], [float(i * 7 % 5) for i in range(30)]
    truncated = F.normalize(TEXTS[:, :3])
    expected = correlations(TEXTS[:30], TEXTS[30:], scores)
    expected |= {f"dim3/{name}": value for name, value in correlations(truncated[:30], truncated[30:], scores).items()}
    assert measured(lambda: AtSizes(Correlation, [3]), keys, scores=scores) == pytest.approx(expected, abs=1e-5)


def test_infonce_leaves_out_a_repeated_positive():
    cosines = F.normalize(TEXTS) @ F.normalize(TEXTS).T
    positives = cosines[[0, 1, 2], [10, 10, 11]]
    negatives = [cosines[0, [20, 11]], cosines[1, [20, 11]], cosines[2, [10, 10, 20]]]
    hardest = torch.stack([row.max() for row in negatives])
    expected = {
        "mean_pos": positives.mean(),
        "mean_neg": torch.cat(negatives).mean(),
        "margin": (positives - hardest).mean(),
    }
    expected = {name: float(value) for name, value in expected.items()}
    assert measured(Contrast, [[0, 10, 20], [1, 10], [2, 11]]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("case", ["queries", "classes"])
def test_retrieval_matches_the_peers_evaluator(case, monkeypatch):
    monkeypatch.setattr("framework.ops.vectors.CPU_SCORES", 1)
    if case == "queries":
        keys, classes = [[i % 14, 20 + i % 17, 40 + i] for i in range(20)], None
        relevant = {query: {row[1] for row in keys if row[0] == query} for query in range(14)}
    else:
        keys, classes = [[i, (i + 4) % 24] for i in range(24)], [str(i % 4) for i in range(24)]
        relevant = {query: set(range(query % 4, 24, 4)) - {query} for query in range(24)}
    corpus, cosines = {key for row in keys for key in row[1:]}, F.normalize(TEXTS) @ F.normalize(TEXTS).T
    depths = {f"{name}_at_k": [1, 5, 10] for name in ("accuracy", "precision_recall", "mrr", "ndcg")}
    peer = InformationRetrievalEvaluator(dict.fromkeys(relevant, ""), dict.fromkeys(corpus, ""), relevant, **depths)
    hits = [[{"corpus_id": key, "score": float(cosines[query, key])} for key in corpus - {query}] for query in relevant]
    peer_results = peer.compute_metrics(hits)
    expected = {f"{name}@{k}": peer_results[f"{name}@k"][k] for name in ("recall", "accuracy") for k in (1, 5, 10)}
    expected |= {f"{name}@10": peer_results[f"{name}@k"][10] for name in ("mrr", "ndcg")}
    assert measured(Retrieval, keys, classes) == pytest.approx(expected)
