"""Prompts and rewards for the tests of online training."""

import json
from pathlib import Path

import torch

from tests.support.runs import user

# A random model writes one of these letters in about one completion of two.
REWARD = [{"type": "regex", "pattern": "[a-z]"}, {"type": "regex", "pattern": "[A-Z0-9]", "name": "big", "weight": 0.3}]
ROLLOUT = {"num_generations": 4, "max_new_tokens": 6}


def prompts(count):
    return [
        {"prompt": [user(f"{'the ' * (number % 3)}is {number}?")], "solution": str(number)} for number in range(count)
    ]


def rollouts(work_dir, step=1):
    text = Path(work_dir, "rollouts", f"step-{step:08d}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n") if line]


def token_logps(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]
