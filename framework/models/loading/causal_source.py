"""`CausalLMSource`, which checks, loads and exports a causal language model."""

from functools import cached_property
from pathlib import Path

from framework.config import Name
from framework.config.lora import Lora, split_commas
from framework.config.schema import Export, Quantization
from framework.core import BaseModel, Capability, ConfigError, Model, ModelConfig, Tokenizer, declares
from framework.core.hub import Hub
from framework.core.runtime.device import Runtime
from framework.models.forward.heads import FullLogitsHead
from framework.models.forward.packed import PackedModel
from framework.models.loading.fingerprint import fingerprint
from framework.models.loading.source import MODELS, Flaw, ModelSource
from framework.models.lora import base_model_of
from framework.models.manifest import RunSummary
from framework.models.new_tokens import NewTokens, add_to_model, add_to_tokenizer
from framework.models.saving.weights import export_model
from framework.models.towers import freeze_towers, is_multimodal
from framework.models.vision.parts import TrainedTowers


@MODELS.register_module(module_name="gpt3")
@MODELS.register_module(module_name="causal-lm")
class CausalLMSource(ModelSource):
    """A decoder that predicts the next token. It takes the arguments of `ModelSource` too.

    Args:
        new_tokens: Special tokens to add. Their embeddings are trained, under LoRA too.
        train_towers: Whether a multimodal model's `projector`, or `all` its image towers, are trained too.
    """

    auto_class = "AutoModelForCausalLM"
    lora_task = "CAUSAL_LM"
    task = "text-generation"
    _takes_multimodal = True

    def __init__(
        self,
        name_or_path: Name,
        revision: Name | None = None,
        hub: Hub = "auto",
        trust_remote_code: bool = False,
        lora: Lora | None = None,
        quantization: Quantization | None = None,
        freeze: list[Name] | Name | None = None,
        new_tokens: list[Name] | Name | None = None,
        ignore_tensors: list[Name] | Name | None = None,
        despite: list[Flaw] | Flaw | None = None,
        train_towers: TrainedTowers = "none",
    ) -> None:
        super().__init__(
            name_or_path, revision, hub, trust_remote_code, lora, quantization, freeze, ignore_tensors, despite
        )
        self.new_tokens = split_commas(new_tokens)
        self.train_towers = train_towers

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = super().load_tokenizer()
        if self.new_tokens:
            add_to_tokenizer(tokenizer, self.new_tokens)
        return tokenizer

    @cached_property
    def _added_tokens(self) -> NewTokens | None:
        return add_to_tokenizer(super().load_tokenizer(), self.new_tokens) if self.new_tokens else None

    @cached_property
    def config(self) -> ModelConfig:
        config = super().config
        if self.loaded is None and self._added_tokens:
            text = config.get_text_config()
            text.vocab_size = max(text.vocab_size, max(self._added_tokens.ids) + 1)
        return config

    def _load_base(self) -> BaseModel:
        model = super()._load_base()
        if self._added_tokens:
            add_to_model(model, self._added_tokens)
        return model

    def check(self) -> None:
        if self.new_tokens and self.loaded is not None:
            raise ConfigError(f"{self.key}.new_tokens: the model was passed as an object. Add them to it yourself.")
        if self.new_tokens and self.files.adapter is not None:
            raise ConfigError(
                f"{self.key}.new_tokens: '{self.name}' is an adapter, which keeps the tokens that it has. Remove this "
                "key, or merge the adapter first with `espalier export`."
            )
        if blank := [token for token in self.new_tokens if not token.strip()]:
            raise ConfigError(f"{self.key}.new_tokens: {blank[0]!r} is only whitespace. Remove it.")
        super().check()

    @declares(Capability.STANDARD_EXPORT)
    def save(self, model: Model, tokenizer: Tokenizer, origin: RunSummary, folder: Path, how: Export) -> None:
        export_model(model, tokenizer, origin.stop_tokens, folder, how)

    def complete(self, model: Model) -> Model:
        """Freeze the towers of a multimodal model that came from somewhere else than `load_model`."""
        if is_multimodal(base_model_of(model).config):
            freeze_towers(base_model_of(model))
        return model

    def plain_packed(self, model: Model, runtime: Runtime) -> PackedModel:
        return PackedModel(model, runtime, "single", FullLogitsHead())

    def had_weights_hash(self, saved: str) -> bool:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        if not self._has_towers or self.loaded is not None or type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return False
        with_towers = self.mapped_copy()
        with_towers._has_towers = False
        with_towers.lora = None
        return fingerprint(with_towers.load_model()).weights == saved

    def _check_kind(self) -> None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        problem = f"{self.key}.name_or_path: '{self.name}' is a {self.config.model_type} model"
        if self._has_towers:
            parts = self.config, getattr(self.config, "text_config", None)
            if any(getattr(part, "is_encoder_decoder", False) for part in parts):
                raise ConfigError(
                    f"{problem}, which has an encoder and a decoder. Choose a multimodal model with a decoder alone, "
                    "such as Gemma or Qwen."
                )
        elif type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not self.trust_remote_code:
            raise ConfigError(f"{problem}, not a causal language model. Choose a decoder such as Llama or Qwen.")
        if not hasattr(self.config.get_text_config(), "vocab_size"):
            raise ConfigError(f"{problem}, which has no vocabulary of its own. Choose a decoder such as Llama or Qwen.")
        if self._has_towers:
            _ = self.meta_model  # Building it refuses a model that needs an image.
