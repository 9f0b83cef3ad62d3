"""Every stock chat template that TRL installs, with plain turns, reasoning and tool calls."""

import re

import pytest

from framework.data import Encoder, RowError, RowParser
from tests.support.rows import TEMPLATE_NAMES, example_of, lenient_encoder, tokenizer_for
from tests.support.runs import assistant, user

BLOCKS = [("<think>", "</think>"), ("<|channel>", "<channel|>"), ("[THINK]", "[/THINK]")]
WEATHER = {"name": "weather", "description": "Tells it.", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
ROWS = {
    "plain": {"messages": [user("Q1"), assistant("Answer1"), user("Q2"), assistant("Answer2")]},
    "reasoning": {
        "messages": [
            user("Q1"),
            assistant("Answer1") | {"reasoning_content": "Reason1"},
            user("Q2"),
            assistant("Answer2") | {"reasoning_content": "Reason2"},
        ]
    },
    "tools": {
        "messages": [
            user("Q1"),
            assistant("") | {"tool_calls": [CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Sunny"},
            assistant("Answer2"),
        ],
        "tools": [WEATHER],
    },
}

# Every refusal: the kind of row, the reason that the error gives, and the templates. All others must take the row.
REFUSALS = [
    (
        "reasoning",
        "the chat template's generation prompt turns reasoning off",
        "gemma4_v10 laguna laguna_v2 qwen3_5_nothink",
    ),
    # The call's turn has no text.
    ("tools", "the chat template refuses the row (Assistant message content must be non-empty.)", "mistral_v2"),
    # These join a call's arguments to a string, so they fail on a mapping.
    (
        "tools",
        'the chat template refuses the row (can only concatenate str (not "dict") to str)',
        "deepseekv3 deepseekv3_v2 deepseekv3_v4 deepseekv3_v5 deepseekv3_v6",
    ),
    (
        "tools",
        "the row has tool calls, which the chat template does not render",
        "cohere cohere2 deepseek_r1_distill deepseek_r1_distill_v2 deepseekv3_v3 gemma gemma3 idefics2 idefics3 lfm2 "
        "lfm2_v3 llama3 llama3_1_v2 llava_next mistral mistral_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 "
        "phi3_5 phi4 phi4_mini phi4_mini_reasoning qwen2 qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2",
    ),
]
REFUSED = {(name, kind): reason for kind, reason, names in REFUSALS for name in names.split()}


def trained_turns(name, row, **options):
    """Return the tokenizer, the dialogue, and for each span of trained tokens the text before it and its own."""
    tokenizer = tokenizer_for(name)
    encoder, (dialogue,) = lenient_encoder(tokenizer, options), RowParser("sft")(row)
    turns = []
    for sequence in example_of(row, encoder).sequences:
        edges = (sequence.trained[1:] != sequence.trained[:-1]).nonzero()[0] + 1
        for start, end in zip(edges[::2], [*edges[1::2], len(sequence)], strict=False):
            assert set(encoder.stop_tokens) & set(sequence.input_ids[start:end].tolist())
            turns.append(
                (tokenizer.decode(sequence.input_ids[:start]), tokenizer.decode(sequence.input_ids[start:end]))
            )
    return tokenizer, dialogue, turns


def test_all_are_here():
    assert len(TEMPLATE_NAMES) == 108
    assert {name for name, _ in REFUSED} <= set(TEMPLATE_NAMES)


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_each_turn_follows_its_inference_prompt_is_well_formed_and_stops(name):
    for kind, row in ROWS.items():
        if (name, kind) in REFUSED:
            with pytest.raises(RowError, match=re.escape(REFUSED[name, kind])):
                trained_turns(name, row)
            continue
        tokenizer, dialogue, turns = trained_turns(name, row)
        assert len(turns) == 2
        for (prompt, answer), index in zip(turns, (1, 3), strict=True):
            assert prompt in inference_prompts(tokenizer, dialogue, index)
            assert answer.count(dialogue.messages[index]["content"] or "Oslo") == 1
            assert not re.search("Q[12]|Sunny", answer)
            last_turn = prompt[max(prompt.rfind(word) for word in ("Q1", "Q2", "Sunny")) :]
            for opener, closer in BLOCKS:
                if last_turn.rfind(opener) > last_turn.rfind(closer):  # The prompt has left the block open.
                    assert opener not in answer
                    assert answer.count(closer) == 1
                    assert kind != "reasoning" or answer.index("Reason") < answer.index(closer) < answer.index("Answer")
                else:
                    assert answer.count(opener) == answer.count(closer)


def inference_prompts(tokenizer, dialogue, index):
    plain = dialogue.messages[:index]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in plain]
    for messages in (plain, parts):
        try:
            yield tokenizer.apply_chat_template(
                messages, tools=dialogue.tools, add_generation_prompt=True, tokenize=False
            )
        except Exception:
            continue


@pytest.mark.parametrize(
    ("name", "kind", "options", "answer"),
    [
        ("deepseek_r1_distill", "reasoning", {}, "Reason2\n</think>\n\nAnswer2<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("glm5", "plain", {}, "</think>Answer2</s>"),
        ("nemotron_3_nano", "plain", {}, "</think>Answer2<|im_end|>\n"),
        ("gemma4_v9", "plain", {}, "Answer2<turn|>\n"),
        ("llama3_1_v2", "plain", {}, "Answer2<|eot_id|>"),
        ("qwen3_5_nothink", "reasoning", {"enable_thinking": True}, "Reason2\n</think>\n\nAnswer2<|im_end|>\n"),
    ],
)
def test_what_is_trained(name, kind, options, answer):
    assert trained_turns(name, ROWS[kind], **options)[2][-1][1] == answer


def test_the_token_that_ends_a_tool_call_stops_generation_too():
    tokenizer = tokenizer_for("gptoss")
    assert tokenizer.convert_ids_to_tokens(Encoder(tokenizer).stop_tokens) == ["<|return|>", "<|call|>", "</s>"]


def test_the_token_that_also_ends_reasoning_does_not_stop_generation():
    tokenizer = tokenizer_for("inkling")
    assert tokenizer.decode(Encoder(tokenizer).template.stop_tokens) == "<|content_model_end_sampling|>"
