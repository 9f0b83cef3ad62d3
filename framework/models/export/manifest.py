"""Reads and writes the files that describe an exported folder: ModelScope's `configuration.json`, and a model card."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from framework import __version__
from framework.core.config.modelscope_keys import CONFIGURATION
from framework.core.files import read_json_file, write_json_file
from framework.core.log import format_metric

PIPELINE = "espalier"
"""The name of this package's pipeline in every task, and of its section in `configuration.json`."""
# For each task, the library and the hub's tag of a merged export, and a call of its pipeline.
_TASKS = {
    "text-generation": ("transformers", "text-generation", '("Hello")["text"]'),
    "sentence-embedding": (
        "sentence-transformers",
        "sentence-similarity",
        '({"source_sentence": ["Hello"]})["text_embedding"]',
    ),
    "text-ranking": (
        "sentence-transformers",
        "text-ranking",
        '({"source_sentence": "Where?", "sentences_to_compare": ["Here."]})["scores"]',
    ),
    "reward": (
        "transformers",
        "text-classification",
        '([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])["score"]',
    ),
}
_EXPORT_FOLDERS = "output", "output_best", "adapter"


@dataclass(frozen=True)
class RunSummary:
    """What an export needs to know about its run, besides the config.

    Checkpoints store it as JSON, so its field names are part of their format.
    """

    step: int
    stop_tokens: list[int]
    max_length: int
    model: str
    """The model that the run started from, as a hub id or an absolute path."""
    hub: str | None = None
    """The hub that this model came from, or None for a local folder."""
    chat_template: Any = None
    rows: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The validation metrics of this step, if it was evaluated."""
    base_weights: str | None = None
    """The hash of the weights under an adapter, if they came from `model`'s files."""
    origin: str | None = None
    """If `model` is itself an export, the name of the model that its chain of runs began with."""
    optimizer: dict[str, Any] | None = None
    """The `type` and `lr` of an optimizer that the caller built, which replaces the config's."""

    @property
    def model_name(self) -> str:
        """The name of `model` without its path. A run's export is named together with its work folder."""
        if self.hub:
            return self.model
        parts = Path(self.model).parts or ("",)
        generic = len(list(takewhile(_EXPORT_FOLDERS.__contains__, reversed(parts))))
        return "/".join(parts[-generic - 1 :]).lstrip("/")


def read_manifest(find: Callable[[str], Path | None]) -> dict[str, Any]:
    """Return this package's section of a folder's `configuration.json`, with the file's `task`, or else `{}`."""
    path = find(CONFIGURATION)
    content = read_json_file(path) if path else None
    if not isinstance(content, dict) or not isinstance(content.get(PIPELINE), dict):
        return {}
    return {**content[PIPELINE], "task": content.get("task")}


def write_manifest(folder: Path, task: str, cfg: Mapping[str, Any], run: RunSummary, base_hub: str | None) -> None:
    """Write `configuration.json` and the model card. `base_hub` tells an adapter where to look for its base model."""
    is_adapter = (folder / "adapter_config.json").exists()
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
    _model_card(cfg, run, task if task in _TASKS else "text-generation", is_adapter).save(folder / "README.md")


def _model_card(cfg: Mapping[str, Any], run: RunSummary, task: str, is_adapter: bool) -> Any:
    from huggingface_hub import ModelCard, ModelCardData

    library, tag, _ = _TASKS[task]
    metadata = ModelCardData(
        library_name="peft" if is_adapter and library == "transformers" else library,
        pipeline_tag=tag,
        tags=["espalier", cfg["train"]["type"]],
        base_model=run.model if run.hub else None,
    )
    front_matter = metadata.to_yaml(original_order=["library_name", "pipeline_tag", "tags", "base_model"])
    # The text holds names that users chose, so it must not go through `ModelCard.from_template` as a Jinja template.
    return ModelCard(f"---\n{front_matter}\n---\n\n{_card_text(cfg, run, task, is_adapter)}\n")


def _card_text(cfg: Mapping[str, Any], run: RunSummary, task: str, is_adapter: bool) -> str:
    """Return the card's Markdown. A card may be published, so it names folders and files without their paths."""
    train = cfg["train"]
    optimizer = run.optimizer or train["optimizer"]
    base_name = run.model_name if is_adapter else run.origin or run.model_name
    settings = {
        "Started from": run.model_name if run.origin else None,
        "Trainer": train["type"],
        "Loss": train["loss"],
        "Data": _data_names(cfg["dataset"]["train"]),
        "Rows": run.rows,
        "Steps": run.step,
        "Rows a step": train["dataloader"]["global_batch_size"],
        "Optimizer": optimizer["type"],
        "Learning rate": optimizer.get("lr"),
        "LoRA": cfg["model"].get("lora"),
        "Quantization of the base model": cfg["model"].get("quantization"),
        "Seed": train["seed"],
    }
    call = _TASKS[task][2]
    paragraphs = [
        f"# {'A LoRA adapter for' if is_adapter else 'A fine-tune of'} {_code_span(base_name)}",
        f"Trained with Espalier {__version__}. The licences of that model and of the data apply.",
        "## Use",
        f'```python\nfrom framework import pipeline\n\npipeline("{task}", model="path/to/this/folder"){call}\n```',
        "## Training",
        _table("Setting", {name: _code_span(value) for name, value in settings.items() if value is not None}),
    ]
    if run.metrics:
        results = {_code_span(name): format_metric(value) for name, value in run.metrics.items()}
        paragraphs += ["## Validation", _table("Metric", results)]
    return "\n\n".join(paragraphs)


def _data_names(entries: Any) -> str | None:
    if not entries:
        return None
    if not isinstance(entries, list):
        entries = [entries]
    paths = [entry["name_or_path"] if isinstance(entry, Mapping) else entry for entry in entries]
    return ", ".join(Path(path).name for path in paths) or None


def _table(title: str, values: Mapping[str, str]) -> str:
    lines = [f"| {title} | Value |", "|---|---|"]
    for cells in values.items():
        name, value = (cell.replace("|", r"\|") for cell in cells)
        lines.append(f"| {name} | {value} |")
    return "\n".join(lines)


def _code_span(value: Any) -> str:
    """Return `value` as Markdown code on one line, with a fence that no backticks inside it can close."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"
