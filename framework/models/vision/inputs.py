"""What a call of the model needs for its images: their features, their tokens' types, positions and attention."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core import ConfigError, DataError, Model
from framework.core.runtime.device import pinned, upload
from framework.data import TokenSequence
from framework.data.images.picture import PlacedImage, with_placeholders_as
from framework.data.images.processor import GRID
from framework.models.lora import base_model_of
from framework.models.vision.encoding import Vision
from framework.models.vision.features import Features
from framework.ops import Tokens, TokenTree
from framework.ops.attention_spans import Span, spans_of

POSITIONS = "position_ids"
_ROWS = "feature_rows"


class ImageTable:
    """Numbers the placeholders of a pass's distinct images, in the order of the rows of their `Features`."""

    def __init__(self, images: Iterable[PlacedImage]) -> None:
        self.images = tuple(dict.fromkeys(images))
        ends = np.cumsum([0, *(image.form.placeholders for image in self.images)])
        self._keys = {image: -1 - np.arange(ends[index], ends[index + 1]) for index, image in enumerate(self.images)}

    def keys(self, ids: Tokens, images: Sequence[PlacedImage]) -> Tokens:
        """Return content keys in which the placeholder of row `r` is `-1 - r`, so that no two images have one alike."""
        return with_placeholders_as(ids, images, [self._keys[image] for image in images])


@dataclass(frozen=True)
class Shown:
    """The token ids that a model reads of one sequence, and the images among them."""

    ids: Tokens
    images: tuple[PlacedImage, ...] = ()

    @classmethod
    def of(cls, sequence: Tokens | TokenSequence) -> "Shown":
        """Return all of a sequence, which is only its ids if it has no images."""
        return cls(sequence.input_ids, sequence.images) if isinstance(sequence, TokenSequence) else cls(sequence)


@dataclass(frozen=True)
class ImageInputs:
    """The inputs for the images of one call of the model, prepared on the host.

    Attributes:
        vision: How the model sees.
        tensors: The row of the features for each placeholder, and the model's further inputs.
        shifts: For each sequence, by how much the position of a token after it differs from that token's index.
        spans: In a tree, the runs of placeholders.
    """

    vision: Vision
    tensors: dict[str, Tensor]
    shifts: np.ndarray
    spans: tuple[Span, ...] = ()

    @classmethod
    def of(
        cls,
        model: Model,
        vision: Vision,
        table: ImageTable,
        sequences: Sequence[Shown],
        paths: Sequence[np.ndarray],
        layout: TokenTree | tuple[int, ...],
        device: torch.device,
    ) -> "ImageInputs":
        """Prepare them.

        Args:
            model: The transformers or peft model.
            vision: How it sees.
            table: The images of the pass.
            sequences: The sequences of the call.
            paths: For each, the places of its tokens in the flattened input.
            layout: The tree, or the shape of the padded batch.
            device: Where the model is.
        """
        shape = (1, len(layout)) if isinstance(layout, TokenTree) else layout
        keys = _spread([table.keys(one.ids, one.images) for one in sequences], paths, shape)
        if np.count_nonzero(_spread([one.ids for one in sequences], paths, shape) == vision.token) != (keys < 0).sum():
            raise DataError("a sequence holds the token that stands for a part of an image, and has no image for it.")
        arrays = {_ROWS: -1 - keys[keys < 0]}
        shifts = np.zeros(len(sequences), np.int64)
        if hasattr(base_model_of(model).base_model, "get_rope_index"):
            positions = [_positions_on_axes(model, vision, one) for one in sequences]
            arrays[POSITIONS] = _spread(positions, paths, shape)
            shifts = np.array([one.max() + 1 - one.shape[-1] for one in positions])
        if not isinstance(layout, TokenTree):  # A model makes its mask from these, and a tree has `spans` for that.
            arrays |= dict.fromkeys(vision.processor.type_inputs, keys < 0)
        tensors = {name: pinned(array, device, torch.int64) for name, array in arrays.items()}
        spans = spans_of(layout, keys[0] < 0) if isinstance(layout, TokenTree) else ()
        limit = vision.processor.span_limit
        if limit is not None and any(span.size > limit for span in spans):
            raise ConfigError(
                f"preprocessor.image: an image has more tokens than the model's sliding window of {limit:,}, and the "
                "start-up check's images had fewer. Give images fewer tokens, as with max_soft_tokens."
            )
        return cls(vision, tensors, shifts, spans)

    def arguments(self, features: Features) -> dict[str, Any]:
        """Return the model's keyword arguments, given the features of the pass's `ImageTable`."""
        assert self.vision.form is not None
        device = next(iter(features.values())).device
        arguments: dict[str, Any] = {name: upload(tensor, device) for name, tensor in self.tensors.items()}
        rows = arguments.pop(_ROWS)
        output = self.vision.form.output({name: table.index_select(0, rows) for name, table in features.items()})
        return arguments | {"mm_encoder_outputs": {"image": output}}


def _spread(values: Sequence[np.ndarray], paths: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Put each sequence's values, whose last dimension is its tokens, at its path in an input of this shape."""
    axes = values[0].shape[:-1]
    flat = np.zeros((*axes, int(np.prod(shape))), np.int64)
    for path, own in zip(paths, values, strict=True):
        flat[..., path] = own
    return flat.reshape(*axes, *shape)


def _positions_on_axes(model: Model, vision: Vision, sequence: Shown) -> np.ndarray:
    """Return a sequence's positions, of shape (axes, tokens), in a model that counts an image's rows and columns."""
    ids = torch.from_numpy(sequence.ids.astype(np.int64))[None]
    grid = torch.tensor([row for image in sequence.images for row in image.form.grid]) if sequence.images else None
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == vision.token).int(), GRID: grid}
    return base_model_of(model).base_model.get_rope_index(**inputs)[0][:, 0].numpy()
