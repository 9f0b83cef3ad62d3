"""Writes ModelScope's `configuration.json` of an export, which `models/manifest.py` reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework import __version__
from framework.config.modelscope_keys import CONFIGURATION
from framework.core.files import read_json_file, write_json_file
from framework.export.model_card import write_model_card
from framework.models.manifest import PIPELINE, RunSummary


def write_manifest(folder: Path, task: str, cfg: Mapping[str, Any], run: RunSummary, base_hub: str | None) -> None:
    """Write `configuration.json` and the model card. `base_hub` tells an adapter where to look for its base model."""
    is_adapter = (folder / "adapter_config.json").exists()
    write_model_card(folder, cfg, run, task, is_adapter)
    if task == "text-generation" and cfg.get("task") == "chat":
        task = "chat"
    section = {
        "version": __version__,
        "step": run.step,
        "stop_tokens": run.stop_tokens,
        "chat_template_kwargs": cfg["preprocessor"].get("chat_template_kwargs") or {},
        "base_hub": base_hub if is_adapter else None,
        "origin": run.origin or run.model_name,
    }
    if is_adapter and run.base_weights:
        section["base_weights"] = run.base_weights
    if is_adapter and cfg["model"].get("quantization"):
        section["quantization"] = cfg["model"]["quantization"]
    content = {"framework": "pytorch", "task": task, "pipeline": {"type": PIPELINE}, PIPELINE: section}
    write_json_file(folder / CONFIGURATION, content)


def copy_adapter_manifest(adapter: Path, folder: Path) -> None:
    """Give the merged model in `folder` the `configuration.json` of the `adapter` that it was made from."""
    content = read_json_file(adapter / CONFIGURATION)
    write_json_file(folder / "adapter" / CONFIGURATION, content)
    merged = {key: value for key, value in content[PIPELINE].items() if key not in ("base_weights", "quantization")}
    write_json_file(folder / CONFIGURATION, {**content, PIPELINE: {**merged, "base_hub": None}})
