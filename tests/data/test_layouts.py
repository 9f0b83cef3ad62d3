import json
import re

import pytest

from framework.data import Document, RowError, RowParser
from tests.support.runs import assistant, user

SYSTEM = {"role": "system", "content": "S"}
Q, A, B = user("Q"), assistant("A"), assistant("B")
HUMAN, GPT = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("row", "messages", "trained"),
    [
        ({"messages": [Q, A], "id": 7}, [Q, A], [1]),
        ({"messages": [user(parts("Q")), assistant(parts("", "A"))]}, [Q, A], [1]),
        ({"messages": [SYSTEM, Q, A, Q, B]}, [SYSTEM, Q, A, Q, B], [2, 4]),
        ({"messages": [Q, A | {"weight": 0}, Q, B]}, [Q, A | {"weight": 0}, Q, B], [3]),
        ({"conversations": [HUMAN, GPT], "system": "S"}, [SYSTEM, Q, A], [2]),
        ({"instruction": "Q", "input": "", "output": "A"}, [Q, A], [1]),
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\nI"), A], [1]),
        ({"instruction": "Q", "output": "B", "history": [["Q", "A"]]}, [Q, A, Q, B], [1, 3]),
        ({"instruction": "Q", "output": "A", "text": "Q A"}, [Q, A], [1]),
        ({"prompt": "Q", "completion": "A"}, [Q, A], [1]),
        ({"prompt": [Q, A, Q], "completion": [B]}, [Q, A, Q, B], [3]),
        ({"prompt": None, "completion": None, "messages": [Q, A]}, [Q, A], [1]),
        ({"query": "Q", "response": 42}, [Q, assistant("42")], [1]),
        ({"src_txt": "Q", "tgt_txt": "A"}, [Q, A], [1]),
    ],
    ids=str,
)
def test_sft_layouts(row, messages, trained):
    (dialogue,) = RowParser("sft")(row)
    assert (dialogue.messages, dialogue.trained_turns) == (messages, trained)


def test_a_text_row_is_a_document():
    assert RowParser("sft")({"text": "T"}) == [Document("T")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": [Q], "chosen": "A", "rejected": B},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"messages": [Q, A], "chosen": [Q, A], "rejected": [Q, B]},
        {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "B"}},
        {"instruction": "Q", "input": None, "chosen": "A", "rejected": "B"},
        {"messages": [Q, A], "rejected_response": "B"},
        {"messages": [Q, A], "rejected_response": None, "rejected_messages": [Q, B]},
        {"messages": [Q], "chosen": A, "rejected": B},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
    ],
    ids=str,
)
def test_dpo_layouts(row):
    answers = RowParser("dpo")(row)
    assert [(answer.messages, answer.trained_turns) for answer in answers] == [([Q, A], [1]), ([Q, B], [1])]


@pytest.mark.parametrize(
    ("row", "desirable"),
    [
        ({"prompt": [Q, B, Q], "completion": [A], "label": True}, True),
        ({"messages": [Q, B, Q, A], "label": 0}, False),
        ({"messages": [Q, B, Q, A], "label": " Yes"}, True),
        ({"conversations": [HUMAN, GPT | {"value": "B"}, HUMAN, GPT], "kto_tag": "false"}, False),
        ({"instruction": "Q", "output": "A", "history": [["Q", "B"]], "kto_tag": 1.0}, True),
    ],
    ids=str,
)
def test_a_kto_label_judges_the_last_turn(row, desirable):
    (answer,) = RowParser("kto")(row)
    assert (answer.messages, answer.trained_turns, answer.desirable) == ([Q, B, Q, A], [3], desirable)


def test_turns_that_both_dialogues_share_are_prompt():
    answers = RowParser("dpo")({"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B, Q, B]})
    assert [answer.trained_turns for answer in answers] == [[3], [3, 5]]


def test_columns_can_swap_fields():
    parser = RowParser("dpo", {"prompt": "question", "chosen": "rejected", "rejected": "chosen"})
    chosen, rejected = parser({"question": "Q", "chosen": "B", "rejected": "A"})
    assert (chosen.messages, rejected.messages) == ([Q, A], [Q, B])


def test_tool_calls_are_the_same_in_openais_form_and_sharegpts():
    call, tool = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": '{"x": 1}'}}]}
    openai = {"messages": [Q, calling, {"role": "tool", "content": "2"}, A], "tools": [tool]}
    turns = [HUMAN, {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}, GPT]
    (dialogue,) = RowParser("sft")(openai)
    assert [dialogue] == RowParser("sft")({"conversations": turns, "tools": json.dumps([tool])})
    assert dialogue.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert (dialogue.tools, dialogue.trained_turns) == ([{"type": "function", "function": tool}], [1, 3])


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("sft", ["Q"], "the row is a list"),
        ("sft", {"question": "Q"}, "no layout has these fields: question"),
        ("sft", {"prompt": "Q"}, "field 'completion' is missing"),
        ("sft", {"prompt": "Q", "completion": None}, "field 'completion' is null"),
        ("sft", {"instruction": "Q", "output": None, "text": "Q"}, "field 'output' is null"),
        ("sft", {"prompt": "Q", "completion": " "}, "has an empty answer"),
        ("sft", {"prompt": "", "completion": "A"}, "has no prompt"),
        ("sft", {"messages": [Q]}, "has no assistant turn"),
        ("sft", {"messages": [Q, assistant(None)]}, "field 'messages[1].content' is null"),
        ("sft", {"messages": [Q, {"role": "asistant", "content": "A"}]}, "Did you mean 'assistant'?"),
        ("sft", {"messages": [user([{"type": "video"}]), A]}, "'messages[0].content[0]' is a part of type 'video'"),
        ("sft", {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT}, "Use dpo-trainer"),
        ("sft", {"src_txt": "Q"}, "field 'tgt_txt' is missing"),
        ("gpt3", {"src_txt": "Q", "tgt_txt": None}, "field 'tgt_txt' is null"),
        ("kto", {"prompt": "Q", "completion": "A"}, "field 'label' is missing"),
        ("kto", {"prompt": "Q", "completion": "A", "label": None}, "field 'label' is null"),
        ("kto", {"prompt": "Q", "completion": "A", "label": 2}, "field 'label' is 2. It should be true or false"),
        ("kto", {"prompt": "Q", "completion": "A", "label": 0.7}, "field 'label' is 0.7"),
        ("kto", {"messages": [Q, A, Q], "label": True}, "should end with the answer that 'label' judges"),
        ("dpo", {"prompt": "Q", "chosen": "A"}, "field 'rejected' is missing"),
        ("dpo", {"prompt": "Q", "chosen": "A", "rejected": None}, "field 'rejected' is null"),
        ("dpo", {"task": "Q", "chosen": "A", "rejected": "B"}, "field 'prompt' is missing"),
        ("dpo", {"chosen": [Q, A], "rejected": [user("other"), B]}, "should share a prompt"),
        ("dpo", {"prompt": [Q, A], "chosen": "A", "rejected": "B"}, "already ends with an answer"),
    ],
)
def test_a_bad_row_is_named_by_its_field(kind, row, message):
    with pytest.raises(RowError, match=re.escape(message)):
        RowParser(kind)(row)
