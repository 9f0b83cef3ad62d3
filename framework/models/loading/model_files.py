"""Finds a model's files, in a folder or on a hub, and reads all of them but the weights."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from safetensors import SafetensorError

from framework.config.lora import PEFT_OPTIONS, Lora
from framework.core import ConfigError, Model, ModelConfig, Tokenizer, UserError, first_line
from framework.core.files import read_json_file
from framework.core.hub import Hub, Location, locate
from framework.core.runtime import distributed
from framework.models.folder import tensor_headers
from framework.models.loading.gpt3 import Gpt3Folder
from framework.models.lora import base_model_of, has_adapter
from framework.models.manifest import read_manifest
from framework.models.patches.hub_kernels import forget_named_kernels
from framework.models.saving.older_readers import remember_vocabulary_files
from framework.models.saving.published import processor_chat_template

# An adapter holds a whole matrix with a row for each token under one of these names.
_EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)(\.\w*(base_layer|token_adapter))*\.weight$"
)
# The entries of `adapter_config.json` that are read here, each with peft's default and the types that it may have.
_ADAPTER_SETTINGS: dict[str, tuple[object, tuple[type, ...]]] = {
    "base_model_name_or_path": (None, (str, type(None))),
    "r": (8, (int,)),
    "lora_alpha": (8, (int, float)),
    "lora_dropout": (0.0, (int, float)),
    "target_modules": (None, (str, list, type(None))),
}


@dataclass(eq=False)
class ModelFiles:
    """The files of a model or of an adapter. Nothing is looked up before it is asked for.

    Attributes:
        name: A folder, or a model's id on a hub.
        revision: The branch, tag or commit on the hub.
        hub: Which hub to look on.
        trust_remote_code: Whether to run code that comes with the model.
        key: The config section that error messages name.
        loaded: The model itself, if the caller has built it.
        moved_base: Where an adapter's base model is, if not where the adapter says.
        is_located: Whether `location` was looked up for a model that is loaded from it. A model that the caller has
            built, or that a subclass loads, may have no files.
    """

    name: str
    revision: str | None
    hub: Hub
    trust_remote_code: bool
    key: str = "model"
    loaded: Model | None = field(default=None, repr=False)
    moved_base: Location | None = None
    is_located: bool = field(default=False, init=False)

    @cached_property
    def location(self) -> Location:
        """The folder or hub repository that `name` names."""
        with self.loading():
            location = locate(self.name, self.revision, self.hub)
        self.is_located = self.loaded is None
        return location

    @cached_property
    def base_location(self) -> Location:
        """The location of the model that an adapter was trained on, or `location` if this is no adapter."""
        if self.moved_base or self.adapter is None:
            return self.moved_base or self.location
        name = self.adapter["base_model_name_or_path"]
        if not name:
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' is an adapter that names no base model. Write that as "
                "base_model_name_or_path in its adapter_config.json."
            )
        hub = cast(Hub, self.manifest.get("base_hub") or self.location.hub or self.hub)
        with self.loading():
            try:
                return locate(name, self.adapter.get("revision"), hub)
            except UserError as error:
                raise UserError(
                    f"it is an adapter for '{name}', as its adapter_config.json says, and {error}"
                ) from None

    def fetch_weights(self) -> None:
        """Download the weights that transformers would not. ModelScope is not asked again afterwards."""
        with self.loading():
            for location in {self.location, self.base_location}:
                location.fetch_weights()
        self._stop_asking()

    def download_once_per_machine(self) -> None:
        """Let one rank of each machine download the weights for the others. All ranks call it together."""
        if distributed.world_size() == 1 or not self.is_located or not (self.location.hub or self.base_location.hub):
            return

        def download() -> None:
            self.fetch_weights()
            with self.loading():
                for location in {self.location, self.base_location}:
                    location.weight_files()

        distributed.run_once_per_machine(download)
        self._stop_asking()

    def _stop_asking(self) -> None:
        if self.base_location.hub == "modelscope":
            self.base_location = replace(self.base_location, is_offline=True)
        if self.location.hub == "modelscope":
            self.location = replace(self.location, is_offline=True)

    def find_file(self, name: str) -> Path | None:
        """Return the local path of a file in the model's folder or, for an adapter, its base model's, or else None."""
        if self.loaded is not None and not base_model_of(self.loaded).name_or_path:
            return None
        path = self.own_file(name)
        if path is None and self.adapter is not None:
            return self.base_location.file(name)
        return path

    def own_file(self, name: str) -> Path | None:
        """Return the local path of a file at `location` itself, or None if there is no such file."""
        return self.location.file(name)

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The content of `adapter_config.json`, with peft's defaults for its main settings, if this is an adapter."""
        if self.loaded is not None:
            return self.loaded.active_peft_config.to_dict() if has_adapter(self.loaded) else None
        with self.loading():
            found = self.own_file("adapter_config.json")
            adapter = read_json_file(found) if found else None
        if found is None:
            return None
        if not isinstance(adapter, dict) or adapter.get("peft_type") != "LORA":
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' is not a LoRA adapter. Merge it into its base.")
        adapter = {name: default for name, (default, _) in _ADAPTER_SETTINGS.items()} | adapter
        for name, (_, kinds) in _ADAPTER_SETTINGS.items():
            if not isinstance(adapter[name], kinds):
                raise ConfigError(
                    f"{self.key}.name_or_path: '{self.name}' has {json.dumps(adapter[name])} for {name} in its "
                    "adapter_config.json. Write the value that it was trained with there."
                )
        return adapter

    @property
    def adapter_lora(self) -> Lora | None:
        """The settings that the adapter was saved with, if this is one."""
        if self.adapter is None:
            return None
        targets = self.adapter["target_modules"]
        if targets is None and not self.adapter.get("target_parameters"):
            from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

            targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(self.config.model_type)
        return Lora(
            r=self.adapter["r"],
            alpha=self.adapter["lora_alpha"],
            dropout=self.adapter["lora_dropout"],
            target_modules=targets if isinstance(targets, str) else sorted(targets or []),
            target_parameters=sorted(self.adapter.get("target_parameters") or []),
            **{option: self.adapter[option] for option in PEFT_OPTIONS if self.adapter.get(option)},
        )

    @cached_property
    def gpt3(self) -> Gpt3Folder | None:
        """The reader of the model's folder, if that holds one of ModelScope's GPT-3 models."""
        path = Path(self.base_location.path)
        with self.loading():
            if not Gpt3Folder.is_gpt3(path):
                return None
            self.base_location.fetch_weights()  # Their format decides the config and the tokenizer.
            return Gpt3Folder(path)

    @cached_property
    def config(self) -> ModelConfig:
        """The transformers config of the model, or of an adapter's base model, as it was when first read."""
        from transformers import AutoConfig

        with self.loading():
            if self.gpt3:
                return self.gpt3.config
            config = AutoConfig.from_pretrained(**self.pretrained_arguments(self.base_location))
        forget_named_kernels(config)
        return config

    @cached_property
    def resized_vocabulary(self) -> int | None:
        """The number of embeddings that an adapter was trained with, if its base model has another."""
        if self.loaded is not None or self.adapter is None:
            return None
        with self.loading():
            headers = tensor_headers([self.own_file("adapter_model.safetensors")])
            sizes = [shape[0] for name, _, shape in headers if _EMBEDDINGS.search(name)]
        if sizes and sizes[0] != getattr(self.config.get_text_config(), "vocab_size", None):
            return sizes[0]
        return None

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """What this package wrote about the folder when it exported it, or else `{}`."""
        with self.loading():
            return read_manifest(self.own_file)

    def load_tokenizer(self, options: Mapping[str, Any], is_multimodal: bool) -> Tokenizer:
        """Return the model's transformers tokenizer. An adapter that has none uses its base model's.

        `options` are further arguments for `from_pretrained`. A multimodal model's template may be its processor's.
        """
        from transformers import AutoTokenizer

        with self.loading():
            adapter_has_tokenizer = self.adapter is not None and self.own_file("tokenizer_config.json") is not None
            if self.gpt3 and not adapter_has_tokenizer:
                return self.gpt3.load_tokenizer()
            location = self.location if adapter_has_tokenizer else self.base_location
            tokenizer = AutoTokenizer.from_pretrained(**self.pretrained_arguments(location), **options)
            remember_vocabulary_files(tokenizer, location.file)
            if is_multimodal and not tokenizer.chat_template:
                tokenizer.chat_template = processor_chat_template(self.find_file)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not tokenizer.encode("a", add_special_tokens=False) or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' has no tokenizer. Save one beside the weights.")
        return tokenizer

    def check_base_weights(self, base_hash: str) -> None:
        """Refuse an exported adapter whose base model is no longer the one that it was trained on."""
        if self.expected_base not in (None, base_hash):
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' was trained on other weights than '{self.base_location.name}' "
                "has now. Restore them, or name their new place in its adapter_config.json. To use it on these "
                "weights anyway, remove base_weights from its configuration.json."
            )

    @property
    def expected_base(self) -> str | None:
        """The hash of the weights that an exported adapter was trained on, if it has recorded them."""
        return self.manifest.get("base_weights") if self.is_located and self.adapter is not None else None

    def pretrained_arguments(self, location: Location) -> dict[str, Any]:
        """Return the arguments with which transformers' `from_pretrained` reads from `location`."""
        return {
            "pretrained_model_name_or_path": location.path,
            "revision": location.pinned,
            "trust_remote_code": self.trust_remote_code,
        }

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn a failure to find or read the model's files into a ConfigError that names the model."""
        try:
            yield
        except ConfigError:
            raise
        except UserError as error:
            raise ConfigError(f"{self.key}.name_or_path: cannot load '{self.name}': {error}") from None
        except ImportError as error:  # Some towers come from another package, such as timm.
            raise ConfigError(f"{self.key}.name_or_path: cannot load '{self.name}': {first_line(error)}") from None
        except (OSError, ValueError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                fix = f"It brings its own code: read that, then set {self.key}.trust_remote_code to true."
            else:
                fix = "Name a model's folder, or a hub id that this machine can reach or has cached."
            raise ConfigError(
                f"{self.key}.name_or_path: cannot load '{self.name}' ({first_line(error)}) {fix}"
            ) from None
