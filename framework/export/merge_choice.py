"""Chooses the weights that QLoRA's adapter is merged into: the original ones, or the quantized ones that it trained on.

The original weights usually give the better model, since they lack the damage of quantizing. But an adapter may have
come to rely on that damage, so both merges are tried on rows of the run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core import Model, say
from framework.data import Batch, Example
from framework.export.check import outputs_problem, plain_model, probe_outputs
from framework.export.description import Description
from framework.models import ModelSource, PackedModel, RerankerSource
from framework.models.forward.heads.labels import LabelHead
from framework.models.quantization.marks import copy_sharing_weights, unmark
from framework.run.merge_rows import read_sequence

_INFONCE_TEMPERATURE = 0.05


class _Trial(NamedTuple):
    """What one merge gives: its `loss` on the rows, if there are any, and its `outputs` for the probe's tokens."""

    loss: float | None
    outputs: dict[str, list[float]]


def choose_merge(
    source: ModelSource, model: Model, description: Description, probe: Mapping[str, Any] | None
) -> tuple[Description, Mapping[str, Any] | None]:
    """Settle which weights `model` is saved with, and return the description and the probe of that export.

    Args:
        source: The run's model.
        model: The trained adapter on the weights of the base model's files. If it is to be merged into these as they
            are, it loses its marks for quantization.
        description: The export's. Without a run's config or quantization, there is nothing to choose.
        probe: What `take_probe` returned for the trained model.
    """
    if source.quantization is None or description.config is None or not source.saves_stock_files:
        return description, probe
    wanted = description.config["train"].get("export", {}).get("merge_into", "auto")
    rows = (description.summary.merge_rows or []) if wanted == "auto" else []
    if probe is None or not (rows or wanted == "original"):
        if wanted != "original":
            return _merged_into("quantized", description), probe
        unmark(model)
        return _merged_into("original", description), None
    quantized = _try(source, model, rows, probe, is_quantized=True)
    if outputs_problem(
        probe, quantized.outputs["values"], "fp32"
    ):  # This is not the trained model, as the check will report.
        return _merged_into("quantized", description), probe
    original = _try(source, model, rows, probe, is_quantized=False)
    if original.loss is not None and quantized.loss is not None:
        wanted = "original" if original.loss < quantized.loss else "quantized"
        say(
            f"merging into the {wanted} weights: on {len(rows):,} rows, the loss is {original.loss:.4f} with the "
            f"original ones and {quantized.loss:.4f} with the quantized ones"
        )
    if wanted == "quantized":
        return _merged_into(wanted, description), probe
    unmark(model)
    return _merged_into(wanted, description), {"input_ids": probe["input_ids"], **original.outputs, "precision": "fp32"}


def _merged_into(weights: str, description: Description) -> Description:
    return replace(description, summary=replace(description.summary, merged_into=weights))


def _try(
    source: ModelSource, model: Model, rows: Sequence[Sequence[str]], probe: Mapping[str, Any], is_quantized: bool
) -> _Trial:
    twin = copy_sharing_weights(model)
    if not is_quantized:
        unmark(twin)
    with plain_model(source, twin) as packed:
        outputs = [torch.cat([_outputs(packed, text) for text in row]) for row in rows]
        loss = float(_loss(source, outputs)) if rows else None
        return _Trial(loss, probe_outputs(packed, probe["input_ids"]))


def _outputs(packed: PackedModel, text: str) -> Tensor:
    sequence = read_sequence(text)
    if isinstance(packed.head, LabelHead):
        sequence.trained[0] = False  # Nothing predicts the first token of a row that was cut.
    return packed(Batch([Example(0, "", [[sequence]])]))


def _loss(source: ModelSource, rows: list[Tensor]) -> Tensor:
    """Return the plainest loss for this kind of model, given its outputs for each of `merge_rows`."""
    if source.task == "text-generation":
        return -torch.cat(rows).mean()
    if source.task == "sentence-embedding":
        queries, positives = F.normalize(torch.stack(rows), dim=-1).unbind(1)
        return F.cross_entropy(queries @ positives.T / _INFONCE_TEMPERATURE, torch.arange(len(rows)))
    scores = source.document_scores(torch.cat(rows)) if isinstance(source, RerankerSource) else torch.cat(rows)
    return -F.logsigmoid(scores[0::2] - scores[1::2]).mean()
