"""The default of `train.rollout.max_new_tokens`, which depends on the model."""

import copy

from framework.config import Rollout
from framework.config.sections import Section
from framework.core import Tokenizer
from framework.data.tokens.reasoning_mode import expects_reasoning
from framework.data.tokens.template import Template, read_template
from framework.data.tokens.vocabulary import Vocabulary
from framework.models import ModelSource

TOKENS_FOR_REASONING = 8192


def default_completion_limit(source: ModelSource, tokenizer: Tokenizer | None, preprocessor: Section) -> int:
    """Return the limit for this model under the section `preprocessor`. A `tokenizer` replaces the model's own."""
    tokenizer = source.load_tokenizer() if tokenizer is None else copy.copy(tokenizer)
    if preprocessor["chat_template"] is not None:
        tokenizer.chat_template = read_template(preprocessor["chat_template"])
    if not expects_reasoning(Template(Vocabulary(tokenizer), preprocessor["chat_template_kwargs"])):
        return Rollout.max_new_tokens
    room = source.positions // 2 if source.positions else TOKENS_FOR_REASONING
    return max(Rollout.max_new_tokens, min(TOKENS_FOR_REASONING, room))
