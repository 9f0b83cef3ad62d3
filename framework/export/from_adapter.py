"""Merges a LoRA adapter's folder, from any tool, into its base model."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from framework.config import Auto, Export
from framework.core import ConfigError, Model, Precision, UserError, say
from framework.core.hub import locate
from framework.export.check import load_export, plain_outputs
from framework.export.coverage import check_export_coverage
from framework.export.description import Description
from framework.export.write import Weights, export_to_new_folder, require_empty
from framework.models import ClassifierSource, ModelSource, fingerprint, load_exact, model_source
from framework.models.folder import read_settings
from framework.models.forward.probe import probe_sequences
from framework.models.half_precision import published_precision
from framework.models.manifest import RunSummary, read_manifest
from framework.models.quantization.marks import unmark
from framework.models.saving.weights import SettledExport

# The entry of MODELS for the task of one of our exports, and for peft's task type.
_MODEL_TYPES = {
    **dict.fromkeys(("sentence-embedding", "FEATURE_EXTRACTION"), "embedding"),
    **dict.fromkeys(("reward", "SEQ_CLS"), "sequence-classifier"),
    "text-ranking": "reranker",
    "text-classification": "text-classifier",
}


def merge_adapter(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    dtype: Literal[Auto, Precision] = "auto",
    base_model: str | None = None,
    trust_remote_code: bool = False,
    ignore_tensors: list[str] | str | None = None,
) -> Path:
    """Write the model that the adapter in `path` makes of its base, and return its folder.

    `ignore_tensors` is that of a config's `model` section, and the other arguments are those of `export_checkpoint`. By
    default, the folder lies beside the adapter's. QLoRA's adapter is merged into the weights that its run chose.
    """
    adapter = Path(path).resolve()
    if output is not None:
        require_empty(Path(output))
    source = _adapter_source(
        adapter, base_model, {"trust_remote_code": trust_remote_code, "ignore_tensors": ignore_tensors}
    )
    tokenizer = source.load_tokenizer()
    model = _as_merged_by_run(load_exact(source), source)
    settings = SettledExport.of(Export(dtype=dtype), published_precision(model))
    folder = Path(output or adapter.with_name(f"{adapter.name}-merged-{settings.dtype}"))
    require_empty(folder)
    if source.files.expected_base:
        source.files.check_base_weights(fingerprint(model).base)
    check_export_coverage(model, merge_lora=True)
    stop_tokens = source.files.manifest.get("stop_tokens") or source.default_stop_tokens(tokenizer, None)
    summary = RunSummary(0, stop_tokens, source.default_max_length(tokenizer), source.name)
    weights = Weights(source, model, settings, probe=_unmerged_probe(adapter, source))
    export_to_new_folder(weights, Description(tokenizer, summary, config=None), folder)
    say(f"the merged model is in {folder}")
    return folder


def _adapter_source(adapter: Path, base_model: str | None, options: Mapping[str, Any]) -> ModelSource:
    task = read_manifest(locate(str(adapter)).file).get("task")
    kind = _MODEL_TYPES.get(str(task or read_settings(adapter / "adapter_config.json").get("task_type")), "causal-lm")
    section = {"name_or_path": str(adapter), **options}
    build = partial(model_source, base_location=locate(base_model) if base_model else None)
    source = build({"type": kind, **section})
    try:
        source.check()
        # A reward model of TRL or LLaMA-Factory is a language model's adapter, with a head beside it.
        reward = build({"type": "sequence-classifier", **section})
        if kind == "causal-lm" and isinstance(reward, ClassifierSource) and reward.has_trained_head:
            source = reward
    except ConfigError as error:
        raise UserError(f"{error}\nIf its base model has moved, name that with --model.") from None
    return source.mapped_copy()


def _as_merged_by_run(model: Model, source: ModelSource) -> Model:
    if source.files.manifest.get("merged_into") == "original":
        unmark(model)
    return model


def _unmerged_probe(adapter: Path, source: ModelSource) -> dict[str, Any] | None:
    """Return what the adapter gives on its base in fp32, in the form of `take_probe`, or None if memory is short."""
    if (unmerged := load_export(adapter, source)) is None:
        return None
    _as_merged_by_run(unmerged[1], source)
    ids = np.concatenate(probe_sequences(unmerged[1])).tolist()
    return {"input_ids": ids, "values": plain_outputs(*unmerged, ids), "precision": "fp32"}
