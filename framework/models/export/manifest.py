"""What a model folder says of itself: ModelScope's `configuration.json`, and a model card."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from framework import __version__
from framework.core.config.modelscope_keys import CONFIGURATION
from framework.core.files import read_json_file
from framework.core.log import format_metric

PIPELINE = "espalier"
"""The name of our pipeline in every task, and of our section of that file."""


@dataclass(frozen=True)
class RunSummary:
    """What an export needs to know of its run, besides the config. A checkpoint keeps it as JSON."""

    step: int
    stop_tokens: list[int]
    max_length: int
    model: str
    """The model that the run started from, as a hub id or an absolute path."""
    hub: str | None = None
    """That model's."""
    chat_template: Any = None
    rows: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Of this step, if it was evaluated."""


def read_manifest(find: Callable[[str], Path | None]) -> dict[str, Any]:
    """Our section of a folder's `configuration.json`, and its `task`."""
    content = read_json_file(path) if (path := find(CONFIGURATION)) else None
    if not isinstance(content, dict) or not isinstance(content.get(PIPELINE), dict):
        return {}
    return {**content[PIPELINE], "task": content.get("task")}


def write_manifest(folder: Path, task: str, cfg: Mapping[str, Any], origin: RunSummary, base_hub: str | None) -> None:
    is_adapter = (folder / "adapter_config.json").exists()
    ours = {
        "version": __version__,
        "step": origin.step,
        "stop_tokens": origin.stop_tokens,
        "chat_template_kwargs": cfg["preprocessor"].get("chat_template_kwargs") or {},
        "base_hub": base_hub if is_adapter else None,
    }
    task = "chat" if (task, cfg.get("task")) == ("text-generation", "chat") else task
    content = {"framework": "pytorch", "task": task, "pipeline": {"type": PIPELINE}, PIPELINE: ours}
    (folder / CONFIGURATION).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    (folder / "README.md").write_text(_card(task, cfg, origin, is_adapter), encoding="utf-8")


def _card(task: str, cfg: Mapping[str, Any], origin: RunSummary, is_adapter: bool) -> str:
    """A card may be published, so it names folders and files without their paths."""
    train, embeds = cfg["train"], task == "sentence-embedding"
    start = origin.model if origin.hub else Path(origin.model).name
    header = {
        "library_name": "sentence-transformers" if embeds else "peft" if is_adapter else "transformers",
        "pipeline_tag": "sentence-similarity" if embeds else "text-generation",
        "tags": ["espalier", train["type"]],
        **({"base_model": start} if origin.hub else {}),
    }
    settings = {
        "Trainer": train["type"],
        "Loss": train["loss"],
        "Data": _data_names(cfg["dataset"]["train"]),
        "Rows": origin.rows,
        "Steps": origin.step,
        "Rows a step": train["dataloader"]["global_batch_size"],
        "Optimizer": train["optimizer"]["type"],
        "Learning rate": train["optimizer"].get("lr"),
        "LoRA": cfg["model"].get("lora"),
        "Seed": train["seed"],
    }
    call = '({"source_sentence": ["Hello"]})["text_embedding"]' if embeds else '("Hello")["text"]'
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {'A LoRA adapter for' if is_adapter else 'A fine-tune of'} {_code(start)}",
        f"Trained with Espalier {__version__}. The licences of that model and of the data apply.",
        "## Use",
        "```python\nfrom framework import pipeline\n\n"
        f'pipeline("{task if embeds else "text-generation"}", model="path/to/this/folder"){call}\n```',
        "## Training",
        _table("Setting", {name: _code(value) for name, value in settings.items() if value is not None}),
    ]
    if origin.metrics:
        results = {_code(name): format_metric(value) for name, value in origin.metrics.items()}
        parts += ["## Validation", _table("Metric", results)]
    return "\n\n".join(parts) + "\n"


def _data_names(given: Any) -> str | None:
    entries = given if isinstance(given, list) else [given] if given else []
    return ", ".join(Path(one["name_or_path"] if isinstance(one, Mapping) else one).name for one in entries) or None


def _table(title: str, rows: Mapping[str, str]) -> str:
    lines = (f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in row)} |" for row in rows.items())
    return "\n".join([f"| {title} | Value |", "|---|---|", *lines])


def _code(value: Any) -> str:
    """A code span that no text can end."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"
