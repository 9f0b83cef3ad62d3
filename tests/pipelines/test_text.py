"""The text pipelines are compared with transformers' own `generate`, one prompt at a time."""

from pathlib import Path

import pytest
import torch
from transformers.utils import get_json_schema

import framework
from framework import UserError, pipeline
from framework.generation.generator import Generator
from tests.support import oracle, tiny
from tests.support.runs import assistant, chats, user

PROMPTS = ["the rest", "a", "north is very other than the list plan", "plan"]


def expected(folder, messages, **settings):
    return result(folder, messages, **settings)["text"]


def reply(folder, messages):
    found = result(folder, messages)
    return {"message": assistant(found["text"]), "finish_reason": found["finish_reason"]}


def result(folder, messages, **settings):
    model, tokenizer = oracle.load(folder), tiny.tokenizer()
    text = (
        messages
        if isinstance(messages, str)
        else tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    )
    ids = tokenizer(text, return_tensors="pt").input_ids
    settings = {"max_new_tokens": 8, "eos_token_id": [2, 4], **settings}
    answer = model.generate(ids, **settings)[0, ids.shape[1] :].tolist()
    reason = "stop" if answer[-1] in settings["eos_token_id"] else "length"
    return {"text": tokenizer.decode(answer, skip_special_tokens=True), "finish_reason": reason}


@pytest.mark.slow_except("settings0-llama", "settings1-lfm2")
@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2", "bloom"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.8}, {"num_beams": 2}, {"no_repeat_ngram_size": 2}])
def test_a_batch_gives_what_each_prompt_gives_alone(family, settings, saved):
    results = pipeline("text-generation", model=saved(family))(PROMPTS, max_new_tokens=8, **settings)
    assert results == [result(saved(family), [user(prompt)], **settings) for prompt in PROMPTS]


def test_prompts_share_the_models_calls(saved):
    pipe, sizes = pipeline("text-generation", model=saved(), max_new_tokens=1), []
    pipe.model.get_output_embeddings().register_forward_hook(lambda _, states, out: sizes.append(out.shape[1]))
    pipe(PROMPTS)
    pipe(PROMPTS, batch_size=3)
    assert sizes == [4, 3, 1]
    assert pipe([]) == []


def test_what_prompts_share_is_read_once(saved):
    pipe = pipeline("text-generation", model=saved(), max_new_tokens=1)
    read = []
    pipe.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.append(ids[0].numel()))
    prompts = ["north is very other than the list " * 3 + word for word in ("plan", "rest", "a")]
    pipe(prompts)
    assert sum(read) < 1.5 * len(pipe.preprocess(prompts[0], {}))


def test_a_model_that_is_stored_by_columns_answers_and_saves_as_before(saved, monkeypatch):
    monkeypatch.setattr("framework.generation.decoding_weights.is_mkl_slow", lambda: True)
    pipe = pipeline("text-generation", model=saved(), device="cpu")
    assert not pipe.model.model.layers[0].mlp.up_proj.weight.is_contiguous()
    assert pipe(PROMPTS, max_new_tokens=8) == [result(saved(), [user(prompt)]) for prompt in PROMPTS]
    pipe.model.save_pretrained("again")
    assert expected("again", [user("the rest")]) == expected(saved(), [user("the rest")])


def test_text_without_the_template(saved):
    plain = tiny.save("plain", tokens=tiny.tokenizer(template=None))
    wanted = result(plain, "the rest")
    assert pipeline("text-generation", model=plain)({"text": "the rest"}, max_new_tokens=8) == wanted
    assert pipeline("text-generation", model=saved())("the rest", max_new_tokens=8, use_template=False) == wanted
    length = len(tiny.tokenizer().encode("the rest"))
    assert pipeline(model=plain)("the rest", max_length=length + 8) == wanted


def test_chat_takes_messages_in_each_form(saved):
    pipe, chat = pipeline("chat", model=saved(), max_new_tokens=8), [user("the"), assistant("is"), user("rest")]
    wanted = reply(saved(), chat)
    assert pipe({"messages": chat}) == pipe(chat) == wanted
    assert pipe([{"messages": chat}, chat[:1]]) == [wanted, reply(saved(), chat[:1])]


@pytest.mark.parametrize("settings", [{}, {"min_length": 1}], ids=["sampler", "generate"])
def test_an_answer_that_a_limit_cuts_off_says_so(settings, saved):
    pipe = pipeline("text-generation", model=saved(), use_template=False, **settings)
    prompt = tiny.tokenizer()("the rest", return_tensors="pt").input_ids
    tokens = oracle.load(saved()).generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :].tolist()
    length = next(count for count in range(2, 9) if tokens[count - 1] not in tokens[: count - 1])

    def reason(**options):
        return pipe("the rest", **{"eos_token_id": tokens[length - 1], **options})["finish_reason"]

    assert [reason(max_new_tokens=length + more) for more in (-1, 0, 1)] == ["length", "stop", "stop"]
    assert [reason(max_length=prompt.shape[1] + length + more) for more in (-1, 0)] == ["length", "stop"]
    assert reason(max_time=1e-9) == "length"
    assert reason(stopping_criteria=[lambda ids, scores: torch.ones(len(ids), dtype=torch.bool)]) == "stop"


def test_the_end_of_the_context_cuts_an_answer_off_too(saved):
    pipe = pipeline("chat", model=saved(max_position_embeddings=40))
    found = pipe([user("the")])
    room = 40 - len(pipe.preprocess([user("the")], {}))
    assert found["message"]["content"] == expected(saved(), [user("the")], max_new_tokens=room)
    assert found["finish_reason"] == "length"


def test_tools_that_the_template_leaves_out_are_refused():
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    pipe = pipeline("chat", model=tiny.save("model", tokens=tiny.tokenizer(template)), max_new_tokens=1)
    with pytest.raises(UserError, match="leaves out tools"):
        pipe([user("the")], tools=[{"name": "add", "parameters": {"type": "object", "properties": {}}}])
    assert pipe([user("the")])["finish_reason"] == "length"


def test_a_function_is_offered_as_its_description():
    def knock(times: int) -> str:
        """Knocks.

        Args:
            times: How often.
        """

    template = (Path(framework.__file__).parent / "data/tokens/chatml.jinja").read_text()
    pipe = pipeline("chat", model=tiny.save("model", tokens=tiny.tokenizer(template)), max_new_tokens=1)
    given, described = (pipe.preprocess([user("the")], {"tools": [tool]}) for tool in (knock, get_json_schema(knock)))
    assert (list(given.ids), given.tools) == (list(described.ids), described.tools)
    with pytest.raises(UserError, match="cannot be described"):
        pipe([user("the")], tools=[lambda times: ""])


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
