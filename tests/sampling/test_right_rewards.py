"""The rewards that raw replies earn, from a file of rows through the parser to the built-in judges."""

import pytest

END = "<|im_end|>"
QUESTION = "A crate holds 6 rows of 7 pears. How many pears?"
ROW = {"prompt": [{"role": "user", "content": QUESTION}], "solution": "42"}
FORMAT = {"type": "regex", "pattern": "^<think>.*?</think>"}
THOUGHT = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"
BOTH = ["math", "exact-match"]

# A row, its rewards, a template, and each reply with what every reward gives it.
CASES = {
    "bold and cut off": (ROW, BOTH, None, {f"**42**{END}": 1, f"**41**{END}": 0, "42": 0}),
    "empty solution": ({"problem": QUESTION, "solution": "", "answer": "42"}, BOTH, None, {f"42{END}": 1, END: 0}),
    "worked solution": (
        {"problem": QUESTION, "solution": r"As a check, $6 \times 6 = 36$, and 6 more.", "answer": "42"},
        ["math"],
        None,
        {rf"\boxed{{42}}{END}": 1, rf"\boxed{{6}}{END}": 0},
    ),
    "verl": (
        {"prompt": ROW["prompt"], "reward_model": {"style": "rule", "ground_truth": "42"}},
        ["math"],
        None,
        {f"42{END}": 1, f"41{END}": 0},
    ),
    "object": (ROW | {"solution": {"area": 12}}, BOTH, None, {f'{{"area": 12}}{END}': 1, f"{{'area': 12}}{END}": 0}),
    "open reasoning": (
        ROW,
        ["math", FORMAT],
        "qwen3_5_think",
        {f"Six sevens.\n</think>\n\n42{END}": 1, r"Maybe \boxed{42}. Wait.": 0, f"It may be 42{END}": 0},
    ),
    "channels": (ROW, BOTH, "gptoss", {THOUGHT.format("Hm.", 42): 1, THOUGHT.format(r"\boxed{42}? No.", 41): 0}),
    "thought channel": (
        ROW,
        BOTH,
        "gemma4",
        {"<|channel>thought\nHm.\n<channel|>42<turn|>": 1, "<|channel>thought\n\\boxed{42}\n<channel|>41<turn|>": 0},
    ),
}


@pytest.mark.slow_except("bold*")
@pytest.mark.parametrize("case", CASES)
def test_raw_replies_earn_their_right_rewards(case, sample, templated):
    row, rewards, template, expected = CASES[case]
    options = {"train.rewards": rewards}
    if template:
        options["model.name_or_path"] = templated(template)
    if template == "gemma4":
        options["preprocessor.chat_template_kwargs"] = {"enable_thinking": True}
    _, lines, _ = sample([row], replies={1: list(expected)}, options=options)
    assert [set(line["rewards"].values()) for line in lines] == [{reward} for reward in expected.values()]
