"""Rows for online training: what reaches the prompt, what reaches the rewards, and what is refused."""

import functools
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from framework.core import DataError
from framework.data import PromptEncoder, PromptParser, tokenize_sources
from framework.data.prompts import EarlierPromptParser
from framework.data.readers.sources import sources_of
from framework.data.tokens.reasoning_mode import expects_reasoning
from framework.data.tokens.template import Template
from framework.data.tokens.vocabulary import Vocabulary
from framework.objectives.column_use import column_use
from tests.support.rows import load, tokenizer_for, tokens, warnings_of
from tests.support.runs import assistant, user

QUESTION = "When did the mill open?"
PASSAGE = "The mill at Tarn opened in 1871."
WORKING = r"We divide: $840 \div 20$ gives the time. As a check, two more minutes add 40 litres."


def by_solution(completions, solution, **others):
    return [0.0]


def read(rows, rewards=(by_solution,), resets=None, columns=None, template=None, ignored=(), parser=None, **options):
    parser = parser or PromptParser("prompt", columns, (), column_use(rewards, resets or {}))
    encoder = PromptEncoder(tokenizer_for(template), {}, **options)
    return tokenize_sources("set", sources_of(rows, "dataset.train"), parser.under(True, ignored), encoder, 10**4)


def one(row, *arguments, **settings):
    (example,) = read([row], *arguments, **settings).examples
    return example


def text_of(example, template=None):
    return tokenizer_for(template).decode(example.sequences[0].input_ids)


def rendered(messages, template=None, **options):
    options = options or {"add_generation_prompt": True}
    return tokenizer_for(template).apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    ("row", "columns", "shown"),
    [
        ({"context": PASSAGE, "question": QUESTION, "answer": "1871"}, None, f"{QUESTION}\n{PASSAGE}"),
        ({"input": PASSAGE, "problem": QUESTION}, None, f"{QUESTION}\n{PASSAGE}"),
        ({"input": QUESTION, "output": "It opened in 1871."}, None, QUESTION),
        ({"body": PASSAGE, "prompt": QUESTION}, {"context": "body"}, f"{QUESTION}\n{PASSAGE}"),
        ({"choices": ["1871", "1902"], "query": QUESTION}, {"context": "choices"}, f'{QUESTION}\n["1871", "1902"]'),
        ({"task": {"text": QUESTION, "id": 4}}, {"prompt": "task.text"}, QUESTION),
        ({"prompt": QUESTION, "messages": [user(QUESTION), assistant(PASSAGE)]}, None, QUESTION),
        ({"prompt": QUESTION, "explanation": PASSAGE, "reasoning": PASSAGE, "source": "mills"}, None, QUESTION),
        ({"instruction": QUESTION, "output": PASSAGE, "text": f"Q: {QUESTION}\nA: {PASSAGE}"}, None, QUESTION),
    ],
)
def test_the_prompt_holds_all_that_the_question_needs_and_no_answer(row, columns, shown):
    assert text_of(one(row, columns=columns)) == rendered([user(shown)])


@pytest.mark.parametrize(
    "field",
    [
        {"body": PASSAGE},
        {"body": f"{PASSAGE} {QUESTION}"},
        {"text": f"{PASSAGE} {QUESTION}"},
        {"choices": ["1871", "1902"]},
        {"材料": "塔恩的磨坊于一八七一年开业。"},
        {"context": PASSAGE, "prompt": [user(QUESTION)]},
        {"input": PASSAGE, "prompt": [user(QUESTION)]},
        {"messages": [{"role": "system", "content": PASSAGE}, user(QUESTION), assistant("1871")]},
        {"skip": True},
    ],
)
def test_a_field_that_nothing_reads_is_refused_until_it_is_ignored(field):
    row = {"prompt": QUESTION, "solution": "1871", **field}
    name = next(iter(field))
    with pytest.raises(DataError, match=f"field '{name}' .*dataset.ignore_fields"):
        read([row])
    kept = one(row, ignored=[name])
    assert text_of(kept) == rendered([user(QUESTION)])
    assert kept.extras["columns"][name] == field[name]


def test_fields_that_are_left_unused_are_counted():
    data = read([{"prompt": [user(QUESTION) | {"lang": "en"}], "id": 7, "answer": "1871"}])
    assert data.counts().unused_fields == {"prompt[].lang": 1, "id": 1}


def names_it(completions, notes=None, passage=None):
    return [0.0]


def looks_it_up(completions, **kwargs):
    return [kwargs["notes"] == kwargs.get("passage")]


def passes_all_on(completions, **kwargs):
    return names_it(completions, **kwargs)


class Judge:
    def __call__(self, completions, **kwargs):
        return [kwargs.get("notes")]


@pytest.mark.parametrize(
    ("function", "used"),
    [
        (names_it, {"notes", "passage"}),
        (looks_it_up, {"notes", "passage"}),
        (passes_all_on, {"notes"}),
        (Judge(), {"notes"}),
        (functools.partial(names_it, notes="an option"), {"passage"}),
        (by_solution, set()),
    ],
)
def test_a_column_is_used_if_a_reward_reads_it(function, used):
    for name in ("notes", "passage"):
        row = {"prompt": QUESTION, name: PASSAGE}
        if name in used:
            assert read([row], [function]).counts().unused_fields == {}
        else:
            with pytest.raises(DataError, match=f"field '{name}' holds text that the model would not see"):
                read([row], [function])


@pytest.mark.parametrize(
    ("fields", "solution"),
    [
        ({"solution": WORKING, "answer": "42"}, "42"),
        ({"solution": "840/20=42, 42-2=40", "Final Answer": 42}, 42),
        ({"solution": "先用八百四十除以二十再检验结果", "expected_answer": "42"}, "42"),
        ({"solution": [WORKING], "final_answer": ["42"]}, ["42"]),
        ({"answer": WORKING, "final_answer": "42"}, "42"),
        ({"solution": "42", "answer": WORKING}, "42"),
        ({"solution": "B", "answer": "Oslo"}, "B"),
        ({"solution": ["42", "forty-two"], "answer": "42"}, ["42", "forty-two"]),
        ({"solution": WORKING, "answer": ""}, WORKING),
        *(({"solution": empty, "answer": "42"}, "42") for empty in ("", " ", None, "N/A", float("nan"))),
        ({"solution": "", "answer": 0}, 0),
        ({"solution": None, "response": "42"}, None),
        ({"completion": [assistant("42")]}, "42"),
    ],
)
def test_the_solution_is_the_final_answer(fields, solution):
    extras = one({"problem": QUESTION, **fields}).extras
    assert extras.get("final_answer", extras["columns"]["solution"]) == solution


def test_a_function_gets_the_working_and_the_answer_as_the_row_has_them():
    def both(completions, solution, answer):
        return [0.0]

    row = {"problem": QUESTION, "solution": WORKING, "answer": "42"}
    assert "the final answer in 'answer'" in warnings_of(read([row]))
    assert one(row, [both]).extras["columns"] == one(row).extras["columns"] == row
    for name in ("solution", "answer"):
        assert one(row, [both], columns={"solution": name}).extras["columns"] == {**row, "solution": row[name]}


@pytest.mark.parametrize("column", [None, "reward_model", "reward_model.ground_truth"])
def test_verls_rows_are_read(column):
    row = {
        "data_source": "orchard",
        "prompt": [user(QUESTION)],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "42"},
        "extra_info": {"index": 0, "question": "A wording of its own."},
    }
    pq.write_table(pa.Table.from_pylist([row]), "rows.parquet")
    (example,) = read("rows.parquet", columns=column and {"solution": column}).examples
    assert example.extras["columns"]["solution"] == "42"
    assert example.extras["columns"].get("reward_model") == (None if column == "reward_model" else row["reward_model"])


def test_a_dotted_column_may_also_be_a_tables_header():
    Path("rows.csv").write_text(f"prompt,reward_model.ground_truth\n{QUESTION},1871\n")
    assert read("rows.csv").examples[0].extras["columns"]["solution"] == "1871"


def test_dotted_columns_leave_the_rest_of_their_object_to_be_accounted_for():
    columns = {"prompt": "pair.q", "completion": "pair.a.text"}
    pair = {"q": QUESTION, "a": {"text": "1871"}}
    assert tokens(load([{"pair": pair}], columns=columns)) == tokens(load([{"prompt": QUESTION, "completion": "1871"}]))
    with pytest.raises(DataError, match="field 'pair' holds text"):
        load([{"pair": {**pair, "passage": PASSAGE}}], columns=columns)
    with pytest.raises(DataError, match=r"no row of set has a field 'pair\.a\.text'"):
        load([{"pair": {"q": QUESTION, "a": "1871"}}], columns=columns)


@pytest.mark.parametrize("template", [None, "qwen2_5", "qwen3", "llama3", "gemma3", "gptoss"])
def test_a_prefill_is_continued_as_transformers_does(template):
    messages = [user(QUESTION), assistant("It opened in")]
    example = one({"prompt": messages}, template=template)
    assert text_of(example, template) == rendered(messages, template, continue_final_message=True)
    encoder = PromptEncoder(tokenizer_for(template), {})
    before = encoder.prompt(encoder.dialogue_of(example))
    assert before + example.extras["prefill"] == example.sequences[0].input_ids.tolist()


@pytest.mark.parametrize(
    ("template", "begun", "written"),
    [
        ("qwen3", assistant("I will go through it.\n<think>"), "I will go through it.\n<think>"),
        ("qwen3", assistant("") | {"reasoning_content": "First, "}, "<think>\nFirst, "),
        ("qwen3_thinking_2507", assistant("<think>\nFirst"), "First"),
        ("llama3", assistant("Answer: "), "Answer: "),
        (None, assistant(""), ""),
    ],
)
def test_a_prefill_keeps_its_end_and_leaves_its_reasoning_open(template, begun, written):
    example = one({"prompt": [user(QUESTION), begun]}, template=template)
    assert text_of(example, template) == rendered([user(QUESTION)], template) + written


def test_a_prompt_is_refused_if_the_template_leaves_out_a_part_of_it():
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    with pytest.raises(DataError, match="tools, which the chat template does not render"):
        read([{"prompt": QUESTION, "tools": tools}])
    with pytest.raises(DataError, match="leaves out the assistant's turn that ends the prompt"):
        read([{"prompt": [user(QUESTION), assistant("It") | {"reasoning_content": "Let me see."}]}])


def test_an_environment_may_give_the_prompt_and_decides_what_to_show_of_what_it_takes():
    def reset(question, context=None, **others):
        return question

    rows = [{"question": f"{QUESTION} ({number})", "context": PASSAGE} for number in range(4)]
    data = read(rows, (), {None: reset})
    assert {text_of(example) for example in data.examples} == {rendered([user("")])}
    assert [example.extras["columns"] for example in data.examples] == rows
    assert len(set(data.examples.column("group"))) == 4, "each is a task of its own, to train or to hold out"
    with pytest.raises(DataError, match="field 'body' holds text"):
        read([{**rows[0], "body": PASSAGE}], (), {None: reset})


def test_a_row_is_offered_the_tools_of_its_environment():
    resets = dict.fromkeys(("shop", "maze"), lambda **row: None)
    tools = {name: [{"type": "function", "function": {"name": f"in_{name}", "parameters": {}}}] for name in resets}
    example = one({"prompt": QUESTION, "environment": "maze"}, (), resets, template="qwen3", tools_by_environment=tools)
    expected = rendered([user(QUESTION)], "qwen3", tools=tools["maze"], add_generation_prompt=True)
    assert text_of(example, "qwen3") == expected
    assert PromptEncoder(tokenizer_for("qwen3"), {}, (), tools).dialogue_of(example).tools == tools["maze"]
    with pytest.raises(DataError, match=r"field 'environment' is 'zoo'\. It should be one of: shop, maze"):
        read([{"prompt": QUESTION, "environment": "zoo"}], (), resets)


def test_the_earlier_rules_give_the_rows_that_they_gave():
    parser = EarlierPromptParser("prompt")
    fields = {"solution": WORKING, "answer": "42", "body": PASSAGE}
    assert one({"prompt": QUESTION, **fields}, parser=parser).extras == {
        "dialogue": {"messages": [user(QUESTION)], "template_options": {}, "from_text": True},
        "columns": fields,
    }
    for skipped in ({"prompt": [user(QUESTION), assistant("It")]}, {"input": QUESTION}):
        with pytest.raises(DataError, match="1 row that cannot be used"):
            read([skipped], parser=parser)


@pytest.mark.parametrize(
    "row", [{"prompt": QUESTION, "completion": "1871"}, {"messages": [user(QUESTION), assistant("1871")]}]
)
def test_a_column_that_is_mapped_to_reasoning_is_trained_as_that(row):
    expected = load([{"messages": [user(QUESTION), assistant("1871") | {"reasoning_content": PASSAGE}]}], "qwen3")
    with pytest.raises(DataError, match=r"map its field to 'reasoning' in dataset\.columns"):
        load([{**row, "reasoning": PASSAGE}], "qwen3")
    for name in ("reasoning", "rationale"):
        assert tokens(load([{**row, name: PASSAGE}], "qwen3", columns={"reasoning": name})) == tokens(expected)
    with pytest.raises(DataError, match="reasoning that the chat template does not write"):
        load([{**row, "reasoning": PASSAGE}], columns={"reasoning": "reasoning"})


@pytest.mark.parametrize(
    ("name", "options", "reasons"),
    [
        *((name, {}, True) for name in ("qwen3", "deepseek_r1_distill", "gptoss", "glm4moe")),
        *((name, {}, False) for name in (None, "llama3", "qwen3_coder", "qwen3_5_nothink", "gemma4")),
        ("qwen3", {"enable_thinking": False}, False),
        ("gemma4", {"enable_thinking": True}, True),
    ],
)
def test_a_template_shows_whether_its_model_reasons(name, options, reasons):
    assert expects_reasoning(Template(Vocabulary(tokenizer_for(name)), options)) == reasons


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["3", "4", "1"], "answer": 1},
        {"choices": {"text": ["3", "4", "1"], "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"choices": {"text": ["3", "4", "1"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"options": ["3", "4", "1"], "answer": "B", "answer_index": 1},
    ],
)
def test_options_get_letters_and_the_solution_is_one_of_them(row):
    example = one({"question": "2+2?"} | row, columns={"context": next(iter(row))})
    assert text_of(example) == rendered([user("2+2?\nA. 3\nB. 4\nC. 1")])
    assert example.extras["columns"]["solution"] == "B"


@pytest.mark.parametrize(("choices", "answer"), [(["3", "4", "1"], "1"), ([3, 4, 1], 1), (["x", "y"], 2)])
def test_an_answer_that_names_no_single_option_is_refused(choices, answer):
    with pytest.raises(DataError, match="as a letter"):
        one({"question": "2+2?", "choices": choices, "answer": answer}, columns={"context": "choices"})


@pytest.mark.parametrize(
    ("row", "solution"),
    [
        ({"prompt": "Is 2+2 3 or 4?", "choices": ["3", "4"], "answer": 1}, "4"),
        ({"prompt": "Where?", "reward_model": {"style": "rule", "ground_truth": {"target": ["Rome"]}}}, ["Rome"]),
    ],
)
def test_the_solution_is_what_the_model_can_say(row, solution):
    assert one(row).extras["columns"]["solution"] == solution


@pytest.mark.parametrize(
    "names",
    [
        ("Incorrect Answer 1", "Incorrect Answer 2"),
        ("distractor1", "distractor2"),
        ("option_a", "option_b"),
        "AB",
        ("opa", "opb"),
    ],
)
def test_options_in_columns_of_their_own_are_refused_unless_the_question_has_them(names):
    row = {"question": QUESTION, "answer": "B", **dict(zip(names, (1902, "1871"), strict=True))}
    with pytest.raises(DataError, match="holds an option that the model would not see"):
        read([row])
    assert text_of(one(row, ignored=tuple(names))) == rendered([user(QUESTION)])
    assert "B. 1871" in text_of(one(row | {"question": f"{QUESTION} A. 1902 B. 1871"}))
    fixed = {"question": QUESTION, "answer": "B", "choices": [1902, "1871"]}
    assert "B. 1871" in text_of(one(fixed, columns={"context": "choices"}))


def test_a_column_that_repeats_the_prompt_as_messages_is_no_loss():
    wrapped = [user(f"Solve the problem step by step.\n\n{QUESTION}")]
    for fields in ({"source_prompt": wrapped}, {"chat_prompt": [user(QUESTION)]}):
        assert text_of(one({"prompt": QUESTION, **fields})) == rendered([user(QUESTION)])
    row = {"prompt": QUESTION, "source_prompt": [user(PASSAGE)]}
    with pytest.raises(DataError, match="map its field to 'prompt'"):
        read([row])
    assert text_of(one(row, columns={"prompt": "source_prompt"})) == rendered([user(PASSAGE)])
