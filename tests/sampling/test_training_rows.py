"""The rows of `--as sft`, `pairs` and `prompts` are read by their trainers as they are."""

from functools import partial

import pytest

from framework import ENVIRONMENTS, REWARDS
from tests.sampling.test_replies import END, ROWS, Counter, call
from tests.support import tiny
from tests.support.runs import assistant, user


def trained_texts(trainer, index=0):
    """The text of the labels of each answer of a row, without the line break after a stop token."""
    trainer.report()
    assert not trainer.data.train.dropped
    answers = trainer.data.train.examples[index].answers
    texts = ["".join(trainer.tokenizer.decode(one.input_ids[one.trained]) for one in answer) for answer in answers]
    return [text.replace(f"{END}\n", END) for text in texts]


def test_only_a_finished_right_answer_is_the_best_and_the_rest_is_counted(sample, make):
    @REWARDS.register_module(module_name="graded")
    def graded(completions):
        return [{"good": 1, "best": 2, "cut": 9, "": 1, "bad": -1, "half": 0.5}.get(text) for text in completions]

    texts = [["good", "best", "half", "bad"], ["half", "bad"], ["good", "good"], ["unknown"], [""], []]
    replies = {row: [text + END for text in some] + ["cut"] * (row != 4) for row, some in enumerate(texts, 1)}
    rows = [{"prompt": f"Question {number}", "weight": 2} for number in range(6)]
    options = {"train.rewards": "graded", "preprocessor.system_prompt": "Be brief."}
    summary, lines, errors = sample(rows, "--as", "sft", replies=replies, options=options)
    prompt = [{"role": "system", "content": "Be brief."}, user("Question 0")]
    assert lines[0] == {"messages": [*prompt, assistant("best")], "weight": 2}
    left_out = {"none_passed": 1, "not_scored": 1, "untrainable": 1, "truncated": 1}
    assert (summary["written"], summary["left_out"]) == (2, left_out)
    assert "rows.jsonl, line 5 is left out" in errors
    assert trained_texts(make("sft", "out.jsonl")) == [f"best{END}"]

    summary, lines, _ = sample(rows, "--as", "pairs", "--overwrite", replies=replies, options=options)
    assert (len(lines), summary["left_out"]["no_worse_answer"]) == (1, 2)
    assert trained_texts(make("dpo", "out.jsonl")) == [f"best{END}", f"bad{END}"]


@pytest.mark.slow
def test_episodes_train_with_their_tools_and_reasoning_but_not_a_broken_call_or_the_prompt(sample, make, templated):
    ENVIRONMENTS.register_module(module_name="counter", module_cls=Counter)
    add = "<think>\nAdd one.\n</think>\n\n" + call("add", '{"amount": 1}')
    broken = call("add", '{"amount": oops')
    done = f"<think>\nEnough.\n</think>\n\nDone.{END}"
    rows = [{"prompt": [user("Hello"), assistant("Welcome"), user("One.")], "solution": "1"}]
    model = {"model.name_or_path": templated("qwen3")}
    options = {**model, "train.rewards": None, "train.rollout.environment": "counter"}
    run = partial(sample, rows, "--overwrite", replies={1: [[broken, done], [broken, add, done]]}, options=options)
    run("--as", "sft")
    trainer = make("sft", "out.jsonl", model)
    assert trained_texts(trainer) == [add + done]
    whole = trainer.tokenizer.decode(trainer.data.train.examples[0].sequences[-1].input_ids)
    assert "Adds to the count." in whole
    assert "One. Count to it." in whole
    run("--as", "pairs")
    chosen, rejected = trained_texts(make("dpo", "out.jsonl", model))
    assert (chosen, "oops" in rejected) == (add + done, True)
    assert run("--as", "prompts")[1] == [{**rows[0], "pass_rate": 0.5}]


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>1<|return|>"),
        ("qwen3_5_think", f"Hm.\n</think>\n\n1{END}"),
        ("qwen2_5", f"<think>\nHm.\n</think>\n\n1{END}"),
    ],
)
def test_reasoning_is_trained_as_it_was_written(sample, make, templated, template, reply):
    model = {"model.name_or_path": templated(template)}
    sample(ROWS, "--as", "sft", replies={1: [reply]}, options=model)
    assert trained_texts(make("sft", "out.jsonl", model)) == [reply]


def test_a_model_without_a_template_gets_plain_text(sample, make):
    model = {"model.name_or_path": tiny.save("base", tokens=tiny.tokenizer(None))}
    _, lines, _ = sample(ROWS, "--as", "pairs", replies={1: [f" 2{END}", f" 1{END}"]}, options=model)
    assert lines == [{"prompt": "What is 1?", "chosen": " 1", "rejected": " 2"}]
    assert trained_texts(make("dpo", "out.jsonl", model)) == [f" 1{END}", f" 2{END}"]


def test_a_pair_needs_one_prompt(sample):
    class Fickle:
        resets = 0

        def reset(self, **row):
            Fickle.resets += 1
            return f" Task {Fickle.resets}."

    ENVIRONMENTS.register_module(module_cls=Fickle)
    options = {"train.rollout.environment": "Fickle"}
    summary, lines, _ = sample(ROWS, "--as", "pairs", replies={1: [f"1{END}", f"2{END}"]}, options=options)
    assert (lines, summary["left_out"]) == ([], {"different_prompts": 1})


@pytest.mark.parametrize(
    ("rows", "dataset"),
    [
        (
            [
                {"prompt": "Which?", "context": "One of these.", "solution": "1", "level": 3},
                {"question": "Which?", "answer": "1", "system": "Be brief.", "level": 3, "pass_rate": 0},
                {"messages": [user("Which?"), assistant("1")], "level": 3},
                {"prompt": [user("Which?"), assistant("It is")], "reward_model": {"ground_truth": "1"}, "level": 3},
            ],
            {},
        ),
        (
            [{"q": "Which?", "gold": {"n": "1"}, "level": 3, "passage": "This text is not for the model."}],
            {"columns": {"prompt": "q", "solution": "gold.n"}, "ignore_fields": ["passage"]},
        ),
    ],
)
def test_prompts_are_read_again_as_the_same_tokens_and_columns(sample, make, rows, dataset):
    @REWARDS.register_module(module_name="leveled")
    def leveled(completions, solution, level):
        return [float(wanted in str(text)) for text, wanted in zip(completions, solution, strict=True)]

    rewards = {"train.rewards": "leveled"}
    replies = {row: [f" 1{END}", f" 2{END}", f" 3{END}", f" 4{END}"] for row in range(1, len(rows) + 1)}
    _, lines, _ = sample(rows, "--as", "prompts", replies=replies, options={**rewards, "dataset": dataset})
    assert [line["pass_rate"] for line in lines] == [0.25] * len(rows)
    before = make("grpo", rows, {**rewards, "dataset": dataset}).data.train.examples
    after = make("grpo", "out.jsonl", rewards).data.train.examples
    for old, new in zip(before, after, strict=True):
        assert new.sequences[0].content == old.sequences[0].content
        assert new.extras["dialogue"] == old.extras["dialogue"]
        assert [new.extras["columns"][name] for name in ("solution", "level")] == ["1", 3]
