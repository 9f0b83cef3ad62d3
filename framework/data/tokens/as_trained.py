"""Builds the encoder with which an exported model gets the prompts that it was trained on."""

from collections.abc import Mapping
from typing import Any, TypeVar

from framework.config.data_sections import Preprocessor
from framework.core import Tokenizer
from framework.data.images.processor import ImageProcessor
from framework.data.tokens.encoder import Encoder

EncoderT = TypeVar("EncoderT", bound=Encoder)


def encoder_as_trained(
    kind: type[EncoderT], tokenizer: Tokenizer, manifest: Mapping[str, Any], images: ImageProcessor | None = None
) -> EncoderT:
    """Return an encoder with the template options and the system prompt that an export's manifest records."""
    encoder = kind(tokenizer, manifest.get("chat_template_kwargs"))
    if isinstance(system_prompt := manifest.get("system_prompt"), str):
        encoder.follow(Preprocessor(system_prompt=system_prompt), is_strict=True)
    if images is not None:
        encoder.see_images(images, images.chat_template, types_placeholders=False)
    return encoder
