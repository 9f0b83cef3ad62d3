"""Which tokens a row becomes, and which of them are trained."""

import itertools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from framework.data import Encoder, RowError
from tests.support import tiny
from tests.support.rows import example_of
from tests.support.runs import assistant, user

PAIR = {"prompt": "Q", "completion": "A"}
ASK, REPLY = "<|im_start|>user\nQ<|im_end|>\n", "<|im_start|>assistant\n"
# Like Qwen3's, it keeps the reasoning of the last turn only.
FORGETFUL = tiny.CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def marked(row, **settings):
    """Each sequence as text, with its trained tokens in brackets."""
    tokenizer = tiny.tokenizer(**settings)
    texts = []
    for sequence in example_of(row, Encoder(tokenizer)).sequences:
        runs = itertools.groupby(zip(sequence.trained, sequence.input_ids, strict=True), lambda pair: pair[0])
        pieces = [(trained, tokenizer.decode([token for _, token in run])) for trained, run in runs]
        texts.append("".join(f"[{text}]" if trained else text for trained, text in pieces))
    return texts


def test_every_assistant_turn_is_trained_with_its_end_marker_and_newline():
    row = {"messages": [user("Q"), assistant("A"), user("Q"), assistant("B"), user("unanswered")]}
    assert marked(row) == [f"{ASK}{REPLY}[A<|im_end|>\n]{ASK}{REPLY}[B<|im_end|>\n]"]


def test_the_end_token_is_trained_when_it_is_also_the_pad_token():
    assert marked(PAIR, pad="<|im_end|>") == [f"{ASK}{REPLY}[A<|im_end|>\n]"]
    assert marked(PAIR, template=None, eos="</s>", pad="</s>") == ["Q[A</s>]"]


@pytest.mark.parametrize(
    ("row", "template", "adds_bos", "beginning"),
    [
        (PAIR, "{{ bos_token }}" + tiny.CHATML, True, "<s><|im_start|>"),
        (PAIR, tiny.CHATML, True, "<|im_start|>"),  # As `apply_chat_template` tokenizes it for inference.
        (PAIR, tiny.CHATML, False, "<|im_start|>"),
        (PAIR, None, True, "<s>Q"),
        (PAIR | {"prompt": "<s>Q"}, None, True, "<s>Q"),
        (PAIR, None, False, "Q"),
        ({"text": "<s>QA"}, tiny.CHATML, True, "<s>[QA"),
        ({"text": "QA"}, tiny.CHATML, False, "Q[A"),
    ],
)
def test_bos_comes_once_or_not_at_all(row, template, adds_bos, beginning):
    (text,) = marked(row, template=template, adds_bos=adds_bos)
    assert text.startswith(beginning)


@pytest.mark.parametrize(
    ("row", "template", "prompt", "answer"),
    [
        (PAIR | {"completion": "\nA"}, tiny.CHATML, ASK + REPLY, "\nA<|im_end|>\n"),
        ({"prompt": "Q t", "completion": "he end"}, None, "Q t", "he end<|im_end|>"),
    ],
)
def test_no_token_spans_prompt_and_answer(row, template, prompt, answer):
    tokenizer = tiny.tokenizer(template)
    prompt_ids = tokenizer.encode(prompt)
    assert tokenizer.encode(prompt + answer)[: len(prompt_ids)] != prompt_ids
    (sequence,) = example_of(row, Encoder(tokenizer)).sequences
    assert sequence.input_ids[~sequence.trained].tolist() == prompt_ids
    assert tokenizer.decode(sequence.input_ids[sequence.trained]) == answer


def test_a_sentencepiece_style_tokenizer_puts_no_space_into_the_answer():
    tokens = ["</s>", "▁", "\n", "0", ".", "a", "b", "c", "ab"]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    (sequence,) = example_of({"prompt": "ca", "completion": "bc"}, Encoder(tokenizer)).sequences
    assert tokenizer.convert_ids_to_tokens(sequence.input_ids) == ["▁", "c", "a", "b", "c", "</s>"]
    assert sequence.trained.tolist() == [False] * 3 + [True] * 3


def test_each_turn_follows_the_prompt_that_inference_would_give_it():
    turns = [user("Q"), assistant("<think>x</think>A"), user("Q"), assistant("<think>y</think>B")]
    assert marked({"messages": turns}, template=FORGETFUL) == [
        f"{ASK}{REPLY}[<think>x</think>A<|im_end|>\n]",
        f"{ASK}{REPLY}A<|im_end|>\n{ASK}{REPLY}[<think>y</think>B<|im_end|>\n]",
    ]


@pytest.mark.parametrize("answer", ["A", "A<|im_end|>"])
def test_text_that_holds_the_templates_markers_is_not_wrapped_again(answer):
    assert marked({"prompt": ASK + REPLY, "completion": answer}) == [f"{ASK}{REPLY}[A<|im_end|>]"]


def test_a_template_that_ends_a_turn_with_no_marker_still_teaches_stopping():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    assert marked(PAIR, template=template, eos="</s>") == ["user:Q assistant:[A </s>]"]


CALL = assistant("") | {"tool_calls": [{"function": {"name": "lookup", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": [user("Q"), assistant("A")]}, None, "the model has no chat template"),
        ({"messages": [user("Q"), CALL]}, tiny.CHATML, "tool calls, which the chat template does not render"),
        (PAIR | {"tools": [{"name": "lookup"}]}, tiny.CHATML, "tools, which the chat template does not render"),
        (PAIR, tiny.CHATML.replace("assistant\n", "assistant\nSure,"), "as a continuation of its generation prompt"),
        (PAIR | {"completion": "\ud83d"}, tiny.CHATML, "half of a surrogate pair"),
        (PAIR, "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_what_cannot_be_trained_as_written_is_refused(row, template, message):
    with pytest.raises(RowError, match=message):
        marked(row, template=template)
