"""The start-up check that chooses the fastest exact way to run a model, and says why when that is not the tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.console import warn
from framework.core.errors import ConfigError, first_line
from framework.core.runtime.device import Runtime
from framework.models.forward.attention import enable_tree_attention, stock_attention
from framework.models.forward.heads import TokenSplit, find_linear_head
from framework.models.forward.packed import PackedModel
from framework.models.forward.scorer import LabelScorer
from framework.models.lora import base_model_of
from framework.ops import AttentionOptions
from framework.ops.attention import AttentionFeatures
from framework.ops.attention_plain import blockwise_attention
from framework.ops.tree import Tokens, TokenTree, common_prefix

TOLERANCE = 2e-4


def build_scorer(model: Any, runtime: Runtime, longest: int) -> LabelScorer:
    """Wrap `model`, already on its device, for sequences of up to `longest` tokens. It is left in eval mode."""
    model.eval()
    input_ids = torch.from_numpy(probe_sequences(model)[0][None, :2]).long().to(runtime.device)
    head = find_linear_head(model, input_ids)
    if head is None:
        warn("this model's head is not a plain linear layer, so all logits are computed, which takes more memory.")
    scorer = LabelScorer(model, runtime, "single", head)
    choose_packing(scorer, longest)
    # transformers also loads encoders such as BERT as causal language models, without making them causal.
    if not scorer.causal:
        raise ConfigError(
            f"model.name_or_path: in this {base_model_of(model).config.model_type} model a token sees the tokens "
            "after it, so it would read its own labels. Choose a decoder such as Llama or Qwen."
        )
    return scorer


def choose_packing(packed: PackedModel, longest: int) -> None:
    """Find out whether the model is causal, and set `packing`."""
    base = base_model_of(packed.model.eval())
    config = base.config.get_text_config()
    sequences = probe_sequences(base)
    packed.packing = "single"
    with torch.no_grad():
        alone = [packed.states([sequence])[0] for sequence in sequences]
    shared = common_prefix(sequences[0], sequences[1])
    packed.causal = is_close(alone[0][:shared], alone[1][:shared])
    if (switch := rope_switch(config)) is not None and longest > switch:
        warn(f"running one sequence at a time: one of over {switch:,} tokens changes the positions of its whole batch.")
        return

    expected = torch.cat(alone)
    stock = stock_attention(base)
    packed.packing, packed.split = "tree", _Plain()
    if (reason := _why_no_tree(packed, config, sequences, expected)) is None:
        packed.needs = _needs_in_training(packed, sequences[-1])
        return
    if stock_attention(base) != base.config._attn_implementation:
        base.set_attn_implementation(stock)
    packed.packing, packed.split = "padded", TokenSplit()
    if _differs(packed, sequences, expected):
        packed.packing = "single"
    way = "padded batches" if packed.packing == "padded" else "one sequence at a time"
    warn(f"this model cannot take a token tree ({reason}). Falling back to {way}: the same result, but slower.")


def probe_sequences(model: Any) -> list[Tokens]:
    """Two sequences with a common beginning, and two others. Special tokens lie at the vocabulary's ends."""
    vocabulary = base_model_of(model).config.get_text_config().vocab_size
    ids = np.random.RandomState(0).choice(np.arange(vocabulary // 4, vocabulary // 2 + 1), 24, replace=vocabulary < 100)
    return [part.astype(np.int32) for part in (ids[:9], np.concatenate([ids[:4], ids[9:14]]), ids[14:20], ids[20:])]


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool(((actual - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())


class _Plain(TokenSplit):
    """The check is of the model, in fp32, so it leaves the device's kernels out. It notes what the layers ask for."""

    def __init__(self) -> None:
        self.needs: dict[AttentionFeatures, None] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
        self.needs[AttentionFeatures.of(query, value, tree, options)] = None
        return blockwise_attention(query, key, value, tree, options)


@torch.no_grad()
def _needs_in_training(packed: PackedModel, sequence: Tokens) -> list[AttentionFeatures]:
    packed.split = plain = _Plain()
    packed.train().states([sequence])
    packed.eval().split = TokenSplit()
    return list(plain.needs)


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE rotates every token of a batch differently."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None


def _why_no_tree(packed: PackedModel, config: Any, sequences: list[Tokens], expected: Tensor) -> str | None:
    # Chunked and sparse attention equal full attention on a short probe, so they are ruled out by name.
    kinds = set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention", "attention"}
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the batch"
    try:
        enable_tree_attention(base_model_of(packed.model))
        if _differs(packed, sequences, expected):
            return "a test tree gave other outputs than its sequences alone"
        if _leaks(packed, sequences):
            return "in a test tree, one sequence affected another"
    except Exception as error:  # Models with attention code of their own fail in any number of ways.
        return f"a test tree raised {type(error).__name__}: {first_line(error)}"
    return None


@torch.no_grad()
def _differs(packed: PackedModel, sequences: list[Tokens], expected: Tensor) -> bool:
    states, paths = packed.states(sequences)
    return not is_close(states[np.concatenate(paths)], expected)


@torch.enable_grad()
def _leaks(packed: PackedModel, sequences: list[Tokens]) -> bool:
    """Whether the last sequence of the flat row depends at all on tokens outside it. No tolerance can hide this."""
    embedded = []

    def watch(layer: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with packed.model.get_input_embeddings().register_forward_hook(watch):
        states, paths = packed.states(sequences)
    path = max(paths, key=lambda path: path[-1])
    (gradient,) = torch.autograd.grad(states[path].sin().sum(), embedded[0])
    return bool(gradient[0, np.setdiff1d(np.arange(len(states)), path)].any())
