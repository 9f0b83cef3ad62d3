"""The embedding pipeline is compared with sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from framework import UserError, pipeline

QUERIES, DOCUMENTS = ["the rest", "north"], ["a plan", "very other than the list " * 200, "is"]
ROWS = [{"query": f"the {word}", "positive": f"a {word}"} for word in ("rest", "plan", "list")]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_export_and_its_adapter_give_its_vectors_and_cosines(family, embedding):
    options = {
        "model.query_prompt": "an ",
        "model.document_prompt": "is ",
        "model.lora": {},
        "train.optimizer.lr": 0.01,
    }
    trainer = embedding(ROWS, {**options, "preprocessor.max_length": 40}, family)
    trainer.train()
    peer = SentenceTransformer(str(trainer.folder.output), device="cpu")
    vectors = np.concatenate([peer.encode_query(QUERIES), peer.encode_document(DOCUMENTS)])
    for folder in (trainer.folder.output, trainer.folder.output / "adapter"):
        pipe = pipeline(model=folder, device="cpu")
        result = pipe({"source_sentence": QUERIES, "sentences_to_compare": DOCUMENTS}, batch_size=2)
        np.testing.assert_allclose(result["text_embedding"], vectors, atol=1e-5)
        np.testing.assert_allclose(result["scores"], peer.similarity(vectors[:1], vectors[2:])[0], atol=1e-5)
    plain = pipe(DOCUMENTS, truncate_dim=8)
    cut = peer.encode(DOCUMENTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(np.concatenate([one["text_embedding"] for one in plain]), cut, atol=1e-5)
    assert plain[0]["scores"] == []


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"sentences_to_compare": ["a"]}, {}, "source_sentence"),
        ({"source_sentence": [["a"]]}, {}, "field 'source_sentence' is a list"),
        ("a", {"truncate_dim": 4096}, "truncate_dim: the model's vectors have"),
        ("a", {"max_new_tokens": 4}, "max_new_tokens: embedding takes no such argument"),
    ],
)
def test_a_mistake_is_named(inputs, options, message, encoder):
    with pytest.raises(UserError, match=message):
        pipeline("sentence-embedding", model=encoder())(inputs, **options)
