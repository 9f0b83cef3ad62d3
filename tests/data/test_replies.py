"""Replies are rendered by the stock chat templates, or written as their models write them, and are read back."""

import functools
import re
import time

import pytest

from framework.data import Dialogue, Encoder, RowError
from framework.data.tokens.replies import ReplyParser, answer_of, text_with_reasoning
from framework.data.tokens.template import read_template
from tests.data.test_templates import REFUSED
from tests.support import tiny
from tests.support.rows import TEMPLATE_NAMES, TEMPLATES, tokenizer_for
from tests.support.runs import assistant, user

TYPES = {"city": "string", "zip": "string", "days": "integer", "hot": "boolean", "range": "array", "more": "object"}
PROPERTIES = {key: {"type": kind, "description": "It."} for key, kind in TYPES.items()}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Tells.", "parameters": {"type": "object", "properties": properties}},
    }
    for name, properties in [("get_weather", PROPERTIES), ("now", {})]
]
ARGUMENTS = {"city": "Å, b:{c} (d)", "zip": "75001", "days": -2, "hot": False, "range": [1, 2.5], "more": {"k": "v"}}
WEATHER = {"name": "get_weather", "arguments": ARGUMENTS}
NOW = {"name": "now", "arguments": {}}
THOUGHT = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Maybe 41.\nNo.")
ANSWER = '{"name": "Bob", "age": 42}'
HERMES = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# The forms of models whose templates TRL does not install. Each gives the text around a turn's reasoning and its calls.
OTHERS = {
    "seed": (
        "<seed:think>{{ m.reasoning }}</seed:think>",
        "{% for c in calls %}<seed:tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}"
        "<parameter={{ k }}>{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}</function>\n"
        "</seed:tool_call>{% endfor %}",
    ),
    "command": (
        "<|START_THINKING|>{{ m.reasoning }}<|END_THINKING|>",
        '<|START_ACTION|>[\n{% for c in calls %}    {"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ c.name }}", '
        '"parameters": {{ c.arguments | tojson }}}{{ "," if not loop.last }}\n{% endfor %}]<|END_ACTION|>',
    ),
    "deepseek": (
        "<think>{{ m.reasoning }}</think>",
        "<|calls_begin|>{% for c in calls %}<|call_begin|>function<|sep|>{{ c.name }}\n```json\n"
        "{{ c.arguments | tojson }}\n```<|call_end|>{% endfor %}<|calls_end|>",
    ),
    "kimi": (
        "◁think▷{{ m.reasoning }}◁/think▷",
        "<|section_begin|>{% for c in calls %}<|call_begin|>functions.{{ c.name }}:{{ loop.index0 }}<|arguments|>"
        "{{ c.arguments | tojson }}<|call_end|>{% endfor %}<|section_end|>",
    ),
    "mistral_2024": ("<ponder>{{ m.reasoning }}</ponder>", "[TOOL_CALLS] {{ calls | tojson }}"),
}


def other_template(reasoning, calls):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}" + calls + "{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@functools.cache
def parser_for(name, thinks=True, plain=False):
    """With `plain`, the tokenizer has no token for any of the template's tags but those of ChatML."""
    if name in OTHERS or name == "chatml":
        text = other_template(*OTHERS[name]) if name in OTHERS else read_template(name)
        tokenizer = tiny.tokenizer(text)
        tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|\[[A-Z_]+\]", text))), special_tokens=True)
    else:
        tokenizer = tiny.tokenizer((TEMPLATES / f"{name}.jinja").read_text("utf-8")) if plain else tokenizer_for(name)
    encoder = Encoder(tokenizer, {"enable_thinking": thinks, "thinking": thinks})
    return encoder, ReplyParser(encoder)


def read(name, text, tools=None, **options):
    encoder, parser = parser_for(name, **options)
    return parser(encoder.prompt(Dialogue([user("Why <think>?")], tools=tools)), encoder.vocabulary.ids(text), tools)


def written(name, message, tools=None):
    """The prompt's ids, and those that the template has the model write for `message`, up to its last stop token."""
    encoder, _ = parser_for(name)
    turn = encoder.template.turn(Dialogue([user("Q"), message], tools=tools), 1)
    ids = encoder.vocabulary.ids(turn.answer)
    ends = [index + 1 for index, token in enumerate(ids) if token in encoder.stop_tokens]
    return encoder.vocabulary.ids(turn.prompt), ids[: ends[-1 if name == "inkling" else 0] if ends else None]


def calling(*functions):
    return {
        "tool_calls": [{"id": f"call0000{n}", "type": "function", "function": one} for n, one in enumerate(functions)]
    }


def functions_of(reply):
    return [call["function"] for call in reply.message.get("tool_calls", ())]


@pytest.mark.slow_except("qwen3_5_think", "gptoss", "gemma4_v5", "chatml", "command")
@pytest.mark.parametrize("name", [*TEMPLATE_NAMES, *OTHERS, "chatml"])
def test_what_a_template_writes_is_read_back_whole_or_cut_off(name):
    encoder, parser = parser_for(name)
    prompt, ids = written(name, assistant(ANSWER) | THOUGHT)
    text = encoder.tokenizer.decode(ids)
    for tools in (None, TOOLS):
        reply = parser(prompt, ids, tools)
        assert reply.message["content"].strip() == answer_of(reply.text) == answer_of([reply.scored]) == ANSWER
        assert reply.message.get("reasoning") == (THOUGHT["reasoning"] if "Maybe" in text else None)
        assert ("<think>" in reply.text) == ("Maybe" in text)
    if "Maybe" in text:
        cut = parser(prompt, encoder.vocabulary.ids(text.partition("\nNo.")[0]), None)
        assert (cut.message["content"], cut.message["reasoning"]) == ("", "Maybe 41.")
        assert answer_of(cut.text) == answer_of([cut.scored]) == ""
        assert "</think>" not in cut.text + text_with_reasoning([cut.scored])

    assert parser.reads_calls == ((name, "tools") not in REFUSED)
    if not parser.reads_calls:
        return
    for message in (
        assistant("") | THOUGHT | calling(WEATHER),
        assistant("") | calling(NOW),
        assistant("I will look.") | calling(WEATHER, NOW),
    ):
        try:
            prompt, ids = written(name, message, TOOLS)
        except RowError:
            assert (name[:6], len(message["tool_calls"])) == ("llama3", 2)  # These take one call at a time.
            continue
        text = encoder.tokenizer.decode(ids)
        reply = parser(prompt, ids, TOOLS)
        assert functions_of(reply) == [
            one["function"] for one in message["tool_calls"] if one["function"]["name"] in text
        ]
        beside = reply.message["reasoning" if name == "gptoss" and message["content"] else "content"]
        assert beside == ("I will look." if "I will look." in text else "")
        if "75001" in text:
            cut = parser(prompt, encoder.vocabulary.ids(text[: text.index("75001") + 5]), TOOLS)
            assert cut.call_error
            assert not functions_of(cut)
            assert answer_of([cut.message]) == cut.scored["content"] == ""
    # The model must see its mistake and the error, and then be asked to go on.
    broken = parser(prompt, encoder.vocabulary.ids(text.replace("now", "")), TOOLS)
    if broken.call_error:
        dialogue = Dialogue([user("Q"), broken.message, parser.error_message(broken)], tools=TOOLS)
        assert "the tool call cannot be read" in encoder.tokenizer.decode(encoder.prompt(dialogue))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "answer", "shown"),
    [
        ("qwen3_5_think", "Six.\n</think>\n\n42<|im_end|>", "42", "<think>\nSix.\n</think>\n\n42"),
        ("qwen3_5_think", "It may be 42<|im_end|>", "", "<think>\nIt may be 42"),
        ("qwen3_5_think", "", "", "<think>\n"),
        ("qwen3_5_think", "Six.</think>End with\n</think>", "End with\n</think>", None),
        ("deepseek_r1_distill", "Six.\n</think>42", "42", "<think>\nSix.\n</think>42"),
        ("qwen2_5", " <think> Six. </think> 42", "42", " <think> Six. </think> 42"),
        ("qwen2_5", "I will go through it.\n<think>Six.</think> 19", "19", None),
        ("qwen2_5", "Six.\n</think>\n42", "42", "Six.\n</think>\n42"),
        ("qwen3", "<think>41</think>42\n<think>Or 43", "42", None),
        (
            "gemma4",
            "<|channel>thought\nPerhaps 42. No.\n<channel|>41",
            "41",
            "<think>\nPerhaps 42. No.\n</think>41",
        ),
        ("gemma4", "<|channel>thought\nHm.\n</think>42", "", None),
        ("gptoss", HARMONY + "<|channel|>final<|message|>42", "42", "<think>Hm.</think>42"),
        ("gptoss", HARMONY + "<|channel|>commentary<|message|>42", "", None),
        ("gptoss", HARMONY + "<|channel|>fin", "", None),
        ("gptoss", "<|channel|>analy", "", ""),
        ("gptoss", "42", "42", "42"),
        ("mistral_medium_3_5", "[THINK]Perhaps 42", "", "<think>Perhaps 42"),
    ],
)
def test_reasoning_is_no_answer(name, text, answer, shown, plain):
    reply = read(name, text, plain=plain)
    assert reply.message["content"] == answer_of(reply.text) == answer_of([reply.scored]) == answer
    assert shown in (None, reply.text)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3_1"])
@pytest.mark.parametrize(
    "text",
    [
        "The tag </think> ends what <think> begins.",
        "Write `</think>` or `<tool_call>`.",
        '{"tag": "a</think>b", "name": "now"}',
        "So:\n```\n<think>\nHm.\n</think>\n```",
        "请用</think>结束",
    ],
)
def test_an_answer_may_mention_tags(name, text):
    for tools in (None, TOOLS):
        reply = read(name, text, tools, thinks=False)
        assert reply.message == assistant(text)
        assert answer_of([reply.scored]) == text


def test_a_reward_gets_think_tags_in_the_content_only_without_tools():
    from trl.rewards import think_format_reward

    replies = [read("qwen3_5_think", text) for text in ("Six.\n</think>\n\n42", "42")]
    assert think_format_reward([[reply.scored] for reply in replies]) == [1, 0]
    for reply in (
        read("qwen3_5_think", "Six.</think>42", TOOLS),
        read("gemma4", "<|channel>thought\nSix.<channel|>42"),
    ):
        assert (reply.scored["content"], reply.scored["reasoning_content"]) == ("42", "Six.")
        assert text_with_reasoning([reply.scored, {"role": "tool", "content": "7"}]) == "<think>\nSix.\n</think>\n\n42"


def test_reasoning_that_the_prompt_has_begun_goes_on():
    encoder, parser = parser_for("qwen3")
    ids = encoder.vocabulary.ids
    prompt = encoder.prompt(Dialogue([user("Q")])) + ids("<think>\n" + "Let me see. " * 20)
    assert parser(prompt, ids("It is 42"), None).message["content"] == ""
    assert parser(prompt + ids("</think>"), ids("It is 42"), None).message["content"] == "It is 42"


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("qwen3", '<tool_call>\n{"name": "now", "arguments": {"a": 42}\n</tool_call>', "not valid JSON"),
        ("qwen3", HERMES + '\n<tool_call>\n{"name": "now", "argu', "not valid JSON"),
        ("qwen3", HERMES.removesuffix("</tool_call>"), "expected the end of the call"),
        ("qwen3", HERMES.removeprefix("<tool_call>"), "</tool_call> stands outside a call"),
        ("qwen3", "<tool_call>[42]</tool_call>", "should be an object"),
        ("qwen3", '<tool_call>{"name": 42, "arguments": {}}</tool_call>', "does not name a tool"),
        ("qwen3", '<tool_call>{"name": "now", "a": 42}</tool_call>', "should be in 'arguments'"),
        ("qwen3", HERMES.replace("{}", "[42]"), "arguments should be an object"),
        ("qwen3", HERMES.replace("{}", '{"a": NaN}'), "not finite"),
        ("qwen3", HERMES.replace("{}", '{"a": "\\ud800"}'), "surrogate"),
        ("qwen3", "<tool_call>" + "[" * 5000, "nested too deeply|not valid JSON"),
        ("qwen3_coder", "<tool_call>\n<function=now>\n<parameter=a>\n42\n</function>\n</tool_call>", "</parameter> is"),
        ("qwen3_coder", "<tool_call>\n<function=now>\na=42\n</function>\n</tool_call>", "expected the end of the call"),
        ("qwen3_coder", HERMES, "expected the start of a call"),
        ("llama3_1", '{"name": "now", "parameters": {"a": 42', "not valid JSON"),
        ("llama3_1", '{"name": "now", "a": 42}', "does not have the form"),
        ("qwen2_5", '```json\n{"name": "now", "arguments": {"a": 42}}\n```', "does not have the form"),
        ("lfm2_2_5", "<|tool_call_start|>[now(a=print(42))]<|tool_call_end|>", "expected a value"),
        ("gptoss", HARMONY + "<|channel|>commentary to=functions.no", "expected the start of a call"),
        ("gptoss", HARMONY + "<|channel|>analysis to=python<|message|>42", "expected the start of a call"),
    ],
    ids=lambda value: value[:40],
)
def test_a_call_that_cannot_be_read_is_an_error_and_no_answer(name, text, problem):
    reply = read(name, text, TOOLS)
    assert re.search(problem, reply.call_error)
    assert "tool_calls" not in reply.message
    assert reply.message["content"]
    assert answer_of([reply.message]) == answer_of([reply.scored]) == ""


@pytest.mark.parametrize(
    ("name", "text", "beside", "arguments"),
    [
        ("qwen3", f"One.\n{HERMES}\nTwo.", "One.\nTwo.", {}),
        ("qwen3", f'He said "go."{HERMES}', 'He said "go."', {}),
        ("qwen3", f"<think>{HERMES.replace('now', 'not')}</think>{HERMES}", "", {}),
        ("qwen3", HERMES.replace("{}", '"{\\"a\\": 1}"'), "", {"a": 1}),
        ("qwen3", HERMES.replace("{}", '{"a": "</tool_call>"}'), "", {"a": "</tool_call>"}),
        (
            "qwen3_coder",
            "<tool_call>\n<function=now>\n<parameter=a>\n  x\n<think>\n\n</parameter>\n</function>\n</tool_call>",
            "",
            {"a": "  x\n<think>\n"},
        ),
        ("llama3_1", '{"type": "function", "name": "now", "parameters": {}}', "", {}),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[now(a='it\\'s\\n', b=None)]<|tool_call_end|>",
            "",
            {"a": "it's\n", "b": None},
        ),
        ("gptoss", HARMONY + "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}", "", {}),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.now"
            "<|message|>{}<|call|>",
            "Wait.",
            {},
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_calls_are_read_as_models_write_them(name, text, beside, arguments):
    reply = read(name, text, TOOLS)
    assert (reply.message["content"], functions_of(reply)) == (beside, [{"name": "now", "arguments": arguments}])


def test_an_argument_gets_the_type_that_its_tool_declares():
    text = '<tool_call>{"name": "get_weather", "arguments": {"days": "3.0", "zip": "7", "hot": "yes"}}</tool_call>'
    (function,) = functions_of(read("qwen3", text, TOOLS))
    assert repr(function["arguments"]) == repr({"days": 3, "zip": "7", "hot": "yes"})


def test_without_tools_a_call_is_text():
    assert read("qwen3", HERMES).message == assistant(HERMES)


def test_a_tokenizers_response_template_reads_a_form_that_cannot_be_derived():
    calls = (
        "{% for c in calls %}DO {{ c.name }}\n{% for k, v in c.arguments.items() %}{{ k }}: {{ v }}\n{% endfor %}DONE"
    )
    tokenizer = tiny.tokenizer(other_template("", calls + "{% endfor %}"))
    assert not ReplyParser(Encoder(tokenizer)).reads_calls
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"DO (?P<name>\w+)", "close": "DONE", "content": "kv-lines", "repeats": True}
    fields = {"content": {"close": "<|im_end|>"}, "tool_calls": field | {"transform": transform}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "assistant\n", "fields": fields}
    ids = tokenizer.encode("<think>Hm.</think>So. DO get_weather\ndays: 2\nDONE<|im_end|>")
    reply = ReplyParser(Encoder(tokenizer))(tokenizer.encode("Q"), ids, TOOLS)
    assert (reply.message["reasoning"], reply.message["content"]) == ("Hm.", "So.")
    assert functions_of(reply) == [{"name": "get_weather", "arguments": {"days": 2}}]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "inkling"])
def test_the_time_is_linear_in_the_reply_and_does_not_depend_on_the_prompt(name, monkeypatch):
    encoder, parser = parser_for(name)
    prompt = encoder.prompt(Dialogue([user("Q")]))
    units = [" ", "a", '\\"', "`", " </think>", "<think></think>", "<think>", '{"name": "', "<|end|>", HERMES]
    for unit in units:
        ids = encoder.vocabulary.ids(unit)
        start = time.process_time()
        parser(prompt, ids * (50_000 // len(ids)), TOOLS)
        assert time.process_time() - start < 1, unit  # Quadratic work would take many seconds.
    decode, lengths = encoder.tokenizer.decode, []
    monkeypatch.setattr(encoder.tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    parser(prompt * 10_000, ids, TOOLS)
    assert sum(lengths) < 200
