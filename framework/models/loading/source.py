"""`ModelSource`, which turns a model's files into the module that is trained, and that module into files again."""

import copy
import json
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from framework.config import Lora, Name
from framework.config.schema import Export, Quantization
from framework.core import (
    BaseModel,
    Capability,
    ConfigError,
    Model,
    ModelConfig,
    Registry,
    Tokenizer,
    has_capability,
    install_advice,
    warn,
)
from framework.core.hub import Hub, Location
from framework.core.runtime.device import Runtime
from framework.data import Encoder
from framework.data.images.processor import ImageProcessor
from framework.models.end_token import cannot_learn_token
from framework.models.forward.heads.pooling import position_padding
from framework.models.forward.packed import PackedModel
from framework.models.freezing import freeze, frozen_names
from framework.models.loading.adapter_tensors import changing_parts, read_adapter_tensors
from framework.models.loading.mapped import appearing_as_fp32, restore_constants, stored_dtype
from framework.models.loading.model_files import ModelFiles
from framework.models.loading.processor_files import image_processor
from framework.models.loading.tensor_account import TensorAccount, side_tensors, unused_tensors
from framework.models.loading.tower_adapters import (
    add_configured_adapter,
    add_new_adapter,
    load_adapter,
    published_lora,
)
from framework.models.loading.tower_setup import add_vision, arrange_towers, keep_trained_towers, with_tower_targets
from framework.models.lora import HAS_RESIZED_EMBEDDINGS, NewAdapter, adapts_fused_matrices, base_model_of, check_lora
from framework.models.manifest import RunSummary
from framework.models.new_tokens import NewTokens
from framework.models.patches.hub_kernels import import_bitsandbytes, refusing_kernel_downloads, remove_hub_kernels
from framework.models.quantization.checkpoints import (
    bitsandbytes_kind,
    check_saved_format,
    load_dequantized,
    saved_settings,
)
from framework.models.quantization.marks import mark_quantized
from framework.models.quantization.targets import quantizable_experts, quantizable_linears
from framework.models.saving.published import remember_published_files
from framework.models.towers import (
    describes_decoder,
    freeze_towers,
    hiding_towers,
    is_in_tower,
    is_multimodal,
    is_within,
    tower_names,
)
from framework.models.vision.encoding import Seeing
from framework.models.vision.parts import TrainedTowers, image_tower_names

MODELS = Registry("MODELS")
Flaw = Literal["untrained-end-token", "left-padding"]
DEFAULT_MAX_LENGTH = 4096
_TASKS_WITH_CHATS = "text-generation", "reward", "text-classification"
_SIDE_FILE_ADVICE = "They are in a file beside its weights, as the head of a reward model may be."


class ModelSource:
    """A transformers model, or a LoRA adapter for one, in a folder or on a hub.

    Only `load_model` reads weights, so a config is checked without them. The folder of one of ModelScope's GPT-3
    models is recognised by its content. To load models in another way, register a subclass in `MODELS` that overrides
    `load_model` or `load_tokenizer`. Its constructor's arguments are the keys of the config's `model` section.

    Args:
        name_or_path: A folder, or a model's id on a hub.
        revision: The branch, tag or commit on the hub.
        hub: Which hub to look on. `auto` is that of `ESPALIER_HUB`, or else Hugging Face.
        trust_remote_code: Whether to run code that comes with the model.
        lora: The settings of a new adapter, or None to train all weights. An existing adapter keeps its settings.
        quantization: The format of the frozen matrices under LoRA. An existing adapter keeps its own by default.
        freeze: Regular expressions for the names of parameters that are not trained, and get no adapter.
        ignore_tensors: Regular expressions for the names of tensors in the model's files that may be left unused.
        despite: The flaws of the trained model that do not stop the run.

    Attributes:
        auto_class: The name of the transformers class that loads the model, such as "AutoModel".
        lora_task: peft's task type for a new adapter.
        task: The task of the pipeline that runs the exported model.
        export_type: The entry of `MODELS` that loads this source's exports, unless `auto_class` has no head.
        key: The config section that error messages name.
        loaded: The model itself, if the caller has built it.
        mapped: Whether the weights stay in their files, for a strategy that copies out only its shard.
        new_tokens: The special tokens that are added, which only a language model takes.
        train_towers: Which parts of a multimodal model's image towers are trained.
        seeing: How the model is to see images, if it will be given any. It is set before the weights load.
        data_settings: What the run's rows have decided about the model, such as a classifier's classes, as JSON values.
    """

    auto_class: ClassVar[str]
    lora_task: ClassVar[str]
    task: ClassVar[str]
    export_type: ClassVar[str] = "causal-lm"
    key = "model"
    loaded: Model | None = None
    mapped = False
    new_tokens: Sequence[str] = ()
    train_towers: TrainedTowers = "none"
    seeing: Seeing | None = None
    data_settings: Mapping[str, Any] = MappingProxyType({})
    _takes_multimodal: ClassVar[bool] = False
    _takes_encoders: ClassVar[bool] = False
    _peft_config: dict[str, Any] | None = None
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
        ignore_tensors: list[Name] | Name | None = None,
        despite: list[Flaw] | Flaw | None = None,
    ) -> None:
        self.name = str(Path(name_or_path).expanduser()) if name_or_path.startswith("~") else name_or_path
        self.revision = revision
        self.hub = hub
        self.trust_remote_code = trust_remote_code
        self.lora = Lora(**lora) if isinstance(lora, dict) else lora
        self.given_quantization = quantization
        self.freeze = _listed(freeze)
        self.ignore_tensors = _listed(ignore_tensors)
        self.despite = _listed(despite)

    @cached_property
    def files(self) -> ModelFiles:
        """Finds and reads the model's files."""
        return ModelFiles(
            self.name, self.revision, self.hub, self.trust_remote_code, self.key, self.loaded, self._base_location
        )

    @property
    def _account(self) -> TensorAccount:
        return TensorAccount(self.key, self.name, tuple(self.ignore_tensors))

    def take_data_settings(self, settings: Mapping[str, Any]) -> None:
        """Set `data_settings`, before any weights are loaded. The model's config is then made anew."""
        self.data_settings = settings
        for name in ("published_config", "config", "meta_model"):
            with suppress(AttributeError):
                delattr(self, name)

    def mapped_copy(self) -> Self:
        """Return a source of the same model whose weights stay in their files, in their own dtype, as they load."""
        twin = copy.copy(self)
        twin.mapped = True
        return twin

    @cached_property
    def quantization(self) -> str | None:
        """The format to which frozen matrices are quantized: the config's, or the one an adapter was trained with."""
        return self.given_quantization or self._adapters_quantization

    @property
    def _adapters_quantization(self) -> str | None:
        if self.loaded is not None or self.files.adapter is None:
            return None
        return self.files.manifest.get("quantization")

    @cached_property
    def config(self) -> ModelConfig:
        """The transformers config of the model, or of an adapter's base model."""
        if self.loaded is not None:
            return base_model_of(self.loaded).config
        config = copy.deepcopy(self.published_config)
        if self.files.resized_vocabulary:
            config.get_text_config().vocab_size = self.files.resized_vocabulary
        return config

    @cached_property
    def published_config(self) -> ModelConfig:
        """The config with which the base model's weights are loaded, before any resizing."""
        return self.files.config

    @cached_property
    def _has_towers(self) -> bool:
        return self._takes_multimodal and is_multimodal(self.config)

    @property
    def is_decoder(self) -> bool:
        """Whether the model's config says that a token sees only earlier tokens."""
        return describes_decoder(self.config)

    def load_tokenizer(self) -> Tokenizer:
        """Return the model's transformers tokenizer."""
        return self.files.load_tokenizer({}, self._has_towers)

    def image_processor(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> ImageProcessor | None:
        """Return the model's processor with these options, or None unless its config says that it sees images."""
        if not self._has_towers:
            return None
        with self.files.loading():
            return image_processor(self.files.find_file, self.config, tokenizer, options, self.key)

    def earlier_image_options(self) -> Mapping[str, Any]:
        """Return the options that earlier runs have written into the processor of this model, if it is an export."""
        return self.files.manifest.get("image_options") or {}

    def check(self) -> None:
        """Raise a ConfigError for anything that would stop `load_model` and can be seen without the weights."""
        self._account.check_patterns()
        if self.loaded is None:
            self._check_kind()
            with self.files.loading():
                check_saved_format(self.config)
        if self.quantization is not None:
            self._check_quantization()
        if self.train_towers != "none":
            self._check_trained_towers()
        if self.freeze and self.files.adapter is not None:
            raise ConfigError("model.freeze: training continues an adapter, all of which is trained. Remove this key.")
        if self.new_adapter is not None:
            with hiding_towers(self.meta_model):
                check_lora(self.meta_model, published_lora(self.meta_model, self.new_adapter))
        elif self.freeze:
            freeze(self.meta_model, self.freeze)
            layers = self.meta_model.get_input_embeddings(), self.meta_model.get_output_embeddings()
            if self._added_tokens and not all(layer.weight.requires_grad for layer in layers if layer is not None):
                raise ConfigError(
                    "model.freeze: it matches the embeddings, so model.new_tokens would not be learnt. Narrow it, or "
                    "use model.lora, which trains only their rows."
                )

    def _check_kind(self) -> None:
        """Raise a ConfigError if `config` describes a kind of model that this source cannot train."""

    def _check_trained_towers(self) -> None:
        key = f"{self.key}.train_towers"
        if self.key != "model":
            raise ConfigError(f"{key}: this model is never trained. Remove this key.")
        if not self._has_towers:
            raise ConfigError(f"{key}: '{self.name}' sees no images, and so has no towers. Remove this key.")
        if self.files.adapter is not None:
            raise ConfigError(
                f"{key}: training continues an adapter, which keeps the layers that it has. Remove this key, or merge "
                "the adapter first with `espalier export`."
            )

    def _check_quantization(self) -> None:
        key = f"{self.key}.quantization"
        if self.loaded is not None:
            raise ConfigError(
                f"{key}: a model that was passed as an object is never rounded. Pass its folder or hub id."
            )
        if self.key == "model" and self.lora is None and self.files.adapter is None:
            raise ConfigError(f"{key}: quantized weights cannot be trained. Add model.lora={{}}, or remove this key.")
        if self._adapters_quantization not in (None, self.quantization):
            warn(
                f"{key}: the adapter was trained on {self._adapters_quantization}, and now gets {self.quantization}."
                " Remove this key to keep its format."
            )
        if find_spec("bitsandbytes") is None:
            raise ConfigError(f"{key}: {self.quantization} needs an extra. {install_advice('quantization')}")
        import_bitsandbytes()
        if not (quantizable_linears(self.meta_model) or quantizable_experts(self.meta_model)):
            raise ConfigError(f"{key}: this model marks no layers with plain matrices to quantize. Remove this key.")

    @property
    def _added_tokens(self) -> NewTokens | None:
        return None

    @cached_property
    def adapter_lora(self) -> Lora | None:
        """The settings with which a saved adapter is loaded. peft has no dropout for one on fused experts."""
        lora = self.files.adapter_lora
        if lora is None or not lora.dropout or self.loaded is not None:
            return lora
        with hiding_towers(self.meta_model):
            is_fused = adapts_fused_matrices(self.meta_model, published_lora(self.meta_model, lora))
        return replace(lora, dropout=0.0) if is_fused else lora

    @property
    def template_options(self) -> dict[str, Any]:
        """The `chat_template_kwargs` that the model was trained with, if it is an export of the same task."""
        if self.loaded is not None or not self.files.is_located or self.task not in _TASKS_WITH_CHATS:
            return {}
        options = self.files.manifest.get("chat_template_kwargs")
        return options if isinstance(options, dict) else {}

    @property
    def new_adapter(self) -> Lora | None:
        """The adapter that loading adds, if it adds one."""
        if self.lora is None or self.files.adapter is not None:
            return None
        if not (self.freeze or self._added_tokens) and self.train_towers == "none":
            return self.lora
        adapter = NewAdapter(
            **asdict(self.lora),
            token_ids=self._added_tokens.ids if self._added_tokens else (),
            frozen_layers=self._frozen_layers,
        )
        if self.train_towers == "none":
            return adapter
        return with_tower_targets(self.meta_model, adapter, self.train_towers, self._frozen_names)

    @cached_property
    def _frozen_names(self) -> set[str]:
        return frozen_names(self.meta_model, self.freeze) if self.freeze else set()

    @property
    def _frozen_layers(self) -> tuple[str, ...]:
        return tuple(sorted(name.removesuffix(".weight") for name in self._frozen_names if name.endswith(".weight")))

    @property
    def frozen_format(self) -> str | None:
        """`quantization`, or else the format of a bitsandbytes checkpoint whose weights are not trained."""
        is_frozen = self.loaded is None and (self.lora or self.files.adapter or self.key != "model")
        return self.quantization or (bitsandbytes_kind(self.config) if is_frozen else None)

    @cached_property
    def meta_model(self) -> Model:
        """The model on the meta device: its modules and shapes, without weights. Or the caller's own model."""
        if self.loaded is not None:
            return self.loaded
        with self.files.loading():
            with torch.device("meta"):
                model = self._build_from_config(self.config)
            if self._has_towers:
                arrange_towers(model, self.train_towers, self._adapts_towers(model), False, self.key)
        if self.freeze and self.lora is None:
            freeze(model, self.freeze)
        return model

    def _adapts_towers(self, model: BaseModel) -> bool:
        """Return whether the saved adapter changes an image tower of `model`, which has all its towers still."""
        if self.files.adapter is None:
            return False
        if self.files.manifest:
            return bool(self.files.manifest.get("adapts_towers"))
        freeze_towers(model)
        tensors = read_adapter_tensors(self.files.location)
        return any(not self._account.ignores(name) for name in changing_parts(tensors, image_tower_names(model)))

    def _build_from_config(self, config: ModelConfig) -> BaseModel:
        with refusing_kernel_downloads():
            return self._auto_class.from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=self.trust_remote_code
            )

    @cached_property
    def positions(self) -> int | None:
        """The length of the longest sequence that the model takes, or None if its config sets no limit."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not isinstance(positions, int) or positions <= 0:
            return None
        # Encoders such as RoBERTa number their positions from after their padding token.
        padding = position_padding(self.meta_model) if self._takes_encoders else None
        return positions if padding is None else positions - padding - 1

    def default_max_length(self, tokenizer: Tokenizer, ceiling: int | None = None) -> int:
        """Return the limit on a sequence's tokens for a config that sets no `preprocessor.max_length`.

        That is the model's context, or at most `ceiling` unless the model's folder saves a limit of its own.
        """
        context = self.positions or DEFAULT_MAX_LENGTH
        return min(context, ceiling or context)

    def stop_tokens(self, encoder: object) -> list[int]:
        """Return the tokens that end an answer in the rows of `encoder`, which are none unless the model generates."""
        return encoder.stop_tokens if self.task == "text-generation" and isinstance(encoder, Encoder) else []

    def default_stop_tokens(self, tokenizer: Tokenizer, template_options: Mapping[str, Any] | None) -> list[int]:
        """Return what `stop_tokens` gives under the tokenizer's own template, for a run that has recorded none."""
        return Encoder(tokenizer, template_options).stop_tokens if self.task == "text-generation" else []

    def check_end_token(self, model: Model, encoder: object) -> None:
        """Raise a ConfigError if the loaded `model` can never learn to end an answer as the rows of `encoder` do."""
        if not isinstance(encoder, Encoder) or "untrained-end-token" in self.despite:
            return
        for token in self.stop_tokens(encoder)[:1]:
            if cannot_learn_token(model, token):
                text = encoder.tokenizer.convert_ids_to_tokens(token)
                raise ConfigError(
                    f"{self.key}.name_or_path: the end token {text} was never trained in this model, and its row of "
                    f"the output layer is frozen, so the model would not learn to stop. {self._how_to_train(text)} If "
                    f"it need not stop there, set {self.key}.despite=untrained-end-token."
                )

    def _how_to_train(self, token: str) -> str:
        if self.loaded is not None:
            return "Make that row trainable, as peft's trainable_token_indices does."
        if self.lora is None and self.files.adapter is None:
            return "Narrow model.freeze, so that it leaves out the embeddings and the output layer."
        tokens = shlex.quote(json.dumps([*self.new_tokens, token], ensure_ascii=False))
        first = "Set" if self.files.adapter is None else "Merge the adapter with `espalier export`, train that, and set"
        return f"{first} model.new_tokens={tokens}, which trains that row."

    def load_model(self) -> Model:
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
        if self.files.resized_vocabulary:
            model.resize_token_embeddings(self.files.resized_vocabulary, mean_resizing=False)  # The adapter fills them.
            HAS_RESIZED_EMBEDDINGS.set(model, True)
        with appearing_as_fp32(model):
            return self._with_adapter(model)

    def _with_adapter(self, model: BaseModel) -> Model:
        if self.files.adapter is not None:
            with self.files.loading():
                return load_adapter(model, *self._saved_adapter(), self._account)
        if self._peft_config is not None:
            return add_configured_adapter(model, self._peft_config)
        if self.new_adapter is not None:
            model = add_new_adapter(model, self.new_adapter, self.lora_task)
            model.active_peft_config.revision = self.revision
        elif self.freeze:
            freeze(model, self.freeze)
        return model

    def _saved_adapter(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the settings and the tensors that the adapter is loaded with."""
        assert self.files.adapter is not None
        assert self.adapter_lora is not None
        tensors = read_adapter_tensors(self.files.location)
        self._require_used(side_tensors(self.files.location), _SIDE_FILE_ADVICE)
        return self.files.adapter | {"lora_dropout": self.adapter_lora.dropout}, tensors

    def _require_used(self, unused: Collection[str], advice: str) -> None:
        """Refuse to leave out these tensors, which neither transformers nor peft has loaded."""
        self._account.require_none(unused, advice)

    def complete(self, model: Model) -> Model:
        """Add any modules that training needs, such as a head's weights, and return the model.

        `model` comes from `load_model`, or from a trainer's override of `build_model`. It is not sharded yet.
        With LoRA it is a peft model, so add modules to `base_model_of(model)`. A merged export then holds them, but
        an adapter does not.
        """
        return model

    def plain_packed(self, model: Model, runtime: Runtime) -> PackedModel:
        """Give `model` this kind of source's usual head, with no fast path. Exports are checked through it."""
        raise NotImplementedError

    def note_published_files(self, model: Model) -> None:
        """Compare a model that the user's code has built with the files that it names, for the sake of its exports.

        They get those files' processor, and an adapter gets the embeddings if these have been resized.
        """
        base = base_model_of(model)
        if not base.name_or_path:
            return
        named = ModelSource(base.name_or_path, self.revision, self.hub) if self.loaded is not None else self
        with suppress(ConfigError), named.files.loading():  # The model need not have come from any files.
            published = named.published_config.get_text_config()
            if getattr(published, "vocab_size", 0) != getattr(base.config.get_text_config(), "vocab_size", 0):
                HAS_RESIZED_EMBEDDINGS.set(base, True)
            if self.loaded is not None:
                remember_published_files(base, named.files.location, holds_all_weights=True)

    def had_weights_hash(self, saved: str) -> bool:
        """Return whether an older checkpoint has the hash `saved` for these weights, and not their `fingerprint`.

        That hash covered a multimodal model's towers. This may load the model once more, and all ranks must call it.
        """
        return False

    def save(self, model: Model, tokenizer: Tokenizer, origin: RunSummary, folder: Path, how: Export) -> None:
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

        is_generative = self._has_towers and self.auto_class == "AutoModelForCausalLM"
        return getattr(transformers, "AutoModelForImageTextToText" if is_generative else self.auto_class)

    def _load_base(self) -> BaseModel:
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
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            use_kernels=False,
        )
        keeps_dtype = self.mapped and not self._adapter_reads_weights
        build = partial(self._build_from_config, self.published_config)
        towers = None
        with self.files.loading(), refusing_kernel_downloads():
            if saved_settings(self.config):
                dtype = self.config.dtype or stored_dtype(self.files.find_file)
                model, report = load_dequantized(load, self.published_config, dtype, build)
                state = (model if keeps_dtype else model.float()).state_dict()
                towers = {name: tensor.clone() for name, tensor in state.items() if is_in_tower(self.meta_model, name)}
            else:
                dtype = stored_dtype(self.files.find_file) if keeps_dtype else torch.float32
                model, report = load(dtype=dtype)
        if dtype != torch.float32:
            restore_constants(model, build)
        if self._has_towers:
            with self.files.loading():
                sees = self.seeing is not None
                arrange_towers(model, self.train_towers, self._adapts_towers(model), sees, self.key)
        self._account_for(model, report)
        with self.files.loading():
            remember_published_files(model, self.files.base_location, False, towers, self.files.find_file)
        return model

    def _account_for(self, model: BaseModel, report: Mapping[str, Any]) -> None:
        """Refuse a model that does not hold what its files hold, by transformers' `report` of loading it."""
        for name, stored, expected in sorted(report["mismatched_keys"]):
            raise ConfigError(
                f"{self.key}.name_or_path: the tensor {name} of '{self.files.base_location.name}' has the shape "
                f"{list(stored)}, and its config.json calls for {list(expected)}. Restore the files that belong "
                "together."
            )
        lacks_towers = any(is_within(name, image_tower_names(model)) for name in report["missing_keys"])
        if lacks_towers and self.seeing is not None and self.seeing.is_optional:
            self.seeing = None
        unneeded = set(tower_names(model)).difference(image_tower_names(model) if self.seeing else ())
        needed = (name for name in report["missing_keys"] if not is_within(name, unneeded))
        if missing := self._fill_missing(model, sorted(needed)):
            raise ConfigError(
                f"{self.key}.name_or_path: '{self.name}' lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}, which would start from noise. Use a whole model of this kind."
            )
        if self.files.adapter is not None and self.files.manifest:
            return  # The run that exported this adapter has accounted for its base model.
        with self.files.loading():
            self._require_used(
                unused_tensors(model, report["unexpected_keys"], bool(saved_settings(self.config))),
                f"A {type(model).__name__} has no place for them: check the model's config.json, and that it suits "
                "this trainer or task.",
            )
            self._require_used(side_tensors(self.files.base_location), _SIDE_FILE_ADVICE)

    def _fill_missing(self, model: BaseModel, names: list[str]) -> list[str]:
        """Give values to those weights that the files may lack, and return the names of the others."""
        return names

    @property
    def _adapter_reads_weights(self) -> bool:
        """Whether adding the adapter copies or changes weights of the model, which must then be in fp32."""
        adapter = self.files.adapter or self._peft_config or (asdict(self.new_adapter) if self.new_adapter else {})
        is_plain = (
            adapter.get("init_lora_weights", True) in (True, False, "gaussian") and not self.files.resized_vocabulary
        )
        options = "modules_to_save", "trainable_token_indices", "layer_replication", "use_dora"
        return not is_plain or any(map(adapter.get, options))


def _listed(given: Sequence[str] | str | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or [])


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
    source._peft_config = peft_config
    source._base_location = base_location
    if model is not None:
        remove_hub_kernels(model)
        if source._has_towers:
            keep_trained_towers(base_model_of(model), source.train_towers, key)
    return source


def completed(source: ModelSource, model: Model) -> Model:
    """Return what `source.complete` makes of a model that was just built, able to see images if it is to."""
    model = source.complete(model)
    if source.seeing is not None:
        keep_trained_towers(base_model_of(model), source.train_towers, source.key)
        add_vision(model, source.seeing)
    return model


def load_exact(source: ModelSource, build: Callable[[], Model] | None = None) -> Model:
    """Return the model with the weights of its files, as an export needs it. `build` replaces `source.load_model`.

    The weights that a run holds quantized are only marked so, and are rounded one at a time as they are written.
    """
    model = completed(source, build() if build else source.load_model()).eval()
    if source.frozen_format:
        mark_quantized(model, source.quantization)
    return model
