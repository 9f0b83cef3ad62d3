"""The base class of pipelines, which load a model once and run it on inputs."""

import os
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch

from framework.config import Auto, Checker, Name
from framework.core import Model, Precision, Registry, UserError
from framework.core.hub import Hub
from framework.core.runtime.device import Runtime, pick_runtime
from framework.data import RowError
from framework.data.images.picture import PlacedImage
from framework.data.images.processor import ImageProcessor
from framework.data.layouts.content import is_part
from framework.data.layouts.unread_images import unread_image_field
from framework.data.layouts.values import MEDIA_KEYS, holds_anything
from framework.data.readers.row import normalize_name
from framework.engine.loading import LoadPlan, load_model
from framework.models import ModelSource, PackedModel, model_source
from framework.models.loading.mapped import set_storage_dtype
from framework.models.loading.processor_files import has_processor_files
from framework.models.manifest import read_manifest
from framework.models.vision.encoding import Seeing

PIPELINES = Registry("PIPELINES")
"""The pipelines, in a group for each task."""
# While transformers builds a model, it changes its classes for all threads.
_LOADING = threading.RLock()


class Pipeline:
    """Call it with one input to get one result, or with a list of inputs to get a list of results. Threads take turns.

    Args:
        model: A model's folder, or its id on a hub.
        model_revision: The hub's branch, tag or commit.
        hub: Which hub to ask.
        trust_remote_code: Whether the model's own code may run.
        device: `auto`, `cpu`, `cuda`, `npu`, or one device such as `cuda:1`.
        precision: `auto` is bf16 on an accelerator that has it, fp16 on another, and fp32 on a CPU.
        ignore_tensors: Regular expressions for the tensors of the model's files that are meant to stay unused.
        image_options: Options for the model's image processor, as in a config's `preprocessor.image`.
        defaults: Options for every call, which the call's own options replace.

    Attributes:
        model_type: The entry of `MODELS` that loads this class's models.
        takes_images: Whether its inputs may have images, if the model sees any.
        model: The transformers or peft model.
    """

    model_type: ClassVar[str]
    takes_images: ClassVar[bool] = False

    def __init__(
        self,
        model: str | os.PathLike[str],
        model_revision: Name | None = None,
        hub: Hub = "auto",
        trust_remote_code: bool = False,
        device: str = "auto",
        precision: Literal[Auto, Precision] = "auto",
        ignore_tensors: list[str] | str | None = None,
        image_options: Mapping[str, Any] | None = None,
        **defaults: object,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise UserError(f"model: expected a folder or a hub id, got a {type(model).__name__}.")
        checker = Checker()
        checker.section(
            Pipeline,
            {
                "model": os.fspath(model),
                "model_revision": model_revision,
                "hub": hub,
                "device": device,
                "precision": precision,
            },
        )
        checker.finish()
        self._lock = threading.RLock()  # A pass changes the model's modules while it runs.
        self.runtime = _runtime(device, precision)
        self.source: ModelSource = model_source(
            {
                "type": self.model_type,
                "name_or_path": os.fspath(model),
                "revision": model_revision,
                "hub": hub,
                "trust_remote_code": trust_remote_code,
                **({} if ignore_tensors is None else {"ignore_tensors": ignore_tensors}),
            }
        )
        with _LOADING:
            self.source.check()
        with self.source.files.loading():
            self.manifest = read_manifest(self.source.files.find_file)
        self.tokenizer = self.source.load_tokenizer()
        self.image_processor = self._image_processor(image_options or {})
        if self.image_processor is not None and has_processor_files(self.source.files.find_file):
            self.source.seeing = Seeing(self.image_processor, is_optional=not image_options)
        self.defaults: dict[str, Any] = defaults
        mark = None if self.runtime.precision == "fp32" else self._mark_half_precision
        with _LOADING:
            loaded = load_model(self.source, LoadPlan(self.runtime, self.pack, mark_half_precision=mark))
        self.packed = loaded.packed.eval()
        self.model = self.packed.model

    def _image_processor(self, options: Mapping[str, Any]) -> ImageProcessor | None:
        processor = self.source.image_processor(self.tokenizer, options) if self.takes_images else None
        if options and processor is None:
            raise UserError("image_options: this model, or this task, takes no images. Remove it.")
        return processor

    def __call__(self, inputs: Any, **options: object) -> Any:
        is_single = not isinstance(inputs, list | tuple) or self.is_one_input(inputs)
        options = self.defaults | options
        prepared = []
        with self._lock:
            for number, one in enumerate([inputs] if is_single else inputs, 1):
                try:
                    if name := self.unseen_field(one):
                        raise RowError(f"field '{name}' holds media, and this task takes only text. Remove it.")
                    if name := self.misnamed_image_field(one):
                        raise RowError(f"field '{name}' holds an image that the model would not see. Call it 'images'.")
                    prepared.append(self.preprocess(one, options))
                except RowError as error:
                    raise UserError(str(error) if is_single else f"input {number}: {error}") from None
            results = self.forward(prepared, options) if prepared else []
        return results[0] if is_single else results

    def unseen_field(self, one: object) -> str | None:
        """Return an input's field of images or other media, if it has one and this task takes none."""
        if self.takes_images or not isinstance(one, Mapping):
            return None
        return next((name for name, value in one.items() if _holds_media({name: value})), None)

    def misnamed_image_field(self, one: object, read: Collection[str] = ("text",)) -> str | None:
        """Return an input's field that is not `read`, if it holds an image that the model could have seen."""
        if self.image_processor is None or not isinstance(one, Mapping):
            return None
        others = {name: value for name, value in one.items() if name not in read}
        return unread_image_field(others, has_images=_holds_media(one))

    def images_of(self, prepared: object) -> tuple[PlacedImage, ...]:
        """Return the images of what `preprocess` has returned."""
        return ()

    @cached_property
    def max_length(self) -> int:
        """The most tokens that the model takes in one text."""
        return self.source.default_max_length(self.tokenizer)

    def is_one_input(self, inputs: Sequence[object]) -> bool:
        """Return whether this list is a single input, as a list of chat messages is."""
        return False

    def pack(self, model: Model) -> PackedModel:
        """Give `model`, which is in fp32 on its device, a head, and check how its batches can be packed."""
        raise NotImplementedError

    def preprocess(self, one: object, options: dict[str, Any]) -> Any:
        """Return one input in the form that `forward` takes, or raise a RowError that says what is wrong with it."""
        raise NotImplementedError

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a result for each of the inputs that `preprocess` has prepared."""
        raise NotImplementedError

    def _mark_half_precision(self, model: Model) -> None:
        for name, parameter in model.named_parameters():
            # DoRA's magnitudes are divided by norms in fp32, from which they differ by less than their rounding.
            if not self.keeps_fp32(name) and ".lora_magnitude_vector." not in name:
                set_storage_dtype(parameter, self.runtime.dtype)

    def keeps_fp32(self, name: str) -> bool:
        """Return whether the parameter `name` is used outside autocast, and so must stay in fp32."""
        return False


def _holds_media(value: object) -> bool:
    """Return whether there is a filled field of media at any depth, or a message's part that is one."""
    if isinstance(value, list | tuple):
        return any(map(_holds_media, value))
    if not isinstance(value, Mapping):
        return False
    if is_part(value) and str(value.get("type")).removeprefix("input_").removesuffix("_url") in MEDIA_KEYS:
        return len(value) > 1  # A row's own column `type` may say "image".
    return any(
        holds_anything(inner) if normalize_name(name) in MEDIA_KEYS else _holds_media(inner)
        for name, inner in value.items()
    )


def _runtime(device: str, precision: str) -> Runtime:
    named = re.fullmatch(r"(auto|cpu)|(gpu|cuda|npu)(?::(\d+))?", device)
    if not named:
        raise UserError(f"device: expected auto, cpu, cuda, npu or one such as cuda:1, got {device!r}.")
    # gpu is ModelScope's default, and falls back to the CPU there too.
    runtime = pick_runtime((named[1] or named[2]).replace("gpu", "auto"), precision)
    if runtime.device.type == "cpu":
        return pick_runtime("cpu", precision.replace("auto", "fp32"))
    if named[3]:
        count = torch.get_device_module(runtime.device).device_count()
        if int(named[3]) >= count:
            raise UserError(f"device: this machine has {count} such devices, counted from 0. Choose one of them.")
        runtime = replace(runtime, device=torch.device(runtime.device.type, int(named[3])))
    return runtime


def count_option(options: Mapping[str, Any], name: str) -> int | None:
    """Return the option `name`, which must be a positive whole number if it is given."""
    value = options.get(name)
    if value is not None and (type(value) is not int or value < 1):
        raise UserError(f"{name}: expected a whole number of 1 or more, got {value!r}.")
    return value
