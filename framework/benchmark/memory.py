"""Measures whether a token tree's memory follows its tokens, where rows share the most and where a row is longest."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from framework.benchmark.job import SHAPES, Job, Record
from framework.benchmark.measure import MeasurementDone, scratch_folder
from framework.benchmark.summary import markdown_table
from framework.benchmark.synthetic import qwen3_template, random_text, write_model
from framework.benchmark.tensor_memory import PeakMemory
from framework.benchmark.with_espalier import trainer_for
from framework.models.patches.replace import replacing
from framework.ops import TokenTree

# This model has so few activations that a mask shows. Its keys are 16 wide.
NARROW_KEYS = {**SHAPES["tiny"], "num_hidden_layers": 4}
# Keys are nearly all of this model's activations, so any copy of them shows.
WIDE_KEYS = {**NARROW_KEYS, "hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


@dataclass(frozen=True)
class MemoryCase:
    """The peak MiB of tensors in one forward and backward pass over `tokens`, and of its baseline."""

    tokens: int
    mib: float
    baseline: str
    baseline_mib: float


def run_memory(device: str, precision: str, long_row: int = 32_000) -> dict[str, MemoryCase]:
    """Measure each case, and return them by name."""
    rng = np.random.RandomState(0)

    def turn(role: str, length: int) -> dict[str, str]:
        return {"role": role, "content": random_text(rng, "tiny", length)}

    system = turn("system", 500)
    trees = {
        "64 short rows under a 500-token system prompt": [
            {"messages": [system, turn("user", 2 + row % 3), turn("assistant", 2 + row % 4)]} for row in range(64)
        ],
        # This template drops the reasoning of earlier turns, so each answer is a branch of the tree.
        "A chat of 30 turns under Qwen3's template": [
            {"messages": [turn(role, 20) for _ in range(30) for role in ("user", "assistant")]}
        ],
    }
    cases = {}
    with scratch_folder() as wide, scratch_folder() as narrow:
        write_model(WIDE_KEYS, wide, chat_template=qwen3_template())
        write_model(NARROW_KEYS, narrow, max_length=long_row + 1)
        for name, records in trees.items():
            tokens, mib = _espalier_peak(wide, records, device, precision)
            _, row_mib = _espalier_peak(wide, [{"text": random_text(rng, "tiny", tokens - 1)}], device, precision)
            cases[name] = MemoryCase(tokens, mib, "One row of as many tokens", row_mib)
        tokens, mib = _espalier_peak(narrow, [{"text": random_text(rng, "tiny", long_row - 1)}], device, precision)
        cases["One long row"] = MemoryCase(
            tokens, mib, "Plain transformers", _plain_peak(narrow, tokens, device, precision)
        )
    return cases


def memory_table(cases: Mapping[str, MemoryCase]) -> str:
    """Format the cases as Markdown."""
    rows = [
        [
            name,
            f"{case.tokens:,}",
            f"{case.mib:,.0f}",
            case.baseline,
            f"{case.baseline_mib:,.0f}",
            f"{case.mib / case.baseline_mib:.0%}",
        ]
        for name, case in cases.items()
    ]
    return markdown_table(["Case", "Tokens", "Peak MiB", "Baseline", "Its peak MiB", "Memory ratio"], rows)


def _espalier_peak(model: Path, records: list[Record], device: str, precision: str) -> tuple[int, float]:
    """Return the tokens of `records` as one tree, and the peak MiB of a training step's passes over them."""
    memory = PeakMemory()
    with scratch_folder() as folder:
        job = Job("sft", str(model), len(records), 1, precision, device, max_tokens=2**20)
        max_length = AutoConfig.from_pretrained(model).max_position_embeddings
        trainer = trainer_for(job, records, folder, {"preprocessor.max_length": max_length})
        strategy = trainer.engine.load().strategy
        passes: Callable[..., object] = strategy.forward_backward

        def measured(*arguments: object) -> None:
            with memory:
                passes(*arguments)
            raise MeasurementDone  # The update is the same on both sides.

        with replacing(strategy, "forward_backward", measured), suppress(MeasurementDone):
            trainer.train()
        sequences = [sequence.input_ids for row in trainer.data.train.examples for sequence in row.sequences]
        return len(TokenTree(sequences)), memory.peak / 2**20


def _plain_peak(folder: Path, tokens: int, device: str, precision: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False).to(device)
    input_ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)
    with PeakMemory() as memory:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
    return memory.peak / 2**20
