"""Rows as pandas, `datasets` and the providers' logs really write them."""

import datasets
import pandas as pd
import pytest

from framework.core.errors import DataError
from tests.support.rows import load, tokens, trained, warnings_of

QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
PAIRS = [{"prompt": f"Why {number}?", "completion": "So."} for number in range(3)]


def call(name, **more):
    return {"type": "function", "function": {"name": name, "arguments": {}}, **more}


def test_the_index_that_pandas_writes_is_not_read_as_a_field(tmp_path):
    pd.DataFrame(PAIRS).to_csv(tmp_path / "a.csv")
    assert tokens(load(str(tmp_path / "a.csv"))) == tokens(load(PAIRS))


def test_whole_columns_are_refused(tmp_path):
    pd.DataFrame(PAIRS).to_json(tmp_path / "a.json")
    with pytest.raises(DataError, match='orient="records"'):
        load(str(tmp_path / "a.json"))


def test_messages_printed_by_numpy_are_refused(tmp_path):
    row = {"prompt": [{"role": "system", "content": "Be brief."}, QUESTION], "completion": [ANSWER]}
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    with pytest.raises(DataError, match="'prompt' holds messages as NumPy prints them"):
        load(str(tmp_path / "a.csv"))


def test_transcripts_are_not_trained_whole_beside_a_prompt():
    pair = {name: f"\n\nHuman: Why?\n\nAssistant: {name}" for name in ("chosen", "rejected")}
    assert tokens(load([{"prompt": "Why?", **pair}], kind="dpo")) == tokens(load([pair], kind="dpo"))


def test_a_shared_prompt_may_differ_in_ids_and_weights():
    def dialogue(answer, call_id, **more):
        calls = {"role": "assistant", "content": "", "tool_calls": [call("f", id=call_id)], **more}
        result = {"role": "tool", "content": "1", "tool_call_id": call_id}
        return [QUESTION, calls, result, {"role": "assistant", "content": answer}]

    row = {"chosen": dialogue("Yes.", "a", weight=0), "rejected": dialogue("No.", "b")}
    assert trained([row], "qwen2_5", kind="dpo") == [["Yes.<|im_end|>\n", "No.<|im_end|>\n"]]


def test_results_out_of_order_are_put_in_that_of_their_calls():
    def row(order):
        calls = {"role": "assistant", "content": "", "tool_calls": [call("f", id="a"), call("g", id="b")]}
        results = [{"role": "tool", "content": one, "tool_call_id": one} for one in order]
        return {"messages": [QUESTION, calls, *results, ANSWER]}

    assert "whose id is not that of the call" in warnings_of(load([row("ax")], "qwen2_5"))
    assert not warnings_of(load([row("ba")], "qwen2_5"))
    assert tokens(load([row("ba")], "qwen2_5")) == tokens(load([row("ab")], "qwen2_5"))


def test_texts_around_a_call_do_not_run_together():
    parts = [{"text": "First."}, {"toolUse": {"name": "f", "input": {}}}, {"text": "Second."}, {"cachePoint": {}}]
    [[text]] = trained([{"messages": [QUESTION, {"role": "assistant", "content": parts}]}], "qwen2_5")
    assert text.startswith("First.\nSecond.\n<tool_call>")


def test_a_reasoning_item_belongs_to_the_answer_after_it():
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    expected = load([{"messages": [QUESTION, {**ANSWER, "reasoning_content": "Hm."}]}], "qwen3")
    assert tokens(load([{"messages": [QUESTION, item, ANSWER]}], "qwen3")) == tokens(expected)


def test_a_mask_over_token_ids_wins_over_the_text_beside_it():
    row = {"text": "abc", "input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}
    assert tokens(load([row])) == [[([5, 6, 7], [False, False, True], [1.0])]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6, 7, 8], "attention_mask": [1, 1, 2, 2]}, "their 'seq_lengths'"),
        ({**PAIRS[0], "sample_weight": "#DIV/0!"}, "'sample_weight' is '#DIV/0!'"),
        (
            {"contents": [QUESTION, {"role": "model", "parts": [{"text": "a"}, {"executableCode": {}}]}]},
            "executableCode",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused(row, message):
    with pytest.raises(DataError, match=message):
        load([row])


def test_a_held_out_share_far_from_the_ratio_is_reported(capsys):
    rows = [{"prompt": f"Why {number % 2}?", "completion": f"So {number}."} for number in range(40)]
    load(rows).hold_out(0.1, 0, "val")
    assert "val has 20 rows and not 4" in capsys.readouterr().err


def test_a_mapping_that_is_the_wrong_way_round_is_named():
    with pytest.raises(DataError, match='"prompt": "question"'):
        load([{"question": "Why?", "completion": "So."}], columns={"question": "prompt"})
