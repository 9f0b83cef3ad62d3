"""`transformers serve` reads the calls of an export whose chat template was replaced."""

import json

import pytest
from transformers import AutoConfig, AutoTokenizer
from transformers.cli.serving.utils import parse_assistant_message

from tests.support.runs import assistant, chats, user

FUNCTION = {"name": "weather", "arguments": {"city": "Oslo"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]


@pytest.mark.slow
def test_calls_and_plain_answers_are_parsed(make, espalier):
    make("sft", chats(2), {"preprocessor.chat_template": "chatml"}, work_dir="run").train()
    assert espalier("export", "run", "again")[0] == 0
    call = {"type": "function", "function": FUNCTION}
    for folder in ("run/output", "again"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template([user("Go")], TOOLS, add_generation_prompt=True, tokenize=False)
        for content, count in (("", 1), ("Wait.", 2), ("It rains.", 0)):
            reply = assistant(content) | {"tool_calls": [call] * count}
            text = tokenizer.apply_chat_template([user("Go"), reply], TOOLS, tokenize=False)[len(prompt) :].rstrip()
            ids = [tokenizer.encode(part, add_special_tokens=False) for part in (text, prompt)]
            found, _, calls = parse_assistant_message(tokenizer, AutoConfig.from_pretrained(folder), *ids, tools=TOOLS)
            assert found == content
            assert [{"name": one.name, "arguments": json.loads(one.arguments)} for one in calls or ()] == [
                FUNCTION
            ] * count
