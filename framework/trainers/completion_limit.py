"""The default limit on a sampled or generated answer, which depends on the model."""

import copy

from framework.config.sections import Section
from framework.core import Tokenizer
from framework.data.tokens.reasoning_mode import expects_reasoning
from framework.data.tokens.template import Template, read_template
from framework.data.tokens.vocabulary import Vocabulary
from framework.models import ModelSource

TOKENS_FOR_REASONING = 8192


def default_completion_limit(
    usual: int, source: ModelSource, tokenizer: Tokenizer | None, preprocessor: Section
) -> int:
    """Return `usual`, or more if the model reasons under `preprocessor`. A `tokenizer` replaces the model's own."""
    tokenizer = source.load_tokenizer() if tokenizer is None else copy.copy(tokenizer)
    if preprocessor["chat_template"] is not None:
        tokenizer.chat_template = read_template(preprocessor["chat_template"])
    if not expects_reasoning(Template(Vocabulary(tokenizer), preprocessor["chat_template_kwargs"])):
        return usual
    room = source.positions // 2 if source.positions else TOKENS_FOR_REASONING
    return max(usual, min(TOKENS_FOR_REASONING, room))
