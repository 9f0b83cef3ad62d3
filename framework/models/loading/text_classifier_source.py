"""The source of classifiers with named classes."""

import copy
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from framework.config import Auto, Export, Name
from framework.core import BaseModel, Capability, ConfigError, Model, ModelConfig, Tokenizer, declares
from framework.data.classes import Classes
from framework.models.forward.classifier import score_weight
from framework.models.loading.classifier_source import ClassifierSource, NewHead
from framework.models.loading.source import MODELS
from framework.models.lora import base_model_of
from framework.models.manifest import RunSummary

_MULTI_LABEL = "multi_label_classification"


@MODELS.register_module(module_name="text-classifier")
class TextClassifierSource(ClassifierSource):
    """A model that gives a sequence a score for each class. One without such a head gets a new one.

    Args:
        name_or_path: A folder, or a model's id on a hub.
        labels: The names of the classes, in order. The default is those of the model's head, or else of the rows.
        new_head: What the last layer of a new head starts as. `auto` is `zero` on a decoder and `random` on an encoder.
            With any other value, a head for other classes than the rows' is replaced.
        **arguments: The other arguments of `ModelSource`.
    """

    task = "text-classification"
    export_type = "text-classifier"

    def __init__(
        self,
        name_or_path: Name,
        labels: list[Name] | None = None,
        new_head: Literal[Auto, NewHead] = "auto",
        **arguments: Any,
    ) -> None:
        super().__init__(name_or_path, new_head="random" if new_head == "auto" else new_head, **arguments)
        self.labels = labels
        self.may_replace_head = new_head != "auto"
        if labels is not None and len(set(labels)) < max(2, len(labels)):
            raise ValueError("labels should be two or more different names.")

    @cached_property
    def saved_classes(self) -> Classes | None:
        """The classes of the head that the model or its adapter has been saved with, if it has one."""
        if self.loaded is not None:
            return _classes_of(base_model_of(self.loaded).config)
        if self.files.adapter is not None and (settings := self.files.manifest.get("data_settings")):
            return _classes_in(settings)
        return self._classes_of_base

    @property
    def _classes_of_base(self) -> Classes | None:
        return _classes_of(self.files.config) if super()._loads_head else None

    @property
    def classes(self) -> Classes | None:
        """The classes that the model is loaded with. Without a saved head, they are known once the rows are read."""
        return _classes_in(self.data_settings) if self.data_settings else self.saved_classes

    @property
    def takes_chats(self) -> bool:
        """Whether the model's inputs go through its chat template."""
        return bool((self.data_settings or self.files.manifest.get("data_settings") or {}).get("takes_chats"))

    def use_classes(self, classes: Classes, takes_chats: bool) -> None:
        """Load the model with these classes, and record them with its run."""
        settings = {"labels": list(classes.names), "multi_label": classes.is_multi_label, "takes_chats": takes_chats}
        self.take_data_settings(settings)

    @cached_property
    def published_config(self) -> ModelConfig:
        config = copy.deepcopy(self.files.config)
        if self.classes is not None:
            _describe(config, self.classes)
        return config

    @property
    def _loads_head(self) -> bool:
        saved = self._classes_of_base
        return saved is not None and (self.classes is None or fits_head(self.classes, saved))

    @property
    def _head_seed(self) -> int:
        """A head that replaces another must not be the draw that the model has been trained to fit."""
        replaced = self._classes_of_base
        return 0 if replaced is None else zlib.crc32(repr(replaced.names).encode())

    @property
    def _starts_at_zero(self) -> bool:
        return super()._starts_at_zero if self.may_replace_head else self.is_decoder

    @property
    def has_new_head(self) -> bool:
        return self.loaded is None and self.files.adapter is None and not self._loads_head

    def _check_label_count(self) -> None:
        """Any number suits it, since a head can be replaced."""

    def _account_for(self, model: BaseModel, report: Mapping[str, Any]) -> None:
        """The last layer of a head for other classes counts as missing, and so is drawn anew."""
        if self._classes_of_base is not None and not self._loads_head:
            weight = score_weight(model)
            layer = next(name for name, one in model.named_parameters() if one is weight).removesuffix("weight")
            replaced = [name for name, _ in model.named_parameters() if name.startswith(layer)]
            for tensor in map(model.get_parameter, replaced):
                tensor.data = torch.zeros(tensor.shape)
            mismatched = [one for one in report["mismatched_keys"] if one[0] not in replaced]
            report = {**report, "mismatched_keys": mismatched, "missing_keys": {*report["missing_keys"], *replaced}}
        super()._account_for(model, report)

    def complete(self, model: Model) -> Model:
        config = base_model_of(model).config
        if self.classes is not None:
            if config.num_labels != len(self.classes.names):
                raise ConfigError(
                    f"{self.key}: your code has built a head for {config.num_labels} classes, and there are "
                    f"{len(self.classes.names)}: {self.classes}. Give it that num_labels."
                )
            _describe(config, self.classes)
        return super().complete(model)

    def default_max_length(self, tokenizer: Tokenizer, ceiling: int | None = None) -> int:
        return min(super().default_max_length(tokenizer, ceiling), tokenizer.model_max_length)

    @declares(Capability.STANDARD_EXPORT)
    def save(self, model: Model, tokenizer: Tokenizer, origin: RunSummary, folder: Path, how: Export) -> None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.model_max_length = origin.max_length  # Pipelines then cut a text where training did.
        super().save(model, tokenizer, origin, folder, how)


def is_unnamed(classes: Classes) -> bool:
    """Return whether a head's classes have the names that transformers gives when nobody has named them."""
    return all(name == f"LABEL_{index}" for index, name in enumerate(classes.names))


def fits_head(classes: Classes, saved: Classes) -> bool:
    """Return whether a head that was saved for the `saved` classes serves `classes`."""
    return classes.names == saved.names or (is_unnamed(saved) and len(saved.names) == len(classes.names))


def _classes_of(config: ModelConfig) -> Classes:
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return Classes(names, config.problem_type == _MULTI_LABEL)


def _classes_in(settings: Mapping[str, Any]) -> Classes:
    return Classes(tuple(settings["labels"]), settings["multi_label"])


def _describe(config: ModelConfig, classes: Classes) -> None:
    for part in (config, config.get_text_config()):
        part.id2label = dict(enumerate(classes.names))
        part.label2id = {name: index for index, name in enumerate(classes.names)}
        part.problem_type = _MULTI_LABEL if classes.is_multi_label else "single_label_classification"
