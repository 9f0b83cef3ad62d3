"""Cuts text into words with jieba, as some of ModelScope's GPT-3 tokenizers expect."""

import logging
from collections.abc import Callable

from framework.core import Tokenizer, UserError, missing_extra

# This is a key of `tokenizer_config.json`, which transformers keeps through saving and loading.
SEGMENTER_KEY = "word_segmenter"


def word_segmenter(tokenizer: Tokenizer) -> Callable[[str], list[str]] | None:
    """Return the function that cuts text into words for this tokenizer, or None if it takes plain text."""
    if getattr(tokenizer, "init_kwargs", {}).get(SEGMENTER_KEY) != "jieba":
        return None
    try:
        import jieba
    except ImportError:
        raise UserError(
            missing_extra("this model's tokenizer, which cuts text into words with jieba,", "gpt3")
        ) from None
    jieba.setLogLevel(logging.INFO)
    return jieba.lcut
