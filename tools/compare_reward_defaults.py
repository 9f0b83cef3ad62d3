"""Trains a reward model with Espalier's defaults and with those of TRL's RewardTrainer, and ranks held-out pairs.

The task is sentiment: of two short reviews of one thing, the favourable one is chosen. The held-out reviews use only
adjectives and things that training never saw, so a model must draw on what it learnt in pre-training. Both sides'
saved models are scored by plain transformers. It exits with status 1 if Espalier's mean accuracy is below TRL's.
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
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import framework

Pair = dict[str, list[dict[str, str]]]

# The first half of each list is trained, and the second half is held out.
GOOD = "great lovely superb pleasant perfect charming excellent wonderful delightful brilliant fine splendid".split()  # noqa: SIM905
BAD = "awful boring dreadful nasty poor dull terrible horrible mediocre disappointing lousy bland".split()  # noqa: SIM905
THINGS = "film meal hotel book concert flight play soup museum album lecture garden".split()  # noqa: SIM905
REVIEWS = "It was {}.", "Really {}.", "I found it {}.", "{} on the whole.", "Quite {}, I think."
TEMPLATE = (
    "{% for message in messages %}{{ 'Q:' if message.role == 'user' else 'A:' }} {{ message.content }}"
    "{{ '\n' if message.role == 'user' else eos_token }}{% endfor %}{{ 'A:' if add_generation_prompt }}"
)


def make_pairs(count: int, seed: int, is_held_out: bool) -> list[Pair]:
    """Return pairs in the conversational layout that both trainers read."""
    generator = random.Random(seed)

    def pick(words: list[str]) -> str:
        half = len(words) // 2
        return generator.choice(words[half:] if is_held_out else words[:half])

    def review(adjectives: list[str]) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": generator.choice(REVIEWS).format(pick(adjectives))}]

    prompts = [[{"role": "user", "content": f"The {pick(THINGS)}?"}] for _ in range(count)]
    return [{"prompt": prompt, "chosen": review(GOOD), "rejected": review(BAD)} for prompt in prompts]


def save_base(name: str, folder: Path) -> str:
    """Save the model with a chat template, if it has none, so that both sides read the same tokens."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or TEMPLATE
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)
    return str(folder)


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
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--pairs", type=int, default=64, help="the number of training pairs")
    parser.add_argument("--held-out", type=int, default=150, help="the number of held-out pairs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    held_out = make_pairs(options.held_out, 1000, is_held_out=True)
    results: dict[str, list[float]] = {"Espalier": [], "TRL": []}
    with tempfile.TemporaryDirectory() as scratch:
        model = save_base(options.model, Path(scratch, "base"))
        for seed in options.seeds:
            pairs = make_pairs(options.pairs, seed, is_held_out=False)
            for side, train in (("Espalier", train_espalier), ("TRL", train_trl)):
                with tempfile.TemporaryDirectory() as folder:
                    results[side].append(accuracy(train(model, pairs, seed, Path(folder, "run")), held_out))
    for side, values in results.items():
        print(f"{side:<9} {'  '.join(f'{value:.3f}' for value in values)}  mean {statistics.fmean(values):.3f}")
    return int(statistics.fmean(results["Espalier"]) < statistics.fmean(results["TRL"]))


if __name__ == "__main__":
    sys.exit(main())
