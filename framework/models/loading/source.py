"""`ModelSource`, which checks, loads and saves a model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from framework.config.checker import Name
from framework.config.lora import Lora
from framework.config.schema import Export, Quantization
from framework.core.capabilities import Capability, has_capability
from framework.core.errors import ConfigError
from framework.core.hub import Hub, Location
from framework.core.library_types import Model, ModelConfig, Tokenizer
from framework.core.registry import Registry
from framework.core.runtime.device import Runtime
from framework.data import Encoder
from framework.models.forward.packed import PackedModel
from framework.models.freezing import freeze, frozen_names
from framework.models.loading.mapped import appearing_as_fp32, restore_constants, stored_dtype
from framework.models.loading.model_files import ModelFiles
from framework.models.loading.tower_adapters import (
    add_configured_adapter,
    add_new_adapter,
    load_adapter,
    published_lora,
)
from framework.models.lora import NewAdapter, base_model_of, check_lora, note_resized_embeddings
from framework.models.manifest import RunSummary
from framework.models.new_tokens import NewTokens
from framework.models.patches.hub_kernels import refusing_kernel_downloads, remove_hub_kernels
from framework.models.quantization.checkpoints import bitsandbytes_kind, load_dequantized, saved_settings
from framework.models.quantization.checks import check_quantization
from framework.models.quantization.marks import mark_quantized
from framework.models.saving.published import keep_dequantized_towers, remember_published_files
from framework.models.towers import describes_decoder, detach_towers, freeze_towers, hiding_towers, is_in_tower

MODELS = Registry("MODELS")
DEFAULT_MAX_LENGTH = 4096


class ModelSource:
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
    key = "model"
    """The config section that error messages name."""
    loaded: Model | None = None
    """The model itself, if the caller has built it."""
    mapped = False
    """Whether to leave the weights in their files, for a strategy that copies out only its shard."""
    peft_config: dict[str, Any] | None = None
    """The whole config of a new adapter, in place of `lora`, with which a checkpoint rebuilds one that a user made."""
    new_tokens: Sequence[str] = ()
    """The special tokens that are added, which only a language model takes."""
    freeze: Sequence[str] = ()
    given_quantization: str | None = None
    _base_location: Location | None = None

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

    @cached_property
    def files(self) -> ModelFiles:
        """Finds and reads the model's files."""
        where = self.name, self.revision, self.hub, self.trust_remote_code
        return ModelFiles(*where, self.key, self.loaded, self._base_location)

    def mapped_copy(self) -> Self:
        """Return a source of the same model whose weights stay in their files, in their own dtype, as they load."""
        twin = copy.copy(self)
        twin.mapped = True
        return twin

    @cached_property
    def quantization(self) -> str | None:
        """The format to which frozen matrices are quantized: the config's, or the one an adapter was trained with."""
        if self.given_quantization or self.loaded is not None or self.files.adapter is None:
            return self.given_quantization
        return self.files.manifest.get("quantization")

    @cached_property
    def config(self) -> ModelConfig:
        """The transformers config of the model, or of an adapter's base model."""
        if self.loaded is not None:
            return base_model_of(self.loaded).config
        config = copy.deepcopy(self.published_config)
        if self.resized_vocabulary:
            config.get_text_config().vocab_size = self.resized_vocabulary
        return config

    @cached_property
    def published_config(self) -> ModelConfig:
        """The config as the base model's files had it when it was first read."""
        return self.files.read_config()

    @cached_property
    def resized_vocabulary(self) -> int | None:
        """The number of embeddings that an adapter was trained with, if its base model has another."""
        if self.loaded is not None or (size := self.files.adapter_vocabulary) is None:
            return None
        return size if size != getattr(self.published_config.get_text_config(), "vocab_size", None) else None

    @cached_property
    def has_towers(self) -> bool:
        """Whether this is a multimodal model, of which only the language model is trained."""
        return False

    @property
    def is_decoder(self) -> bool:
        """Whether the model's config says that a token sees only earlier tokens."""
        return describes_decoder(self.config)

    def tokenizer_options(self) -> dict[str, Any]:
        """Return further arguments for the tokenizer's `from_pretrained`."""
        return {}

    def load_tokenizer(self) -> Tokenizer:
        """Return the model's transformers tokenizer."""
        with self.files.loading():
            return self.files.load_tokenizer(self.tokenizer_options(), self.has_towers)

    def check(self) -> None:
        """Raise a ConfigError for anything that would stop `load_model` and can be seen without the weights."""
        if self.loaded is None:
            self.check_kind()
        check_quantization(self)
        if self.freeze and self.files.adapter is not None:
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
        if self.lora is None or self.files.adapter is not None:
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
        is_frozen = self.loaded is None and (self.lora or self.files.adapter or self.key != "model")
        return self.quantization or (bitsandbytes_kind(self.config) if is_frozen else None)

    @cached_property
    def meta_model(self) -> Any:
        """The model on the meta device: its modules and shapes, without weights. Or the caller's own model."""
        if self.loaded is not None:
            return self.loaded
        with self.files.loading():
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

    def stop_tokens(self, encoder: object) -> list[int]:
        """Return the tokens that end an answer in the rows of `encoder`, which are none unless the model generates."""
        return encoder.stop_tokens if self.task == "text-generation" and isinstance(encoder, Encoder) else []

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
        self.files.fetch_weights()
        model = self._load_base()
        # An exported adapter records this name, which must lead to its base model from any working directory.
        model.name_or_path = self.files.base_location.portable_name
        if self.resized_vocabulary:
            model.resize_token_embeddings(self.resized_vocabulary, mean_resizing=False)  # The adapter fills them.
            note_resized_embeddings(model)
        with appearing_as_fp32(model):
            return self._with_adapter(model)

    def _with_adapter(self, model: Any) -> Any:
        if self.files.adapter is not None:
            with self.files.loading():
                return load_adapter(model, self.files.location)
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

    def note_published_files(self, model: Any) -> None:
        """Compare a model that the user's code has built with the files that it names, for the sake of its exports.

        They get those files' processor, and an adapter gets the embeddings if these have been resized.
        """
        base = base_model_of(model)
        if not base.name_or_path:
            return
        named = ModelSource(base.name_or_path, self.revision, self.hub) if self.loaded is not None else self
        with suppress(ConfigError), named.files.loading():  # The model need not have come from any files.
            vocabularies = {
                getattr(c.get_text_config(), "vocab_size", 0) for c in (named.published_config, base.config)
            }
            if len(vocabularies) > 1:
                note_resized_embeddings(model)
            if self.loaded is not None:
                remember_published_files(base, named.files.location, holds_all_weights=True)

    def had_weights_hash(self, saved: str) -> bool:
        """Return whether release 0.1.0 gave these weights the hash `saved`, which is not their `fingerprint` now.

        It hashed a multimodal model's towers too. This may load the model once more, and all ranks must call it.
        """
        return False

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
    def saves_stock_files(self) -> bool:
        """Whether `save` writes what transformers and peft would. A writer of the user's own cannot be checked."""
        return has_capability(self.save, Capability.STANDARD_EXPORT)

    @property
    def _auto_class(self) -> Any:
        import transformers

        is_generative = self.has_towers and self.auto_class == "AutoModelForCausalLM"
        return getattr(transformers, "AutoModelForImageTextToText" if is_generative else self.auto_class)

    def _load_base(self) -> Any:
        if self.files.gpt3:
            with self.files.loading():
                model = self.files.gpt3.load_model()
            return model.base_model if self.auto_class == "AutoModel" else model
        # torch's fused attention has no soft cap.
        soft_cap = getattr(self.config.get_text_config(), "attn_logit_softcapping", None)
        load = partial(
            self._auto_class.from_pretrained,
            **self.files.pretrained_arguments(self.files.base_location),
            config=copy.deepcopy(self.published_config),
            attn_implementation="eager" if soft_cap else None,
            output_loading_info=True,
            use_kernels=False,
        )
        keeps_dtype = self.mapped and not self._adapter_reads_weights
        build = partial(self._build_from_config, self.published_config)
        with self.files.loading(), refusing_kernel_downloads():
            if saved_settings(self.config):
                dtype = self.config.dtype or stored_dtype(self.files.find_file)
                model, report = load_dequantized(load, self.published_config, dtype, build)
                keep_dequantized_towers(model if keeps_dtype else model.float(), self.meta_model)
            else:
                dtype = stored_dtype(self.files.find_file) if keeps_dtype else torch.float32
                model, report = load(dtype=dtype)
        if dtype != torch.float32:
            restore_constants(model, build)
        if self.has_towers:
            with self.files.loading():
                detach_towers(model)
        needed = (name for name in report["missing_keys"] if not is_in_tower(model, name))
        if missing := self.fill_missing(model, sorted(needed)):
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}, which would start from noise. Use a whole model of this kind."
            )
        with self.files.loading():
            remember_published_files(model, self.files.base_location)
        return model

    def fill_missing(self, model: Any, names: list[str]) -> list[str]:
        """Give values to those weights that the files may lack, and return the names of the others."""
        return [name for name in names if not name.startswith(self.unused_weights)]

    @property
    def _adapter_reads_weights(self) -> bool:
        """Whether adding the adapter copies or changes weights of the model, which must then be in fp32."""
        adapter = self.files.adapter or self.peft_config or (asdict(self.lora) if self.lora else {})
        is_plain = adapter.get("init_lora_weights", True) in (True, False, "gaussian") and not self.resized_vocabulary
        options = "modules_to_save", "trainable_token_indices", "layer_replication", "use_dora"
        return not is_plain or any(map(adapter.get, options))


def model_source(
    section: Mapping[str, Any],
    key: str = "model",
    model: Model | None = None,
    base_location: Location | None = None,
    peft_config: dict[str, Any] | None = None,
) -> ModelSource:
    """Build the source that a section of the config describes.

    The constructor of a registered source takes the section's keys alone, so this gives it all the rest.

    Args:
        section: The section, whose `type` names an entry of `MODELS`.
        key: Where the config has that section.
        model: A transformers or peft model that the caller has built, and that is used instead of loading one.
        base_location: Where an adapter's base model is, if not where the adapter says.
        peft_config: The whole config of a new adapter, in place of `lora`.
    """
    source = MODELS.build_from_cfg(section)
    source.key = key
    source.loaded = model
    source.peft_config = peft_config
    source._base_location = base_location
    if model is not None:
        remove_hub_kernels(model)
        if source.has_towers:
            freeze_towers(base_model_of(model))
    return source


def load_exact(source: ModelSource, build: Callable[[], Model] | None = None) -> Model:
    """Return the model with the weights of its files, as an export needs it. `build` replaces `source.load_model`.

    The weights that a run holds quantized are only marked so, and are rounded one at a time as they are written.
    """
    model = source.complete(build() if build else source.load_model()).eval()
    if source.frozen_format:
        mark_quantized(model, source.quantization)
    return model
