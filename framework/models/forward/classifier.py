"""The packed model of sequence classifiers, among them reward models and cross-encoders."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import nn

from framework.core import Model, warn
from framework.core.runtime.device import Runtime, pick_runtime
from framework.core.runtime.true_fp32 import true_fp32
from framework.data import Batch, Example, TokenSequence
from framework.models.forward.closeness import is_close
from framework.models.forward.heads.scalar import CrossEncoderHead, LastTokenHead, ScalarHead
from framework.models.forward.packed import PackedModel
from framework.models.forward.probe import (
    choose_packing,
    probe_sequences,
    require_backward,
    require_finite_weights,
)
from framework.models.lora import base_model_of
from framework.models.patches.recurrent import enable_tree_recurrence, plain_recurrent_kernels


def plain_classifier(model: Model, runtime: Runtime, is_decoder: bool) -> PackedModel:
    """Wrap a classifier so that it scores each sequence with its own forward pass."""
    return PackedModel(model, runtime, "single", ScalarHead(model, _takes_types(model, is_decoder)))


def build_classifier(model: Model, runtime: Runtime, longest: int, is_decoder: bool) -> PackedModel:
    """Wrap a classifier, which is in fp32 on its device, in the fastest way that gives its own scores."""
    fp32 = pick_runtime(runtime.device.type, "fp32")
    head_class = LastTokenHead if is_decoder else CrossEncoderHead
    head = head_class(model.eval(), _takes_types(model, is_decoder))
    enable_tree_recurrence(model)
    with _without_zero_head(model):
        plain = plain_classifier(model, fp32, is_decoder)
        is_known = _has_same_scores(PackedModel(model, fp32, "single", head), plain)
    if not is_known:
        require_finite_weights(model)
        warn("this model's head is of an unknown kind, so it runs one sequence at a time: the same result, but slower.")
        return plain_classifier(model, runtime, is_decoder)
    packed = PackedModel(model, runtime, "single", head)
    choose_packing(packed, longest)
    require_backward(packed)
    return packed


def score_weight(model: Model) -> nn.Parameter | None:
    """Return the matrix that gives a classifier's scores, if it has one. Under LoRA, that is the copy that trains."""
    base = base_model_of(model)
    in_body = set(base.base_model.parameters())
    matrices = [weight for weight in base.parameters() if weight.ndim == 2 and weight not in in_body]
    found = [weight for weight in matrices if len(weight) == base.config.num_labels]
    return found[-1] if found else None


@contextmanager
def _without_zero_head(model: Model) -> Iterator[None]:
    """Give a head that is still zero other values for a while, since its scores would hide any difference."""
    weight = score_weight(model)
    if weight is None or weight.any():
        yield
        return
    zeros = weight.data
    weight.data = torch.linspace(-1, 1, zeros.numel()).view_as(zeros).to(zeros)
    try:
        yield
    finally:
        weight.data = zeros


def _takes_types(model: Model, is_decoder: bool) -> bool:
    return not is_decoder and "token_type_ids" in inspect.signature(base_model_of(model).forward).parameters


@torch.no_grad()
@true_fp32()
@plain_recurrent_kernels()
def _has_same_scores(packed: PackedModel, plain: PackedModel) -> bool:
    row = Example(0, "", [[TokenSequence(ids, np.zeros(len(ids), bool))] for ids in probe_sequences(plain.model)])
    expected = plain(Batch([row]))
    with suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return is_close(packed(Batch([row])), expected)
    return False
