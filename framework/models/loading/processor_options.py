"""Refuses the options in `preprocessor.image` that a model's processor would ignore."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from framework.core import ConfigError, suggest

# These say what a call returns or where it runs, which a run decides, or they are not about an image's pixels.
_NO_OPTION = re.compile("^return_|^device$|data_format|disable_grouping|chat_template|audio|video|_token$|^kwargs$")
_SWITCHES = {"crop_size": "do_center_crop", "pan_and_scan": "do_pan_and_scan"}
_SAMPLE_SIZE = 448, 448


def check_options(processor: Any, options: Mapping[str, Any], build: Callable[[Mapping[str, Any]], Any]) -> None:
    """Raise a ConfigError for an option without effect. `build` makes the processor with other options."""
    kind = type(processor)
    of_images = _read_by(processor.image_processor)
    own = set(inspect.signature(kind).parameters).difference(processor.get_attributes())
    known = {name for name in own | of_images if not _NO_OPTION.search(name)}
    for name, value in options.items():
        is_own_number = name in own - of_images and type(value) is int
        if name not in known or (is_own_number and _is_alike(processor, build, {**options, name: 2 * value + 1})):
            raise ConfigError(
                f"preprocessor.image.{name}: {kind.__name__} has no such option, or ignores it. "
                + suggest(name, known - {name})
            )
        for beginning, switch in _SWITCHES.items():
            if name.startswith(beginning) and not getattr(processor.image_processor, switch, True):
                raise ConfigError(f"preprocessor.image.{name}: it has no effect unless you set {switch} to true too.")


def _read_by(scaler: Any) -> set[str]:
    """Return the options that an image processor reads. Each also accepts all the common ones, such as `size`."""
    from transformers.processing_utils import ImagesKwargs

    accepted = set(getattr(scaler.valid_kwargs, "__annotations__", {}))
    methods = inspect.getmembers(type(scaler), inspect.isfunction)
    steps = [method for name, method in methods if name.lstrip("_").startswith("preprocess")]
    named = {name for step in steps for name in inspect.signature(step).parameters}
    return {name for name in accepted if name in named or name not in ImagesKwargs.__annotations__}


def _is_alike(processor: Any, build: Callable[[Mapping[str, Any]], Any], others: Mapping[str, Any]) -> bool:
    """Return whether an image gets the same tokens under other options."""
    try:
        return _sample_tokens(processor) == _sample_tokens(build(others))
    except Exception:  # A value that makes a processor fail is one that it reads.
        return False


def _sample_tokens(processor: Any) -> list[int]:
    from PIL import Image

    images = [[Image.new("RGB", _SAMPLE_SIZE)]]
    return processor(text=[processor.image_token], images=images, return_tensors="pt")["input_ids"][0].tolist()
