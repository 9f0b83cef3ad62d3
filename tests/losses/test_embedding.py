"""Compares the embedding losses with sentence-transformers, and InfoNCE with its definition, one cosine at a time."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from sentence_transformers.sentence_transformer import losses

from framework import LOSSES
from framework.data.targets import TextRelations
from framework.ops import Vectors


def loss_and_gradient(values, keys, classes=None, scores=None, kind="infonce", **options):
    none = [None] * len(keys)
    fields = zip(keys, classes or none, scores or none, strict=True)
    rows = [TextRelations(tuple(row), score, name) for row, name, score in fields]
    return with_gradient(LOSSES.get(kind)(**options)(Vectors.of_rows(values, rows), None).loss, values)


def with_gradient(loss, values):
    return loss, torch.autograd.grad(loss, values)[0]


def random_vectors(count, seed=0):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float32).requires_grad_()


def by_definition(values, keys, classes, margin, query_query, document_document):
    """The margin is ms-swift's: it applies to a query's scores, and not to those between documents."""
    vectors = iter(F.normalize(values))
    rows = [[(key, next(vectors)) for key in row] for row in keys]
    total = 0
    for i, ((_, query), (_, positive), *_) in enumerate(rows):
        related = [j for j, row in enumerate(keys) if {*row[:2]} & {*keys[i][:2]} or classes[i] == classes[j] != ""]
        excluded = {key for j in related for key in keys[j][:2]}
        positive_cosine = query @ positive
        others = [query @ v for row in rows for key, v in row[0 if query_query else 1 :] if key not in excluded]
        others = [score for score in others if margin is None or score <= positive_cosine + margin]
        if document_document:
            others += [
                positive @ v for j, row in enumerate(rows) for key, v in row[1:] if j != i and key not in excluded
            ]
        total = total + (torch.stack([positive_cosine, *others]) / 0.2).logsumexp(0) - positive_cosine / 0.2
    return with_gradient(total / len(rows), values)


@pytest.mark.parametrize(("query_query", "document_document"), list(itertools.product([False, True], repeat=2)))
def test_the_extra_terms_match_the_peers(query_query, document_document):
    values, keys = random_vectors(20), torch.arange(20).view(5, 4).tolist()
    directions = ["query_to_doc"]
    if query_query:
        directions.append("query_to_query")
    if document_document:
        directions.append("doc_to_doc")
    peer = losses.MultipleNegativesRankingLoss(None, directions=directions)
    expected = with_gradient(peer.compute_loss_from_embeddings(list(values.view(5, 4, -1).unbind(1)), None), values)
    actual = loss_and_gradient(values, keys, query_query=query_query, document_document=document_document)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("seed", range(16))
def test_random_batches_with_repeats_and_classes_match_the_definition(seed, monkeypatch):
    monkeypatch.setattr("framework.ops.vectors.CPU_SCORES", 1)
    draw = random.Random(seed)
    keys = [[draw.randrange(60) for _ in range(draw.randint(2, 5))] for _ in range(draw.choice([3, 20]))]
    classes = [draw.choice(["", "", "a", "b"]) for _ in keys]
    values = random_vectors(sum(map(len, keys)), seed)
    # The seed's three low bits go through every combination of the options.
    margin = 0.1 if seed & 1 else None
    query_query, document_document = bool(seed & 2), bool(seed & 4)
    options = {"false_negative_margin": margin, "query_query": query_query, "document_document": document_document}
    actual = loss_and_gradient(values, keys, [name or None for name in classes], temperature=0.2, **options)
    torch.testing.assert_close(actual, by_definition(values, keys, classes, margin, query_query, document_document))


@pytest.mark.parametrize(
    ("keys", "classes"), [([[1, 3], [2, 3]], None), ([[1, 2], [1, 3]], None), ([[1, 2], [3, 4]], ["a", "a"])]
)
def test_rows_that_belong_together_are_not_each_others_negatives(keys, classes):
    loss, gradient = loss_and_gradient(random_vectors(4), keys, classes, query_query=True, document_document=True)
    assert loss == 0
    assert not gradient.any()
    assert loss_and_gradient(random_vectors(4), [[1, 2], [3, 4]])[0] > 0


@pytest.mark.parametrize("scores", [[1.0] * 5, [0.0] * 5, [1.0, 0.0, 0.0, 0.0, 0.0], [0.0]])
@pytest.mark.parametrize(("kind", "peer"), [("online_contrastive", "OnlineContrastiveLoss"), ("cosent", "CoSENTLoss")])
def test_batches_that_lack_a_class_match_the_peers(kind, peer, scores):
    values, keys = random_vectors(2 * len(scores)), torch.arange(2 * len(scores)).view(-1, 2).tolist()
    expected = getattr(losses, peer)(None).compute_loss_from_embeddings(
        [values[::2], values[1::2]], torch.tensor(scores)
    )
    loss, gradient = loss_and_gradient(values, keys, scores=scores, kind=kind)
    torch.testing.assert_close(loss, expected)
    assert gradient.isfinite().all()
