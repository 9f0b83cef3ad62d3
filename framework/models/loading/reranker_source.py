"""The source of rerankers: cross-encoders, and decoders that score the answer yes against no."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.config import Export, Name
from framework.core import Capability, ConfigError, Model, Tokenizer, declares
from framework.core.files import read_json_file
from framework.core.runtime.device import Runtime
from framework.data.tokens.pair_encoder import PairEncoder, PairFormat, is_pair_template, pair_template
from framework.models.folder import write_json_files
from framework.models.forward.heads import FullLogitsHead
from framework.models.forward.packed import PackedModel
from framework.models.forward.probe import is_changed_by_left_padding, pack_language_model
from framework.models.loading.classifier_source import ClassifierSource, NewHead
from framework.models.loading.sentence_folder import MODEL_FILE, MODULES_FILE, TRANSFORMER_FILE
from framework.models.loading.source import MODELS
from framework.models.manifest import RunSummary
from framework.models.saving.weights import export_folders
from framework.models.towers import describes_decoder

_SCORE_FILE = "1_LogitScore/config.json"
_LOGITS = {"method": "forward", "method_output_name": "logits"}
# Without the modality `message`, sentence-transformers would join the two texts and skip the template.
_TEMPLATED_LOGITS = {
    "transformer_task": "text-generation",
    "modality_config": {"text": _LOGITS, "message": _LOGITS | {"format": "flat"}},
    "module_output_name": "causal_logits",
}
_YES_NO_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"},
    {
        "idx": 1,
        "name": "1",
        "path": "1_LogitScore",
        "type": "sentence_transformers.cross_encoder.modules.logit_score.LogitScore",
    },
]


@MODELS.register_module(module_name="reranker")
class RerankerSource(ClassifierSource):
    """A model that scores a query with a document.

    An encoder, or any sequence classifier, is a cross-encoder. A language model's score is its logit of "yes" minus
    that of "no".

    Args:
        name_or_path: A folder, or a model's id on a hub.
        instruction: What a language model is told makes a document relevant, if it has no template for pairs yet.
        new_head: What the last layer of a cross-encoder's new head starts as.
        **arguments: The other arguments of `ModelSource`.
    """

    task = "text-ranking"
    export_type = "reranker"

    def __init__(
        self, name_or_path: Name, instruction: Name | None = None, new_head: NewHead = "random", **arguments: Any
    ) -> None:
        super().__init__(name_or_path, new_head=new_head, **arguments)
        self.instruction = instruction

    @cached_property
    def has_score_head(self) -> bool:
        return self.has_trained_head or not describes_decoder(self.files.config if self.loaded is None else self.config)

    @property
    def auto_class(self) -> str:  # type: ignore[override]
        return ClassifierSource.auto_class if self.has_score_head else "AutoModelForCausalLM"

    @property
    def lora_task(self) -> str:  # type: ignore[override]
        return ClassifierSource.lora_task if self.has_score_head else "CAUSAL_LM"

    def _check_kind(self) -> None:
        if self.has_score_head:
            super()._check_kind()
        kinds = [module["type"].rpartition(".")[2] for module in self._saved(MODULES_FILE) or ()]
        if set(kinds) - {"Transformer", "LogitScore"}:
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' has the modules {', '.join(kinds)}. Only a sequence "
                "classifier, or a language model with a LogitScore, can be trained as a reranker."
            )

    def _saved(self, name: str) -> Any:
        """Return the content of a file of sentence-transformers, if that has saved the model as a `CrossEncoder`."""
        return self._sentence_files.get(name, {})

    @cached_property
    def _sentence_files(self) -> dict[str, Any]:
        with self.files.loading():
            names = MODEL_FILE, MODULES_FILE, TRANSFORMER_FILE, _SCORE_FILE
            files = {name: read_json_file(path) for name in names if (path := self.files.find_file(name))}
        return files if files.get(MODEL_FILE, {}).get("model_type") == "CrossEncoder" else {}

    @property
    def gives_probabilities(self) -> bool:
        """Whether `CrossEncoder` puts this model's scores through a sigmoid, as it does unless told otherwise."""
        in_config = getattr(self.config, "sentence_transformers", {}).get("activation_fn")
        older = getattr(self.config, "sbert_ce_default_activation_function", None)
        return (self._saved(MODEL_FILE).get("activation_fn") or in_config or older or "Sigmoid").endswith("Sigmoid")

    def default_max_length(self, tokenizer: Tokenizer, ceiling: int | None = None) -> int:
        return min(super().default_max_length(tokenizer, ceiling), tokenizer.model_max_length + self._answer_length)

    @property
    def _answer_length(self) -> int:
        """A run's length limit counts the "yes" after a prompt, and the tokenizer's does not."""
        return 0 if self.has_score_head else 1

    def check_left_padding(self, model: Model) -> None:
        """Raise a ConfigError if `CrossEncoder`, which pads a language model on the left, would change its scores."""
        if not self.has_score_head and "left-padding" not in self.despite and is_changed_by_left_padding(model):
            raise ConfigError(
                f"{self.key}.name_or_path: CrossEncoder pads a batch on the left, which changes the scores of "
                f"'{self.name}', as of any model with absolute positions. Choose one such as Llama, Qwen or BERT. To "
                f"score only with the pipeline text-ranking, or with batch_size=1, set {self.key}.despite=left-padding."
            )

    def load_tokenizer(self) -> Tokenizer:
        """A language model's chat template is replaced by one that writes a query and a document."""
        tokenizer = super().load_tokenizer()
        if not self.has_score_head and not is_pair_template(tokenizer):
            tokenizer.chat_template = pair_template(tokenizer, self.instruction)
        elif self.instruction is not None and self.has_score_head:
            raise ConfigError(f"{self.key}.instruction: a cross-encoder takes none. Remove it.")
        elif self.instruction is not None and self.instruction not in tokenizer.chat_template:
            raise ConfigError(f"{self.key}.instruction: the model has a template for pairs already. Remove it.")
        return tokenizer

    def encoder(self, tokenizer: Tokenizer, truncates: bool, label_range: tuple[float, float] = (0, 1)) -> PairEncoder:
        """Return what turns a query and its documents into the tokens that `CrossEncoder` would give them."""
        settings = self._saved(MODEL_FILE)
        options = (self._saved(TRANSFORMER_FILE).get("processing_kwargs") or {}).get("chat_template") or {}
        prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
        if self.is_decoder and not is_pair_template(tokenizer) and (tokenizer.chat_template or not self.has_score_head):
            raise ConfigError(
                "preprocessor.chat_template: a reranker's template must write messages with the roles 'query' and "
                "'document'. Give such a one, or start from a language model, which gets one made for it."
            )
        answers = None if self.has_score_head else self._answer_tokens(tokenizer)
        return PairEncoder(tokenizer, PairFormat(answers, prompt, options, truncates, label_range))

    def _answer_tokens(self, tokenizer: Tokenizer) -> tuple[int, int]:
        saved = self._saved(_SCORE_FILE)
        vocabulary = tokenizer.get_vocab()
        yes = saved.get("true_token_id", vocabulary.get("yes"))
        no = saved.get("false_token_id", vocabulary.get("no"))
        if yes is None or no is None:
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' has no single tokens for 'yes' and 'no'. Choose another model."
            )
        return yes, no

    def document_scores(self, values: Tensor) -> Tensor:
        """Return each document's score, given the packed model's values."""
        return values if self.has_score_head else values[0::2] - values[1::2]

    def packed(self, model: Model, runtime: Runtime, longest: int) -> PackedModel:
        return (
            super().packed(model, runtime, longest)
            if self.has_score_head
            else pack_language_model(model, runtime, longest)
        )

    def plain_packed(self, model: Model, runtime: Runtime) -> PackedModel:
        if self.has_score_head:
            return super().plain_packed(model, runtime)
        return PackedModel(model, runtime, "single", FullLogitsHead())

    @declares(Capability.STANDARD_EXPORT)
    def save(self, model: Model, tokenizer: Tokenizer, origin: RunSummary, folder: Path, how: Export) -> None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.model_max_length = origin.max_length - self._answer_length
        super().save(model, tokenizer, origin, folder, how)
        files = self._sentence_files
        if not self.has_score_head:
            yes, no = self._answer_tokens(tokenizer)
            files = {
                MODEL_FILE: {"model_type": "CrossEncoder"},
                MODULES_FILE: _YES_NO_MODULES,
                _SCORE_FILE: {"true_token_id": yes, "false_token_id": no},
                **files,
                TRANSFORMER_FILE: self._saved(TRANSFORMER_FILE) | _TEMPLATED_LOGITS,
            }
        for target in export_folders(model, folder):
            write_json_files(target, files)
