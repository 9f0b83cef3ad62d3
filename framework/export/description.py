"""Writes what an export says about itself: ModelScope's `configuration.json`, and the model card.

A card may be published, so it names folders and files without their paths.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework import __version__
from framework.config.modelscope_keys import CONFIGURATION
from framework.core import Tokenizer
from framework.core.files import read_json_file, write_json_file
from framework.core.log import format_metric
from framework.core.secret import without_secrets
from framework.models import ModelSource, base_model_of
from framework.models.loading.processor_files import write_image_options
from framework.models.manifest import PIPELINE, RunSummary
from framework.models.towers import is_multimodal, kept_tower_names

_KEYS_OF_ADAPTERS = "base_weights", "quantization", "adapts_towers"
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
    "text-classification": ("transformers", "text-classification", '("Hello")["labels"]'),
    "reward": (
        "transformers",
        "text-classification",
        '([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}])["score"]',
    ),
}
_QUESTION = '{"role": "user", "content": "<image>What is this?"}'
# For a model that was trained on images: the hub's tag, the pipeline's task, its messages, and the way to its result.
_TASKS_WITH_IMAGES = {
    "text-generation": ("image-text-to-text", "chat", _QUESTION, '["message"]["content"]'),
    "reward": (
        "text-classification",
        "reward",
        _QUESTION + ', {"role": "assistant", "content": "A cat."}',
        '["score"]',
    ),
}


@dataclass(frozen=True)
class Description:
    """All that an export holds besides the weights.

    Attributes:
        tokenizer: The run's tokenizer.
        summary: Facts about the run.
        config: The run's config as JSON values, for `configuration.json` and the model card, or None without a run.
    """

    tokenizer: Tokenizer
    summary: RunSummary
    config: Mapping[str, Any] | None


def write_description(description: Description, source: ModelSource, folders: list[Path]) -> None:
    """Describe the model or the adapter in each of `folders`. Without a run, the source's own description is copied."""
    cfg = description.config
    run = description.summary
    for folder in folders:
        is_adapter = (folder / "adapter_config.json").exists()
        if cfg is not None:
            if options := cfg["preprocessor"].get("image"):
                write_image_options(folder, source.config, options)
            _write_model_card(folder, cfg, run, source.task, is_adapter)
            write_json_file(folder / CONFIGURATION, _manifest(source, cfg, run, is_adapter))
        elif source.files.manifest:
            content = read_json_file(Path(source.name, CONFIGURATION))
            if not is_adapter:  # A merged model has no base.
                kept = {key: value for key, value in content[PIPELINE].items() if key not in _KEYS_OF_ADAPTERS}
                content[PIPELINE] = kept | {"base_hub": None}
            write_json_file(folder / CONFIGURATION, content)


def _manifest(source: ModelSource, cfg: Mapping[str, Any], run: RunSummary, is_adapter: bool) -> dict[str, Any]:
    section = {
        "version": __version__,
        "step": run.step,
        "stop_tokens": run.stop_tokens,
        "chat_template_kwargs": without_secrets(cfg["preprocessor"].get("chat_template_kwargs") or {}),
        "base_hub": source.files.base_location.hub if is_adapter and source.files.is_located else None,
        "origin": run.origin or run.model_name,
    }
    if is_adapter and run.base_weights:
        section["base_weights"] = run.base_weights
    if is_adapter and cfg["model"].get("quantization"):
        section["quantization"] = cfg["model"]["quantization"]
    if is_adapter and is_multimodal(source.config) and kept_tower_names(base_model_of(source.meta_model)):
        section["adapts_towers"] = True
    if system_prompt := cfg["preprocessor"].get("system_prompt"):
        section["system_prompt"] = system_prompt
    if templates := cfg["dataset"].get("templates"):
        section["templates"] = templates
    if run.image_options:
        section["image_options"] = run.image_options
    if run.data_settings:
        section["data_settings"] = run.data_settings
    if run.merged_into:
        section["merged_into"] = run.merged_into
    task = "chat" if source.task == "text-generation" and cfg.get("task") == "chat" else source.task
    return {"framework": "pytorch", "task": task, "pipeline": {"type": PIPELINE}, PIPELINE: section}


def _write_model_card(folder: Path, cfg: Mapping[str, Any], run: RunSummary, task: str, is_adapter: bool) -> None:
    from huggingface_hub import ModelCard, ModelCardData

    if task not in _TASKS:  # A registered source may name its own.
        task = "text-generation"
    library, tag, call = _TASKS[task]
    usage = f'pipeline("{task}", model="path/to/this/folder"){call}'
    if run.image_options is not None and task in _TASKS_WITH_IMAGES:
        tag, task, messages, result = _TASKS_WITH_IMAGES[task]
        usage = (
            f'pipe = pipeline("{task}", model="path/to/this/folder")\nmessages = [{messages}]\n'
            f'pipe({{"messages": messages, "images": ["photo.jpg"]}}){result}'
        )
    metadata = ModelCardData(
        library_name="peft" if is_adapter and library == "transformers" else library,
        pipeline_tag=tag,
        tags=["espalier", cfg["train"]["type"]],
        base_model=run.model if run.hub else None,
    )
    front_matter = metadata.to_yaml(original_order=["library_name", "pipeline_tag", "tags", "base_model"])
    # The text holds names that users chose, so it must not go through `ModelCard.from_template` as a Jinja template.
    text = _card_text(cfg, run, usage, is_adapter)
    ModelCard(f"---\n{front_matter}\n---\n\n{text}\n").save(folder / "README.md")


def _card_text(cfg: Mapping[str, Any], run: RunSummary, usage: str, is_adapter: bool) -> str:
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
        "Options for images": run.image_options or None,
        "Merged into": f"the {run.merged_into} weights" if run.merged_into and not is_adapter else None,
        "Seed": train["seed"],
    }
    paragraphs = [
        f"# {'A LoRA adapter for' if is_adapter else 'A fine-tune of'} {_code_span(base_name)}",
        f"Trained with Espalier {__version__}. The licences of that model and of the data apply.",
        "## Use",
        f"```python\nfrom framework import pipeline\n\n{usage}\n```",
        "## Training",
        _table("Setting", {name: _code_span(value) for name, value in settings.items() if value is not None}),
    ]
    if run.counts:
        paragraphs += ["## Data", "\n".join(f"- {_code_span(line)}" for line in run.counts)]
    if run.metrics:
        results = {_code_span(name): format_metric(value) for name, value in run.metrics.items()}
        paragraphs += ["## Validation", _table("Metric", results)]
    return "\n\n".join(paragraphs)


def _data_names(entries: object) -> str | None:
    if not entries:
        return None
    listed: list[Any] = entries if isinstance(entries, list) else [entries]
    paths = [entry["name_or_path"] if isinstance(entry, Mapping) else entry for entry in listed]
    return ", ".join(Path(path).name for path in paths) or None


def _table(title: str, values: Mapping[str, str]) -> str:
    rows = [" | ".join(cell.replace("|", r"\|") for cell in cells) for cells in values.items()]
    return "\n".join([f"| {title} | Value |", "|---|---|", *(f"| {row} |" for row in rows)])


def _code_span(value: object) -> str:
    """Return `value` as Markdown code on one line, with a fence that no backticks inside it can close."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"
