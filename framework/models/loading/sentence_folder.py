"""Reads and writes what sentence-transformers adds to a model: pooling, further layers, prompts and a length limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from framework.core import UserError
from framework.core.files import read_json_file, read_torch_file
from framework.data import TextFormat
from framework.models.folder import FindFile, write_json_files
from framework.models.forward.heads.pooling import POOLINGS

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
]
_POOLING_FLAGS = dict(
    zip(
        POOLINGS,
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
        strict=True,
    )
)
# A folder's arguments could also name files or code, so only these are passed on to the tokenizer.
_TOKENIZER_OPTIONS = {
    *("add_bos_token", "add_eos_token", "add_prefix_space", "clean_up_tokenization_spaces", "do_lower_case"),
    *("model_max_length", "padding_side", "strip_accents", "tokenize_chinese_chars", "truncation_side"),
}
# These say how a model is loaded, and change no vector beyond rounding.
_LOADING_OPTIONS = {"attn_implementation", "dtype", "torch_dtype", "trust_remote_code", "use_cache", "use_fast"}
# sentence-transformers' name for the pooled vector, which its layers read and write by default.
_POOLED_FEATURE = "sentence_embedding"


class Dense(nn.Module):
    """sentence-transformers' `Dense` layer, built from its `config.json`, with the same parameter names."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        path = settings.get("activation_function", "torch.nn.Tanh")
        # The name comes from a file, so it is looked up in torch.nn and never imported.
        activation = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
        if not isinstance(activation, type) or not issubclass(activation, nn.Module):
            raise UserError(f"a dense layer has the activation {path!r}, which is not in torch.nn.")
        self.activation_function = activation()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation_function(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class Normalize(nn.Module):
    """Scales vectors of shape (texts, width) to unit length."""

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


@dataclass(frozen=True)
class Layer:
    """An entry of `modules.json`: its class name, the content of its `config.json`, and its subfolder."""

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    path: str = ""

    def build(self) -> nn.Module:
        """Build a Dense or Normalize layer, without its saved weights."""
        return Dense(self.settings) if self.kind == "Dense" else Normalize()

    def load(self, find: FindFile) -> nn.Module:
        """Build the layer and load its saved weights."""
        module = self.build()
        if self.kind == "Dense":
            safetensors_file = find(f"{self.path}/model.safetensors")
            file = safetensors_file or find(f"{self.path}/pytorch_model.bin")
            if file is None:
                raise UserError(f"{self.path}/model.safetensors is missing. Download the model whole.")
            try:
                module.load_state_dict(load_file(file) if safetensors_file else read_torch_file(file))
            except RuntimeError:
                raise UserError(f"{file} does not fit the config.json beside it. Download the model again.") from None
        return module


@dataclass(frozen=True)
class SentenceFolder:
    """The sentence-transformers settings of a model.

    Attributes:
        poolings: The poolings whose vectors are concatenated.
        layers: The layers that follow pooling.
        pools_prompt: Whether the prompt's tokens are pooled with the text's.
        transformer: The content of `sentence_bert_config.json`.
        model: The content of `config_sentence_transformers.json`.
    """

    poolings: tuple[str, ...]
    layers: tuple[Layer, ...] = (Layer("Normalize"),)
    pools_prompt: bool = True
    transformer: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, find: FindFile) -> "SentenceFolder | None":
        """Return the folder's settings, or None without a `modules.json`. Unsupported ones raise a UserError."""

        def read_json(name: str) -> Any:
            path = find(name)
            return read_json_file(path) if path else {}

        modules = read_json(MODULES_FILE)
        if not modules:
            return None
        try:
            return cls._from_modules(modules, read_json)
        except (AttributeError, LookupError, TypeError) as error:
            raise UserError(
                f"{MODULES_FILE} or a config that it names is damaged ({error!r}). Save it again."
            ) from None

    @classmethod
    def _from_modules(cls, modules: list[dict[str, Any]], read_json: Callable[[str], Any]) -> "SentenceFolder":
        kinds = [_short_class_name(module["type"]) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise UserError(
                f"its modules are {', '.join(kinds)}. Only a Transformer at the top of the folder, then Pooling, and "
                "then Dense and Normalize layers can be trained."
            )
        pooling = read_json(f"{modules[1]['path']}/config.json")
        if not pooling:
            raise UserError(f"{modules[1]['path']}/config.json is missing. Download the model whole.")
        flagged = [kind for kind, flag in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
        poolings = pooling.get("pooling_mode") or flagged or "mean"
        layers = [
            Layer(kind, read_json(f"{module['path']}/config.json"), module["path"])
            for kind, module in zip(kinds[2:], modules[2:], strict=True)
        ]
        folder = cls(
            poolings=(poolings,) if isinstance(poolings, str) else tuple(poolings),
            layers=tuple(layers),
            pools_prompt=pooling.get("include_prompt", True),
            transformer=next(filter(None, map(read_json, _TRANSFORMER_FILES)), {}),
            model=read_json(MODEL_FILE),
        )
        folder._check()
        return folder

    def _check(self) -> None:
        """Refuse the settings with which sentence-transformers would give other vectors than this package."""
        with torch.device("meta"):
            for layer in self.layers:
                layer.build()
        features = [layer.settings.get(f"module_{end}_name") for layer in self.layers for end in ("input", "output")]
        processing = self.transformer.get("processing_kwargs") or {}
        unsupported = [
            *(f"the pooling {kind!r}" for kind in self.poolings if kind not in POOLINGS),
            *(f"a layer on {feature}" for feature in features if feature not in (None, _POOLED_FEATURE)),
            *(f"processing_kwargs.{key}" for key, value in processing.items() if value and key != "chat_template"),
            *(f"tokenizer_args.{key}" for key in self.tokenizer_options.keys() - _TOKENIZER_OPTIONS),
            *(f"config_args.{key}" for key in self._options("config_args", "config_kwargs").keys() - _LOADING_OPTIONS),
            *(f"model_args.{key}" for key in self._options("model_args", "model_kwargs").keys() - _LOADING_OPTIONS),
            *(key for key in ("query_length", "document_length", "query_expansion") if self.transformer.get(key)),
            *({self.transformer.get("transformer_task", "feature-extraction")} - {"feature-extraction"}),
        ]
        if unsupported:
            raise UserError(f"it uses {unsupported[0]}, which cannot be trained here. Save it without that.")

    def _options(self, older_name: str, name: str) -> dict[str, Any]:
        return {**(self.transformer.get(older_name) or {}), **(self.transformer.get(name) or {})}

    @property
    def tokenizer_options(self) -> dict[str, Any]:
        """The arguments with which sentence-transformers loads the tokenizer."""
        options = self._options("tokenizer_args", "processor_kwargs")
        return {key: value for key, value in options.items() if key not in _LOADING_OPTIONS}

    @property
    def dense_layers(self) -> list[Layer]:
        """Those layers after pooling that have weights."""
        return [layer for layer in self.layers if layer.kind == "Dense"]

    @property
    def prompts(self) -> dict[str, str]:
        """The saved prompts, by name."""
        return {name: prompt or "" for name, prompt in (self.model.get("prompts") or {}).items()}

    @property
    def text_format(self) -> TextFormat:
        """How these settings prepare a text for the tokenizer."""
        message = (self.transformer.get("modality_config") or {}).get("message")
        options = (self.transformer.get("processing_kwargs") or {}).get("chat_template") or {}
        return TextFormat(
            query_prompt=self.prompts.get("query", ""),
            document_prompt=self.prompts.get("document", ""),
            default_prompt=self.prompts.get(self.model.get("default_prompt_name") or "", ""),
            pools_prompt=self.pools_prompt,
            lower_case=bool(self.transformer.get("do_lower_case")),
            chat=None if message is None else dict(options),
            chat_parts=message is not None and message.get("format") == "structured",
        )

    def width(self, hidden_size: int) -> int:
        """Return the number of entries in a text's vector, after any `truncate_dim`."""
        width = (
            self.dense_layers[-1].settings["out_features"] if self.dense_layers else hidden_size * len(self.poolings)
        )
        return min(width, self.model.get("truncate_dim") or width)

    def write(
        self, folder: Path, layers: nn.Sequential, hidden_size: int, text_format: TextFormat, max_length: int
    ) -> None:
        """Write these settings into `folder`, with the weights of `layers`, which follow pooling.

        They are written in the oldest format that can hold them, which every release of sentence-transformers reads.
        """
        modules = [Layer("Transformer"), Layer("Pooling", self._pooling_config(hidden_size)), *self.layers]
        paths = [f"{index}_{layer.kind}" if index else "" for index, layer in enumerate(modules)]
        files: dict[str, Any] = {
            MODULES_FILE: [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{layer.kind}"}
                for index, (path, layer) in enumerate(zip(paths, modules, strict=True))
            ],
            MODEL_FILE: {"similarity_fn_name": "cosine", **self.model, **self._prompt_config(text_format)},
            TRANSFORMER_FILE: self._transformer_config(max_length),
            **{f"{path}/config.json": layer.settings for path, layer in zip(paths[1:], modules[1:], strict=True)},
        }
        write_json_files(folder, files)
        for path, module in zip(paths[2:], layers, strict=True):
            if tensors := module.state_dict():
                save_file(tensors, folder / path / "model.safetensors")

    def _transformer_config(self, max_length: int) -> dict[str, Any]:
        config = {**self.transformer, "max_seq_length": max_length}
        for name in ("tokenizer_args", "processor_kwargs"):
            if "model_max_length" in (config.get(name) or {}):  # It wins over `max_seq_length`.
                config[name] = {**config[name], "model_max_length": max_length}
        return config

    def _pooling_config(self, hidden_size: int) -> dict[str, Any]:
        config: dict[str, Any] = {"word_embedding_dimension": hidden_size, "include_prompt": self.pools_prompt}
        # The older flags can express poolings only in their standard order.
        if list(self.poolings) == [kind for kind in POOLINGS if kind in self.poolings]:
            return config | {f"pooling_mode_{flag}": kind in self.poolings for kind, flag in _POOLING_FLAGS.items()}
        return config | {"pooling_mode": self.poolings}

    def _prompt_config(self, text_format: TextFormat) -> dict[str, Any]:
        prompts = self.prompts | {"query": text_format.query_prompt, "document": text_format.document_prompt}
        default_name = None
        if text_format.default_prompt:
            matching = (name for name, prompt in prompts.items() if prompt == text_format.default_prompt)
            default_name = next(matching, "default")
            prompts[default_name] = text_format.default_prompt
        return {"prompts": prompts, "default_prompt_name": default_name}


def _short_class_name(path: str) -> str:
    """Drop the module path of sentence-transformers' classes. Any other class keeps its path, and is refused."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path
