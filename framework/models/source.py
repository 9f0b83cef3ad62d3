"""Where a model comes from. Everything but `load_model` works without its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from framework.core.checker import Name
from framework.core.errors import ConfigError, UserError, first_line
from framework.core.registry import Registry
from framework.models.gpt3 import Gpt3Folder
from framework.models.lora import Lora, add_lora, base_of, check_targets, has_adapter

MODELS = Registry("MODELS")


@MODELS.register_module(module_name="gpt3")
@MODELS.register_module(module_name="causal-lm")
class CausalLMSource:
    """A transformers causal language model, or a LoRA adapter for one, in a folder or on the Hugging Face hub.

    The folder of one of ModelScope's GPT-3 models is recognised by its content.
    """

    key = "model"
    """The config section that messages name."""

    def __init__(
        self,
        name_or_path: Name,
        revision: Name | None = None,
        hub: Literal["auto", "huggingface"] = "auto",
        trust_remote_code: bool = False,
        lora: Lora | None = None,
    ) -> None:
        self.name = str(Path(name_or_path).expanduser()) if name_or_path.startswith("~") else name_or_path
        self.revision, self.trust_remote_code = revision, trust_remote_code
        self.lora = Lora(**lora) if isinstance(lora, dict) else lora

    def check(self) -> None:
        """Raise a ConfigError for whatever would stop `load_model` and shows without the weights."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        path = Path(self.name)
        if path.is_file():
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' is a file. Name the model's folder.")
        if not path.exists() and (self.name.startswith((".", "/")) or self.name.count("/") > 1):
            raise ConfigError(f"{self.key}.name_or_path: there is no folder '{self.name}'. Check the path.")
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not self.trust_remote_code:
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' is a {self.config.model_type} model, not a causal language "
                "model. Choose a decoder such as Llama or Qwen."
            )
        if getattr(self.config, "quantization_config", None):
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' is quantized. Use its unquantized weights.")
        if self.lora is not None and self.adapter is None:
            with self._loading(), torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(self.config, trust_remote_code=self.trust_remote_code)
            check_targets(outline, self.lora.target_modules)

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The content of `adapter_config.json`, if this is an adapter."""
        from transformers.utils import find_adapter_config_file

        with self._loading():
            found = find_adapter_config_file(self.name, revision=self.revision)
            adapter = json.loads(Path(found).read_text(encoding="utf-8")) if found else None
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
        return Lora(self.adapter["r"], self.adapter["lora_alpha"], self.adapter["lora_dropout"], targets)

    @cached_property
    def gpt3(self) -> Gpt3Folder | None:
        path = Path(self._base["pretrained_model_name_or_path"])
        with self._loading():
            return Gpt3Folder(path) if Gpt3Folder.is_one(path) else None

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self._loading():
            return self.gpt3.config if self.gpt3 else AutoConfig.from_pretrained(**self._base)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer
        from transformers.utils import has_file

        with self._loading():
            own = self.adapter is not None and has_file(self.name, "tokenizer_config.json", revision=self.revision)
            if self.gpt3 and not own:
                return self.gpt3.load_tokenizer()
            tokenizer = AutoTokenizer.from_pretrained(
                **(self._location(self.name, self.revision) if own else self._base)
            )
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not tokenizer.encode("a", add_special_tokens=False) or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ConfigError(f"{self.key}.name_or_path: '{self.name}' has no tokenizer. Save one beside the weights.")
        return tokenizer

    def load_model(self) -> Any:
        """The model in fp32, with its adapter or a new one."""
        model = self._load_base()
        # An exported adapter records these as the way to its base, from any working directory.
        base = Path(self._base["pretrained_model_name_or_path"])
        model.name_or_path = str(base.resolve()) if base.exists() else model.name_or_path
        if self.adapter is not None:
            from peft import PeftModel

            with self._loading():
                return PeftModel.from_pretrained(model, self.name, revision=self.revision, is_trainable=True)
        if self.lora is not None:
            model = add_lora(model, self.lora)
            model.active_peft_config.revision = self.revision
        return model

    def _load_base(self) -> Any:
        from transformers import AutoModelForCausalLM

        if self.gpt3:
            with self._loading():
                return self.gpt3.load_model()
        # torch's fused attention has no soft cap.
        capped = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        with self._loading():
            model, report = AutoModelForCausalLM.from_pretrained(
                **self._base,
                dtype=torch.float32,
                attn_implementation="eager" if capped else None,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}, which would start from noise. Use a whole causal language model."
            )
        return model

    @property
    def _base(self) -> dict[str, Any]:
        if self.adapter is None:
            return self._location(self.name, self.revision)
        return self._location(self.adapter["base_model_name_or_path"], self.adapter.get("revision"))

    def _location(self, name: str, revision: str | None) -> dict[str, Any]:
        return {
            "pretrained_model_name_or_path": name,
            "revision": revision,
            "trust_remote_code": self.trust_remote_code,
        }

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except UserError as error:
            raise ConfigError(f"{self.key}.name_or_path: cannot load '{self.name}': {error}") from None
        except (OSError, ValueError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                fix = f"It brings its own code: read that, then set {self.key}.trust_remote_code to true."
            else:
                fix = "Name a model's folder, or a hub id that this machine can reach or has cached."
            raise ConfigError(
                f"{self.key}.name_or_path: cannot load '{self.name}' ({first_line(error)}) {fix}"
            ) from None


class LoadedSource(CausalLMSource):
    """A model that the caller has already built."""

    def __init__(self, model: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.model = model
        self.config = base_of(model).config
        self.adapter = model.active_peft_config.to_dict() if has_adapter(model) else None

    def check(self) -> None:
        if self.lora is not None and self.adapter is None:
            check_targets(self.model, self.lora.target_modules)

    def load_model(self) -> Any:
        return add_lora(self.model, self.lora) if self.lora is not None and self.adapter is None else self.model
