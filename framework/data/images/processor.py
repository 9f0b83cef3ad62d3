"""`ImageProcessor`, through which a model's own processor decides an image's tokens and its tower's inputs."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from framework.core import ConfigError, first_line
from framework.data.images.picture import ImageForm, Picture, PlacedImage
from framework.data.images.pixels import encoded
from framework.data.layouts.values import RowError
from framework.ops import Tokens

if TYPE_CHECKING:
    from PIL.Image import Image

GRID = "image_grid_thw"
_TYPE_INPUTS = "token_type_ids", "mm_token_type_ids"
_TEXT_INPUTS = "input_ids", "attention_mask", *_TYPE_INPUTS
# Thin images get few tiles from the processors that scale every image up.
_PROBE_SIZES = (144, 48), (48, 96)
_USUAL_SIZE = 448, 448


class ImageProcessor:
    """Wraps a transformers processor, which is loaded when the first image needs it.

    Args:
        load: Returns the processor, or raises a ConfigError that says why the model takes no images.
        token: The id of the model's placeholder.
        settings: A hash of the processor's files, with the run's options.
        chat_template: The processor's own template, if it has another than the tokenizer.
        key: The config section that error messages name.

    Attributes:
        span_limit: The longest run of placeholders that the start-up check vouches for in a tree, if it sets a limit.
    """

    def __init__(
        self, load: Callable[[], Any], token: int, settings: str, chat_template: str | None, key: str = "model"
    ) -> None:
        self._load = load
        self.token = token
        self.settings = settings
        self.chat_template = chat_template
        self.key = key
        self.span_limit: int | None = None
        self._by_size: dict[tuple[int, int], tuple[ImageForm, str]] = {}
        self._loading = threading.RLock()
        self._stock: Any = None
        self._takes_several = True

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def stock(self) -> Any:
        """The transformers processor."""
        with self._loading:
            if self._stock is None:
                self._stock = self._load()
                try:
                    self._require_exact()
                except BaseException:
                    self._stock = None
                    raise
            return self._stock

    @property
    def mark(self) -> str:
        """What a chat template writes for an image, and the processor then expands."""
        return str(getattr(self.stock, "image_placeholder_token", None) or self.stock.image_token)

    @property
    def takes_several(self) -> bool:
        """Whether a dialogue may have several images. Some processors then number them, or scale them otherwise."""
        return self.stock is not None and self._takes_several

    def placed(self, picture: Picture) -> PlacedImage:
        """Return the picture with the tokens that it takes, or raise `RowError` if the processor refuses its size."""
        return PlacedImage(picture, self._measured(picture.size)[0])

    def expanded(self, text: str, images: Sequence[PlacedImage]) -> str:
        """Return a rendered dialogue in which each `mark` has become all the tokens of its image."""
        first, *rest = text.split(self.mark)
        if len(rest) != len(images):
            raise RowError(
                f"the chat template writes {self.mark} {len(rest)} times for {len(images)} images. Put the images in a "
                f"user's message and {self.mark} in no text, or give a template that shows images in "
                "preprocessor.chat_template."
            )
        if len(images) > 1 and not self.takes_several:
            raise RowError(
                f"it has {len(images)} images, and this model is given only one in a row, since its processor changes "
                "an image's tokens beside others. Keep one, or choose a model such as Qwen3.5, Gemma or SmolVLM."
            )
        parts = (self._measured(image.picture.size)[1] + after for image, after in zip(images, rest, strict=True))
        return first + "".join(parts)

    def inputs(self, images: Sequence[PlacedImage]) -> dict[str, Tensor]:
        """Return the tower's inputs for these images together. Any thread may call it."""
        opened = [one.picture.open() for one in images]
        if self.takes_several:
            inputs = self.whole_inputs(" ".join([self.mark] * len(images)), opened)
        else:
            inputs = self._call([self.mark] * len(images), [[one] for one in opened], padding=True)
        if int((inputs["input_ids"] == self.token).sum()) != sum(image.form.placeholders for image in images):
            raise ConfigError(
                f"{self.key}.name_or_path: its processor gives images other tokens than its rows were given for their "
                "sizes. Use a model with the same processor."
            )
        return {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}

    def whole_inputs(self, text: str, images: Sequence["Image"]) -> dict[str, Tensor]:
        """Return what the processor gives a model for one text, in which each image has its `mark`."""
        return self._call([text], [list(images)])

    def ids(self, text: str) -> Tokens:
        """Return the token ids of a text whose images have been `expanded`."""
        return np.array(self.stock.tokenizer.encode(text, add_special_tokens=False), np.int32)

    @cached_property
    def type_inputs(self) -> tuple[str, ...]:
        """The names under which it tells its model which tokens are placeholders."""
        inputs = self.whole_inputs(self.mark, [self.probe_images[0].picture.open()])
        return tuple(name for name in _TYPE_INPUTS if name in inputs)

    @cached_property
    def probe_images(self) -> list[PlacedImage]:
        """Two small images of fixed noise, for checks."""
        from PIL import Image

        from framework.data.images.finder import ImageFinder

        noise = np.random.RandomState(0)
        # Coarse blocks survive any scaling.
        blocks = [noise.randint(0, 256, (height // 8, width // 8, 3), np.uint8) for width, height in _PROBE_SIZES]
        files = [encoded(Image.fromarray(one.repeat(8, 0).repeat(8, 1))) for one in blocks]
        return [self.placed(ImageFinder().picture(file, 1)) for file in files]

    def _call(self, texts: list[str], images: list[list["Image"]], **options: object) -> dict[str, Tensor]:
        inputs = self.stock(text=texts, images=images, add_special_tokens=False, return_tensors="pt", **options)
        return {name: torch.as_tensor(value) for name, value in inputs.items()}

    def _measured(self, size: tuple[int, int]) -> tuple[ImageForm, str]:
        """Return the form of an image of this size, and the text of its tokens."""
        from PIL import Image

        if size not in self._by_size:
            mark = self.mark
            try:
                inputs = self.whole_inputs(mark, [Image.new("RGB", size, "orange")])
            except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
                raise RowError(
                    f"the model's processor refuses an image of {size[0]:,} x {size[1]:,} pixels ({first_line(error)})."
                    " Crop or scale it."
                ) from None
            ids = inputs["input_ids"][0].tolist()
            count = ids.count(self.token)
            # A tower that gives larger images more tokens may fail on a single one.
            if not count or (count == 1 and size != _USUAL_SIZE and self._measured(_USUAL_SIZE)[0].placeholders > 1):
                raise RowError(f"an image of {size[0]:,} x {size[1]:,} pixels is too small for this model. Scale it.")
            grid = tuple(map(tuple, inputs[GRID].tolist())) if GRID in inputs else ()
            input_bytes = sum(tensor.nbytes for tensor in inputs.values())
            text = self.stock.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            self._by_size[size] = ImageForm(self.token, count, len(ids), grid, input_bytes), text
        return self._by_size[size]

    def _require_exact(self) -> None:
        """Refuse a processor in which an image's tokens depend on more than its size and the number of images."""
        try:
            first, second = self.probe_images
            if self._is_exact("{}What is it?", [first]) and self._is_exact("Look:\n{}\n", [second]):
                self._takes_several = self._is_exact("Compare\n{}{}\nwith {} here.", [first, second, first])
                return
            problem = "an image's tokens depend on the text around it"
        except Exception as error:  # A processor that takes images in another way fails in any number of ways.
            problem = f"{type(error).__name__}: {first_line(error)}"
        raise ConfigError(
            f"{self.key}.name_or_path: images cannot go through its {type(self._stock).__name__} ({problem}). Check "
            "preprocessor.image, or choose a model such as Qwen3.5, Gemma or SmolVLM."
        )

    def _is_exact(self, text: str, images: Sequence[PlacedImage]) -> bool:
        marked = text.format(*[self.mark] * len(images))
        expected = self.whole_inputs(marked, [image.picture.open() for image in images])["input_ids"][0]
        return np.array_equal(self.ids(self.expanded(marked, images)), expected)
