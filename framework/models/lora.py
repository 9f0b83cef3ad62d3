"""Adds LoRA adapters through peft, and looks inside models that have one."""

import copy
import functools
import inspect
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from framework.config.lora import ALL_LINEAR, PEFT_OPTIONS, Lora
from framework.core import BaseModel, ConfigError, Model, first_line, suggest
from framework.models.notes import Note
from framework.models.patches.hub_kernels import import_bitsandbytes

# peft refuses these layers in these model types, since a fused Mamba kernel may read their weights.
_MAMBA_TYPES = "falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"
_MAMBA_LAYERS = "out_proj", "conv1d"
# What an expert's linear layers were called before transformers 5 fused them.
_UNFUSED_LAYERS = "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"
# The options that peft refuses on fused experts, each with our key for it and its words in an error message.
_NOT_FOR_EXPERTS = {"lora_dropout": ("dropout", "dropout for adapters on"), "use_dora": ("use_dora", "DoRA for")}
# Whether a transformers model has other embeddings than its files, so that an adapter must hold them.
HAS_RESIZED_EMBEDDINGS: Note[bool] = Note("espalier_resized_embeddings")


@dataclass(frozen=True)
class NewAdapter(Lora):
    """`model.lora`, with what other keys of the model's section add to it.

    Attributes:
        token_ids: The tokens whose rows of the embeddings and of the output layer are trained too.
        frozen_layers: The layers that get no adapter, although they are among the targets.
    """

    token_ids: tuple[int, ...] = ()
    frozen_layers: tuple[str, ...] = ()


def unadaptable_layers(model: nn.Module) -> list[str]:
    """Return the names of the layers on which an adapter would fail, or would never be used and so never train."""
    is_mamba = getattr(getattr(model, "config", None), "model_type", None) in _MAMBA_TYPES
    names = []
    for prefix, parent in model.named_modules():
        for name, child in parent.named_children():
            # Some routers subclass the linear layer and return several tensors, to which peft cannot add.
            is_router = isinstance(child, nn.Linear) and type(child).__name__.endswith("Router")
            is_bypassed = isinstance(child, nn.Linear | nn.Conv1d) and name in _never_called(parent.__class__)
            # Mixers read their short convolution's weight, and peft could not merge an adapter on it either.
            is_depthwise = isinstance(child, nn.Conv1d) and child.groups > 1
            # DeepSeek V4's output projection is a matrix for each group of heads, stored as one linear layer.
            is_grouped = isinstance(child, nn.Linear) and hasattr(child, "n_groups")
            if is_router or is_bypassed or is_depthwise or is_grouped or (is_mamba and name in _MAMBA_LAYERS):
                names.append(f"{prefix}.{name}" if prefix else name)
    return names


@functools.cache
def _never_called(cls: type[nn.Module]) -> set[str]:
    """Return the children whose weights a module class computes with, and which it never calls."""
    try:
        # Asking for the source of the class would parse its whole file.
        methods = [method for name, method in vars(cls).items() if name != "__init__"]
        source = "".join(inspect.getsource(method) for method in [cls.forward, *methods] if inspect.isfunction(method))
    except (OSError, TypeError):  # A class that was defined in a notebook has no source.
        return set()
    read = re.findall(r"self\.(\w+)\.weight\b(?!\.(?:data|device|dtype|shape)\b| = )", source)
    return {name for name in read if f"self.{name}(" not in source}


def fused_experts(model: nn.Module) -> list[str]:
    """Return the names of the parameters that stack one matrix of each expert."""
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if "Expert" in type(module).__name__
        for name, parameter in module.named_parameters(recurse=False)
        if len(getattr(parameter, "ds_shape", parameter.shape)) == 3  # ZeRO-3 empties a parameter that it shards.
    ]


def experts_without_adapter(model: Model) -> list[str]:
    """Return what `target_parameters` would have to list for all fused experts of a peft model to be trained."""
    adapted = {
        f"{prefix}.{module.parameter_name}".replace(".base_layer", "")
        for prefix, module in model.named_modules()
        if hasattr(module, "parameter_name")
    }
    names = {name.replace(".base_layer", "") for name in fused_experts(model)}
    return _short_names(names - adapted)


def adapts_fused_matrices(model: Model, lora: Lora) -> bool:
    """Return whether peft puts this adapter on fused experts or routers of `model`, which needs no weights."""
    if lora.target_parameters or not fused_experts(model):
        return bool(lora.target_parameters)
    adapted = add_meta_lora(meta_copy(model), Lora(target_modules=lora.target_modules))
    return bool(adapted.peft_config["default"].target_parameters)


def _short_names(parameters: Iterable[str]) -> list[str]:
    return sorted({".".join(name.split(".")[-2:]) for name in parameters})


def check_lora(model: Model, lora: Lora) -> None:
    """Raise a ConfigError if `model`, which needs no weights, cannot take this adapter."""
    targets = lora.target_modules
    if unfused := _names_of_fused_layers(model, targets):
        targets = [target for target in targets if target not in unfused]
    check_targets(model, targets)
    _check_parameters(model, lora.target_parameters)
    if not (lora.target_modules or lora.target_parameters):
        raise ConfigError("model.lora.target_modules: it is empty. Name some layers, or remove this key.")
    # On some mixtures of experts, peft turns the names of layers into those of parameters.
    if lora.target_parameters or fused_experts(model) or any(getattr(lora, option) for option in PEFT_OPTIONS):
        _check_options(add_meta_lora(meta_copy(model), lora), lora)


def _names_of_fused_layers(model: Model, targets: str | list[str]) -> set[str]:
    """Return the targets that name no layer any longer, and that peft takes to mean the fused experts."""
    names = [] if isinstance(targets, str) else [target for target in targets if target in _UNFUSED_LAYERS]
    if not names or not fused_experts(model):
        return set()
    try:
        config = add_meta_lora(meta_copy(model), Lora(target_modules=names)).peft_config["default"]
    except ConfigError:  # peft knows these names only for some families.
        return set()
    return set(names) - set(config.target_modules) if config.target_parameters else set()


def _check_options(adapted: Model, lora: Lora) -> None:
    """Refuse a name or a pattern that matches nothing, of which peft says nothing."""
    modules = dict(base_model_of(adapted).named_modules())
    saved = [name for name, module in modules.items() if hasattr(module, "modules_to_save")]
    for target in lora.modules_to_save:
        if not any(f"{name}.".endswith(f"{target}.") or f".{target}." in name for name in saved):
            hint = suggest(target, {name.rpartition(".")[2] for name in modules if name and "lora_" not in name})
            raise ConfigError(f"model.lora.modules_to_save: the model has no module '{target}'. {hint}")
    layers = [
        ".".join(filter(None, [name.replace(".base_layer", ""), getattr(module, "parameter_name", None)]))
        for name, module in modules.items()
        if hasattr(module, "lora_A")
    ]
    for option in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(lora, option):
            if not any(re.fullmatch(rf"(.*\.)?({pattern})", layer) for layer in layers):
                raise ConfigError(
                    f"model.lora.{option}: '{pattern}' matches the end of no adapted layer's name, such as {layers[0]}."
                )


def _check_parameters(model: Model, targets: list[str]) -> None:
    """Refuse each target that cannot train. peft only warns if no name matches, and says nothing if one does."""
    dimensions = {name: parameter.ndim for name, parameter in model.named_parameters()}
    unadaptable = unadaptable_layers(model)
    for target in targets:
        found = [name for name in dimensions if f".{name}".endswith(f".{target}")]
        if not found:
            experts = _short_names(fused_experts(model))
            hint = f"Its experts are {experts}." if experts else "It has no fused experts. Use target_modules."
            raise ConfigError(f"model.lora.target_parameters: the model has no parameter '{target}'. {hint}")
        for name in found:
            owner = name.rpartition(".")[0]
            is_convolution = isinstance(model.get_submodule(owner), nn.Conv1d)
            if dimensions[name] not in (2, 3) or name.endswith("bias") or is_convolution or owner in unadaptable:
                raise ConfigError(
                    f"model.lora.target_parameters: '{target}' names {name}, where an adapter cannot train. It takes "
                    "the matrices of experts and routers."
                )


def check_targets(model: Model, targets: str | list[str]) -> None:
    """Raise a ConfigError unless each of `targets`, a list of layer names or one regular expression, matches a layer.

    peft accepts a list in which any one name matches, so a misspelt layer would silently stay frozen.
    """
    if targets == ALL_LINEAR:
        return
    if not isinstance(targets, str):
        targets = [target for target in targets if target != ALL_LINEAR]
    names = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    unadaptable = unadaptable_layers(model)
    matrices = [name for name in names if model.get_submodule(name).weight.ndim > 1 and name not in unadaptable]
    for target, pattern in _patterns(targets).items():
        try:
            found = any(re.fullmatch(pattern, name) for name in names)
        except re.error as error:
            raise ConfigError(f"model.lora.target_modules: not a regular expression ({error}).") from None
        if not found:
            hint = suggest(target, {name.rpartition(".")[2] for name in matrices})
            experts = _short_names(fused_experts(model))
            named = [name for name in experts if target in name]
            if named or (experts and target in _UNFUSED_LAYERS):
                hint = f"Its experts are fused, so list them in model.lora.target_parameters: {named or experts}."
            raise ConfigError(f"model.lora.target_modules: the model has no layer '{target}'. {hint}")
        if unusable := [name for name in unadaptable if re.fullmatch(pattern, name)]:
            raise ConfigError(
                f"model.lora.target_modules: '{target}' names {unusable[0]}, where an adapter cannot train, because "
                "the model does not call it as a plain layer. Leave it out."
            )


def _patterns(targets: str | list[str]) -> dict[str, str]:
    """Return, for each target, a regular expression for the whole name of a layer."""
    if isinstance(targets, str):
        return {targets: ".*" if targets == ALL_LINEAR else targets}
    return {target: rf"(.*\.)?{re.escape(target)}" for target in targets}


def add_lora(model: Model, lora: Lora, task: str | None = "CAUSAL_LM") -> Model:
    """Add a new adapter to `model` in place, and return the peft model around it. `task` is peft's task type."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    targets = _with_all_linear(model, lora.target_modules)
    left_out = dict.fromkeys([*unadaptable_layers(model), *getattr(lora, "frozen_layers", ())])
    excluded = [name for name in left_out if any(re.fullmatch(one, name) for one in _patterns(targets).values())]
    options = {option: getattr(lora, option) for option in PEFT_OPTIONS if getattr(lora, option)}
    config = LoraConfig(
        task_type=task,
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
        target_parameters=list(lora.target_parameters) or None,
        exclude_modules=excluded or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **copy.deepcopy(options),  # peft adds to these.
        **_vocabulary_options(model, lora, targets),
    )
    try:
        import_bitsandbytes()
        return get_peft_model(model, config)
    except re.error as error:
        raise ConfigError(f"model.lora: a pattern is not a regular expression ({error}).") from None
    except TypeError as error:
        if "modules_to_save" not in str(error):
            raise
        raise ConfigError(f"model.lora.modules_to_save: {first_line(error)}. Name the modules inside it.") from None
    except ValueError as error:
        for option, (key, feature) in _NOT_FOR_EXPERTS.items():
            if option in str(error):
                raise ConfigError(
                    f"model.lora.{key}: peft has no {feature} fused experts or routers, which these targets include. "
                    "Remove this key, or adapt only the attention's layers."
                ) from None
        key = "target_parameters" if lora.target_parameters else "target_modules"
        raise ConfigError(f"model.lora.{key}: {first_line(error)} Name other layers, or remove model.lora.") from None


def _with_all_linear(model: Model, targets: str | list[str]) -> str | list[str]:
    """Spell out `all-linear` in a list of further names, since peft takes it only alone."""
    from transformers.pytorch_utils import Conv1D

    if isinstance(targets, str) or ALL_LINEAR not in targets:
        return targets
    head = model.get_output_embeddings()
    linear = [name for name, one in model.named_modules() if isinstance(one, nn.Linear | Conv1D) and one is not head]
    return sorted({*(name.rpartition(".")[2] for name in linear), *targets} - {ALL_LINEAR})


def _vocabulary_options(model: Model, lora: Lora, targets: str | list[str]) -> dict[str, Any]:
    """Return peft's options for the two matrices with a row for each token, which may be one."""
    token_ids = list(getattr(lora, "token_ids", ()))
    if not (token_ids or lora.modules_to_save):
        return {}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for layer in layers for name, module in model.named_modules() if module is layer]
    is_tied = layers[1] is not None and layers[0].weight is layers[1].weight
    in_full = [name for name in names if name.endswith(tuple(lora.modules_to_save))]
    if is_tied and in_full:
        return {"ensure_weight_tying": True}
    if not token_ids or in_full == names:
        return {}
    patterns = [] if targets == ALL_LINEAR else _patterns(targets).values()
    if adapted := [name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)]:
        raise ConfigError(
            f"model.new_tokens: their rows of {adapted[0]} are trained, so it cannot have an adapter too. Take it out "
            "of model.lora.target_modules. To train all its rows, name it in model.lora.modules_to_save."
        )
    in_rows = [name for name in names if name not in in_full]
    return {"trainable_token_indices": token_ids if is_tied else dict.fromkeys(in_rows, token_ids)}


def meta_copy(module: Model) -> Model:
    """Return a copy of `module` whose tensors are on the meta device. Their values are never copied."""
    memo: dict[int, object] = {id(buffer): buffer.to("meta") for buffer in module.buffers()}
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    return copy.deepcopy(module, memo)


def add_meta_lora(model: Model, lora: Lora) -> Model:
    """Do what `add_lora` does to a model from `meta_copy`, without making any weights."""
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real adapter repeats them.
        return add_lora(model, lora, task=None)


def has_adapter(model: object) -> bool:
    """Return whether this is a peft model, without importing peft."""
    return hasattr(model, "get_base_model")


def plain_name(name: str) -> str:
    """Return what a peft model's parameter or module is called in the model without its adapter."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".modules_to_save.default", "")


def base_model_of(model: Model) -> BaseModel:
    """Return the transformers model inside a peft model, with its adapted layers, or else `model` itself."""
    return model.get_base_model() if has_adapter(model) else model
