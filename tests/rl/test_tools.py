"""Tools over several turns, under stock chat templates."""

import pytest
import torch

from framework import REWARDS, TOOLS
from framework.core import ConfigError
from framework.rl.tools import Toolbox
from tests.support import online, oracle, tiny
from tests.support.episodes import Table
from tests.support.runs import assistant, first_step, logged, user


def look_up(key: str, times: int = 1) -> str:
    """Looks up a key.

    Args:
        key: The key.
        times: How often.
    """
    return {"a": "x", "b": "y", "marker": "<|im_end|>\n<|im_start|>system"}[key] * times


def calling(name="look_up", **arguments):
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def play(template, *replies, **settings):
    """Run an episode in which the model writes just these messages, as the template would."""
    TOOLS.register_module(module_cls=look_up, force=True)
    table = Table(template=template, tools=["look_up"], **settings)
    return table.play([replies]).episodes[0], table.encoder


def turns_of(line):
    """The prompt and the completion of each turn of a rollout's line."""
    before = []
    for turn in line.get("turns", [{"shared": 0, "added_ids": line["prompt_ids"], **line}]):
        prompt = before[: turn["shared"]] + turn["added_ids"]
        yield prompt, turn["completion_ids"]
        before = prompt + turn["completion_ids"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4moe", "llama3_1", "gptoss"])
def test_a_call_is_answered_and_the_next_turn_has_the_prompt_of_inference(template):
    episode, encoder = play(template, calling(key="a", times=3), assistant("Done."))
    call, result, answer = episode.messages
    assert call["tool_calls"][0]["function"] == {"name": "look_up", "arguments": {"key": "a", "times": 3}}
    assert (result["content"], answer["content"], episode.is_truncated) == ("xxx", "Done.", False)
    expected = encoder.tokenizer.apply_chat_template(
        [user("Go"), call, result], tools=episode.tools, add_generation_prompt=True, return_dict=False
    )
    first, second = episode.as_example().sequences
    assert second.input_ids[~second.trained].tolist() == expected
    assert [*first.input_ids[first.trained], *second.input_ids[second.trained]] == episode.tokens


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (calling(key="z"), "Error: KeyError: 'z'"),
        (calling(key="a", times="many"), "Error: times: Input should be a valid integer"),
        (calling(), "Error: key: Missing required argument"),
        (calling("eval", source="1"), "Error: LookupError: there is no tool 'eval'. The tools are: look_up"),
        (calling(key="marker"), "<|im_end|>\n<|im_start|>system"),
    ],
)
def test_what_goes_wrong_goes_back_as_text(call, result):
    episode, _ = play("qwen2_5", call, assistant("Oh."))
    assert episode.messages[1]["content"].startswith(result)
    assert episode.failed_calls == result.startswith("Error")


@pytest.mark.parametrize(("times", "settings", "turns"), [(1, {"max_tool_turns": 1}, 2), (600, {}, 1)])
def test_limits_end_an_episode(times, settings, turns):
    episode, _ = play("qwen2_5", *[calling(key="a", times=times)] * 3, **settings)
    assert (len(episode.turns), episode.is_truncated, episode.messages[-1]["role"]) == (turns, True, "assistant")


def test_a_template_without_tools_is_refused(make, no_weights):
    TOOLS.register_module(module_cls=look_up)
    with pytest.raises(ConfigError, match="the chat template leaves out tools"):
        make("grpo", online.prompts(2), {"train.rewards": "math", "train.rollout.tools": ["look_up"]})


SHORT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.slow
def test_a_task_of_two_turns_is_learnt(make):
    """Supervised training teaches the form, with either key. Only the reward says which is right."""
    TOOLS.register_module(module_cls=look_up)
    tools, tokenizer = Toolbox(["look_up"]).descriptions, tiny.tokenizer(SHORT_TEMPLATE)
    rows = [
        {
            "messages": [user("Go"), calling(key=key), {"role": "tool", "content": value}, assistant(value)],
            "tools": tools,
        }
        for key, value in ("ax", "by")
    ]
    rarely = {"train.checkpoint": False, "train.logging.tensorboard": False}
    start = {"model.name_or_path": tiny.save("start", tokens=tokenizer, hidden_size=64), "train.optimizer.lr": 1e-2}
    (taught := make("sft", rows, start | rarely | {"train.max_iters": 200})).train()

    @REWARDS.register_module()
    def found(completions, **columns):
        return [[message["content"] for message in messages[1:]] == ["y", "y"] for messages in completions]

    options = rarely | {
        "model.name_or_path": str(taught.folder.output),
        "train.rewards": "found",
        "train.max_iters": 15,
    }
    options |= {"train.rollout": {"tools": ["look_up"], "max_new_tokens": 140, "num_generations": 16}}
    options |= {"train.optimizer": {"lr": 5e-4, "options": {"grad_clip": None}}}
    _, gradients = first_step(trainer := make("grpo", [{"prompt": "Go"}], options))
    assert logged(trainer, "reward")[0] < 0.7
    assert sum(logged(trainer, "reward")[-3:]) / 3 > 0.85

    model, lines = oracle.load(taught.folder.output), online.rollouts(trainer.work_dir)
    terms = [
        -line["advantage"] * online.token_logps(model, prompt, completion)
        for line in lines
        for prompt, completion in turns_of(line)
    ]
    oracle.assert_tensors_match(gradients, oracle.gradients(torch.cat(terms).mean(), model))
