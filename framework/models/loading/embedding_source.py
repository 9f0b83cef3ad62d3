"""The source of embedding models: an encoder, a decoder, or a sentence-transformers folder."""

import copy
import dataclasses
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import nn

from framework.config import Export, Name
from framework.core import BaseModel, Capability, ConfigError, Model, Tokenizer, declares
from framework.core.runtime.device import Runtime
from framework.data import TextFormat
from framework.models.forward.embedder import Embedder
from framework.models.forward.heads.pooling import AFTER_POOLING
from framework.models.forward.probe import choose_packing
from framework.models.loading.sentence_folder import SentenceFolder
from framework.models.loading.source import DEFAULT_MAX_LENGTH, MODELS, ModelSource
from framework.models.lora import base_model_of, has_adapter
from framework.models.manifest import RunSummary
from framework.models.saving.weights import export_folders, save_model

# A tokenizer without a limit reports a `model_max_length` far above this.
_MAX_REAL_LIMIT = 10**9


@MODELS.register_module(module_name="embedding")
class EmbeddingSource(ModelSource):
    """A model that turns a text into one vector.

    A prompt that is not given is taken from the sentence-transformers folder, or else is empty.

    Args:
        name_or_path: A folder, or a model's id on a hub.
        pooling: How token states become a vector. "auto" follows the folder, or else is "last" for a decoder and
            "mean" for an encoder.
        query_prompt: The text to put before each query.
        document_prompt: The text to put before each document.
        default_prompt: The text to put before a text that is neither.
        document_prompt_name: The name of the folder's prompt that documents take, such as "passage". Of several
            names, the first that has a prompt counts.
        **arguments: The other arguments of `ModelSource`.
    """

    auto_class = "AutoModel"
    lora_task = "FEATURE_EXTRACTION"
    task = "sentence-embedding"
    _takes_encoders = True

    def __init__(
        self,
        name_or_path: Name,
        pooling: Literal["auto", "last", "mean", "cls"] = "auto",
        query_prompt: str | None = None,
        document_prompt: str | None = None,
        default_prompt: str | None = None,
        document_prompt_name: Name | list[Name] = "document",
        **arguments: Any,
    ) -> None:
        super().__init__(name_or_path, **arguments)
        self.pooling = pooling
        self.document_prompt_name = document_prompt_name
        prompts = {"query_prompt": query_prompt, "document_prompt": document_prompt, "default_prompt": default_prompt}
        self.given_prompts = {name: prompt for name, prompt in prompts.items() if prompt is not None}

    def _check_kind(self) -> None:
        saved = self._saved_folder
        if self.config.is_encoder_decoder or self.config.get_text_config() is not self.config:
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' is a {self.config.model_type} model, which has several parts. "
                "Choose an encoder such as BERT, or a decoder such as Qwen."
            )
        name = self.document_prompt_name
        if isinstance(name, str) and name != "document" and name not in self.folder.prompts:
            raise ConfigError(
                f"{self.key}.document_prompt_name: the model has no prompt '{name}'. Name one that it has, or give the "
                "text itself in document_prompt."
            )
        if saved is not None and saved.dense_layers and len(saved.poolings) > len(self.folder.poolings):
            raise ConfigError(f"{self.key}.pooling: the model's dense layer takes several poolings. Remove this key.")

    @cached_property
    def _saved_folder(self) -> SentenceFolder | None:
        with self.files.loading():
            return SentenceFolder.read(self.files.find_file)

    @cached_property
    def folder(self) -> SentenceFolder:
        """The settings in use: the saved ones or the defaults for a plain model, with the config's pooling."""
        folder = self._saved_folder or SentenceFolder(("lasttoken" if self.is_decoder else "mean",))
        if self.pooling == "auto":
            return folder
        return dataclasses.replace(folder, poolings=("lasttoken" if self.pooling == "last" else self.pooling,))

    @property
    def text_format(self) -> TextFormat:
        """How texts are prepared for the tokenizer, with the config's prompts in place of the folder's."""
        names = [self.document_prompt_name] if isinstance(self.document_prompt_name, str) else self.document_prompt_name
        prompts = {"document_prompt": next(filter(None, map(self.folder.prompts.get, names)), ""), **self.given_prompts}
        return dataclasses.replace(self.folder.text_format, **prompts)  # type: ignore[arg-type]

    @property
    def width(self) -> int:
        """The number of entries in a text's vector."""
        return self.folder.width(self.config.hidden_size)

    def load_tokenizer(self) -> Tokenizer:
        return self.files.load_tokenizer(self.folder.tokenizer_options, is_multimodal=False)

    def _fill_missing(self, model: BaseModel, names: list[str]) -> list[str]:
        return [name for name in names if not name.startswith("pooler.")]  # Nothing here uses BERT's pooler.

    def default_max_length(self, tokenizer: Tokenizer, ceiling: int | None = None) -> int:
        if self._saved_folder is None:
            return super().default_max_length(tokenizer, ceiling)
        limit = self.folder.tokenizer_options.get("model_max_length") or self.folder.transformer.get("max_seq_length")
        limit = limit or tokenizer.model_max_length
        if self.positions:
            return min(limit, self.positions)
        return DEFAULT_MAX_LENGTH if limit > _MAX_REAL_LIMIT else limit

    def complete(self, model: Model) -> Model:
        """Add the layers that follow pooling to `model`, and return it.

        With LoRA they are frozen, so that the adapter holds all that training changes.
        """
        base = base_model_of(model)
        pooler = getattr(base, "pooler", None)
        if isinstance(pooler, nn.Module):
            pooler.requires_grad_(False)  # BERT computes its pooler's output, but nothing here uses it.
        if not hasattr(base, AFTER_POOLING):
            base.add_module(AFTER_POOLING, copy.deepcopy(self._saved_layers).requires_grad_(not has_adapter(model)))
        return model

    def embedder(self, model: Model, runtime: Runtime, longest: int) -> Embedder:
        """Wrap `model`, already on its device, for texts of up to `longest` tokens."""
        embedder = Embedder(model, runtime, self.folder.poolings, self.width)
        choose_packing(embedder, longest)
        if embedder.causal and tuple(embedder.poolings) == ("cls",):
            raise ConfigError("model.pooling: in a decoder the first token sees no other, so cls fails. Use last.")
        return embedder

    def plain_packed(self, model: Model, runtime: Runtime) -> Embedder:
        return Embedder(model, runtime, self.folder.poolings, self.width)

    @cached_property
    def _saved_layers(self) -> nn.Sequential:
        """The layers after pooling, read once, so that an export does not depend on their files."""
        with self.files.loading():
            return nn.Sequential(*(layer.load(self.files.find_file) for layer in self.folder.layers))

    @declares(Capability.STANDARD_EXPORT)
    def save(self, model: Model, tokenizer: Tokenizer, origin: RunSummary, folder: Path, how: Export) -> None:
        """Write a sentence-transformers folder, in which the layers after pooling have files of their own."""
        base = base_model_of(model)
        layers = getattr(base, AFTER_POOLING)
        delattr(base, AFTER_POOLING)
        try:
            save_model(model, tokenizer, folder, how)
        finally:
            base.add_module(AFTER_POOLING, layers)
        if has_adapter(model):
            layers = self._saved_layers  # They are frozen, so they may not have been gathered from the ranks.
        for target in export_folders(model, folder):
            self.folder.write(target, layers, self.config.hidden_size, self.text_format, origin.max_length)
