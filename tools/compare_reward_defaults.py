"""Trains a reward model with Espalier's defaults and with those of TRL's RewardTrainer, and ranks held-out pairs.

Each answer is five random words, of which one is "yes" in the chosen answer and "no" in the rejected one. The
default model is the tests' tiny random Llama, on which neither side reaches a perfect score. Both sides' saved models
are scored by plain transformers. It exits with status 1 if Espalier's mean accuracy is below TRL's.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import framework
from tests.support import tiny
from tests.support.runs import WORDS, assistant, user

Pair = dict[str, list[dict[str, str]]]


def make_pairs(count: int, seed: int) -> list[Pair]:
    """Return pairs in the conversational layout that both trainers read."""
    generator = random.Random(seed)

    def answer(keyword: str) -> list[dict[str, str]]:
        words = generator.choices(WORDS, k=4)
        words.insert(generator.randrange(5), keyword)
        return [assistant(" ".join(words))]

    return [
        {"prompt": [user(generator.choice(WORDS))], "chosen": answer("yes"), "rejected": answer("no")}
        for _ in range(count)
    ]


def train_espalier(model: str, pairs: list[Pair], seed: int, folder: Path) -> Path:
    """Train with no setting but the seed, and return the export."""
    cfg = {"model": {"name_or_path": model}, "train": {"work_dir": str(folder), "seed": seed}}
    framework.build_trainer("reward-trainer", {"cfg_file": cfg, "train_dataset": pairs}).train()
    return folder / "output"


def train_trl(model: str, pairs: list[Pair], seed: int, folder: Path) -> Path:
    """Train with TRL's defaults, and return the saved model. On a CPU it computes in fp32, as Espalier does."""
    on_cpu = {} if torch.cuda.is_available() else {"use_cpu": True, "bf16": False}
    arguments = trl.RewardConfig(str(folder), seed=seed, save_strategy="no", report_to=[], **on_cpu)
    trainer = trl.RewardTrainer(model, arguments, train_dataset=Dataset.from_list(pairs))
    trainer.train()
    trainer.save_model(str(folder))
    return folder


@torch.no_grad()
def accuracy(folder: Path, pairs: list[Pair]) -> float:
    """Return the share of pairs whose chosen answer gets the higher score from the saved model."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)

    def scores(side: str) -> torch.Tensor:
        dialogues = [pair["prompt"] + pair[side] for pair in pairs]
        return model(**tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")).logits

    return float((scores("chosen") > scores("rejected")).float().mean())


def main() -> int:
    """Run both sides for each seed, and print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a language model with a chat template")
    parser.add_argument("--pairs", type=int, default=160, help="the number of training pairs")
    parser.add_argument("--held-out", type=int, default=300, help="the number of held-out pairs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    held_out = make_pairs(options.held_out, seed=99)
    results: dict[str, list[float]] = {"Espalier": [], "TRL": []}
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or tiny.save(Path(scratch, "base"))
        for seed in options.seeds:
            pairs = make_pairs(options.pairs, seed)
            for side, train in (("Espalier", train_espalier), ("TRL", train_trl)):
                with tempfile.TemporaryDirectory() as folder:
                    results[side].append(accuracy(train(model, pairs, seed, Path(folder, "run")), held_out))
    for side, values in results.items():
        print(f"{side:<9} {'  '.join(f'{value:.3f}' for value in values)}  mean {statistics.fmean(values):.3f}")
    return int(statistics.fmean(results["Espalier"]) < statistics.fmean(results["TRL"]))


if __name__ == "__main__":
    sys.exit(main())
