"""What an export says about its run: the summary that it is written from, and its `configuration.json` as read."""

from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from framework.config.modelscope_keys import CONFIGURATION
from framework.models.folder import FindFile, read_settings

# The name of this package's pipeline in every task, and of its section in `configuration.json`.
PIPELINE = "espalier"
_EXPORT_FOLDERS = "output", "output_best", "adapter"


@dataclass(frozen=True)
class RunSummary:
    """What an export needs to know about its run, besides the config.

    Checkpoints store it as JSON, so its field names are part of their format.

    Attributes:
        step: The number of steps that the model has been trained for.
        stop_tokens: The ids of the tokens that end an answer.
        max_length: The run's limit on the tokens of a sequence.
        model: The model that the run started from, as a hub id or an absolute path.
        hub: The hub that this model came from, or None for a local folder.
        chat_template: The tokenizer's template, or its templates by name.
        rows: The number of training rows.
        metrics: The validation metrics of this step, if it was evaluated.
        base_weights: The hash of the weights under an adapter, if they came from `model`'s files.
        origin: If `model` is itself an export, the name of the model that its chain of runs began with.
        optimizer: The `type` and `lr` of an optimizer that the caller built, which replaces the config's.
        merge_rows: Under QLoRA, the tokens of a few rows, on which the two possible merges are compared.
        merged_into: Under QLoRA, which weights the export's adapter was merged into: `original` or `quantized`.
        counts: Sentences on how many rows and tokens were trained, and how many were left out.
        data_settings: What the rows have decided about the model, such as a classifier's classes.
        image_options: The `preprocessor.image` of this run and of those before it, or None if its rows had no images.
    """

    step: int
    stop_tokens: list[int]
    max_length: int
    model: str
    hub: str | None = None
    chat_template: str | dict[str, str] | None = None
    rows: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    base_weights: str | None = None
    origin: str | None = None
    optimizer: dict[str, Any] | None = None
    merge_rows: list[list[str]] | None = None
    merged_into: str | None = None
    counts: list[str] = field(default_factory=list)
    data_settings: dict[str, Any] = field(default_factory=dict)
    image_options: dict[str, Any] | None = None

    @property
    def model_name(self) -> str:
        """The name of `model` without its path. A run's export is named together with its work folder."""
        if self.hub:
            return self.model
        parts = Path(self.model).parts or ("",)
        generic = len(list(takewhile(_EXPORT_FOLDERS.__contains__, reversed(parts))))
        return "/".join(parts[-generic - 1 :]).lstrip("/")


def read_manifest(find: FindFile) -> dict[str, Any]:
    """Return this package's section of a folder's `configuration.json`, with the file's `task`, or else `{}`."""
    content = read_settings(find(CONFIGURATION))
    if not isinstance(content.get(PIPELINE), dict):
        return {}
    return {**content[PIPELINE], "task": content.get("task")}
