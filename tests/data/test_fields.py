"""Each field of a row is trained, or left out because the row or the config says so, or the row is refused."""

import json
import re
import shlex

import pytest
import torch

from framework.core import DataError
from framework.data import LeftOut, PromptParser, RowParser, Texts
from tests.support import tiny
from tests.support.rows import load, tokenizer_for, tokens, trained, warnings_of
from tests.support.runs import ONE_STEP, assistant, first_step, user

QUESTION = "When did the mill open?"
CONTEXT = "The mill at Tarn opened in 1871."
PAIR = {"prompt": QUESTION, "completion": "1871"}
CHAT = {"messages": [user(QUESTION), assistant("1871")]}


def refused_until_advice_is_followed(row, key, kind="sft"):
    """Return the set that the error's own setting gives."""
    with pytest.raises(DataError, match=rf"row 1: .*'{re.escape(key)}'") as error:
        load([row], "qwen3", kind)
    (setting,) = shlex.split(re.search(r"dataset\.ignore_fields='.*?'", str(error.value))[0])
    data = load([row], "qwen3", kind, ignored=json.loads(setting.partition("=")[2]))
    assert len(data.examples) == 1
    assert key in data.counts().unused_fields
    assert "not used" not in warnings_of(data)
    return data


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"label": False},
        CHAT | {"label": "No"},
        {"instruction": QUESTION, "output": "1871", "kto_tag": 0},
        {"question": QUESTION, "answer": "1871", "Label": "FALSE"},
    ],
)
def test_sft_leaves_out_and_counts_an_answer_that_is_labelled_bad(row):
    rows = [PAIR | {"label": True}, row]
    data = load(rows)
    assert [example.row for example in data.examples] == [1]
    assert data.counts().left_out == {LeftOut.UNDESIRABLE: 1}
    assert not warnings_of(data)
    assert len(load(rows, is_strict=False).examples) == 2


def test_a_label_that_may_be_a_class_or_is_the_answer_loses_no_row():
    refused_until_advice_is_followed(PAIR | {"label": 0}, "label")
    assert load([PAIR | {"label": 0}], columns={"kto_tag": "label"}).counts().left_out == {LeftOut.UNDESIRABLE: 1}
    rows = [{"prompt": "Is it open?", "completion": "No.", "label": False}, {"text": "Dull.", "label": 0}]
    assert len(load(rows).examples) == 2


@pytest.mark.parametrize(
    ("row", "kind", "question"),
    [
        ({"question": QUESTION, "context": CONTEXT, "answer": "1871"}, "sft", f"{QUESTION}\n{CONTEXT}"),
        (PAIR | {"input": CONTEXT}, "sft", f"{QUESTION}\n{CONTEXT}"),
        ({"instruction": "A", "input": "B", "context": "C", "output": "D"}, "sft", "A\nB\nC"),
        ({"prompt": "Add 12 to it.", "input": 2, "completion": "14"}, "sft", "Add 12 to it.\n2"),
        ({"prompt": "Add 12 to it.", "input": "12", "completion": "24"}, "sft", "Add 12 to it.\n12"),
        ({"prompt": "Double it.\n12", "input": "12", "completion": "24"}, "sft", "Double it.\n12"),
        (PAIR | {"prompt": f"{CONTEXT} {QUESTION}", "context": CONTEXT}, "sft", f"{CONTEXT} {QUESTION}"),
        ({"query": QUESTION, "context": CONTEXT, "chosen": "A", "rejected": "B"}, "dpo", f"{QUESTION}\n{CONTEXT}"),
        (PAIR | {"context": CONTEXT, "label": False}, "kto", f"{QUESTION}\n{CONTEXT}"),
    ],
)
def test_input_and_context_join_any_question_once(row, kind, question):
    assert {dialogue.messages[0]["content"] for dialogue in RowParser(kind)(row)} == {question}


def test_a_prompt_for_rl_has_its_context_unless_that_is_for_the_rewards_alone():
    row = {"question": QUESTION, "context": CONTEXT}
    assert PromptParser("prompt").parse(row).answers[0].messages == [user(f"{QUESTION}\n{CONTEXT}")]
    parsed = PromptParser("prompt").under(True, ["context"]).parse(row)
    assert (parsed.answers[0].messages, parsed.extras["columns"]["context"]) == ([user(QUESTION)], CONTEXT)


def whole_pair(prompt):
    return {"prompt": prompt, "chosen": CHAT["messages"], "rejected": [user(QUESTION), assistant("1900")]}


@pytest.mark.parametrize(
    ("row", "key", "kind"),
    [
        (CHAT | {"context": CONTEXT}, "context", "sft"),
        (PAIR | {"passage": "Tarn"}, "passage", "sft"),
        (PAIR | {"choices": ["1871", "1900"]}, "choices", "sft"),
        (PAIR | {"table": {"header": ["Mill", "Year"], "rows": [["Tarn", 1902]]}}, "table", "sft"),
        (PAIR | {"numbers": [3, 25]}, "numbers", "sft"),
        (PAIR | {"background": CONTEXT}, "background", "sft"),
        (PAIR | {"source": CONTEXT}, "source", "sft"),
        (PAIR | {"背景": "磨坊于一八七一年开业"}, "背景", "sft"),
        ({"text": CONTEXT, "summary": "A mill once opened."}, "summary", "sft"),
        ({"messages": [user(QUESTION) | {"attachment": CONTEXT}, assistant("1871")]}, "messages[].attachment", "sft"),
        (whole_pair(CONTEXT), "prompt", "dpo"),
        (whole_pair([{"role": "system", "content": CONTEXT}, user(QUESTION)]), "prompt", "dpo"),
        (whole_pair(CONTEXT), "prompt", "kto"),
        ({"prompt": CONTEXT, **dict.fromkeys(("chosen", "rejected"), "Human: Q\n\nAssistant: A")}, "prompt", "dpo"),
    ],
)
def test_text_that_would_be_lost_is_refused(row, key, kind):
    data = refused_until_advice_is_followed(row, key, kind)
    assert tokens(data) == tokens(load([row], "qwen3", kind, is_strict=False))


@pytest.mark.parametrize(("row", "is_advised"), [(PAIR, True), (CHAT, False), ({"text": QUESTION}, False)])
def test_a_field_is_to_be_mapped_to_the_context_only_where_that_is_read(row, is_advised):
    row = row | {"passage": CONTEXT}
    with pytest.raises(DataError) as error:
        load([row])
    assert ("to 'context'" in str(error.value)) == is_advised
    if is_advised:
        assert tokens(load([row], columns={"context": "passage"})) == tokens(load([PAIR | {"context": CONTEXT}]))


@pytest.mark.parametrize(
    ("answer", "key"),
    [
        (assistant("1871") | {"masked": True}, "messages[].masked"),
        (assistant("1871") | {"learn": 0}, "messages[].learn"),
        (assistant("1871") | {"frobnicate": "false"}, "messages[].frobnicate"),
        (assistant("1871") | {"turn_weight": 0.5}, "messages[].turn_weight"),
        (assistant([{"type": "text", "text": "1871", "no_loss": True}]), "messages[].content[].no_loss"),
    ],
)
def test_an_unknown_flag_on_an_answer_is_refused_with_the_key_to_use(answer, key):
    row = {"messages": [user(QUESTION), answer]}
    refused_until_advice_is_followed(row, key)
    with pytest.raises(DataError, match='"weight": 0'):
        load([row])


@pytest.mark.parametrize("flag", [{"skip": True}, {"is_correct": False}, {"train": "no"}])
def test_a_flag_that_speaks_against_its_row_is_refused(flag):
    refused_until_advice_is_followed(PAIR | flag, *flag)


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (PAIR | {"id": 1, "source": "the parish records of Tarn", "created_at": "2 May 2024 10:00 UTC"}, "sft"),
        (PAIR | {"metadata": {"note": CONTEXT}, "tags": ["old mills", "north"], "verified": False}, "sft"),
        (PAIR | {"rejected": "yes", "num_correct": 0, "skip": False}, "sft"),
        (PAIR | {"text": f"Below is a question.\n### Question: {QUESTION}\n### Answer: 1871"}, "sft"),
        (CHAT | {"prompt": QUESTION, "prompt_id": "7"}, "sft"),
        ({"messages": [user(QUESTION) | {"masked": True}, assistant("1871") | {"masked": False, "turn": 1}]}, "sft"),
        ({"text": CONTEXT, "title": "A history of the mills of the north, in three volumes"}, "sft"),
        (whole_pair(f" {QUESTION}\n") | CHAT | {"score_chosen": 0, "score_rejected": 1.0}, "dpo"),
    ],
)
def test_bookkeeping_and_copies_stop_nothing(row, kind):
    assert len(load([row], "qwen3", kind).examples) == 1


@pytest.mark.parametrize(
    ("messages", "template"),
    [
        ([user("Q"), assistant("A") | {"reasoning_content": "Because"}], "qwen2_5"),
        ([user("Q"), assistant([{"type": "thinking", "thinking": "Because"}, {"text": "A"}])], "llama3_1"),
        ([user("Q"), assistant("<think>Because</think>A")], "deepseekv3_v2"),
    ],
)
def test_reasoning_that_the_template_cannot_write_is_refused(messages, template):
    with pytest.raises(DataError, match=r"row 1: the row has reasoning .* preprocessor.unrendered=drop"):
        load([{"messages": messages}], template)
    [[answer]] = trained([{"messages": messages}], template, preprocessor={"unrendered": "drop"})
    assert "Because" not in answer


IDS = [50, 64, 63, 4, 49, 67, 96, 82, 4]
PACKED = [
    {"input_ids": IDS, "seq_lengths": [4, 5]},
    {"input_ids": IDS, "position_ids": [0, 1, 2, 3, 0, 1, 2, 3, 4]},
    {"input_ids": IDS, "labels": IDS, "cu_seqlens": [0, 4, 9]},
    {"input_ids": [0, *IDS], "attention_mask": [0] + [1] * 9, "seq_lengths": [4, 5]},
]


@pytest.mark.parametrize("row", PACKED)
def test_packed_samples_are_sequences_of_their_own(row):
    alone = tokens(load([{"input_ids": IDS[:4]}, {"input_ids": IDS[4:]}]))
    assert tokens(load([row], max_length=5)) == [alone[0] + alone[1]]


@pytest.mark.slow
def test_packed_samples_do_not_see_each_other(make):
    model = tiny.model()
    samples = [torch.tensor([IDS[:4]]), torch.tensor([IDS[4:]])]
    expected = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in samples) / 7
    assert first_step(make("sft", PACKED[:1], ONE_STEP))[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"seq_lengths": [4, 4]}, "covers 8 tokens, and the row has 9"),
        ({"position_ids": list(range(2, 11))}, "should count 0, 1, 2"),
        ({"seq_lengths": [4, 5], "position_ids": list(range(9))}, "disagree"),
        ({"document_ids": [0] * 4 + [1] * 5}, "'document_ids' may say what to train"),
    ],
)
def test_unclear_packing_is_refused(fields, message):
    with pytest.raises(DataError, match=message):
        load([{"input_ids": IDS, **fields}])


@pytest.mark.parametrize("name", ["category", "label", "topic"])
def test_beside_a_pair_a_column_is_a_class_only_if_the_config_says_so(name):
    row = {"query": "Where are the kettles?", "positive": "Aisle 3.", name: "stock"}
    texts = ["Where are the kettles?", "Aisle 3."]
    assert RowParser("embedding")(row) == Texts(texts)
    assert RowParser("embedding", {"category": name})(row) == Texts(texts, category="stock")


def test_a_rows_option_that_the_template_does_not_read_is_refused():
    row = PAIR | {"chat_template_kwargs": {"enable_thinking": False}}
    assert "</think>" in tokenizer_for("qwen3").decode(load([row], "qwen3").examples[0].sequences[0].input_ids)
    with pytest.raises(DataError, match=r"chat_template_kwargs\.enable_thinking': the chat template never reads it"):
        load([row], "qwen2_5")


@pytest.mark.parametrize(
    "further",
    [{"messages": [{"role": "system", "content": CONTEXT}, *CHAT["messages"]]}, {"reasoning": CONTEXT}],
)
def test_no_advice_puts_an_answer_into_the_prompt(further):
    with pytest.raises(DataError) as error:
        load([PAIR | further])
    assert "'context'" not in str(error.value)
    if "messages" in further:
        assert "listing the row's other fields" in str(error.value)
        assert tokens(load([PAIR | further], ignored=list(PAIR))) == tokens(load([further]))
