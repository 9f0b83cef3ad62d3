"""A short job for each objective, which saves, evaluates and keeps its best model every few steps."""

import json
from pathlib import Path

from framework import HOOKS
from framework.hooks import Hook
from tests.support import online, sentences, tiny
from tests.support.runs import chats, judged, pairs, write_jsonl

# Each objective's rows, and the settings that it needs.
OBJECTIVES = {
    "sft": (chats, {}),
    "dpo": (pairs, {}),
    "kto": (judged, {}),
    "grpo": (
        online.prompts,
        {"rewards": online.REWARD, "rollout": online.ROLLOUT, "loss": {"beta": 0.1, "num_iterations": 2}},
    ),
    "distill": (chats, {"on_policy": 0.5, "rollout": {"max_new_tokens": 4}}),
    "reward": (pairs, {}),
    "embedding": (sentences.classed, {}),
    "reranker": (lambda count: sentences.triples(count, 2), {}),
}


@HOOKS.register_module()
class RunningMean(Hook):
    """Has a state, and puts it into the log."""

    PRIORITY = "VERY_HIGH"
    mean = 0.0

    def after_train_iter(self, trainer):
        self.mean = trainer.train_outputs["mean"] = 0.9 * self.mean + 0.1 * trainer.train_outputs["loss"]

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def write_job(kind: str, count: int = 30) -> None:
    """Write `KIND.json`, with its model and `count` rows, to the current folder."""
    rows, settings = OBJECTIVES[kind]
    if kind == "reranker":
        model = sentences.save_for_pairs(f"{kind}-model", "qwen3")
    else:
        model = tiny.save(f"{kind}-model", attention_dropout=0.1)
    every = {"by_epoch": False, "interval": 2}
    best = {"metric_key": "reward" if kind == "grpo" else "loss"}
    cfg = {
        "device": "cpu",
        "model": {"name_or_path": model},
        "dataset": {"train": write_jsonl(f"{kind}.jsonl", rows(count)), "val_ratio": 0.2},
        "evaluation": {"period": every | {"interval": 3}},
        "train": {
            "type": f"{kind}-trainer",
            "precision": "fp32",
            "max_epochs": 3,
            "dataloader": {"global_batch_size": 5},
            "optimizer": {"lr": 1e-2},
            "checkpoint": {"period": every, "best": best},
            "hooks": ["RunningMean"],
            **settings,
        },
    }
    if kind == "distill":
        cfg["teacher"] = tiny.save("teacher", seed=1)
    Path(f"{kind}.json").write_text(json.dumps(cfg))
