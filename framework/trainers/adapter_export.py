"""Merges a LoRA adapter's folder, from any tool, into its base model."""

import os
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np

from framework.core.config.modelscope_keys import CONFIGURATION
from framework.core.config.schema import Auto, Export, Precision
from framework.core.console import say
from framework.core.errors import ConfigError, UserError
from framework.core.files import read_json_file, write_json_file, writing
from framework.core.hub import locate
from framework.data import Encoder
from framework.models import ModelSource, fingerprint, model_source
from framework.models.export.change import Change
from framework.models.export.coverage import check_export_coverage
from framework.models.export.manifest import PIPELINE, RunSummary, read_manifest
from framework.models.export.weights import SettledExport
from framework.models.forward.probe import probe_sequences
from framework.models.half_precision import published_precision
from framework.models.quantization.marks import mark_quantized
from framework.trainers.checked_export import ExportCheck, export_checked, load_export, plain_outputs, require_empty

# The entry of MODELS for the task of one of our exports, and for peft's task type.
_MODEL_TYPES = {
    **dict.fromkeys(("sentence-embedding", "FEATURE_EXTRACTION"), "embedding"),
    **dict.fromkeys(("reward", "SEQ_CLS"), "sequence-classifier"),
    "text-ranking": "reranker",
}


def merge_adapter(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    dtype: Literal[Auto, Precision] = "auto",
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the model that the adapter in `path` makes of its base, and return its folder.

    The other arguments are those of `export_checkpoint`. By default, the folder lies beside the adapter's.
    """
    adapter = Path(path).resolve()
    if output is not None:
        require_empty(Path(output))
    source = _adapter_source(adapter, base_model, trust_remote_code)
    tokenizer = source.load_tokenizer()
    source.mapped = True
    model = source.complete(source.load_model()).eval()
    settings = SettledExport.of(Export(dtype=dtype), published_precision(model))
    folder = Path(output or adapter.with_name(f"{adapter.name}-merged-{settings.dtype}"))
    require_empty(folder)
    if source.expected_base:
        source.check_base_weights(fingerprint(model))
    if source.frozen_format:
        mark_quantized(model, source.quantization)
    check_export_coverage(model, merge_lora=True)
    check = None
    if (unmerged := load_export(adapter, source)) is not None:
        ids = np.concatenate(probe_sequences(model)).tolist()
        probe = {"input_ids": ids, "values": plain_outputs(*unmerged, ids), "precision": "fp32"}
        check = ExportCheck(source, probe, Change.of(model, {}, merges=True), settings.dtype, is_binding=True)
        del unmerged
    summary = RunSummary(0, _stop_tokens(source, tokenizer), source.default_max_length(tokenizer), source.name)

    def write(stage: Path) -> None:
        source.save(model, tokenizer, summary, stage, settings)
        if source.manifest:
            content = read_json_file(adapter / CONFIGURATION)
            write_json_file(stage / "adapter" / CONFIGURATION, content)
            of_adapter = "base_weights", "quantization"
            content[PIPELINE] = {key: value for key, value in content[PIPELINE].items() if key not in of_adapter}
            content[PIPELINE]["base_hub"] = None
            write_json_file(stage / CONFIGURATION, content)

    with writing(folder, "Free some space, or name another folder."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            export_checked(folder.resolve(), Path(scratch), write, check)
    say(f"the merged model is in {folder}")
    return folder


def _adapter_source(adapter: Path, base_model: str | None, trust_remote_code: bool) -> ModelSource:
    task = read_manifest(locate(str(adapter)).file).get("task")
    kind = _MODEL_TYPES.get(task or read_json_file(adapter / "adapter_config.json").get("task_type"), "causal-lm")
    source = model_source({"type": kind, "name_or_path": str(adapter), "trust_remote_code": trust_remote_code})
    try:
        if base_model:
            source.base_location = locate(base_model)
        source.check()
    except ConfigError as error:
        problem = str(error).removeprefix("model.name_or_path: ")
        raise UserError(f"{problem}\nIf its base model has moved, name that with --model.") from None
    return source


def _stop_tokens(source: ModelSource, tokenizer: Any) -> list[int]:
    if source.task != "text-generation":
        return []
    return source.manifest.get("stop_tokens") or Encoder(tokenizer, None).stop_tokens
