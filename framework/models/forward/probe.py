"""The start-up check, which chooses the fastest exact way to pack a model's batches, and says why if it is no tree."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import BaseModel, ConfigError, Model, UserError, first_line, warn
from framework.core.private.transformers_names import attention_implementation
from framework.core.runtime.device import Runtime, is_out_of_memory
from framework.core.runtime.true_fp32 import true_fp32
from framework.models.forward.closeness import PlainAttention, is_close
from framework.models.forward.heads import FullLogitsHead, find_linear_head
from framework.models.forward.image_check import plan_with_images
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.models.forward.tree_support import sparse_parts, why_no_batch, why_no_tree
from framework.models.lora import base_model_of, plain_name
from framework.models.patches.attention import set_attention, stock_attention
from framework.models.patches.recurrent import Recurrence, enable_tree_recurrence, find_mixers, plain_recurrent_kernels
from framework.models.patches.sparse import enable_sparse_attention, small_budgets
from framework.ops.attention import AttentionFeatures
from framework.ops.tree import Tokens, common_prefix

_LEFT_PADDING = 4


def pack_language_model(model: Model, runtime: Runtime, longest: int, temperature: float = 1.0) -> PackedModel:
    """Wrap a language model on its device so that it gives each label's log-probability. It is left in eval mode.

    Args:
        model: The transformers or peft model, in fp32.
        runtime: The device and the precision.
        longest: A length that no sequence exceeds.
        temperature: What the logits are divided by.
    """
    enable_tree_recurrence(model.eval())
    input_ids = torch.from_numpy(probe_sequences(model)[0][None, :2]).long().to(runtime.device)
    with plain_recurrent_kernels(), _refusing_failure(model):
        head = find_linear_head(model, input_ids, temperature)
    if head is None:
        warn("this model's head is not a plain linear layer, so all logits are computed, which takes more memory.")
    packed = PackedModel(model, runtime, "single", head or FullLogitsHead(temperature))
    choose_packing(packed, longest)
    # transformers also loads encoders such as BERT as causal language models, without making them causal.
    if not packed.causal:
        raise ConfigError(
            f"model.name_or_path: in this {base_model_of(model).config.model_type} model a token sees the tokens "
            "after it, so it would read its own labels. Choose a decoder such as Llama or Qwen."
        )
    return packed


def choose_packing(packed: PackedModel, longest: int) -> None:
    """Make `packed` take its micro-batches in the fastest exact way, given sequences of up to `longest` tokens."""
    packed.use_plan(plan_with_images(packed, find_packing(packed, longest), warn))


@true_fp32()
@plain_recurrent_kernels()
@small_budgets()
def find_packing(packed: PackedModel, longest: int, explain: Callable[[str], None] = warn) -> PackingPlan:
    """Return the fastest plan under which a few short sequences get the hidden states that each gets alone.

    The model must be in fp32 and not sharded. It is left in eval mode, with the patches that the plan needs.
    `explain` is told why, if the plan is not a tree.
    """
    model = base_model_of(packed.model.eval())
    config = model.config.get_text_config()
    sequences = probe_sequences(model)
    enable_tree_recurrence(model)
    parts = sparse_parts(config)
    if any(parts):
        enable_sparse_attention(model)
        sequences += _long_sequences(sequences)
    with torch.no_grad(), _refusing_failure(model):
        alone = [packed.with_plan(PackingPlan("single")).states([sequence])[0] for sequence in sequences]
    if not all(states.isfinite().all() for states in alone):
        require_finite_weights(packed.model)
        raise ConfigError(
            f"model.name_or_path: this {model.config.model_type} model's outputs are not finite even in fp32. Check "
            "its config.json, or use an earlier checkpoint of the run that made it."
        )
    shared = common_prefix(sequences[0], sequences[1])
    causal = is_close(alone[0][:shared], alone[1][:shared])
    if reason := why_no_batch(config, longest):
        explain(f"running one sequence at a time: {reason}.")
        return PackingPlan("single", causal)

    expected = torch.cat(alone)
    stock = stock_attention(model)
    reason = why_no_tree(config)
    if reason is None:
        recurrences: list[Recurrence | None] = ["shared", "unfolded"] if find_mixers(model) else [None]
        for part, recurrence in itertools.product(parts, recurrences):
            plan = PackingPlan("tree", causal, recurrence, unfolds=part)
            if part == "attention":
                _restore_attention(model, stock)
            reason = _why_tree_fails(packed.with_plan(plan, PlainAttention()), sequences, expected)
            if reason is None:
                return replace(plan, needs=_features_in_training(packed, plan, sequences[-1]))
    _restore_attention(model, stock)
    can_pad = not _differs(packed.with_plan(PackingPlan("padded", causal)), sequences, expected)
    fallback = "padded batches" if can_pad else "one sequence at a time"
    explain(f"this model cannot take a token tree ({reason}). Falling back to {fallback}: the same result, but slower.")
    return PackingPlan("padded" if can_pad else "single", causal)


def require_backward(packed: PackedModel) -> None:
    """Raise a ConfigError if the model cannot be differentiated. The check of a tree has shown that already."""
    names = [name for name, parameter in packed.model.named_parameters() if parameter.requires_grad]
    if names and all(".indexer." in name for name in names):
        raise ConfigError(
            "model: only its indexers would be trained, and those get no gradient. Name other layers in "
            "model.lora.target_modules, or freeze fewer."
        )
    trained = next((parameter for parameter in packed.model.parameters() if parameter.requires_grad), None)
    if packed.packing == "tree" or trained is None:
        return
    with torch.enable_grad(), plain_recurrent_kernels(), _refusing_failure(packed.model, "backward pass fails"):
        states, _ = packed.states(probe_sequences(packed.model)[:1])
        if states.requires_grad:  # It does not if only the output layer is trained.
            torch.autograd.grad(states.sum(), trained, allow_unused=True)


def require_finite_weights(model: Model) -> None:
    """Raise a ConfigError that names a weight with a NaN or an infinity, if the model has one."""
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ConfigError(
                f"model.name_or_path: the weight {plain_name(name)} is not finite. Download the model again, or use an "
                "earlier checkpoint of the run that made it."
            )


@true_fp32()
@torch.no_grad()
@plain_recurrent_kernels()
def is_changed_by_left_padding(model: Model) -> bool:
    """Return whether a language model in fp32 gives other logits when masked tokens precede a sequence."""
    enable_tree_recurrence(model.eval())
    padded = torch.from_numpy(probe_sequences(model)[0][None]).long().to(model.device)
    mask = (torch.arange(padded.shape[1], device=model.device) >= _LEFT_PADDING).long()[None]
    with _refusing_failure(model):
        alone = model(input_ids=padded[:, _LEFT_PADDING:], use_cache=False).logits[0, -1]
        shifted = model(input_ids=padded, attention_mask=mask, use_cache=False).logits[0, -1]
    return bool(alone.isfinite().all()) and not is_close(shifted, alone)


def probe_sequences(model: Model) -> list[Tokens]:
    """Return two sequences with a common prefix and two others, from the middle of the vocabulary."""
    size = base_model_of(model).config.get_text_config().vocab_size
    ids = np.random.RandomState(0).choice(np.arange(size // 4, size // 2 + 1), 24, replace=size < 100)
    return [part.astype(np.int32) for part in (ids[:9], np.concatenate([ids[:4], ids[9:14]]), ids[14:20], ids[20:])]


def _long_sequences(short: list[Tokens]) -> list[Tokens]:
    """Return two sequences that hold several of an indexer's groups of keys, and that branch inside a group."""
    first = np.concatenate(short[::-1])
    return [first, np.concatenate([first[:13], short[0]])]


def _restore_attention(model: BaseModel, stock: str) -> None:
    if stock_attention(model) != attention_implementation(model.config.get_text_config()):
        set_attention(model, stock)


@contextmanager
def _refusing_failure(model: Model, problem: str = "forward pass fails on text alone") -> Iterator[None]:
    """Turn a failure of the model's own code into a ConfigError."""
    try:
        yield
    except Exception as error:  # Models that need an image, or whose config is at odds with itself, fail in any way.
        if isinstance(error, UserError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
            raise
        raise ConfigError(
            f"model.name_or_path: this {base_model_of(model).config.model_type} model's own {problem} "
            f"({type(error).__name__}: {first_line(error)}). Check that plain transformers runs it on token ids, or "
            "choose another model."
        ) from error


@torch.no_grad()
def _features_in_training(packed: PackedModel, plan: PackingPlan, sequence: Tokens) -> tuple[AttentionFeatures, ...]:
    attention = PlainAttention()
    with _refusing_failure(packed.model):
        packed.with_plan(plan, attention).train().states([sequence])
    packed.eval()
    return tuple(attention.features)


def _why_tree_fails(packed: PackedModel, sequences: list[Tokens], expected: Tensor) -> str | None:
    try:
        packed.enable_tree()
        if _differs(packed, sequences, expected):
            return "a test tree gave other outputs than its sequences alone"
        if _leaks(packed, sequences):
            return "in a test tree, one sequence affected another"
    except NotImplementedError as error:
        return first_line(error)
    except Exception as error:  # Models with attention code of their own fail in any number of ways.
        return f"a test tree raised {type(error).__name__}: {first_line(error)}"
    return None


@torch.no_grad()
def _differs(packed: PackedModel, sequences: list[Tokens], expected: Tensor) -> bool:
    states, paths = packed.states(sequences)
    return not is_close(states[np.concatenate(paths)], expected)


@torch.enable_grad()
def _leaks(packed: PackedModel, sequences: list[Tokens]) -> bool:
    """Return whether any sequence depends at all on tokens outside it. No tolerance can hide such a dependence."""
    embedded = []

    def make_leaf(layer: nn.Module, arguments: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with packed.model.get_input_embeddings().register_forward_hook(make_leaf):
        states, paths = packed.states(sequences)
    # Tokens leak forwards along the flat row, so the last sequence shows it, and so does the later of two branches.
    for path in (max(paths, key=lambda path: path[-1]), max(paths[:2], key=lambda path: path[-1])):
        (gradient,) = torch.autograd.grad(states[path].sin().sum(), embedded[0], retain_graph=True)
        if gradient[0, np.setdiff1d(np.arange(len(states)), path)].any():
            return True
    return False
