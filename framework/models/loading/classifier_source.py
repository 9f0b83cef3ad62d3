"""The source of sequence classifiers with one label: reward models and cross-encoders."""

import copy
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from framework.config import Export, Lora, Name
from framework.config.schema import Quantization
from framework.core import BaseModel, Capability, ConfigError, Model, ModelConfig, Tokenizer, declares
from framework.core.hub import Hub
from framework.core.runtime.device import Runtime
from framework.models.forward.classifier import build_classifier, plain_classifier, score_weight
from framework.models.forward.packed import PackedModel
from framework.models.loading.source import MODELS, Flaw, ModelSource
from framework.models.loading.value_head import ValueHead, find_value_head
from framework.models.lora import base_model_of
from framework.models.manifest import RunSummary
from framework.models.saving.published import save_processor
from framework.models.saving.weights import export_folders, save_model
from framework.models.towers import PEFT_PREFIX, describes_decoder
from framework.models.vision.parts import TrainedTowers

NewHead = Literal["zero", "random"]
_NEW_WEIGHTS_STD = 0.02


@MODELS.register_module(module_name="sequence-classifier")
class ClassifierSource(ModelSource):
    """A model that gives a sequence one score. One without such a head gets a new one.

    It takes the arguments of `ModelSource` too.

    Args:
        new_head: What the last layer of a new head starts as. From `random` a model first has to unlearn noise.
        train_towers: Whether a multimodal model's `projector`, or `all` its image towers, are trained too.
    """

    auto_class = "AutoModelForSequenceClassification"
    lora_task = "SEQ_CLS"
    task = "reward"
    export_type = "sequence-classifier"
    _takes_multimodal = True
    _takes_encoders = True

    def __init__(
        self,
        name_or_path: Name,
        revision: Name | None = None,
        hub: Hub = "auto",
        trust_remote_code: bool = False,
        lora: Lora | None = None,
        quantization: Quantization | None = None,
        freeze: list[Name] | Name | None = None,
        ignore_tensors: list[Name] | Name | None = None,
        despite: list[Flaw] | Flaw | None = None,
        new_head: NewHead = "zero",
        train_towers: TrainedTowers = "none",
    ) -> None:
        super().__init__(
            name_or_path, revision, hub, trust_remote_code, lora, quantization, freeze, ignore_tensors, despite
        )
        self.new_head = new_head
        self.train_towers = train_towers

    @property
    def has_score_head(self) -> bool:
        """Whether the model is loaded as a classifier. A subclass may score with a language model instead."""
        return True

    @property
    def has_trained_head(self) -> bool:
        """Whether the files hold a classifier's head already."""
        if self.loaded is not None:
            return _names_classifier([type(base_model_of(self.loaded)).__name__])
        return self._is_saved_as_classifier or self._value_head is not None

    @property
    def _is_saved_as_classifier(self) -> bool:
        if self.files.adapter is not None:
            return self.files.adapter.get("task_type") == "SEQ_CLS"
        return _names_classifier(self.files.config.architectures)

    @property
    def _loads_head(self) -> bool:
        """Whether the head of the base model comes from its files."""
        return _names_classifier(self.files.config.architectures)

    @property
    def _head_seed(self) -> int:
        return 0

    @property
    def _starts_at_zero(self) -> bool:
        return self.new_head == "zero"

    @cached_property
    def _value_head(self) -> ValueHead | None:
        """The head of a reward model that was saved as a language model. Looking for it fetches the weights."""
        config = self.files.config
        if self.task != "reward" or self._is_saved_as_classifier or self.files.gpt3 or not describes_decoder(config):
            return None
        width = getattr(config.get_text_config(), "hidden_size", 0)
        with self.files.loading():
            return find_value_head(self.files.location, width, self._account)

    @cached_property
    def published_config(self) -> ModelConfig:
        config = copy.deepcopy(self.files.config)
        if self.has_score_head and not _names_classifier(config.architectures):
            config.num_labels = config.get_text_config().num_labels = 1
        return config

    @property
    def has_new_head(self) -> bool:
        """Whether its scores mean nothing until it is trained."""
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
        self._check_label_count()
        if self.files.adapter is not None and not self.has_trained_head:
            raise ConfigError(f"{key}: '{self.name}' is an adapter without a head. Name the merged model instead.")

    def _check_label_count(self) -> None:
        if (count := self.config.num_labels) != 1:
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' has {count} labels. Choose a model with one, or none."
            )

    def _fill_missing(self, model: BaseModel, names: list[str]) -> list[str]:
        """A missing head is drawn from a fixed seed in fp32, so that an adapter finds the same base on any layout."""
        # peft copies the head to train it, and must not see the placeholder of a weight in half precision.
        for name, weight in model.named_parameters() if self.has_score_head else ():
            if not name.startswith(f"{model.base_model_prefix}."):
                weight.data = weight.data.float()
        if not self.has_score_head or self._loads_head:
            return names
        body = f"{model.base_model_prefix}."
        generator = torch.Generator().manual_seed(self._head_seed)
        new = [name for name in names if not name.startswith(body) or name.startswith(f"{body}pooler.")]
        for weight in map(model.get_parameter, new):
            if weight.ndim > 1:
                weight.data = _NEW_WEIGHTS_STD * torch.randn(weight.shape, generator=generator)
            else:
                weight.data = weight.float()
        return [name for name in names if name not in new]

    def _require_used(self, unused: Collection[str], advice: str) -> None:
        head = self._value_head
        if head is not None and head.bias is not None:
            self._account.require_none(
                [head.bias],
                "That is the bias of its value head, which moves all scores alike and so changes no ranking. If this "
                "is no reward model but a policy from PPO, leave out the whole head.",
            )
        super()._require_used(set(unused) - (head.names if head else set()), advice)

    def _saved_adapter(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A language model's adapter with a value head becomes a classifier's."""
        settings, tensors = super()._saved_adapter()
        if (head := self._value_head) is None:
            return settings, tensors
        tensors = {name: tensor for name, tensor in tensors.items() if name not in (*head.names, head.bias)}
        return settings | {"task_type": self.lora_task}, tensors | {f"{PEFT_PREFIX}score.weight": head.weight}

    def _with_adapter(self, model: BaseModel) -> Model:
        """Set the head that training starts from. Under LoRA that is peft's copy, so the base model stays the same."""
        adapted = super()._with_adapter(model)
        if self.files.adapter is not None or self._loads_head or not self.has_score_head:
            return adapted
        if (weight := score_weight(model)) is None:
            return adapted
        if self._value_head is not None:
            weight.data = self._value_head.weight.clone()
        elif self._starts_at_zero:
            if not weight.requires_grad:
                raise ConfigError("model.freeze: it matches the new head, so nothing would be learnt. Narrow it.")
            weight.data = torch.zeros_like(weight)
        return adapted

    def complete(self, model: Model) -> Model:
        """Tell a decoder its padding token, by which transformers finds the token to score."""
        config = base_model_of(model).config
        is_own = self.has_trained_head and self.files.adapter is None and not self._has_value_head
        is_known = is_own and config.get_text_config().pad_token_id is not None
        if self.has_score_head and self.is_decoder and not is_known:
            config.pad_token_id = config.get_text_config().pad_token_id = self._padding_token
        return model

    @property
    def _has_value_head(self) -> bool:
        return self.loaded is None and self._value_head is not None

    @cached_property
    def _padding_token(self) -> int:
        tokenizer = self.load_tokenizer()
        token = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        if self._has_value_head and token == tokenizer.eos_token_id:
            # Such a head has learnt to score the very last token, which must then not be taken for padding.
            others = tokenizer.unk_token_id, tokenizer.bos_token_id, *reversed(tokenizer.added_tokens_decoder)
            token = next((other for other in others if other not in (None, token)), token)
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
