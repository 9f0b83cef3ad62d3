"""Rows to train on, and ways to look into a run."""

import json
import random
from pathlib import Path

import pytest

from framework.hooks import Hook
from tests.support import oracle

WORDS = ["the", "an", "is", "rest", "other", "than", "list", "north", "very", "plan"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def _words(generator, most):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))


def _context(generator, index):
    """Every second one has the same system prompt, and every third an earlier exchange."""
    messages = [{"role": "system", "content": "Be brief."}] if index % 2 else []
    if index % 3 == 2:
        messages += [user(_words(generator, 3)), assistant(_words(generator, 3))]
    return [*messages, user(f"{index} {_words(generator, 5)}")]


def chats(count, seed=0):
    generator = random.Random(seed)
    return [{"messages": [*_context(generator, i), assistant(_words(generator, 8))]} for i in range(count)]


def pairs(count, seed=0):
    """The two answers of a pair begin alike, so that they share labels as well as the prompt."""
    generator = random.Random(seed)
    return [
        {
            "prompt": _context(generator, index),
            "chosen": [assistant(f"the yes {_words(generator, 6)}")],
            "rejected": [assistant(f"the no {_words(generator, 6)}")],
        }
        for index in range(count)
    ]


def judged(count, seed=0):
    """Every third is undesirable."""
    return [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "label": index % 3 != 1}
        for index, row in enumerate(chats(count, seed))
    ]


ROWS = {"sft": chats, "dpo": pairs, "kto": judged}
ONE_STEP = {"train.max_iters": 1, "train.optimizer.options.grad_clip": None}


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def read_log(work_dir, mode="train"):
    lines = map(json.loads, Path(work_dir, "log.jsonl").read_text().splitlines())
    return [line for line in lines if line["mode"] == mode]


def without_timings(line):
    timings = "step_seconds", "rollout_seconds", "tokens_per_second", "peak_memory_mib", "mfu"
    return {name: value for name, value in line.items() if name not in timings}


def logged(trainer, name, mode="train"):
    return [line[name] for line in read_log(trainer.work_dir, mode)]


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def first_step(trainer):
    """Train, and return the first step's loss and the gradients that its optimizer step was given."""
    seen = []

    class Watch(Hook):
        def before_run(self, trainer):
            named = list(trainer.model.named_parameters())
            trainer.optimizer.register_step_pre_hook(
                lambda *_: seen.append({name: p.grad.clone() for name, p in named if p.grad is not None})
            )

    trainer.register_hook(Watch())
    trainer.train()
    return logged(trainer, "loss")[0], seen[0]


def assert_step_matches(trainer, expected):
    """`expected` is a loss and its gradients."""
    loss, gradients = first_step(trainer)
    assert loss == pytest.approx(expected[0], rel=1e-4)
    oracle.assert_tensors_match({name: tensor.cpu() for name, tensor in gradients.items()}, expected[1])


class Killed(BaseException):
    pass


class KillBefore(Hook):
    """Ends the run as `step`, counted from 1, is about to begin."""

    def __init__(self, step):
        self.step = step

    def before_train_iter(self, trainer):
        if trainer.step + 1 == self.step:
            raise Killed
