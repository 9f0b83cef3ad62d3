"""`Job`: a peer's settings, the config that they become, and an account of which have been used."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from framework.config import Config
from framework.config.lora import split_commas
from framework.config.peer_keys import SAME_VALUE
from framework.convert.image_survey import ImageSurvey
from framework.convert.model_files import ModelFiles
from framework.convert.survey import Survey
from framework.core import UserError, first_line

LLAMA_FACTORY = "LLaMA-Factory"
SWIFT = "ms-swift"
TRL = "TRL"
TRAINERS_OF_KINDS = {
    **dict.fromkeys(("sft", "pt"), "sft-trainer"),
    **dict.fromkeys(("dpo", "orpo", "simpo", "cpo"), "dpo-trainer"),
    "kto": "kto-trainer",
    **dict.fromkeys(("rm", "reward"), "reward-trainer"),
    **dict.fromkeys(("grpo", "rloo"), "grpo-trainer"),
    **dict.fromkeys(("gkd", "distillation"), "distill-trainer"),
    "embedding": "embedding-trainer",
    **dict.fromkeys(("reranker", "generative_reranker"), "reranker-trainer"),
    "seq_cls": "classification-trainer",
}
ONLINE_KINDS = "grpo", "rloo"
# The model of these writes no text.
TEXT_KINDS = "embedding", "reranker", "generative_reranker", "seq_cls"
T = TypeVar("T")


@dataclass
class Job:
    """A peer's job while it is converted.

    Attributes:
        path: The file that it came from.
        peer: The tool that it was written for.
        kind: What it trains, in the peers' words, such as `sft`, `pt`, `dpo` or `rm`.
        given: The settings that the file gives, with their secrets hidden.
        defaults: The value of each setting that the file does not give.
        is_megatron: Whether it is for ms-swift's `megatron` command, whose defaults and layer names are its own.
        processes: The number of processes, if the file says.
        environment: The variables that the file sets.
        taken: The names of the settings that have been dealt with.
        model_files: The model that the job names.
        rows: What its training rows have.
        images: What the images of all its rows have, with those for validation.
        epoch_rows: The number of rows that it trains in an epoch, or 0 if they could not be read.
        unconverted: For each setting that would change the result and is not carried over, its value and the reason.
        not_needed: The settings that the file gives, and that change no result.
        notes: What the user should know, and what changes no result.
    """

    path: Path
    peer: str
    kind: str
    given: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    is_megatron: bool = False
    processes: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    config: Config = field(default_factory=Config)
    taken: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    model_files: ModelFiles | None = None
    rows: Survey = field(default_factory=Survey)
    images: ImageSurvey = field(default_factory=ImageSurvey)
    epoch_rows: int = 0
    unconverted: dict[str, str] = field(default_factory=dict)
    not_needed: list[str] = field(default_factory=list)

    def take(self, *names: str) -> Any:
        """Return the value of the first of these settings that is given, or else its default, or else None."""
        self.taken.update(names)
        values = [settings.get(name) for settings in (self.given, self.defaults) for name in names]
        return next((value for value in values if value is not None), None)

    def number(self, *names: str) -> Any:
        """Return what `take` does, which must be a number or None. A whole number becomes an int."""
        value = self.take(*names)
        with suppress(ValueError):
            value = float(value) if isinstance(value, str) else value
        if value is not None and not (type(value) is int or (type(value) is float and math.isfinite(value))):
            name = next(name for name in names if name in self.given)
            raise UserError(f"{self.path}: {name} is {value!r}. Write a number there.")
        return int(value) if isinstance(value, float) and value.is_integer() else value

    def items(self, *names: str) -> list[Any]:
        """Return what `take` does as a list. Text is split at its commas."""
        value = self.take(*names)
        if value is None:
            return []
        items: list[object] = []
        for one in value if isinstance(value, list) else [value]:
            items += split_commas(one) if isinstance(one, str) else [one]
        return items

    def put(self, key: str, value: object) -> None:
        """Set a dotted key of the config, unless `value` is None."""
        if value is not None:
            self.config.merge_from_dict({key: value})

    def carry(self, *names: str) -> None:
        """Copy a setting, which may have several `names`, to the key that `SAME_VALUE` gives for it."""
        self.put(SAME_VALUE[names[0]], self.take(*names))

    def leave(self, name: str, reason: str) -> None:
        """Record that a setting would change the result and is not carried over. `reason` is a clause."""
        self.taken.add(name)
        value = self.kind if name == "trainer" else self.take(name)
        shown = "not set" if value is None else json.dumps(value, ensure_ascii=False, default=str)
        earlier = self.unconverted.get(name)
        if earlier is None:
            self.unconverted[name] = f"{shown}: {reason}."
        elif reason not in earlier:
            self.unconverted[name] = f"{earlier} Also, {reason}."

    def from_model(self, read: Callable[[ModelFiles], T]) -> T | None:
        """Return what `read` finds in the model's files. If they cannot be had, the model is left unconverted."""
        name = "model" if "model" in self.given else "model_name_or_path"
        if self.model_files is None or name in self.unconverted:
            return None
        try:
            return read(self.model_files)
        except (OSError, UserError) as error:
            self.leave_unread(name, error)
            return None

    def leave_unread(self, name: str, error: Exception) -> None:
        """Record that the files which a setting names could not be read."""
        self.leave(
            name,
            f"some of what {self.peer} does depends on its files, which could not be read ({first_line(error)}). "
            "Convert the job where they can be",
        )

    @property
    def model_config(self) -> Mapping[str, Any]:
        """The model's `config.json`, which is empty if it cannot be had."""
        return self.from_model(lambda files: files.config) or {}

    @property
    def model_type(self) -> str:
        """The type of the whole model, where `model_config` has that of its language model. It may be empty."""
        return self.from_model(lambda files: files.whole_config.get("model_type")) or ""

    @property
    def data_setting(self) -> str:
        """The name of the setting that gives the training data."""
        default = "dataset_name" if self.peer == TRL else "dataset"
        return next((name for name in ("datasets", "train_dataset") if self.given.get(name)), default)
