"""Finds a model's files, in a folder or on a hub, and reads all of them but the weights."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from framework.core.config.lora import PEFT_OPTIONS, Lora
from framework.core.config.schema import Hub
from framework.core.errors import ConfigError, UserError, first_line
from framework.core.files import read_json_file
from framework.core.hub import Location, locate
from framework.core.runtime import distributed
from framework.models.export.manifest import read_manifest
from framework.models.export.older_readers import remember_vocabulary_files
from framework.models.export.published import processor_chat_template
from framework.models.loading.gpt3 import Gpt3Folder
from framework.models.loading.hub_kernels import forget_named_kernels
from framework.models.lora import base_model_of
from framework.models.towers import is_multimodal

# An adapter holds a whole matrix with a row for each token under one of these names.
_EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)(\.\w*(base_layer|token_adapter))*\.weight$"
)


class ModelFiles:
    """The part of a `ModelSource` that finds its files. That class's constructor sets the attributes."""

    name: str
    revision: str | None
    hub: Hub
    trust_remote_code: bool
    given_quantization: str | None = None
    loaded: Any = None
    """The model itself, if the caller has built it."""
    key = "model"
    """The config section that error messages name."""

    @cached_property
    def location(self) -> Location:
        """The folder or hub repository that `name_or_path` names."""
        with self.loading():
            return locate(self.name, self.revision, self.hub)

    @cached_property
    def base_location(self) -> Location:
        """The location of the model that an adapter was trained on, or `location` if this is no adapter."""
        if self.adapter is None:
            return self.location
        name = self.adapter["base_model_name_or_path"] or ""
        with self.loading():
            default_hub = "auto" if self.location.hub else self.hub
            hub = self.manifest.get("base_hub") or default_hub
            try:
                return locate(name, self.adapter.get("revision"), hub)
            except UserError as error:
                raise UserError(
                    f"it is an adapter for '{name}', as its adapter_config.json says, and {error}"
                ) from None

    @property
    def is_located(self) -> bool:
        """Whether `location` was looked up. A model that the caller built, or that a subclass loads, may have none."""
        return "location" in vars(self) and self.loaded is None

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
        self.location, self.base_location = (
            replace(location, is_offline=True) if location.hub == "modelscope" else location
            for location in (self.location, self.base_location)
        )

    def find_file(self, name: str) -> Path | None:
        """Return the local path of a file in the model's folder or, for an adapter, its base model's, or else None."""
        if self.loaded is not None and not base_model_of(self.loaded).name_or_path:
            return None
        path = self.own_file(name)
        if path is None and self.adapter is not None:
            return self.base_location.file(name)
        return path

    def own_file(self, name: str) -> Path | None:
        """Return the local path of a file in the folder that `name_or_path` names, or None if it has no such file."""
        return self.location.file(name)

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The content of `adapter_config.json`, if this is an adapter."""
        with self.loading():
            found = self.own_file("adapter_config.json")
            adapter = read_json_file(found) if found else None
        if adapter is not None and adapter.get("peft_type") != "LORA":
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' is not a LoRA adapter. Merge it into its base.")
        return adapter

    @property
    def adapter_lora(self) -> Lora | None:
        """The settings of the adapter that training continues, if this is one."""
        if self.adapter is None:
            return None
        targets = self.adapter["target_modules"]
        targets = targets if isinstance(targets, str) else sorted(targets or [])
        parameters = sorted(self.adapter.get("target_parameters") or [])
        sizes = self.adapter["r"], self.adapter["lora_alpha"], self.adapter["lora_dropout"]
        options = {option: self.adapter[option] for option in PEFT_OPTIONS if self.adapter.get(option)}
        return Lora(*sizes, targets, parameters, **options)

    @cached_property
    def quantization(self) -> str | None:
        """The format to which frozen matrices are quantized: the config's, or the one an adapter was trained with."""
        if self.given_quantization or self.loaded is not None or self.adapter is None:
            return self.given_quantization
        return self.manifest.get("quantization")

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
    def config(self) -> Any:
        """The transformers config of the model, or of an adapter's base model."""
        config = copy.deepcopy(self.published_config)
        if self.resized_vocabulary:
            config.get_text_config().vocab_size = self.resized_vocabulary
        return config

    @cached_property
    def published_config(self) -> Any:
        """The config as the base model's files had it when it was first read."""
        return self.read_config()

    def read_config(self) -> Any:
        from transformers import AutoConfig

        with self.loading():
            if self.gpt3:
                return self.gpt3.config
            config = AutoConfig.from_pretrained(**self._pretrained_arguments(self.base_location))
        forget_named_kernels(config)
        return config

    @cached_property
    def resized_vocabulary(self) -> int | None:
        """The number of embeddings that an adapter was trained with, if its base model has another."""
        with self.loading():
            path = self.own_file("adapter_model.safetensors") if self.adapter is not None else None
            if path is None:
                return None
            with safe_open(path, "pt") as file:
                sizes = [file.get_slice(name).get_shape()[0] for name in file.keys() if _EMBEDDINGS.search(name)]  # noqa: SIM118
        published = getattr(self.published_config.get_text_config(), "vocab_size", None)
        return sizes[0] if sizes and sizes[0] != published else None

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """What this package wrote about the folder when it exported it, or else `{}`."""
        with self.loading():
            return read_manifest(self.own_file)

    @cached_property
    def has_towers(self) -> bool:
        """Whether this is a multimodal model, of which only the language model is trained."""
        return False

    @property
    def is_decoder(self) -> bool:
        """Whether the model's config says that a token sees only earlier tokens."""
        return self.describes_decoder(self.config)

    @staticmethod
    def describes_decoder(config: Any) -> bool:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

        if is_multimodal(config):
            return True
        if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
            return False
        if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
            return bool(getattr(config, "is_decoder", False))
        return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING

    def tokenizer_options(self) -> dict[str, Any]:
        """Return further arguments for the tokenizer's `from_pretrained`."""
        return {}

    def load_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer. An adapter that has none uses its base model's."""
        from transformers import AutoTokenizer

        with self.loading():
            adapter_has_tokenizer = self.adapter is not None and self.own_file("tokenizer_config.json") is not None
            if self.gpt3 and not adapter_has_tokenizer:
                return self.gpt3.load_tokenizer()
            location = self.location if adapter_has_tokenizer else self.base_location
            tokenizer = AutoTokenizer.from_pretrained(
                **self._pretrained_arguments(location), **self.tokenizer_options()
            )
            remember_vocabulary_files(tokenizer, location.file)
            if self.has_towers and not tokenizer.chat_template:
                tokenizer.chat_template = processor_chat_template(self.find_file)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not tokenizer.encode("a", add_special_tokens=False) or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' has no tokenizer. Save one beside the weights.")
        return tokenizer

    def _pretrained_arguments(self, location: Location) -> dict[str, Any]:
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
