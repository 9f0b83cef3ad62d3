"""Finds the towers of a multimodal model, and takes out those that training does not change.

A tower is any part that lies outside the language model: an image or audio encoder, or its projector. The model keeps
its published class and parameter names, so that its adapters fit the published model. Towers that are trained, or have
an adapter, are *kept*: they are loaded, checkpointed and exported as any other part of the model is.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from framework.core import BaseModel, Model, ModelConfig, UserError, first_line
from framework.models.lora import base_model_of, has_adapter
from framework.models.notes import Note

# What a peft model puts before the names of the transformers model inside it.
PEFT_PREFIX = "base_model.model."
_TOWER_NAMES: Note[list[str]] = Note("espalier_towers")
_KEPT_NAMES: Note[list[str]] = Note("espalier_kept_towers")
_RENAMES: Note[dict[str, str]] = Note("espalier_text_class_renames")


class DetachedTower(nn.Module):
    """Stands where a tower was. It has no weights."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *arguments: object, **options: object) -> NoReturn:
        raise UserError(f"this model calls its '{self.name}', which is not loaded. Choose another model.")


def is_multimodal(config: ModelConfig) -> bool:
    """Return whether this is the config of a model that transformers runs on images and text."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    is_stock = type(config).__module__.startswith("transformers.")
    return is_stock and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def all_tower_names(model: BaseModel) -> list[str]:
    """Return the names of the modules and parameters that `freeze_towers` found in a transformers model."""
    return _TOWER_NAMES.get(model) or []


def kept_tower_names(model: BaseModel) -> list[str]:
    """Return the names of those that are kept."""
    return _KEPT_NAMES.get(model) or []


def tower_names(model: BaseModel) -> list[str]:
    """Return the names of those that are not kept."""
    return [name for name in all_tower_names(model) if name not in kept_tower_names(model)]


def keep_towers(model: BaseModel, names: Iterable[str]) -> None:
    """Make these towers a part of the model, before any is taken out."""
    _KEPT_NAMES.set(model, list(names))


def tower_pattern(model: BaseModel) -> str:
    """Return a regular expression that matches the whole name of a tower, and of anything in one."""
    return rf"({'|'.join(map(re.escape, tower_names(model)))})(\..*)?"


def is_in_tower(model: BaseModel, name: str) -> bool:
    """Return whether the module or tensor of this name is part of a tower that is not kept."""
    return is_within(name, tower_names(model))


def is_within(name: str, parts: Iterable[str]) -> bool:
    """Return whether the module or tensor of this name is one of these parts of a model, or inside one."""
    return any(name == part or name.startswith(f"{part}.") for part in parts)


def language_parts(model: BaseModel) -> set[nn.Module | None]:
    """Return the modules of the language model. A classifier has `score` in place of the output layer."""
    head = getattr(model, "score", None)
    return {model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings(), head}


def part_of(model: nn.Module, name: str) -> Any:
    """Return the module or the parameter of this name."""
    return getattr(*_place(model, name))


@contextmanager
def replacing_part(model: nn.Module, name: str, part: nn.Module | nn.Parameter) -> Iterator[None]:
    """Give the model another module or parameter of this name for the length of the block."""
    own = part_of(model, name)
    setattr(*_place(model, name), part)
    try:
        yield
    finally:
        setattr(*_place(model, name), own)


def freeze_towers(model: BaseModel) -> None:
    """Find the towers of a transformers model, and freeze them. They stay in the model."""
    if _TOWER_NAMES.get(model) is not None:
        return
    _TOWER_NAMES.set(model, list(_parts_outside(model, language_parts(model))))
    _RENAMES.set(model, _find_text_class_renames(model))
    for name in tower_names(model):
        getattr(*_place(model, name)).requires_grad_(False)


def detach_towers(model: BaseModel, before: Callable[[set[str]], None] | None = None) -> None:
    """Freeze the towers of a transformers model, and remove all but those that are kept or that it runs on text too.

    `before` is called with their names while they are still there.
    """
    freeze_towers(model)
    leaving = set(tower_names(model)) - _towers_run_on_text(model)
    if before is not None and not kept_tower_names(model):
        before(leaving)
    for name in leaving:
        _take_out(model, name)


@contextmanager
def hiding_towers(model: BaseModel) -> Iterator[None]:
    """Take the towers that are not kept out of a transformers model for the length of the block."""
    towers = {name: _take_out(model, name) for name in tower_names(model)}
    try:
        yield
    finally:
        for name, tower in towers.items():
            setattr(*_place(model, name), tower)


def text_class_renames(model: BaseModel) -> dict[str, str]:
    """Return the regular expressions and replacements that turn a text-only class's names into this model's.

    For some multimodal types, such as Qwen3.5, `AutoModelForCausalLM` loads the language model alone, under other
    names. Adapters that were made in that way have those names, and so have older checkpoints.
    """
    return _RENAMES.get(model) or {}


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """Apply the first of `text_class_renames` that matches `name`, if any does."""
    for pattern, replacement in renames.items():
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name)
    return name


def present_name(model: Model, name: str) -> str | None:
    """Return a transformers or peft model's name for a tensor in a checkpoint, or None for a tensor of a tower."""
    base = base_model_of(model)
    prefix = PEFT_PREFIX if has_adapter(model) and name.startswith(PEFT_PREFIX) else ""
    inner = name.removeprefix(prefix)
    return None if is_in_tower(base, inner) else prefix + renamed(inner, text_class_renames(base))


def _find_text_class_renames(model: BaseModel) -> dict[str, str]:
    names = {module: name for name, module in model.named_modules()}
    body = names[model.get_decoder().base_model]
    head = names.get(model.get_output_embeddings(), "lm_head")
    published = "|".join(map(re.escape, [body, head, *tower_names(model)]))
    return {rf"^(?!({published})(\.|$))model\.": f"{body}.", r"^lm_head\b": head}


def _parts_outside(module: nn.Module, language: set[nn.Module | None], prefix: str = "") -> Iterator[str]:
    """Yield the names of the largest parts of `module` that have weights and hold none of the `language` modules."""
    if module in language:
        return
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if language.intersection(child.modules()):
            yield from _parts_outside(child, language, f"{prefix}{name}.")
        elif isinstance(child, DetachedTower) or list(child.parameters()):
            yield prefix + name


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    parent, _, attribute = name.rpartition(".")
    return model.get_submodule(parent), attribute


def _take_out(model: nn.Module, name: str) -> nn.Module | nn.Parameter:
    tower = getattr(*_place(model, name))
    setattr(*_place(model, name), DetachedTower(name) if isinstance(tower, nn.Module) else None)
    return tower


class _ReachedDecoder(Exception):
    """Ends a forward pass before it costs anything."""


@torch.no_grad()
def _towers_run_on_text(model: BaseModel) -> set[str]:
    """Return the towers that a pass on text calls before the language model, as Gemma 3n does with two embeddings.

    The pass runs on zeros that take no memory, so a model on the meta device gives the same answer as a loaded one.
    """
    used: set[str] = set()

    def stop(*arguments: object) -> NoReturn:
        raise _ReachedDecoder

    tensors = [*model.named_parameters(), *model.named_buffers()]
    zeros = {name: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) for name, tensor in tensors}
    input_ids = torch.full((1, 2), model.config.get_text_config().vocab_size // 4)
    with ExitStack() as hooks:
        hooks.enter_context(model.get_decoder().register_forward_pre_hook(stop))
        for name in tower_names(model):
            if isinstance(tower := getattr(*_place(model, name)), nn.Module):
                for module in tower.modules():
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: used.add(name)))
        try:
            torch.func.functional_call(model, zeros, kwargs={"input_ids": input_ids, "use_cache": False})
        except _ReachedDecoder:
            pass
        except Exception as error:  # A model that needs an image fails in any number of ways.
            raise UserError(
                f"a {model.config.model_type} model does not run on text alone ({first_line(error)}). "
                "Choose one that does, such as Gemma or Qwen."
            ) from None
    return used


def describes_decoder(config: ModelConfig) -> bool:
    """Return whether a model's config says that a token sees only earlier tokens."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    if is_multimodal(config):
        return True
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return False
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return bool(getattr(config, "is_decoder", False))
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
