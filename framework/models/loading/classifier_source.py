"""The source of sequence classifiers with one label: reward models and cross-encoders."""

import copy
from functools import cached_property
from pathlib import Path

import torch

from framework.config import Export
from framework.core import BaseModel, Capability, ConfigError, Model, ModelConfig, Tokenizer, declares
from framework.core.runtime.device import Runtime
from framework.models.forward.classifier import build_classifier, plain_classifier
from framework.models.forward.packed import PackedModel
from framework.models.loading.source import MODELS, ModelSource
from framework.models.lora import base_model_of
from framework.models.manifest import RunSummary
from framework.models.saving.published import save_processor
from framework.models.saving.weights import export_folders, save_model

_NEW_WEIGHTS_STD = 0.02


@MODELS.register_module(module_name="sequence-classifier")
class ClassifierSource(ModelSource):
    """A model that gives a sequence one score. One without such a head gets a new one.

    It takes the arguments of `ModelSource`.
    """

    auto_class = "AutoModelForSequenceClassification"
    lora_task = "SEQ_CLS"
    task = "reward"
    export_type = "sequence-classifier"
    _takes_multimodal = True
    _takes_encoders = True

    @property
    def has_score_head(self) -> bool:
        """Whether the model is loaded as a classifier. A subclass may score with a language model instead."""
        return True

    @property
    def has_trained_head(self) -> bool:
        """Whether the files hold a classifier's head already."""
        if self.loaded is not None:
            return _names_classifier([type(base_model_of(self.loaded)).__name__])
        if self.files.adapter is not None:
            return self.files.adapter.get("task_type") == "SEQ_CLS"
        return _names_classifier(self.files.config.architectures)

    @cached_property
    def published_config(self) -> ModelConfig:
        config = copy.deepcopy(self.files.config)
        if self.has_score_head and not _names_classifier(config.architectures):
            config.num_labels = config.get_text_config().num_labels = 1
        return config

    @property
    def has_new_head(self) -> bool:
        """Whether its scores are noise until it is trained."""
        return self.has_score_head and not self.has_trained_head

    def _check_kind(self) -> None:
        from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

        config = self.config
        key = f"{self.key}.name_or_path"
        is_known = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or self.trust_remote_code
        if config.is_encoder_decoder or not is_known:
            raise ConfigError(
                f"{key}: '{self.name}' is a {config.model_type} model, which cannot be trained as a sequence "
                "classifier. Choose one such as Llama, Qwen or BERT."
            )
        if config.num_labels != 1:
            raise ConfigError(f"{key}: '{self.name}' has {config.num_labels} labels. Choose a model with one, or none.")
        if self.files.adapter is not None and not self.has_trained_head:
            raise ConfigError(f"{key}: '{self.name}' is an adapter without a head. Name the merged model instead.")

    def _fill_missing(self, model: BaseModel, names: list[str]) -> list[str]:
        """A new head is drawn from a fixed seed in fp32, so that an adapter finds the same base on any layout."""
        if not self.has_score_head or _names_classifier(self.files.config.architectures):
            return names
        body = f"{model.base_model_prefix}."
        generator = torch.Generator().manual_seed(0)
        new = [name for name in names if not name.startswith(body) or name.startswith(f"{body}pooler.")]
        for weight in map(model.get_parameter, new):
            if weight.ndim > 1:
                weight.data = _NEW_WEIGHTS_STD * torch.randn(weight.shape, generator=generator)
            else:
                weight.data = weight.float()
        return [name for name in names if name not in new]

    def complete(self, model: Model) -> Model:
        """Tell a decoder its padding token, by which transformers finds the token to score."""
        config = base_model_of(model).config
        is_known = (
            self.has_trained_head and self.files.adapter is None and config.get_text_config().pad_token_id is not None
        )
        if self.has_score_head and self.is_decoder and not is_known:
            config.pad_token_id = config.get_text_config().pad_token_id = self._padding_token
        return model

    @cached_property
    def _padding_token(self) -> int:
        tokenizer = self.load_tokenizer()
        token = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if token is None:
            raise ConfigError(
                f"{self.key}.name_or_path: its tokenizer needs a pad_token or an eos_token. Save it with one."
            )
        return token

    def packed(self, model: Model, runtime: Runtime, longest: int) -> PackedModel:
        """Wrap `model`, already on its device, for sequences of up to `longest` tokens."""
        return build_classifier(model, runtime, longest, self.is_decoder)

    def plain_packed(self, model: Model, runtime: Runtime) -> PackedModel:
        return plain_classifier(model, runtime, self.is_decoder)

    @declares(Capability.STANDARD_EXPORT)
    def save(self, model: Model, tokenizer: Tokenizer, origin: RunSummary, folder: Path, how: Export) -> None:
        tokenizer = copy.deepcopy(tokenizer)
        if self.has_score_head and self.is_decoder:
            tokenizer.pad_token_id = base_model_of(model).config.get_text_config().pad_token_id
            # Padding on the left would shift absolute positions. Only a setting that was given is saved.
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        elif tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        save_model(model, tokenizer, folder, how)
        save_processor(base_model_of(model), tokenizer, export_folders(model, folder))


def _names_classifier(architectures: list[str] | None) -> bool:
    return any("ForSequenceClassification" in name for name in architectures or ())
