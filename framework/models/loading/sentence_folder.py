"""What a sentence-transformers folder adds to a transformers model: pooling, further layers, prompts and a limit."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from framework.core.errors import UserError
from framework.core.files import read_json_file, read_torch_file
from framework.data import TextFormat
from framework.models.forward.embedder import POOLINGS

FindFile = Callable[[str], Path | None]
"""From a file's name inside the model's folder to its place on disk, if it exists."""

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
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
_VECTOR = "sentence_embedding"


class Dense(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*sizes, bias=settings.get("bias", True))
        path = settings.get("activation_function", "torch.nn.Tanh")
        # Looked up, never imported: the name comes from a file.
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
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=1)


@dataclass(frozen=True)
class Layer:
    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    path: str = ""

    def build(self) -> nn.Module:
        return Dense(self.settings) if self.kind == "Dense" else Normalize()

    def load(self, find: FindFile) -> nn.Module:
        module = self.build()
        if self.kind == "Dense":
            safe = find(f"{self.path}/model.safetensors")
            if (file := safe or find(f"{self.path}/pytorch_model.bin")) is None:
                raise UserError(f"{self.path}/model.safetensors is missing. Download the model whole.")
            try:
                module.load_state_dict(load_file(file) if safe else read_torch_file(file))
            except RuntimeError:
                raise UserError(f"{file} does not fit the config.json beside it. Download the model again.") from None
        return module


@dataclass(frozen=True)
class SentenceFolder:
    poolings: tuple[str, ...]
    layers: tuple[Layer, ...] = (Layer("Normalize"),)
    pools_prompt: bool = True
    transformer: dict[str, Any] = field(default_factory=dict)
    """The content of `sentence_bert_config.json`."""
    model: dict[str, Any] = field(default_factory=dict)
    """The content of `config_sentence_transformers.json`."""

    @classmethod
    def read(cls, find: FindFile) -> "SentenceFolder | None":
        def content(name: str) -> Any:
            return read_json_file(path) if (path := find(name)) else {}

        if not (modules := content(MODULES_FILE)):
            return None
        try:
            return cls._of(modules, content)
        except (AttributeError, LookupError, TypeError) as error:
            raise UserError(
                f"{MODULES_FILE} or a config that it names is damaged ({error!r}). Save it again."
            ) from None

    @classmethod
    def _of(cls, modules: list[dict[str, Any]], content: Callable[[str], Any]) -> "SentenceFolder":
        kinds = [
            m["type"].rpartition(".")[2] if m["type"].startswith("sentence_transformers.") else m["type"]
            for m in modules
        ]
        if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"] or set(kinds[2:]) - {"Dense", "Normalize"}:
            raise UserError(
                f"its modules are {', '.join(kinds)}. Only a Transformer at the top of the folder, then Pooling, and "
                "then Dense and Normalize layers can be trained."
            )
        pooling = content(f"{modules[1]['path']}/config.json")
        if not pooling:
            raise UserError(f"{modules[1]['path']}/config.json is missing. Download the model whole.")
        flagged = [kind for kind, flag in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
        poolings = pooling.get("pooling_mode") or flagged or "mean"
        layers = [
            Layer(kind, content(f"{module['path']}/config.json"), module["path"])
            for kind, module in zip(kinds[2:], modules[2:], strict=True)
        ]
        folder = cls(
            (poolings,) if isinstance(poolings, str) else tuple(poolings),
            tuple(layers),
            pooling.get("include_prompt", True),
            next(filter(None, map(content, _TRANSFORMER_FILES)), {}),
            content(MODEL_FILE),
        )
        folder._check()
        return folder

    def _check(self) -> None:
        """Refuse the settings that would give other vectors there than here."""
        with torch.device("meta"):
            for layer in self.layers:
                layer.build()
        routes = [layer.settings.get(f"module_{end}_name") for layer in self.layers for end in ("input", "output")]
        processing = self.transformer.get("processing_kwargs") or {}
        odd = [
            *(f"the pooling {kind!r}" for kind in self.poolings if kind not in POOLINGS),
            *(f"a layer on {route}" for route in routes if route not in (None, _VECTOR)),
            *(f"processing_kwargs.{key}" for key, value in processing.items() if value and key != "chat_template"),
            *(key for key in ("query_length", "document_length", "query_expansion") if self.transformer.get(key)),
            *({self.transformer.get("transformer_task", "feature-extraction")} - {"feature-extraction"}),
        ]
        if odd:
            raise UserError(f"it uses {odd[0]}, which cannot be trained here. Save it without that.")

    @property
    def prompts(self) -> dict[str, str]:
        return {name: prompt or "" for name, prompt in (self.model.get("prompts") or {}).items()}

    @property
    def text_format(self) -> TextFormat:
        prompts, message = self.prompts, (self.transformer.get("modality_config") or {}).get("message")
        options = (self.transformer.get("processing_kwargs") or {}).get("chat_template") or {}
        return TextFormat(
            query_prompt=prompts.get("query", ""),
            document_prompt=next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), ""),
            default_prompt=prompts.get(self.model.get("default_prompt_name") or "", ""),
            pools_prompt=self.pools_prompt,
            lower_case=bool(self.transformer.get("do_lower_case")),
            chat=None if message is None else dict(options),
            chat_parts=message is not None and message.get("format") == "structured",
        )

    def width(self, hidden_size: int) -> int:
        widths = [layer.settings["out_features"] for layer in self.layers if layer.kind == "Dense"]
        whole = widths[-1] if widths else hidden_size * len(self.poolings)
        return min(whole, self.model.get("truncate_dim") or whole)

    def write(self, folder: Path, layers: nn.Sequential, hidden_size: int, form: TextFormat, max_length: int) -> None:
        """In the oldest spelling that holds these settings, which every release of sentence-transformers reads."""
        pooling: dict[str, Any] = {"word_embedding_dimension": hidden_size, "include_prompt": self.pools_prompt}
        if list(self.poolings) == [kind for kind in POOLINGS if kind in self.poolings]:
            pooling |= {f"pooling_mode_{flag}": kind in self.poolings for kind, flag in _POOLING_FLAGS.items()}
        else:
            pooling["pooling_mode"] = self.poolings
        listed = [Layer("Transformer"), Layer("Pooling", pooling), *self.layers]
        paths = [f"{index}_{layer.kind}" if index else "" for index, layer in enumerate(listed)]
        prompts = self.prompts | {"query": form.query_prompt, "document": form.document_prompt}
        default = next((name for name, prompt in prompts.items() if prompt and prompt == form.default_prompt), None)
        if form.default_prompt and default is None:
            prompts[default := "default"] = form.default_prompt
        files: dict[str, Any] = {
            MODULES_FILE: [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{layer.kind}"}
                for index, (path, layer) in enumerate(zip(paths, listed, strict=True))
            ],
            MODEL_FILE: {
                "similarity_fn_name": "cosine",
                **self.model,
                "prompts": prompts,
                "default_prompt_name": default,
            },
            _TRANSFORMER_FILES[0]: {**self.transformer, "max_seq_length": max_length},
            **{f"{path}/config.json": layer.settings for path, layer in zip(paths[1:], listed[1:], strict=True)},
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        for path, module in zip(paths[2:], layers, strict=True):
            if tensors := module.state_dict():
                save_file(tensors, folder / path / "model.safetensors")
