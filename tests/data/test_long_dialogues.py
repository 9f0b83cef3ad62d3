"""The work on a dialogue grows with its length alone, or the dialogue is refused at once."""

import pytest

from framework.core import DataError
from framework.data import Encoder
from framework.data.tokens.template import Template
from tests.support import tiny
from tests.support.rows import example_of, load, tokenizer_for, tokens
from tests.support.runs import assistant, user

CALL = {"id": "call00001", "function": {"name": "find", "arguments": {}}}


def chat(count, **keys):
    turns = ([user(f"Q{n}"), assistant(f"A{n}") | {"weight": [1, 2, 0, 1][n % 4], **keys}] for n in range(count))
    return {"messages": [{"role": "system", "content": "S"}, *(message for turn in turns for message in turn)]}


def agent(count):
    step = [assistant("") | {"tool_calls": [CALL], "reasoning": "Hm"}, {"role": "tool", "content": "Found"}]
    return {"messages": [user("Q"), *step * count, assistant("A")]}


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each pass through the template."""
    sizes = []
    apply = Template._apply

    def counting(self, messages, *arguments, **options):
        sizes.append(len(messages))
        return apply(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "_apply", counting)
    return sizes


@pytest.mark.parametrize(
    ("row", "template"),
    [(chat(24), "gemma3"), (chat(23), "llama3_1"), (chat(24), "qwen3"), (chat(24), "gptoss"), (agent(17), "qwen3")],
)
def test_windows_give_the_tokens_of_turn_after_turn(row, template, monkeypatch):
    in_windows = load([row], template)
    monkeypatch.setattr("framework.data.tokens.encoder.MIN_TURNS", 10**6)
    one_by_one = load([row], template)
    assert tokens(in_windows) == tokens(one_by_one)
    assert in_windows.fingerprint() == one_by_one.fingerprint()


def test_windows_stop_at_the_length_limit_and_truncate_alike(monkeypatch):
    settings = {"max_length": 300, "overflow": "truncate"}
    in_windows = tokens(load([chat(60)], **settings))
    monkeypatch.setattr("framework.data.tokens.encoder.MIN_TURNS", 10**6)
    assert in_windows == tokens(load([chat(60)], **settings))


def test_a_template_that_numbers_its_turns_gets_no_windows():
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", "{{ loop.index }}:{{ m.content }}"))
    row = chat(24)
    (sequence,) = example_of(row, Encoder(tokenizer)).sequences
    assert sequence.input_ids.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize(("build", "template"), [(chat, None), (agent, "qwen3")])
def test_ten_times_the_turns_take_ten_times_the_work(build, template, rendered):
    work = []
    for count in (40, 400):
        rendered.clear()
        example_of(build(count), Encoder(tokenizer_for(template)))
        work.append(sum(rendered))
    assert work[1] < 12 * work[0]


@pytest.mark.parametrize(("keys", "template"), [({"reasoning": "Hm"}, "qwen3"), ({}, "qwen3"), ({}, "gptoss")])
def test_too_many_turns_that_the_template_rewrites_are_refused_at_once(keys, template, rendered):
    row = chat(400, **keys)
    with pytest.raises(DataError, match=r"300 turns to train, more than preprocessor.max_turns \(256\)"):
        load([row], template)
    assert sum(rendered) < 5 * len(row["messages"])
    assert len(load([row], template, train_turns="last").examples) == 1
