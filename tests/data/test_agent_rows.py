"""Masks, calls and other providers' forms. The files in `cases/` are model-written."""

import json
import re

import pytest

from framework.core import DataError
from framework.data import RowError, RowParser, TextEncoder, TextFormat, tokenize_sources
from framework.data.readers.sources import sources_of
from tests.support.rows import CASES, load, spans, tokenizer_for, tokens, trained, warnings_of
from tests.support.runs import assistant, user

END = "<|im_end|>\n"
Q, A, B = user("Q"), assistant("A"), assistant("B")
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "Looks it up.", "parameters": SCHEMA}
CALL = {"name": "tide", "arguments": {"port": "North"}}


def called(port, name="tide_time"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"port": "{port}"}}}}\n</tool_call>'


def test_each_flag_holds_for_its_own_message():
    assert trained(CASES / "loss_false_on_tool_call.jsonl", "qwen2_5") == [
        [called("Northquay") + END, "At 06:10." + END],
        ["One moment.", "I could not find it." + END],
        ["\n" + called("Eastquay") + END, "At 07:00." + END],
    ]


def test_each_of_several_calls_has_its_own_flag():
    calls = [
        {"role": "tool_call", "content": json.dumps({"name": "tide", "arguments": {"port": port}}), "loss": keep}
        for port, keep in (("North", True), ("WRONG", False), ("South", True))
    ]
    (found,) = trained([{"messages": [Q, *calls]}], "qwen2_5")
    assert found == [called("North", "tide"), "\n" + called("South", "tide") + END]


def test_other_tools_masks_are_obeyed():
    assert trained(CASES / "turn_mask_other_names.jsonl") == [["It is 42." + END]] * 4


@pytest.mark.parametrize("row", [{"weight": 0, "messages": [Q, A]}, {"messages": [Q, A | {"loss": False}]}])
def test_a_row_that_masks_itself_is_left_out_and_counted(row):
    data = load([row, {"messages": [Q, B]}])
    assert ([row.row for row in data.examples], [row.row for row in data.dropped]) == ([2], [1])


def test_axolotls_offsets_parts_and_segments():
    details = [
        {"begin_offset": 0, "end_offset": 8, "train": False},
        {"begin_offset": 9, "end_offset": 18, "train": True},
    ]
    offsets = {"from": "assistant", "value": "I'm doing very well, thank you!", "train_detail": details}
    thought = [{"type": "text", "text": "Maybe 5.", "train": False}, {"type": "text", "text": " No, 4.", "train": True}]
    segments = [{"label": False, "text": "<s>Hello\n"}, {"label": True, "text": "hi</s>"}]
    rows = [
        {"conversations": [Q, offsets]},
        {"messages": [Q, A | {"reasoning_content": thought}]},
        {"segments": segments},
    ]
    assert trained(rows, "qwen3") == [["very well"], ["No, 4.\n</think>\n\nA" + END], ["hi</s>"]]


def test_assistant_messages_in_a_row_are_one_turn_with_their_own_weights():
    thought = "<think>\nPick a long one.\n</think>\n\n"
    assert trained(CASES / "two_assistant_messages.jsonl", "qwen3") == [[thought + "The Rhine." + END]]
    row = {"messages": [Q, assistant(thought[:-1]) | {"loss_scale": 0.5}, A | {"loss_scale": 2}]}
    assert spans(load([row], "qwen3").examples[0].sequences, "qwen3") == [(thought, 0.5), ("A" + END, 2)]
    assert trained([{"messages": [Q, A, B]}, {"prompt": [Q, A], "completion": [B]}]) == [["A\nB" + END], ["B" + END]]


def test_only_the_last_turn_may_be_trained():
    rows = [{"messages": [Q, A, Q, B]}, {"messages": [Q, A, Q, B | {"weight": 0}]}]
    assert trained(rows, train_turns="last") == [["B" + END], ["A" + END]]


@pytest.mark.parametrize(
    ("file", "clean", "kind"),
    [
        ("tool_calls_struct.parquet", "tool_calls_struct.jsonl", "sft"),
        ("messages_as_json_text.parquet", "pair_cells_as_json.csv", "dpo"),
    ],
)
def test_parquet_gives_the_clean_files_tokens(file, clean, kind):
    assert tokens(load(CASES / file, "qwen2_5", kind)) == tokens(load(CASES / clean, "qwen2_5", kind))


def test_json_text_that_is_a_conversation_to_judge_stays_text():
    text = json.dumps([Q, A])
    (dialogue,) = RowParser("sft")({"prompt": text, "completion": "safe"})
    assert dialogue.messages == [user(text), assistant("safe")]


def test_the_rejected_response_replaces_all_after_the_last_question():
    (row,) = load(CASES / "rejected_response_after_tools.jsonl", "qwen2_5", "dpo").examples
    chosen, rejected = ([text for text, _ in spans(answer, "qwen2_5")] for answer in row.answers)
    assert (chosen, rejected) == ([called("Northquay") + END, "At 06:10." + END], ["No idea, ask someone else." + END])
    assert "06:10" not in tokenizer_for("qwen2_5").decode(row.answers[1][0].input_ids)


def test_what_a_template_drops_is_refused_or_counted():
    with pytest.raises(DataError, match="line 1: a turn has 2 tool calls, and the chat template does not render them"):
        load(CASES / "two_calls_one_tool.jsonl", "gptoss")
    with pytest.raises(DataError, match=r"line 1: the chat template leaves out .* preprocessor.unrendered=drop"):
        load(CASES / "text_beside_call.jsonl", "llama3_1")
    assert "in 1 rows the chat template leaves out text" in warnings_of(
        load(CASES / "text_beside_call.jsonl", "llama3_1", preprocessor={"unrendered": "drop"})
    )
    assert not warnings_of(load(CASES / "text_beside_call.jsonl", "qwen2_5"))


@pytest.mark.parametrize(
    ("file", "kind", "expected"),
    [
        ("chosen_messages.jsonl", "dpo", [["The Rhine." + END, "A lake." + END]]),
        ("transcript_pairs.jsonl", "dpo", [["The Rhine." + END, "A lake." + END]]),
        ("system_as_parts.jsonl", "sft", [["Grey." + END]]),
        ("contents_parts.jsonl", "sft", [["Grey." + END]]),
        ("object_values.jsonl", "sft", [['{"port": "Northquay"}' + END], [called("N") + END, "06:10." + END]]),
    ],
)
def test_other_forms_are_read(file, kind, expected):
    assert trained(CASES / file, "qwen2_5", kind=kind) == expected


def test_calls_and_results_as_content_parts():
    first, second = trained(CASES / "tool_call_parts.jsonl", "qwen3")
    assert first == [f"<think>\nThe table will know.\n</think>\n\n{called('Northquay')}{END}"]
    assert [text.rpartition("\n\n")[2] for text in second] == [called("Southquay") + END, "At 06:40." + END]


SYSTEM, RESULT = {"role": "system", "content": "S"}, '{"time": "six"}'
PROVIDERS = {
    "openai legacy": {
        "functions": [TOOL],
        "messages": [SYSTEM, Q, assistant(None) | {"function_call": CALL}, {"role": "function", "content": RESULT}, A],
    },
    "openai responses": {
        "tools": [{"type": "function", **TOOL}],
        "messages": [
            SYSTEM,
            Q,
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": RESULT},
            A,
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "tide", "description": "Looks it up.", "input_schema": SCHEMA}],
        "messages": [
            Q,
            assistant([{"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "North"}}]),
            user([{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": RESULT}]}]),
            A,
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [TOOL]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "North"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"time": "six"}}}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
    },
    "bedrock": {
        "system": [{"text": "S"}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "Looks it up.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            user([{"text": "Q"}]),
            assistant([{"toolUse": {"toolUseId": "c", "name": "tide", "input": {"port": "North"}}}]),
            user([{"toolResult": {"toolUseId": "c", "content": [{"json": {"time": "six"}}]}}]),
            assistant([{"text": "A"}]),
        ],
    },
    "arguments under another name": {
        "system_prompt": "S",
        "tools": json.dumps([TOOL]),
        "messages": [
            Q,
            assistant("") | {"tool_calls": [{"name": "tide", "parameters": {"port": "North"}}]},
            {"role": "tool", "content": {"time": "six"}},
            A,
        ],
    },
}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_providers_form_gives_the_tokens_of_transformers(provider):
    calling = assistant("") | {"tool_calls": [{"type": "function", "function": CALL}]}
    messages, tools = (
        [SYSTEM, Q, calling, {"role": "tool", "content": RESULT}, A],
        [{"type": "function", "function": TOOL}],
    )
    data = load([PROVIDERS[provider]], "qwen2_5")
    (sequence,) = data.examples[0].sequences
    assert (
        sequence.input_ids.tolist() == tokenizer_for("qwen2_5").apply_chat_template(messages, tools=tools)["input_ids"]
    )
    assert spans([sequence], "qwen2_5") == [(called("North", "tide") + END, 1), ("A" + END, 1)]
    assert not warnings_of(data)


@pytest.mark.parametrize(
    "row",
    [
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "A"},
        {"input": "Q", "targets": ["A"]},
        {"instruction": "Q", "context": "", "response": "A"},
    ],
    ids=str,
)
def test_ms_swifts_other_names(row):
    assert [dialogue.messages for dialogue in RowParser("sft")(row)] == [[Q, A]]


@pytest.mark.parametrize("columns", [None, {"output": "response"}])
def test_dollys_passage_is_read_and_its_category_named(columns):
    data = load(CASES / "context_column.jsonl", columns=columns)
    assert "leave?\nThe ferry leaves at nine" in tokenizer_for(None).decode(data.examples[0].sequences[0].input_ids)
    assert "these fields are not used: category (1 row)." in warnings_of(data)


def test_every_unused_key_is_named_once_with_its_count():
    call = {"function": CALL | {"note": 1}, "index": 0}
    messages = [
        user([{"type": "text", "text": "Q", "cache": {"a": 1}}]) | {"time": 3},
        A | {"time": 4, "tool_calls": [call], "empty": None},
    ]
    rows = [{"messages": [SYSTEM, *messages], "id": number, "origin": "other"} for number in range(2)]
    rows.append({"text": "T", "turns": [{"said": "Q"}], "id": 2})
    assert {name: count for name, (count, _) in load(rows, "qwen2_5").tally.unused.items()} == {
        "messages[].content[].cache": 2,
        "messages[].time": 2,
        "messages[].tool_calls[].index": 2,
        "messages[].tool_calls[].function.note": 2,
        "origin": 2,
        "id": 3,
        "turns": 1,
    }


def test_tokenized_rows_are_trained_as_given():
    rows = [
        {"input_ids": [5, 6, 7, 8, 0], "labels": [-100, -100, 7, 8, 0], "attention_mask": [1, 1, 1, 1, 0], "text": "T"},
        {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]},
    ]
    assert tokens(load(rows)) == [[([5, 6, 7, 8], [False, False, True, True], [1, 1])]] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "answer": "A", "video": "boat.mp4"}, "field 'video' holds video"),
        ({"text": "A <image> boat", "image": "boat.png"}, "field 'image' holds an image"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a"}}]}]}, "fileData' holds a file"),
        ({"prompt": "Q", "completion": float("inf")}, "field 'completion' is Infinity"),
        ({"prompt": "Q", "completion": {"a": float("nan")}}, "holds a value that JSON lacks"),
        ({"messages": [Q, A | {"tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}]}, "has 'kwargs' and no arguments"),
        (
            {"messages": [Q, A | {"tool_calls": [{"function": {"name": "f"}, "arguments": {"a": 1}}]}]},
            "and no arguments",
        ),
        ({"messages": [Q, A | {"weight": -1}]}, "'messages[1].weight' is negative"),
        ({"messages": [Q, A | {"train": "perhaps"}]}, "'messages[1].train' is 'perhaps'"),
        ({"problem": "Q", "solution": "A", "answer": "B"}, "either 'answer' or 'solution' could be the completion"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "do not shift them"),
    ],
)
def test_what_cannot_be_read_is_refused(row, message):
    with pytest.raises(RowError, match=re.escape(message)):
        RowParser("sft")(row)


def to_embed(file, tokenizer):
    encoder, sources = TextEncoder(tokenizer, TextFormat()), sources_of(CASES / file, "dataset.train")
    return tokenize_sources("set", sources, RowParser("embedding"), encoder, 99)


def test_each_of_several_positives_makes_a_row():
    tokenizer = tokenizer_for(None)
    rows = to_embed("several_positives.jsonl", tokenizer).examples
    assert [(row.row, [tokenizer.decode(text.input_ids) for text in row.sequences]) for row in rows] == [
        (1, ["ferry times", positive, "Slate is grey."])
        for positive in ("The ferry leaves at nine.", "Boats run every morning.")
    ]


def test_text_that_the_tokenizer_does_not_know_gets_a_warning():
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz."]
    words += [f"##{letter}" for letter in words[5:]]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    assert "in 2 rows over a fifth of a text is the" in warnings_of(to_embed("unknown_tokens.jsonl", tokenizer))
    assert not warnings_of(to_embed("several_positives.jsonl", tokenizer))
