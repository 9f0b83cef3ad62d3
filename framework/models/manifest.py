"""What an export says about its run: the summary that it is written from, and its `configuration.json` as read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from framework.config.modelscope_keys import CONFIGURATION
from framework.core.files import read_json_file

PIPELINE = "espalier"
"""The name of this package's pipeline in every task, and of its section in `configuration.json`."""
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
