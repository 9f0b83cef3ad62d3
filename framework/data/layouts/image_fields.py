"""Pairs a row's images with the places that its messages mark for them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from framework.data.layouts.content import ListedImage
from framework.data.layouts.dialogue import Answer, Dialogue, Document, Texts
from framework.data.layouts.messages import IMAGE_MARK, Message
from framework.data.layouts.rules import present_rules
from framework.data.layouts.values import MEDIA_KEYS, RowError, as_list, holds_anything, media_error, peek, read_cell

IMAGE_FIELDS = "images", "image"
REJECTED_IMAGE_FIELDS = "rejected_images", "rejected_image"
ALL_IMAGE_FIELDS = *IMAGE_FIELDS, *REJECTED_IMAGE_FIELDS
_MEDIA_TAG = re.compile("<(image|video|audio)>")


def with_images(fields: Mapping[str, Any], answers: Sequence[Answer] | Texts) -> Sequence[Answer] | Texts:
    """Give each dialogue its images. Raise `RowError` if the row has any other media that its text needs."""
    names = [name for name in fields if name in MEDIA_KEYS]
    if isinstance(answers, Texts) or not all(isinstance(answer, Dialogue) for answer in answers):
        _refuse_needed_media(fields, names, answers)
        return answers
    dialogues = [answer for answer in answers if isinstance(answer, Dialogue)]
    if not names and not any(map(has_image_parts, dialogues)):
        return answers
    known = ALL_IMAGE_FIELDS if len(dialogues) > 1 else IMAGE_FIELDS
    if other := next((name for name in names if name not in known and holds_anything(peek(fields, name))), None):
        raise media_error(other)
    own = _listed(fields, IMAGE_FIELDS)
    rejected = _listed(fields, REJECTED_IMAGE_FIELDS) or own
    # Earlier rules trained the marks of a row whose list of images is empty as text.
    is_counted = present_rules().reads_native_forms and any(name in fields for name in IMAGE_FIELDS)
    return [_paired(one, rejected if index else own, is_counted) for index, one in enumerate(dialogues)]


def with_own_images(fields: Mapping[str, Any], dialogue: Dialogue) -> Dialogue:
    """Do what `with_images` does for a single dialogue."""
    return cast(list[Dialogue], with_images(fields, [dialogue]))[0]


def has_image_parts(dialogue: Dialogue) -> bool:
    """Return whether `read_messages` has found an image in one of its messages."""
    return any("images" in message for message in dialogue.messages)


def has_marks(dialogue: Dialogue) -> bool:
    """Return whether a message that may show an image has a mark for one."""
    return any(map(mark_count, dialogue.messages))


def mark_count(message: Message) -> int:
    """Return the number of places for images in a message. An answer has none, since a model writes only text."""
    return 0 if message["role"] == "assistant" else message["content"].count(IMAGE_MARK)


def _listed(fields: Mapping[str, Any], names: Sequence[str]) -> list[object]:
    """Return the images in whichever of these fields has any."""
    filled = [name for name in names if holds_anything(fields.get(name))]
    values = [read_cell(fields[name]) for name in filled]
    lists = [list(value) if isinstance(value, tuple) else as_list(value) for value in values]
    if len(lists) > 1 and lists[0] != lists[1]:
        raise RowError(
            f"it has both '{filled[0]}' and '{filled[1]}'. Keep one, or list the other in dataset.ignore_fields."
        )
    return lists[0] if lists else []


def _paired(dialogue: Dialogue, listed: list[object], is_counted: bool) -> Dialogue:
    """Fill each place that has no image of its own with the next of the `listed` ones."""
    if dialogue.images or not (listed or is_counted or has_image_parts(dialogue)):
        return dialogue
    places = [place for message in dialogue.messages for place in message.get("images") or [None] * mark_count(message)]
    messages = [{key: value for key, value in message.items() if key != "images"} for message in dialogue.messages]
    if listed and not places:
        question = next((message for message in messages if message["role"] == "user"), None)
        if question is None:
            raise RowError("it has images, and no message of the user to show them in. Add one.")
        if any(IMAGE_MARK in message["content"] for message in messages):
            raise RowError(
                f"its only {IMAGE_MARK} is in an answer, and a model writes only text. Move it to a question."
            )
        question["content"] = IMAGE_MARK * len(listed) + question["content"]
        places = [None] * len(listed)
    marks = [place for place in places if place is None or isinstance(place, ListedImage)]
    if (open_places := len(marks)) != len(listed):
        raise RowError(
            f"it lists {len(listed):,} image{'s' * (len(listed) != 1)}, and its messages mark {open_places:,} "
            f"place{'s' * (open_places != 1)} for them. Give each image one {IMAGE_MARK} or one image part."
        )
    remaining = iter(_in_order_of(marks, listed))
    images = tuple(next(remaining) if place is None or isinstance(place, ListedImage) else place for place in places)
    return replace(dialogue, messages=messages, images=images)


def _in_order_of(marks: Sequence[ListedImage | None], listed: list[object]) -> list[object]:
    """Follow the parts' indices if each has its own, counted from 0 or 1. Some files count anew in each message."""
    indices = [mark.index for mark in marks if mark is not None]
    if len(set(indices)) < len(listed):
        return listed
    return [listed[sorted(indices).index(index)] for index in indices]


def _refuse_needed_media(fields: Mapping[str, Any], names: Sequence[str], answers: Sequence[Answer] | Texts) -> None:
    """Refuse media that no dialogue can show. A document or a text to embed may merely have come with some."""
    name = next((name for name in names if holds_anything(peek(fields, name))), None)
    if name is None:
        return
    if isinstance(answers, Texts):
        needs_media = any(map(_MEDIA_TAG.search, answers.texts))
    else:
        needs_media = any(not isinstance(answer, Document) or _MEDIA_TAG.search(answer.text) for answer in answers)
    if needs_media:
        raise media_error(name)
