"""Times the passes of models with sparse attention on the token tree, against the same sequences side by side."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from framework.benchmark.summary import markdown_table
from framework.core import say
from framework.core.runtime.device import Runtime
from framework.core.runtime.host_memory import ALLOCATOR
from framework.data import Batch, Example, TokenSequence
from framework.models import PackedModel, pack_language_model
from framework.models.forward.packed import PackingPlan
from framework.models.patches.cpu_products import speed_up_products
from framework.models.patches.experts import enable_grouped_experts

PROMPT_TOKENS, ANSWER_TOKENS = 2048, 256
ANSWERS = {"DPO": 2, "GRPO's update": 8}
_VOCABULARY = 4096
# Widths and numbers of heads are a fraction of transformers' defaults. Head sizes and the indexers' budgets are whole.
MODELS: dict[str, dict[str, Any]] = {
    "DeepSeek V3.2 at 1/16": {
        "model_type": "deepseek_v32",
        "hidden_size": 448,
        "intermediate_size": 1152,
        "moe_intermediate_size": 128,
        "n_routed_experts": 16,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 96,
        "kv_lora_rank": 32,
        "index_n_heads": 4,
    },
    "Qwen4 at 1/8": {
        "model_type": "qwen4_text",
        "hidden_size": 256,
        "intermediate_size": 1536,
        "hc_lowrank": 40,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "indexer_n_heads": 2,
    },
}


@dataclass(frozen=True)
class SparseCase:
    """The seconds of a forward and backward pass on one prompt's answers, and how far the results differ."""

    model: str
    job: str
    tree_seconds: float
    padded_seconds: float
    difference: float


def run_sparse(runtime: Runtime, repeats: int) -> list[SparseCase]:
    """Measure each model and job. A time is the median of `repeats` passes, which follow one that is not timed."""
    from transformers import AutoConfig, AutoModelForCausalLM

    ALLOCATOR.keep_freed_memory()
    cases = []
    for name, settings in MODELS.items():
        say(f"measuring {name}")
        torch.manual_seed(0)
        config = AutoConfig.for_model(**settings, vocab_size=_VOCABULARY)
        model, twin = (AutoModelForCausalLM.from_config(config).to(runtime.device) for _ in range(2))
        twin.load_state_dict(model.state_dict())
        speed_up_products(model, runtime)
        tree, padded = (pack_language_model(one, runtime, PROMPT_TOKENS + ANSWER_TOKENS) for one in (model, twin))
        padded.use_plan(PackingPlan("padded"))
        for one in (model, twin):
            enable_grouped_experts(one, runtime.dtype)
        for job, count in ANSWERS.items():
            sequences = _answers_to_one_prompt(count)
            tree_seconds, values = _timed(tree, [sequences], repeats)
            # One sequence at a time has no padding, and takes the least memory.
            padded_seconds, expected = _timed(padded, [[one] for one in sequences], repeats)
            cases.append(SparseCase(name, job, tree_seconds, padded_seconds, float((values - expected).abs().max())))
    return cases


def sparse_table(cases: Sequence[SparseCase]) -> str:
    """Return the cases as a Markdown table."""
    rows = [
        [
            case.model,
            case.job,
            f"{case.tree_seconds:.2f}",
            f"{case.padded_seconds:.2f}",
            f"{case.padded_seconds / case.tree_seconds:.2f}x",
            f"{case.difference:.0e}",
        ]
        for case in cases
    ]
    return markdown_table(["Model", "Job", "Tree seconds", "Padded seconds", "Speed-up", "Largest difference"], rows)


def _answers_to_one_prompt(count: int) -> list[TokenSequence]:
    generator = np.random.RandomState(0)
    prompt = generator.randint(_VOCABULARY, size=PROMPT_TOKENS)
    is_label = np.arange(PROMPT_TOKENS + ANSWER_TOKENS) >= PROMPT_TOKENS
    answers = generator.randint(_VOCABULARY, size=(count, ANSWER_TOKENS))
    return [TokenSequence(np.concatenate([prompt, answer]).astype(np.int32), is_label) for answer in answers]


def _timed(packed: PackedModel, calls: list[list[TokenSequence]], repeats: int) -> tuple[float, torch.Tensor]:
    def passes(own_calls: list[list[TokenSequence]]) -> torch.Tensor:
        outputs = []
        for sequences in own_calls:
            values = packed(Batch([Example(0, "", [[one] for one in sequences])]))
            values.sum().backward()
            outputs.append(values.detach())
        packed.runtime.synchronize()
        return torch.cat(outputs)

    passes(calls[:1])
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        values = passes(calls)
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds)), values
