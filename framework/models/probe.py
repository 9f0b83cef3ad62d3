"""The start-up check that chooses the fastest exact way to run a model, and says why when that is not the tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.console import warn
from framework.core.device import Runtime
from framework.core.errors import ConfigError, first_line
from framework.data import TokenSequence
from framework.models.attention import enable_tree_attention, stock_attention
from framework.models.head import find_head
from framework.models.lora import base_of
from framework.models.scorer import LabelScorer
from framework.ops.tree import common_prefix

TOLERANCE = 2e-4


def build_scorer(model: Any, runtime: Runtime, longest: int) -> LabelScorer:
    """Wrap `model`, already on its device, for sequences of up to `longest` tokens. It is left in eval mode."""
    model.eval()
    base = base_of(model)
    config = base.config.get_text_config()
    sequences = probe_sequences(base)
    head = find_head(model, torch.from_numpy(sequences[0].input_ids[None, :2]).long().to(runtime.device))
    if head is None:
        warn("this model's head is not a plain linear layer, so all logits are computed, which takes more memory.")
    scorer = LabelScorer(model, runtime, "single", head)
    with torch.no_grad():
        alone = [scorer.states([sequence])[0][:-1] for sequence in sequences]
    # transformers also loads encoders such as BERT as causal language models, without making them causal.
    shared = common_prefix(sequences[0].input_ids, sequences[1].input_ids)
    if not is_close(alone[0][:shared], alone[1][:shared]):
        raise ConfigError(
            f"model.name_or_path: in this {config.model_type} model a token sees the tokens after it, so it would read "
            "its own labels. Choose a decoder such as Llama or Qwen."
        )
    if (switch := _rope_switch(config)) is not None and longest > switch:
        warn(f"running one sequence at a time: one of over {switch:,} tokens changes the positions of its whole batch.")
        return scorer

    expected = torch.cat(alone)
    stock = stock_attention(base)
    scorer.packing = "tree"
    if (reason := _why_no_tree(scorer, config, sequences, expected)) is None:
        return scorer
    base.set_attn_implementation(stock)
    scorer.packing = "padded"
    if _differs(scorer, sequences, expected):
        scorer.packing = "single"
    way = "padded batches" if scorer.packing == "padded" else "one sequence at a time"
    warn(f"this model cannot take a token tree ({reason}). Falling back to {way}: the same result, but slower.")
    return scorer


def probe_sequences(model: Any) -> list[TokenSequence]:
    """Two sequences with a common beginning, and two others. Special tokens lie at the vocabulary's ends."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = np.random.RandomState(0).choice(np.arange(vocabulary // 4, vocabulary // 2 + 1), 24, replace=vocabulary < 100)
    parts = ids[:9], np.concatenate([ids[:4], ids[9:14]]), ids[14:20], ids[20:]
    return [TokenSequence(part.astype(np.int32), np.arange(len(part)) > 0) for part in parts]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool(((actual - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())


def _rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE rotates every token of a batch differently."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None


def _why_no_tree(scorer: LabelScorer, config: Any, sequences: list[TokenSequence], expected: Tensor) -> str | None:
    # Chunked and sparse attention equal full attention on a short probe, so they are ruled out by name.
    kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention", "attention"}
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the batch"
    try:
        enable_tree_attention(base_of(scorer.model))
        if _differs(scorer, sequences, expected):
            return "a test tree gave other outputs than its sequences alone"
        if _leaks(scorer, sequences):
            return "in a test tree, one sequence affected another"
    except Exception as error:  # Models with attention code of their own fail in any number of ways.
        return f"a test tree raised {type(error).__name__}: {first_line(error)}"
    return None


@torch.no_grad()
def _differs(scorer: LabelScorer, sequences: list[TokenSequence], expected: Tensor) -> bool:
    states, paths = scorer.states(sequences)
    actual = states[np.concatenate([path[: len(s) - 1] for s, path in zip(sequences, paths, strict=True)])]
    return not is_close(actual, expected)


@torch.enable_grad()
def _leaks(scorer: LabelScorer, sequences: list[TokenSequence]) -> bool:
    """Whether the last sequence of the flat row depends at all on tokens outside it. No tolerance can hide this."""
    embedded = []

    def watch(layer: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with scorer.model.get_input_embeddings().register_forward_hook(watch):
        states, paths = scorer.states(sequences)
    path = max(paths, key=lambda path: path[-1])
    (gradient,) = torch.autograd.grad(states[path].sin().sum(), embedded[0])
    return bool(gradient[0, np.setdiff1d(np.arange(len(states)), path)].any())
