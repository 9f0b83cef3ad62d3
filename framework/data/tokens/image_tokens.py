"""Takes a dialogue's images through the chat template, and finds them again among its tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from framework.data.example import TokenSequence
from framework.data.images.finder import present_finder
from framework.data.images.picture import PlacedImage
from framework.data.images.processor import ImageProcessor
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.image_fields import has_image_parts, mark_count, with_own_images
from framework.data.layouts.messages import IMAGE_MARK, Message
from framework.data.layouts.values import RowError

# It stands for an image in a message on its way to the template. A mark that a tool or the model writes stays text.
_PLACE = "\U000ffffd\U000f0000\U000ffffd"


def with_placed_images(dialogue: Dialogue, processor: ImageProcessor | None) -> Dialogue:
    """Return the dialogue with a `PlacedImage` for each of its images, which are read and checked."""
    if has_image_parts(dialogue):
        dialogue = with_own_images({}, dialogue)
    if all(isinstance(image, PlacedImage) for image in dialogue.images):
        return dialogue
    if processor is None:
        raise RowError(
            "it has an image, which this model or this trainer does not take. Choose a model that sees images, or "
            "remove them."
        )
    if (marks := sum(map(mark_count, dialogue.messages))) < len(dialogue.images):
        raise RowError(f"it has {len(dialogue.images):,} images, and {marks:,} times {IMAGE_MARK}. Give each one mark.")
    questions = [message["content"] for message in dialogue.messages if message["role"] == "user"]
    if processor.mark != IMAGE_MARK and any(processor.mark in text for text in questions):
        raise RowError(
            f"it has images, and a question holds the model's own {processor.mark}. Give the question as it is before "
            f"the chat template, with {IMAGE_MARK} for each image."
        )
    finder = present_finder()
    pictures = [finder.picture(given, number) for number, given in enumerate(dialogue.images, 1)]
    return replace(dialogue, images=tuple(map(processor.placed, pictures)))


def with_places(dialogue: Dialogue) -> Dialogue:
    """Return the dialogue as `as_parts` takes it. Its images are at its first marks."""
    messages = []
    remaining = len(dialogue.images)
    for message in dialogue.messages:
        count = min(remaining, mark_count(message))
        remaining -= count
        messages.append({**message, "content": message["content"].replace(IMAGE_MARK, _PLACE, count)})
    return replace(dialogue, messages=messages)


def place_count(messages: Sequence[Message]) -> int:
    """Return how many images stand in these messages of a dialogue from `with_places`."""
    return sum(message["content"].count(_PLACE) for message in messages)


def as_parts(content: str) -> list[dict[str, str]]:
    """Return a message's content as the list of text and image parts that chat templates take."""
    first, *rest = content.split(_PLACE)
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for text in rest:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def with_its_images(sequence: TokenSequence, dialogue: Dialogue) -> TokenSequence:
    """Give a sequence, which holds the dialogue's beginning, the images whose placeholders it has."""
    if not dialogue.images:
        return sequence
    images: tuple[PlacedImage, ...] = tuple(dialogue.images)
    is_placeholder = sequence.input_ids == images[0].form.token
    totals = np.cumsum([0, *(image.form.placeholders for image in images)]).tolist()
    if is_placeholder.sum() not in totals or (is_placeholder & sequence.trained).any():
        raise RowError("one of its texts holds the token that stands for a part of an image. Remove it.")
    return replace(sequence, images=images[: totals.index(is_placeholder.sum())])
