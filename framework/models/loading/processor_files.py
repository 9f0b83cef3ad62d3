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

from framework.core import ConfigError, ModelConfig, Tokenizer, first_line
from framework.core.files import write_json_file
from framework.data.images.processor import ImageProcessor
from framework.models.folder import FindFile, read_settings
from framework.models.loading.processor_options import check_options
from framework.models.patches.replace import replacing
from framework.models.saving.published import processor_chat_template

_OF_IMAGES = "preprocessor_config.json"
_OF_PROCESSOR = "processor_config.json"
_NESTED = "image_processor"
_FOR_VIDEO = "video_processor"
_OF_TOKENIZER = "tokenizer_config.json"
_OLDER_SIZES = "min_pixels", "max_pixels"  # Qwen's processors let these win over `size`.
_CALL_DEFAULTS = "images_kwargs"
_OLDEST_TRANSFORMERS = "5.25.1"
# A processor may insist on these packages as it is built, though only videos use them.
_VIDEO_PACKAGES = ("num2words",)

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
    names = set(_OLDER_SIZES).union(*_image_settings(files)) - {"processor_class"}
    of_tokenizer = {name: value for name, value in tokenizer.init_kwargs.items() if name in names}
    described = json.dumps([files, of_tokenizer, options], sort_keys=True, default=str)
    settings = hashlib.sha256(described.encode()).hexdigest()
    template = processor_chat_template(find)
    load = partial(_load, files, config, tokenizer, options, key)
    return ImageProcessor(load, token, settings, None if template == tokenizer.chat_template else template, key)


def has_processor_files(find: FindFile) -> bool:
    """Return whether a model's folder describes how its images are prepared."""
    return bool(_image_settings(_read(find)))


def write_image_options(folder: Path, config: ModelConfig, options: Mapping[str, Any]) -> None:
    """Change the processor's files in `folder`, so that plain transformers prepares images as the run did."""
    files = _read(lambda name: path if (path := folder / name).exists() else None)
    kind = _processor_class(files, config)
    changed = _with_options(files, kind, options)
    if (folder / _OF_TOKENIZER).exists():
        changed[_OF_TOKENIZER] = read_settings(folder / _OF_TOKENIZER)
        _change_tokenizer(changed[_OF_TOKENIZER], kind, options)
    for name, content in changed.items():
        write_json_file(folder / name, content)


def _read(find: FindFile) -> Files:
    return {name: read_settings(path) for name in (_OF_IMAGES, _OF_PROCESSOR) if (path := find(name))}


def _image_settings(files: Files) -> list[dict[str, Any]]:
    """Return the image processor's settings. Older repositories give them a file, and newer ones a section."""
    places = files.get(_OF_IMAGES), files.get(_OF_PROCESSOR, {}).get(_NESTED)
    return [settings for settings in places if settings is not None]


def _with_options(files: Files, kind: type, options: Mapping[str, Any]) -> Files:
    """Give each option to the processor if that takes it, and to its image processor."""
    changed = copy.deepcopy(files)
    for holder in _image_settings(changed):
        _drop_older_sizes(holder, options)
        holder.update(options)
    for name, value in options.items():
        if name in inspect.signature(kind).parameters:
            changed.setdefault(_OF_PROCESSOR, {})[name] = value
    return changed


def _change_tokenizer(settings: dict[str, Any], kind: type, options: Mapping[str, Any]) -> None:
    """Put an option among a tokenizer's settings if those, or the processor's defaults for a call, would override it.

    In every call, a processor lets its tokenizer's settings win over both those defaults and its own files.
    """
    overridden = {*settings, *getattr(kind, _CALL_DEFAULTS, {})}
    _drop_older_sizes(settings, options)
    settings.update({name: value for name, value in options.items() if name in overridden})


def _drop_older_sizes(settings: dict[str, Any], options: Mapping[str, Any]) -> None:
    if "size" in options:
        for name in _OLDER_SIZES:
            settings.pop(name, None)


def _load(files: Files, config: ModelConfig, tokenizer: Tokenizer, options: Mapping[str, Any], key: str) -> Any:
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
        raise ConfigError(
            f"{key}: images need a newer transformers. Run: pip install 'transformers>={_OLDEST_TRANSFORMERS}'"
        )
    if not _image_settings(files):
        raise ConfigError(
            f"{key}.name_or_path: the model has no {_OF_IMAGES}, which says how its images are prepared. Save its "
            "processor beside its weights."
        )
    build = partial(_build, files, config, tokenizer)
    try:
        processor = build(options)
    except Exception as error:  # Processors that need another package, or other settings, fail in any way.
        if "torchvision" in str(error).lower() and not find_spec("torchvision"):
            raise ConfigError(
                f"{key}.name_or_path: this model's processor needs torchvision. Install the release that fits your "
                "torch: pip install torchvision"
            ) from None
        raise ConfigError(
            f"{key}.name_or_path: cannot load the model's processor ({type(error).__name__}: {first_line(error)}). "
            "Check preprocessor.image, and that plain transformers loads it."
        ) from None
    check_options(processor, options, build)
    return processor


def _build(files: Files, config: ModelConfig, tokenizer: Tokenizer, options: Mapping[str, Any]) -> Any:
    kind = _processor_class(files, config)
    own = copy.deepcopy(tokenizer)  # A processor adds tokens to its tokenizer.
    _change_tokenizer(own.init_kwargs, kind, options)
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(Path(folder, "config.json"))
        for name, content in _with_options(files, kind, options).items():
            write_json_file(Path(folder, name), content)
        return _for_images_alone(kind, folder, own)


def _for_images_alone(kind: Any, folder: str, tokenizer: Tokenizer) -> Any:
    """Load a processor without its parts for video and audio, which need further packages."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    unused: dict[str, object] = {name: {} for name in kind.get_attributes() if name not in (_NESTED, "tokenizer")}
    if _FOR_VIDEO in unused:  # Some processors read settings from this part that the one for images has too.
        unused[_FOR_VIDEO] = AutoImageProcessor.from_pretrained(folder)

    def check_argument_for_proper_class(self: Any, name: str, part: object) -> object:
        return None if name in unused else kind.check_argument_for_proper_class(self, name, part)

    members = {"check_argument_for_proper_class": check_argument_for_proper_class}
    lenient: Any = type(kind.__name__, (kind,), members)
    with ExitStack() as stack:
        module = sys.modules[kind.__module__]
        for name in _VIDEO_PACKAGES:
            if getattr(module, name, True) is None:
                stack.enter_context(replacing(module, name, str))
        return lenient.from_pretrained(folder, tokenizer=tokenizer, **unused)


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
