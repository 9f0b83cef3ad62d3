"""Records what the model under training gives for a few fixed tokens, so that an export can be checked against it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from framework.core.runtime.true_fp32 import true_fp32
from framework.data import Example, TokenBudget, TokenSequence
from framework.engine.engine import Engine
from framework.engine.loading import LoadedModel
from framework.models import Embedder, Head, PackedModel
from framework.models.forward.compile import uncompiled
from framework.models.forward.heads.distillation import StudentHead
from framework.models.forward.heads.labels import FullLogitsHead, LabelHead, LinearLabelHead
from framework.models.forward.heads.pooling import PoolingHead
from framework.models.forward.heads.scalar import CrossEncoderHead, LastTokenHead, ScalarHead
from framework.models.forward.image_check import probe_sequence
from framework.models.forward.probe import probe_sequences
from framework.models.vision.encoding import Vision

_MOST_VALUES = 64
_BUILT_IN_HEADS = FullLogitsHead, LinearLabelHead, StudentHead, PoolingHead, ScalarHead, LastTokenHead, CrossEncoderHead


def take_probe(engine: Engine, model: LoadedModel | None = None) -> dict[str, Any] | None:
    """Return the tokens, the outputs and their precision as JSON values. All ranks call it together.

    A model that sees images also has `image_values`, which are the outputs for those tokens after an image.
    Return None for a head of the user's own, whose outputs an export's plain head would not give.
    """
    model = model or engine.load()
    packed = model.packed
    strategy = model.strategy
    if type(packed) not in (Embedder, PackedModel) or type(packed.head) not in _BUILT_IN_HEADS:
        return None
    ids = np.concatenate(probe_sequences(packed.model))[: max(2, engine.workload.longest_sequence)].tolist()
    rows = probe_rows(ids, packed)
    was_training = strategy.training
    head = packed.head.without_temperature() if isinstance(packed.head, LabelHead) else packed.head
    with packed.using_head(head), true_fp32(), uncompiled():
        budget = TokenBudget(len(ids))
        values = {name: strategy.eval().collect([row], strategy.cut([row], budget)) for name, row in rows.items()}
    strategy.train(was_training)
    outputs = {name: probe_values(own) for name, own in values.items()}
    return {"input_ids": ids, **outputs, "precision": engine.runtime.precision}


def probe_rows(input_ids: Sequence[int], packed: PackedModel) -> dict[str, Example]:
    """Return the rows of a probe, by the names under which it holds their outputs."""
    row = probe_row(input_ids, packed.head)
    return {"values": row} | ({} if packed.vision is None else {"image_values": _after_image(row, packed.vision)})


def probe_row(input_ids: Sequence[int], head: Head) -> Example:
    """Return the probe as a row: with every token pooled, every token but the first a label, or its prefixes scored."""
    if isinstance(head, ScalarHead):
        whole = TokenSequence(np.array(input_ids, np.int32), np.zeros(len(input_ids), bool))
        return Example(0, "the probe", [[whole[:length]] for length in range(len(whole), 1, -3)])
    trained = np.ones(len(input_ids), bool)
    trained[0] = isinstance(head, PoolingHead)
    return Example(0, "the probe", [[TokenSequence(np.array(input_ids, np.int32), trained)]])


def _after_image(row: Example, vision: Vision) -> Example:
    start = probe_sequence(vision, "A {} ", vision.processor.probe_images[:1])

    def after_image(one: TokenSequence) -> TokenSequence:
        ids = np.concatenate([start.input_ids, one.input_ids])
        return replace(start, input_ids=ids, trained=np.concatenate([start.trained, one.trained]))

    return replace(row, answers=[list(map(after_image, answer)) for answer in row.answers])


def probe_values(outputs: Tensor) -> list[float]:
    return outputs.flatten()[:_MOST_VALUES].float().tolist()
