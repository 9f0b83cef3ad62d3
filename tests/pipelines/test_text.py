"""The text pipelines are compared with transformers' own `generate`, one prompt at a time."""

import pytest
import torch

from framework import UserError, pipeline
from framework.generation.generator import Generator
from tests.support import oracle, tiny
from tests.support.runs import assistant, chats, user

PROMPTS = ["the rest", "a", "north is very other than the list plan", "plan"]


def expected(folder, messages, **settings):
    model, tokenizer = oracle.load(folder), tiny.tokenizer()
    text = (
        messages
        if isinstance(messages, str)
        else tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    )
    ids = tokenizer(text, return_tensors="pt").input_ids
    settings = {"max_new_tokens": 8, "eos_token_id": [2, 4], **settings}
    return tokenizer.decode(model.generate(ids, **settings)[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.slow_except("settings0-llama", "settings1-lfm2")
@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "bloom"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.8}, {"num_beams": 2}, {"no_repeat_ngram_size": 2}])
def test_a_batch_gives_what_each_prompt_gives_alone(family, settings, saved):
    results = pipeline("text-generation", model=saved(family))(PROMPTS, max_new_tokens=8, **settings)
    assert results == [{"text": expected(saved(family), [user(prompt)], **settings)} for prompt in PROMPTS]


def test_prompts_share_the_models_calls(saved):
    pipe, sizes = pipeline("text-generation", model=saved(), max_new_tokens=1), []
    pipe.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(len(out)))
    pipe(PROMPTS)
    pipe(PROMPTS, batch_size=3)
    assert sizes == [4, 3, 1]
    assert pipe([]) == []


def test_text_without_the_template(saved):
    plain = tiny.save("plain", tokens=tiny.tokenizer(template=None))
    wanted = {"text": expected(plain, "the rest")}
    assert pipeline("text-generation", model=plain)({"text": "the rest"}, max_new_tokens=8) == wanted
    assert pipeline("text-generation", model=saved())("the rest", max_new_tokens=8, use_template=False) == wanted
    length = len(tiny.tokenizer().encode("the rest"))
    assert pipeline(model=plain)("the rest", max_length=length + 8) == wanted


def test_chat_takes_messages_in_each_form(saved):
    pipe, chat = pipeline("chat", model=saved(), max_new_tokens=8), [user("the"), assistant("is"), user("rest")]
    wanted = {"message": assistant(expected(saved(), chat))}
    assert pipe({"messages": chat}) == pipe(chat) == wanted
    assert pipe([{"messages": chat}, chat[:1]]) == [wanted, {"message": assistant(expected(saved(), chat[:1]))}]


def test_sampling_follows_torchs_seed(saved):
    pipe = pipeline("text-generation", model=saved())
    torch.manual_seed(3)
    sampled = pipe("the", max_new_tokens=8, temperature=1.5)["text"]
    torch.manual_seed(3)
    assert (
        sampled == expected(saved(), [user("the")], do_sample=True, temperature=1.5) != expected(saved(), [user("the")])
    )


@pytest.mark.slow
def test_an_export_and_its_adapter_use_the_training_template_and_its_options(make):
    template = "{{ note }}" + tiny.CHATML
    options = {"model.lora": {}, "train.optimizer.lr": 0.05, "preprocessor.chat_template": template}
    trainer = make("sft", chats(4), {**options, "preprocessor.chat_template_kwargs": {"note": "north"}})
    trainer.train()
    wanted = expected(trainer.folder.output, "north<|im_start|>user\nthe<|im_end|>\n<|im_start|>assistant\n")
    for folder in (trainer.folder.output, trainer.folder.output / "adapter"):
        assert pipeline("chat", model=folder)([user("the")], max_new_tokens=8)["message"]["content"] == wanted


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_half_precision_holds_half_weights_and_still_batches(device, saved):
    pipe = pipeline("text-generation", model=saved(), precision="bf16", device=device)
    assert {parameter.dtype for parameter in pipe.model.parameters()} == {torch.bfloat16}
    assert Generator(pipe.packed, [], None).takes_left_padding()
    assert pipe("the rest", max_new_tokens=1)["text"] == expected(saved(), [user("the rest")], max_new_tokens=1)


@pytest.mark.parametrize(
    ("task", "inputs", "options", "message"),
    [
        ("text-generaton", "a", {}, "Did you mean 'text-generation'"),
        ("text-generation", "a", {"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ("text-generation", "a", {"max_new_tokens": 0}, "max_new_tokens: expected a whole number"),
        ("text-generation", "a", {"temperature": -1.0}, "cannot generate with these arguments.*temperature"),
        ("text-generation", "a", {"num_return_sequences": 2}, "list it several times"),
        ("text-generation", ["a", None], {}, "input 2: expected text"),
        ("text-generation", "z" * 9000, {}, "no room within 8,192"),
        ("chat", {"text": "a"}, {}, "field 'messages' is missing"),
        ("chat", [user("a"), assistant("b")], {}, "already ends with an answer"),
    ],
)
def test_a_mistake_is_named(task, inputs, options, message, saved):
    with pytest.raises(UserError, match=message):
        pipeline(task, model=saved())(inputs, **options)
