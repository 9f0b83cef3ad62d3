"""Hermes's, xLAM's, Gemini's, Bedrock's and TRL's rows, against the stock template on the same row in OpenAI's form."""

import json

import pytest
from trl import extract_prompt

from framework.core import DataError
from framework.data import RowParser
from framework.data.prompts import PromptParser
from tests.support.rows import CASES, load, spans, tokenizer_for, tokens, warnings_of
from tests.support.runs import assistant, user

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"type": "function", "function": {"name": "tide", "description": "Gives the tide.", "parameters": PORT}}
QUESTION = user("Tide at Hull?")


def case(name):
    return json.loads((CASES / f"{name}.jsonl").read_text())


def calling(*ports, content=""):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": {"port": port}}} for port in ports]
    return assistant(content) | {"tool_calls": calls}


def tagged(port):
    return f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}"}}}}\n</tool_call>'


def result(content, **labels):
    return {"role": "tool", "content": content, **labels}


def text_of(row, template):
    return tokenizer_for(template).decode(load([row], template).examples[0].sequences[-1].input_ids)


def stock(messages, tools, template):
    return tokenizer_for(template).apply_chat_template(messages, tools=tools, tokenize=False)


def messages_of(*messages, tools=(TIDE,)):
    return RowParser("sft")({"messages": list(messages), "tools": list(tools)})[0].messages


def parameters_of(parameters):
    row = {"messages": [QUESTION, assistant("A")], "tools": [{"name": "f", "parameters": parameters}]}
    return RowParser("sft")(row)[0].tools[0]["function"]["parameters"]


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_hermes_tags_become_the_templates_own_calls_and_results(template):
    plain = [QUESTION, calling("Hull"), result('{"high": "14:05"}'), assistant("At 14:05.")]
    assert text_of(case("hermes_tool_response_twice"), template) == stock(plain, [TIDE], template)


@pytest.mark.parametrize("role", ["tool", "user"])
def test_several_calls_and_results_in_one_message(role):
    printed = "<tool_call>\\n{'arguments': {'port': 'Leith'}, 'name': 'tide'}\\n</tool_call>"
    thought = f"<think>\nPerhaps {tagged('York')}\n</think>"
    wrapped = '<tool_response>\n{"name": "tide", "content": {"m": 3}}\n</tool_response>\n'
    written = [
        assistant(f"{thought}\nLooking.\n{tagged('Hull')}\n{printed}\n"),
        {"role": role, "content": wrapped + "<tool_response>low</tool_response>"},
    ]
    real = [calling("Hull", "Leith", content=f"{thought}\nLooking."), result('{"m": 3}', name="tide"), result("low")]
    assert messages_of(QUESTION, *written, assistant("A")) == [QUESTION, *real, assistant("A")]


def test_a_written_call_keeps_its_mask_and_its_side_of_the_prompt():
    results = result("<tool_response>1</tool_response><tool_response>2</tool_response>")
    earlier = [QUESTION, assistant(tagged("Hull") + tagged("Leith")), results, assistant("A"), user("More?")]
    row = {"prompt": earlier, "completion": [assistant("B")], "tools": [TIDE]}
    assert spans(load([row], "qwen2_5").examples[0].sequences, "qwen2_5") == [("B<|im_end|>\n", 1)]
    masked = messages_of(QUESTION, assistant(tagged("Hull")) | {"weight": 0}, result("1"), assistant("A"))[1]
    assert masked == calling("Hull") | {"weight": 0}
    (prompt,) = PromptParser("prompt").parse({"prompt": earlier, "tools": [TIDE]}).answers
    assert prompt.messages[1:4] == [calling("Hull", "Leith"), result("1"), result("2")]


def test_a_call_that_is_both_written_and_parsed_counts_once():
    assert messages_of(QUESTION, calling("Hull", content=tagged("Hull")))[1] == calling("Hull")


@pytest.mark.parametrize(
    "answer",
    [f"Write `{tagged('Hull')}`.", "<tool_call>\n<function=tide>\n</function>\n</tool_call>", '{"name": "Ann"}', "[1]"],
)
def test_what_is_no_call_stays_text(answer):
    assert messages_of(QUESTION, assistant(answer))[1] == assistant(answer)


def test_a_row_that_explains_or_has_rendered_its_tags_itself_stays_as_it_is():
    assert messages_of(QUESTION, assistant(tagged("Hull")), tools=())[1] == assistant(tagged("Hull"))
    tokenizer = tokenizer_for("qwen2_5")
    prompt = tokenizer.apply_chat_template([QUESTION], tools=[TIDE], tokenize=False, add_generation_prompt=True)
    row = {"prompt": prompt, "completion": tagged("Hull"), "tools": [TIDE]}
    assert text_of(row, "qwen2_5").startswith(prompt + tagged("Hull"))


def test_a_broken_call_is_refused_only_where_it_would_be_learned():
    broken = '<tool_call>{"name": "tide", </tool_call>'
    with pytest.raises(DataError, match="message 2 has a <tool_call> that is not a JSON object"):
        load([{"messages": [QUESTION, assistant(broken)], "tools": [TIDE]}], "qwen3")
    pair = RowParser("dpo")({"prompt": [QUESTION], "chosen": tagged("Hull"), "rejected": broken, "tools": [TIDE]})
    assert [dialogue.messages[-1] for dialogue in pair] == [calling("Hull"), assistant(broken)]


def test_tools_that_the_system_prompt_lists_too_are_listed_once():
    system = (
        f"You know the coast. Functions stand within <tools> </tools> tags. Here they are:\n<tools>\n{[TIDE]}\n</tools>"
        "\nAnswer in <tool_call> </tool_call> tags, so:\n<tool_call>\n{'name': <name>}\n</tool_call>\nBe brief."
    )
    row = {"messages": [{"role": "system", "content": system}, QUESTION, assistant(tagged("Hull"))], "tools": [TIDE]}
    plain = [{"role": "system", "content": "You know the coast. Be brief."}, QUESTION, calling("Hull")]
    assert text_of(row, "qwen2_5") == stock(plain, [TIDE], "qwen2_5")


@pytest.mark.parametrize("is_text", [True, False])
def test_xlams_answers_are_calls(is_text):
    row = case("xlam_calls_as_text")
    row["answers"] = row["answers"] if is_text else json.loads(row["answers"])
    port = {"description": "The port.", "type": "string"}
    schema = {"type": "object", "properties": {"port": port}, "required": ["port"]}
    tool = {"type": "function", "function": TIDE["function"] | {"parameters": schema}}
    assert text_of(row, "qwen2_5") == stock([QUESTION, calling("Hull")], [tool], "qwen2_5")
    assert not warnings_of(load([row], "qwen2_5"))
    with pytest.raises(DataError, match="lists no call"):
        load([row | {"answers": "[]"}], "qwen2_5")


@pytest.mark.parametrize("query", ['What is "tide" at Hull?', "Gives the sea room?"])
def test_a_question_that_mentions_a_tool_is_no_rendered_prompt(query):
    row = case("xlam_calls_as_text") | {"query": query}
    row["tools"] = row["tools"].replace("Gives the tide.", "Gives")
    assert text_of(row, "qwen2_5").rpartition("assistant\n")[2].startswith("<tool_call>")


def test_xlams_types_become_json_schema():
    written = {
        "type": {"type": "List[Union[int, float]]"},
        "points": {"type": "List[Tuple[float, float]]"},
        "unit": {"type": "str, optional"},
        "size": {"type": "int, optional, default=5"},
        "curve": {"type": "Callable[[float], float]", "default": "id"},
    }
    properties = {
        "type": {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"type": "number"}]}},
        "points": {"type": "array", "items": {"type": "array", "items": {"type": "number"}}},
        "unit": {"type": "string"},
        "size": {"type": "integer", "default": 5},
        "curve": written["curve"],
    }
    assert parameters_of(written) == {"type": "object", "properties": properties, "required": ["type", "points"]}


def test_geminis_types_are_lowered_and_its_data_is_not():
    text = text_of(case("gemini_capital_types"), "gptoss")
    assert 'size: "small" | "large"' in text
    assert "count?: number" in text

    def schema(spell):
        inner = {"type": spell("string"), "enum": ["STRING"], "default": {"type": "OBJECT"}}
        return {"type": spell("object"), "properties": {"type": {"type": spell("array"), "items": {"anyOf": [inner]}}}}

    assert json.dumps(parameters_of(schema(str.upper))) == json.dumps(schema(str))
    assert parameters_of({"properties": PORT["properties"]}) == {"properties": PORT["properties"]}


def test_geminis_message_without_a_role_is_the_users():
    row = case("gemini_result_without_role")
    assert RowParser("sft")(row)[0].messages[2] == result('{"metres": 3}', name="tide")
    named = row | {"contents": [{"role": "user"} | message for message in row["contents"]]}
    del row["contents"][0]["role"]
    assert tokens(load([row], "qwen3")) == tokens(load([named], "qwen3"))


@pytest.mark.parametrize("kind", ["dpo", "kto"])
@pytest.mark.parametrize("name", ["gemini_completions", "bedrock_candidates"])
def test_the_label_and_not_the_order_says_which_answer_is_preferred(name, kind):
    plain = {"system": "Answer briefly.", "prompt": "How do I store basil?"}
    expected = tokens(load([plain | {"chosen": "In a glass of water.", "rejected": "In the oven."}], kind=kind))
    row = case(name)
    assert tokens(load([row], kind=kind)) == expected
    answers = row.get("completions") or row["messages"][-1]["candidates"]
    answers.reverse()
    assert tokens(load([row], kind=kind)) == expected
    with pytest.raises(DataError, match=r"preference row\. Use dpo-trainer"):
        load([row])
    answers[0] = answers[1]
    with pytest.raises(DataError, match=r"should hold .*two"):
        load([row], kind=kind)


def test_two_texts_are_split_as_in_trl_and_take_no_template():
    row = case("implicit_prompt_text")
    split = extract_prompt(row)
    tokenizer = tokenizer_for("qwen3")
    for (sequence,), side in zip(load([row], "qwen3", "dpo").examples[0].answers, row, strict=True):
        assert tokenizer.decode(sequence.input_ids[~sequence.trained]) == split["prompt"]
        assert tokenizer.decode(sequence.input_ids[sequence.trained]) == split[side] + tokenizer.eos_token
    with pytest.raises(DataError, match="'prompt' is missing"):
        load([{"chosen": "Left to dry.", "rejected": "Licked."}], kind="dpo")


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("It is left.", "It is lost.", "It is"),
        ("Say:\nyes", "Say:\nno", "Say:\n"),
        ("It is dry", "It is dry now", "It is"),
        ("我爱吃苹果", "我爱吃香蕉", "我爱吃"),
    ],
)
def test_the_prompt_of_two_texts_ends_between_words(chosen, rejected, prompt):
    for dialogue, text in zip(
        RowParser("dpo")({"chosen": chosen, "rejected": rejected}), (chosen, rejected), strict=True
    ):
        assert [message["content"] for message in dialogue.messages] == [prompt, text[len(prompt) :]]


@pytest.mark.parametrize("rules", [1, 3])
def test_earlier_rules_keep_their_rows(rules):
    def read(name):
        return RowParser("sft").under(rules > 1, (), rules)(case(name))[0]

    written = [message["value"] for message in case("hermes_tool_response_twice")["conversations"]]
    assert [message["content"] for message in read("hermes_tool_response_twice").messages] == written
    assert read("xlam_calls_as_text").messages[-1] == assistant(case("xlam_calls_as_text")["answers"])
    assert read("gemini_capital_types").tools[0]["function"]["parameters"]["type"] == "OBJECT"
    refused = ["gemini_completions", "bedrock_candidates", "implicit_prompt_text"]
    assert not load(list(map(case, refused)), kind="dpo", rules=rules, on_bad_row="skip").examples
    assert not load([case("gemini_result_without_role")], "qwen3", rules=rules, on_bad_row="skip").examples
