"""Loads a model's processor for images, and writes a run's `preprocessor.image` into the processor's files."""

import copy
import hashlib
import importlib
import inspect
import json
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from framework.core import ConfigError, ModelConfig, Tokenizer, first_line, suggest
from framework.core.files import write_json_file
from framework.data.images.processor import ImageProcessor
from framework.models.folder import FindFile, read_settings
from framework.models.patches.replace import replacing
from framework.models.saving.published import processor_chat_template

_OF_IMAGES = "preprocessor_config.json"
_OF_PROCESSOR = "processor_config.json"
_NESTED = "image_processor"
_CALL_DEFAULTS = "images_kwargs"
_OLDEST_TRANSFORMERS = "5.27"
# These say what a call returns, or where it runs, and a run decides both.
_NO_OPTIONS = "return_tensors", "device", "data_format", "input_data_format", "disable_grouping", "chat_template"
# A processor may insist on these packages as it is built, though only videos use them.
_FOR_VIDEO_ALONE = ("num2words",)

Files = dict[str, dict[str, Any]]
"""The content of the processor's JSON files, by their names."""


def image_processor(
    find: FindFile, config: ModelConfig, tokenizer: Tokenizer, options: Mapping[str, Any], key: str
) -> ImageProcessor | None:
    """Return the processor of a multimodal model, which is not loaded yet, or None if it has no placeholder."""
    token = getattr(config, "image_token_id", None)
    if not isinstance(token, int):
        return None
    files = _read(find)
    settings = hashlib.sha256(json.dumps([files, options], sort_keys=True).encode()).hexdigest()
    template = processor_chat_template(find)
    load = partial(_load, files, config, tokenizer, options, key)
    return ImageProcessor(load, token, settings, None if template == tokenizer.chat_template else template, key)


def has_processor_files(find: FindFile) -> bool:
    """Return whether a model's folder describes how its images are prepared."""
    return _has_image_settings(_read(find))


def write_image_options(folder: Path, config: ModelConfig, options: Mapping[str, Any]) -> None:
    """Change the processor's files in `folder`, so that plain transformers prepares images as the run did."""
    files = _read(lambda name: path if (path := folder / name).exists() else None)
    for name, content in _with_options(files, _processor_class(files, config), options).items():
        write_json_file(folder / name, content)


def _read(find: FindFile) -> Files:
    return {name: read_settings(path) for name in (_OF_IMAGES, _OF_PROCESSOR) if (path := find(name))}


def _has_image_settings(files: Files) -> bool:
    return _OF_IMAGES in files or _NESTED in files.get(_OF_PROCESSOR, {})


def _with_options(files: Files, kind: type, options: Mapping[str, Any]) -> Files:
    """Give each option to the processor if that takes it, and to its image processor."""
    changed = copy.deepcopy(files)
    own = changed.get(_OF_PROCESSOR, {})
    holders = [holder for holder in (changed.get(_OF_IMAGES), own.get(_NESTED)) if holder is not None]
    for name, value in options.items():
        if name in inspect.signature(kind).parameters:
            changed.setdefault(_OF_PROCESSOR, {})[name] = value
        for holder in holders:
            holder[name] = value
            if name == "size":  # Qwen's older keys would win over it.
                for older in {"min_pixels", "max_pixels"}.difference(options):
                    holder.pop(older, None)
    return changed


def _load(files: Files, config: ModelConfig, tokenizer: Tokenizer, options: Mapping[str, Any], key: str) -> Any:
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
        raise ConfigError(
            f"{key}: images need a newer transformers. Run: pip install 'transformers>={_OLDEST_TRANSFORMERS}'"
        )
    if not _has_image_settings(files):
        raise ConfigError(
            f"{key}.name_or_path: the model has no {_OF_IMAGES}, which says how its images are prepared. Save its "
            "processor beside its weights."
        )
    try:
        kind = _processor_class(files, config)
        with tempfile.TemporaryDirectory() as folder:
            config.to_json_file(Path(folder, "config.json"))
            for name, content in _with_options(files, kind, options).items():
                write_json_file(Path(folder, name), content)
            # A processor adds tokens to its tokenizer.
            processor = _for_images_alone(kind, folder, copy.deepcopy(tokenizer))
    except Exception as error:  # Processors that need another package, or other settings, fail in any way.
        raise ConfigError(
            f"{key}.name_or_path: cannot load the model's processor ({type(error).__name__}: {first_line(error)}). "
            "Check preprocessor.image, and that plain transformers loads it."
        ) from None
    _check_options(processor, kind, options)
    return processor


def _for_images_alone(kind: Any, folder: str, tokenizer: Tokenizer) -> Any:
    """Load a processor without its parts for video and audio, which need further packages."""
    unused: dict[str, object] = {name: {} for name in kind.get_attributes() if name not in (_NESTED, "tokenizer")}

    def check_argument_for_proper_class(self: Any, name: str, part: object) -> object:
        return None if name in unused else kind.check_argument_for_proper_class(self, name, part)

    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check_argument_for_proper_class})
    with ExitStack() as stack:
        module = sys.modules[kind.__module__]
        for name in _FOR_VIDEO_ALONE:
            if getattr(module, name, True) is None:
                stack.enter_context(replacing(module, name, str))
        return lenient.from_pretrained(folder, tokenizer=tokenizer, **unused)


def _check_options(processor: Any, kind: type, options: Mapping[str, Any]) -> None:
    of_images = getattr(processor.image_processor.valid_kwargs, "__annotations__", {})
    own = set(inspect.signature(kind).parameters).difference(processor.get_attributes(), ["kwargs"])
    known = own.union(of_images).difference(_NO_OPTIONS)
    for name, value in options.items():
        if name not in known:
            raise ConfigError(f"preprocessor.image.{name}: {kind.__name__} has no such option. {suggest(name, known)}")
        if getattr(processor, _CALL_DEFAULTS, {}).get(name, value) != value:
            raise ConfigError(
                f"preprocessor.image.{name}: {kind.__name__} sets it anew in every call, so the export would not keep "
                "it. Remove it."
            )


def _processor_class(files: Files, config: ModelConfig) -> Any:
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    named = [content.get("processor_class") for content in files.values()]
    name = next(one for one in (*reversed(named), PROCESSOR_MAPPING_NAMES.get(config.model_type)) if one)
    kind = getattr(transformers, name)
    return kind if find_spec("torchvision") or not getattr(kind, "is_dummy", False) else _without_torchvision(kind)


def _without_torchvision(placeholder: type) -> Any:
    """Import a processor that asks for torchvision only to share a function with its family's image processor."""
    with_torchvision = placeholder.__module__.replace(".processing_", ".image_processing_")
    sys.modules[with_torchvision] = importlib.import_module(with_torchvision.replace("processing_", "processing_pil_"))
    try:
        return getattr(importlib.import_module(placeholder.__module__), placeholder.__name__)
    finally:
        del sys.modules[with_torchvision]
