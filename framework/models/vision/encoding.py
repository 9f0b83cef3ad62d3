"""`Vision`, which gives a model the features of images, and encodes each as seldom as it can."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Self

import torch
from torch import Tensor

from framework.core import BaseModel, ConfigError, Model
from framework.core.runtime.device import Runtime, not_finite_error, upload
from framework.data.images.ahead import Group, InputsAhead
from framework.data.images.picture import PlacedImage
from framework.data.images.processor import ImageProcessor
from framework.models.loading.fingerprint import fingerprint
from framework.models.loading.mapped import move_to_device
from framework.models.lora import base_model_of
from framework.models.notes import Note
from framework.models.patches.replace import replacing
from framework.models.vision.feature_cache import FeatureCache
from framework.models.vision.features import Features, OutputForm, features_of, joined, tower_output

VISION: "Note[Vision]" = Note("espalier_vision")


def vision_of(model: Model) -> "Vision | None":
    """Return how a transformers or peft model sees images, if it was loaded to see any."""
    return VISION.get(base_model_of(model))


@dataclass(frozen=True)
class Seeing:
    """How a model is to see images.

    Attributes:
        processor: Prepares them.
        cache_bytes: The limit on the files that hold the features of frozen towers.
        is_optional: Whether the model may get text alone, so that a problem with images matters only if one comes.
    """

    processor: ImageProcessor
    cache_bytes: int = 0
    is_optional: bool = False


class Vision:
    """A model's image processor, and its towers if those are frozen.

    Frozen towers stay outside the model, whole on every rank. They encode one image at a time, so that its features
    depend on nothing else and can be cached. Towers that are trained, or have an adapter, are a part of the model, and
    encode all images of a pass in one call.

    Args:
        seeing: How the model is to see.
        towers: What `towers_alone` has returned, or None if the towers are in the model.

    Attributes:
        form: How the towers return features, which is known once they have run.
        problem: Why the model cannot be given images after all, if the start-up check has found a reason.
    """

    def __init__(self, seeing: Seeing, towers: BaseModel | None) -> None:
        self.processor = seeing.processor
        self.is_optional = seeing.is_optional
        self.towers = towers
        self.form: OutputForm | None = None
        self.problem: str | None = None
        self._cache_bytes = seeing.cache_bytes
        self._caches: dict[tuple[str, str], FeatureCache] = {}
        self._ahead = InputsAhead(self.processor.inputs)
        self._is_caching = True
        self._stand_in: BaseModel | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies of a model see alike.

    @property
    def token(self) -> int:
        """The id of the placeholder."""
        return self.processor.token

    @property
    def outside_towers(self) -> BaseModel | None:
        """The towers that encode for now, unless they are those in the model."""
        return self.towers or self._stand_in

    @cached_property
    def weights_hash(self) -> str:
        """A hash of the frozen towers' values, or "" if the model has the towers."""
        return "" if self.towers is None else fingerprint(self.towers, alone=True).weights

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides an image's features, besides the precision and any towers in the model."""
        settings = None if self.towers is None else fingerprint(self.towers, alone=True).whole
        scaler = type(self.processor.stock.image_processor).__name__  # With torchvision, another class scales images.
        parts = [settings, self.processor.settings, scaler, version("pillow")]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def move_to(self, device: torch.device) -> None:
        """Put the frozen towers on the device."""
        if self.towers is not None:
            move_to_device(self.towers, device).eval()

    def expect(self, passes: Iterable[Sequence[PlacedImage]], runtime: Runtime, is_next: bool = False) -> None:
        """Begin to decode the images that `features` will be asked for in these passes. Any thread may call it."""
        if self.towers is None:
            self._ahead.expect((tuple(images) for images in passes if images), is_next)
        else:
            images = (image for images in passes for image in images)
            self._ahead.expect(((one,) for one in images if not self._cache(runtime).has(one.picture.digest)), is_next)

    def features(self, model: Model, images: Sequence[PlacedImage], runtime: Runtime) -> Features:
        """Return the tables of some distinct images, one below the other, on the device."""
        if self.problem is not None:
            raise ConfigError(self.problem)
        if self.towers is None:
            return self._encode(self._stand_in or base_model_of(model), tuple(images), runtime)
        return joined([self._frozen_features(image, runtime) for image in images])

    @contextmanager
    def without_cache(self) -> Iterator[None]:
        """Neither read nor write the cache inside the block, in which the towers may be altered."""
        with replacing(self, "_is_caching", False):
            yield

    @contextmanager
    def encoding_with(self, towers: BaseModel) -> Iterator[None]:
        """Inside the block, these towers stand in for those of the model, whose weights only all ranks can gather."""
        with replacing(self, "_stand_in", towers):
            yield

    def _frozen_features(self, image: PlacedImage, runtime: Runtime) -> Features:
        assert self.towers is not None
        cache = self._cache(runtime) if self._is_caching else None
        # The form is learnt from the towers themselves.
        if cache is not None and self.form is not None and (found := cache.get(image.picture.digest)):
            return {name: upload(table, runtime.device) for name, table in found.items()}
        with torch.no_grad():
            features = self._encode(self.towers, (image,), runtime)
        if cache is not None:
            on_host = {name: table.cpu() for name, table in features.items()}
            if not all(table.isfinite().all() for table in on_host.values()):
                raise not_finite_error(runtime)
            cache.put(image.picture.digest, on_host)
        return features

    def _encode(self, model: BaseModel, images: Group, runtime: Runtime) -> Features:
        inputs: dict[str, Tensor] = self._ahead.take(images)
        output = tower_output(model, {name: upload(tensor, runtime.device) for name, tensor in inputs.items()})
        self.form = self.form or OutputForm.of(output)
        features = features_of(output)
        placeholders = sum(image.form.placeholders for image in images)
        if wrong := [len(table) for table in features.values() if len(table) != placeholders]:
            raise ConfigError(
                f"preprocessor.image: the processor gives {placeholders:,} placeholders where the towers give "
                f"{wrong[0]:,} features. If it scales images to another size, set the processor's number of tokens "
                "too, such as image_seq_len."
            )
        return features

    def _cache(self, runtime: Runtime) -> FeatureCache:
        key = runtime.device.type, runtime.precision
        if key not in self._caches:
            parts = (self.identity, key, version("transformers")) if self._cache_bytes else ()
            identity = hashlib.sha256(repr(parts).encode()).hexdigest()
            self._caches.setdefault(key, FeatureCache(identity, self._cache_bytes))
        return self._caches[key]
