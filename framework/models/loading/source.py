"""`ModelSource`, which checks, loads and exports a model."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from framework.core.capabilities import Capability, declares
from framework.core.config.checker import Name
from framework.core.config.schema import Export, Hub, Lora, Quantization
from framework.core.errors import ConfigError
from framework.core.registry import Registry
from framework.core.runtime.device import Runtime
from framework.models.export.manifest import RunSummary, write_manifest
from framework.models.export.published import keep_dequantized_towers, remember_published_files
from framework.models.export.weights import export_folders
from framework.models.forward.packed import PackedModel
from framework.models.freezing import freeze, frozen_names
from framework.models.loading.fingerprint import Fingerprint
from framework.models.loading.hub_kernels import refusing_kernel_downloads, remove_hub_kernels
from framework.models.loading.mapped import appearing_as_fp32, restore_constants, stored_dtype
from framework.models.loading.model_files import ModelFiles
from framework.models.loading.tower_adapters import (
    add_configured_adapter,
    add_new_adapter,
    load_adapter,
    published_lora,
)
from framework.models.lora import NewAdapter, base_model_of, check_lora, has_adapter, note_resized_embeddings
from framework.models.new_tokens import NewTokens
from framework.models.quantization.checkpoints import bitsandbytes_kind, load_dequantized, saved_settings
from framework.models.quantization.checks import check_quantization
from framework.models.towers import detach_towers, freeze_towers, hiding_towers, is_in_tower

MODELS = Registry("MODELS")
DEFAULT_MAX_LENGTH = 4096


class ModelSource(ModelFiles):
    """A transformers model, or a LoRA adapter for one, in a folder or on a hub.

    Only `load_model` reads weights, so a config is checked without them. The folder of one of ModelScope's GPT-3
    models is recognised by its content. To load models in another way, register a subclass in `MODELS` that overrides
    `load_model` or `load_tokenizer`. Its constructor's arguments are the keys of the config's `model` section.

    Args:
        name_or_path: A folder, or a model's id on a hub.
        revision: The branch, tag or commit on the hub.
        hub: Which hub to look on.
        trust_remote_code: Whether to run code that comes with the model.
        lora: The settings of a new adapter, or None to train all weights. An existing adapter keeps its settings.
        quantization: The format of the frozen matrices under LoRA. An existing adapter keeps its own by default.
        freeze: Regular expressions for the names of parameters that are not trained, and get no adapter.
    """

    auto_class: ClassVar[str]
    """The name of the transformers class that loads the model, such as "AutoModel"."""
    lora_task: ClassVar[str]
    """peft's task type for a new adapter."""
    task: ClassVar[str]
    """The task of the pipeline that runs the exported model."""
    unused_weights: ClassVar[tuple[str, ...]] = ()
    """The name prefixes of weights that a checkpoint may lack."""
    mapped = False
    """Whether to leave the weights in their files, for a strategy that copies out only its shard."""
    peft_config: dict[str, Any] | None = None
    """The whole config of a new adapter, in place of `lora`, with which a checkpoint rebuilds one that a user made."""
    new_tokens: Sequence[str] = ()
    """The special tokens that are added, which only a language model takes."""
    freeze: Sequence[str] = ()

    def __init__(
        self,
        name_or_path: Name,
        revision: Name | None = None,
        hub: Hub = "auto",
        trust_remote_code: bool = False,
        lora: Lora | None = None,
        quantization: Quantization | None = None,
        freeze: list[Name] | Name | None = None,
    ) -> None:
        self.name = str(Path(name_or_path).expanduser()) if name_or_path.startswith("~") else name_or_path
        self.revision, self.hub, self.trust_remote_code = revision, hub, trust_remote_code
        self.lora = Lora(**lora) if isinstance(lora, dict) else lora
        self.given_quantization = quantization
        self.freeze = [freeze] if isinstance(freeze, str) else list(freeze or [])

    def adopt(self, model: Any) -> None:
        """Use a transformers or peft `model` that the caller has built, instead of loading one."""
        remove_hub_kernels(model)
        self.loaded, self.config = model, base_model_of(model).config
        self.meta_model = model
        if self.has_towers:
            freeze_towers(base_model_of(model))
        self.adapter = model.active_peft_config.to_dict() if has_adapter(model) else None
        self.resized_vocabulary = None

    def check(self) -> None:
        """Raise a ConfigError for anything that would stop `load_model` and can be seen without the weights."""
        if self.loaded is None:
            self.check_kind()
        check_quantization(self)
        if self.freeze and self.adapter is not None:
            raise ConfigError("model.freeze: training continues an adapter, all of which is trained. Remove this key.")
        if self.new_adapter is not None:
            with hiding_towers(self.meta_model):
                check_lora(self.meta_model, published_lora(self.meta_model, self.new_adapter))
        elif self.freeze:
            freeze(self.meta_model, self.freeze)
            layers = self.meta_model.get_input_embeddings(), self.meta_model.get_output_embeddings()
            if self.added_tokens and not all(layer.weight.requires_grad for layer in layers if layer is not None):
                raise ConfigError(
                    "model.freeze: it matches the embeddings, so model.new_tokens would not be learnt. Narrow it, or "
                    "use model.lora, which trains only their rows."
                )

    @cached_property
    def added_tokens(self) -> NewTokens | None:
        """The ids of `new_tokens`, if there are any."""
        return None

    @property
    def new_adapter(self) -> Lora | None:
        """The adapter that loading adds, if it adds one."""
        if self.lora is None or self.adapter is not None:
            return None
        if not (self.freeze or self.added_tokens):
            return self.lora
        return NewAdapter(
            **asdict(self.lora),
            token_ids=self.added_tokens.ids if self.added_tokens else (),
            frozen_layers=self._frozen_layers,
        )

    @cached_property
    def _frozen_layers(self) -> tuple[str, ...]:
        names = frozen_names(self.meta_model, self.freeze) if self.freeze else ()
        return tuple(sorted(name.removesuffix(".weight") for name in names if name.endswith(".weight")))

    @property
    def export_type(self) -> str:
        """The entry of MODELS that loads this source's exports."""
        return "embedding" if self.auto_class == "AutoModel" else "causal-lm"

    def check_kind(self) -> None:
        """Raise a ConfigError if `config` describes a kind of model that this source cannot train."""

    @property
    def frozen_format(self) -> str | None:
        """`quantization`, or else the format of a bitsandbytes checkpoint whose weights are not trained."""
        is_frozen = self.loaded is None and (self.lora or self.adapter or self.key != "model")
        return self.quantization or (bitsandbytes_kind(self.config) if is_frozen else None)

    @cached_property
    def meta_model(self) -> Any:
        """The model on the meta device: its modules and shapes, without weights."""
        with self.loading():
            with torch.device("meta"):
                model = self._build_from_config()
            if self.has_towers:
                detach_towers(model)
        if self.freeze and self.lora is None:
            freeze(model, self.freeze)
        return model

    def _build_from_config(self, config: Any = None) -> Any:
        config = copy.deepcopy(self.config if config is None else config)
        with refusing_kernel_downloads():
            return self._auto_class.from_config(config, dtype=torch.float32, trust_remote_code=self.trust_remote_code)

    @cached_property
    def positions(self) -> int | None:
        """The length of the longest sequence that the model takes, or None if its config sets no limit."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return positions if isinstance(positions, int) and positions > 0 else None

    def default_max_length(self, tokenizer: Any) -> int:
        """Return the limit on a sequence's tokens for a config that sets no `preprocessor.max_length`."""
        return min(DEFAULT_MAX_LENGTH, self.positions or DEFAULT_MAX_LENGTH)

    def load_model(self) -> Any:
        """Load the weights.

        Returns:
            A transformers model on the CPU, inside a peft model if there is an adapter or `lora` asks for a new one.
            It is in fp32 unless `mapped` is set. The parameters that require gradients are the ones to be trained.
        """
        if self.loaded is not None:
            if self.new_adapter is not None:
                return add_new_adapter(self.loaded, self.new_adapter, self.lora_task)
            return self.loaded
        self.fetch_weights()
        model = self._load_base()
        # An exported adapter records this name, which must lead to its base model from any working directory.
        model.name_or_path = self.base_location.portable_name
        if self.resized_vocabulary:
            model.resize_token_embeddings(self.resized_vocabulary, mean_resizing=False)  # The adapter fills them.
            note_resized_embeddings(model)
        with appearing_as_fp32(model):
            return self._with_adapter(model)

    def _with_adapter(self, model: Any) -> Any:
        if self.adapter is not None:
            with self.loading():
                return load_adapter(model, self.location)
        if self.peft_config is not None:
            return add_configured_adapter(model, self.peft_config)
        if self.new_adapter is not None:
            model = add_new_adapter(model, self.new_adapter, self.lora_task)
            model.active_peft_config.revision = self.revision
        elif self.freeze:
            freeze(model, self.freeze)
        return model

    def complete(self, model: Any) -> Any:
        """Add any modules that training needs, such as a head's weights, and return the model.

        `model` comes from `load_model`, or from a trainer's override of `build_model`. It is not sharded yet.
        With LoRA it is a peft model, so add modules to `base_model_of(model)`. A merged export then holds them, but
        an adapter does not.
        """
        return model

    def plain_packed(self, model: Any, runtime: Runtime) -> PackedModel:
        """Give `model` this kind of source's usual head, with no fast path. Exports are checked through it."""
        raise NotImplementedError

    def check_base_weights(self, loaded: Fingerprint) -> None:
        """Refuse an exported adapter whose base model is no longer the one that it was trained on."""
        if self.expected_base not in (None, loaded.base):
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' was trained on other weights than '{self.base_location.name}' "
                "has now. Restore them, or name their new place in its adapter_config.json. To use it on these "
                "weights anyway, remove base_weights from its configuration.json."
            )

    @property
    def expected_base(self) -> str | None:
        """The hash of the weights that an exported adapter was trained on, if it has recorded them."""
        return self.manifest.get("base_weights") if self.is_located and self.adapter is not None else None

    def note_published_files(self, model: Any) -> None:
        """Compare a model that the user's code has built with the files that it names, for the sake of its exports.

        They get those files' processor, and an adapter gets the embeddings if these have been resized.
        """
        base = base_model_of(model)
        if not base.name_or_path:
            return
        files = ModelSource(base.name_or_path, self.revision, self.hub) if self.loaded is not None else self
        with suppress(ConfigError), files.loading():  # The model need not have come from any files.
            vocabularies = {
                getattr(c.get_text_config(), "vocab_size", 0) for c in (files.published_config, base.config)
            }
            if len(vocabularies) > 1:
                note_resized_embeddings(model)
            if self.loaded is not None:
                remember_published_files(base, files.location, holds_all_weights=True)

    def had_weights_hash(self, saved: str) -> bool:
        """Return whether release 0.1.0 gave these weights the hash `saved`, which is not their `fingerprint` now.

        It hashed a multimodal model's towers too. This may load the model once more, and all ranks must call it.
        """
        return False

    @declares(Capability.STANDARD_EXPORT)
    def export(
        self, model: Any, tokenizer: Any, cfg: Mapping[str, Any], origin: RunSummary, folder: Path, how: Export
    ) -> None:
        """Call `save`, and add `configuration.json` and a model card that describe the run of config `cfg`."""
        self.save(model, tokenizer, origin, folder, how)
        for target in export_folders(model, folder):
            write_manifest(target, self.task, cfg, origin, self.base_location.hub if self.is_located else None)

    def save(self, model: Any, tokenizer: Any, origin: RunSummary, folder: Path, how: Export) -> None:
        """Write the weights, the tokenizer and whatever else is needed to load the model.

        Args:
            model: The unsharded transformers or peft model. It must be left as it is, since training may go on.
            tokenizer: The run's tokenizer.
            origin: Facts about the run, such as its stop tokens.
            folder: Where to write.
            how: The config's `train.export` section: the dtype, and whether to merge an adapter.
        """
        raise NotImplementedError

    @property
    def _auto_class(self) -> Any:
        import transformers

        is_generative = self.has_towers and self.auto_class == "AutoModelForCausalLM"
        return getattr(transformers, "AutoModelForImageTextToText" if is_generative else self.auto_class)

    def _load_base(self) -> Any:
        if self.gpt3:
            with self.loading():
                model = self.gpt3.load_model()
            return model.base_model if self.auto_class == "AutoModel" else model
        # torch's fused attention has no soft cap.
        soft_cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        load = partial(
            self._auto_class.from_pretrained,
            **self._pretrained_arguments(self.base_location),
            config=copy.deepcopy(self.published_config),
            attn_implementation="eager" if soft_cap else None,
            output_loading_info=True,
            use_kernels=False,
        )
        keeps_dtype = self.mapped and not self._adapter_reads_weights
        build = partial(self._build_from_config, self.published_config)
        with self.loading(), refusing_kernel_downloads():
            if saved_settings(self.config):
                dtype = self.config.dtype or stored_dtype(self.find_file)
                model, report = load_dequantized(load, self.published_config, dtype, build)
                keep_dequantized_towers(model if keeps_dtype else model.float(), self.meta_model)
            else:
                dtype = stored_dtype(self.find_file) if keeps_dtype else torch.float32
                model, report = load(dtype=dtype)
        if dtype != torch.float32:
            restore_constants(model, build)
        if self.has_towers:
            with self.loading():
                detach_towers(model)
        needed = (name for name in report["missing_keys"] if not is_in_tower(model, name))
        if missing := self.fill_missing(model, sorted(needed)):
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}, which would start from noise. Use a whole model of this kind."
            )
        with self.loading():
            remember_published_files(model, self.base_location)
        return model

    def fill_missing(self, model: Any, names: list[str]) -> list[str]:
        """Give values to those weights that the files may lack, and return the names of the others."""
        return [name for name in names if not name.startswith(self.unused_weights)]

    @property
    def _adapter_reads_weights(self) -> bool:
        """Whether adding the adapter copies or changes weights of the model, which must then be in fp32."""
        adapter = self.adapter or self.peft_config or (asdict(self.lora) if self.lora else {})
        is_plain = adapter.get("init_lora_weights", True) in (True, False, "gaussian") and not self.resized_vocabulary
        options = "modules_to_save", "trainable_token_indices", "layer_replication", "use_dora"
        return not is_plain or any(map(adapter.get, options))


def model_source(section: Mapping[str, Any], key: str = "model", model: Any = None) -> ModelSource:
    """Build the source that the config's `section`, found at `key`, describes. It adopts `model` if one is given."""
    source = MODELS.build_from_cfg(section)
    source.key = key
    if model is not None:
        source.adopt(model)
    return source
