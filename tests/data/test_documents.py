"""A document is its title and its text, and a reranker's system message is its instruction."""

import json
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from framework import pipeline
from framework.core import UserError
from framework.data import RowError, RowParser
from framework.data.layouts.accounting import accounting
from framework.data.tokens.pair_encoder import PairEncoder, PairFormat, pair_template
from framework.models import EmbeddingSource, RerankerSource
from framework.run.changed_defaults import with_new_keys
from tests.support import sentences, tiny
from tests.support.rows import CASES
from tests.support.runs import assistant

ROSES = {"title": "Roses", "text": "Cut them back."}


def first_row(name):
    return json.loads((CASES / f"{name}.jsonl").read_text().splitlines()[0])


def texts_of(row, group="reranker", rules=4):
    return RowParser(group).under(rules > 1, (), rules).parse(row).answers.texts


@pytest.mark.parametrize("group", ["embedding", "reranker"])
def test_tevatrons_and_ms_swifts_rows(group):
    passages = ["when to prune roses", "Roses Cut them back in late winter.", "Lawns Mow once a week."]
    assert texts_of(first_row("passages_as_objects"), group) == passages
    row = first_row("reranker_response_rejected_response")
    assert texts_of(row, group) == [row["query"], row["response"], *row["rejected_response"]]
    with pytest.raises(RowError, match="'positive' is missing"):
        texts_of(row, group, rules=3)


@pytest.mark.parametrize(
    "row",
    [
        {"query": "Q", "positive": ROSES},
        {"query": "Q", "pos": json.dumps([ROSES])},
        {"question": "Q", "positive_ctxs": [ROSES | {"passage_id": "7"}], "hard_negative_ctxs": []},
        {"query": "Q", "documents": [ROSES], "labels": [1]},
        {"query": "Q", "title": "Roses", "positive": "Cut them back."},
        {"query": "Q", "Title": "Roses", "passage": "Cut them back.", "label": 1},
    ],
)
def test_a_title_comes_before_its_text(row):
    assert texts_of(row) == ["Q", "Roses Cut them back."]


def test_a_rows_title_is_not_given_to_a_document_that_it_may_not_belong_to():
    assert texts_of({"query": "Q", "title": "Q", "positive": "P"}) == ["Q", "P"]
    assert texts_of({"query": "Q", "title": "T", "positive": "P", "negative": "N"}) == ["Q", "P", "N"]
    assert texts_of({"query": "Q", "title": "T", "positive": "P"}, rules=3) == ["Q", "P"]


def test_text_beside_a_documents_own_is_refused():
    abstract = {"abstract": "A study of late pruning."}
    with accounting(), pytest.raises(RowError, match=r"'positive\.abstract' holds text"):
        texts_of({"query": "Q", "positive": ROSES | abstract})
    with pytest.raises(RowError, match="'positive' has a 'title' and no 'text'"):
        texts_of({"query": "Q", "positive": {"title": "Roses"} | abstract})


def test_a_system_message_takes_the_instructions_place():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = pair_template(tokenizer, "Find tides.")

    def asked(row, rules=4):
        query, *documents = texts_of(row, rules=rules)
        answers, _ = PairEncoder(tokenizer, PairFormat()).answers(query, documents, 1000)
        return [tokenizer.decode(one.input_ids).partition("<Instruct>: ")[2].partition("<|")[0] for (one,) in answers]

    row = first_row("reranker_system_is_instruction")
    row["negative_messages"] = [[{"role": "system", "content": "Find boats."}, assistant("A ferry.")]]
    assert asked(row) == [
        "Find pages that refute the claim.\n<Query>: Wind makes the tides.\n<Document>: The moon makes the tides.",
        "Find boats.\n<Query>: Wind makes the tides.\n<Document>: A ferry.",
    ]
    assert asked({"system": "S", "query": "Q", "positive": "P"}) == ["S\n<Query>: Q\n<Document>: P"]
    assert asked(row, rules=3)[0].startswith("Find tides.\n<Query>: Find pages that refute the claim. Wind")
    tokenizer.chat_template = "{% for m in messages if m.role in ('query', 'document') %}{{ m.content }}{% endfor %}"
    with pytest.raises(RowError, match="template for pairs leaves out"):
        asked(row)


@pytest.mark.slow
def test_the_reranking_pipeline_reads_titles_and_instructions_as_cross_encoder_would():
    source = RerankerSource(sentences.save_for_pairs("plain", "qwen3"))
    source.load_model().save_pretrained("model")
    source.load_tokenizer().save_pretrained("model")
    one = {"source_sentence": "when", "sentences_to_compare": [ROSES], "system": "Find dates."}
    peer = CrossEncoder("model", device="cpu")
    expected = peer.predict([("when", "Roses Cut them back.")], prompt="Find dates.")
    assert abs(expected - peer.predict([("when", "Roses Cut them back.")])) > 1e-4
    assert pipeline("text-ranking", "model", device="cpu")(one)["scores"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_passage_prompt_is_used_only_when_it_is_named(encoder):
    sentences.peer(encoder()).save("model")
    settings = {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "query"}
    Path("model/config_sentence_transformers.json").write_text(json.dumps(settings))
    expected = SentenceTransformer("model", device="cpu").encode_document(["Roses Cut them back."])
    pipe = pipeline("sentence-embedding", "model", device="cpu")
    assert np.allclose(pipe(ROSES)["text_embedding"], expected, atol=1e-5)
    beside_query = pipe({"source_sentence": ["when"], "sentences_to_compare": [ROSES]})
    assert np.allclose(beside_query["text_embedding"][1:], expected, atol=1e-5)
    earlier = with_new_keys({"model": {"type": "embedding"}})["model"]["document_prompt_name"]
    for name in ("passage", earlier):
        assert EmbeddingSource("model", document_prompt_name=name).text_format.document_prompt == "passage: "
    with pytest.raises(UserError, match="no prompt 'pasage'"):
        EmbeddingSource("model", document_prompt_name="pasage").check()
