"""Tells a server how to read the tool calls of a model whose chat template was replaced."""

import copy
import re
from collections.abc import Mapping, Sequence

from framework.core import Tokenizer
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.replies import ReplyParser


def with_response_template(
    tokenizer: Tokenizer, options: Mapping[str, object] | None, stop_tokens: Sequence[int]
) -> Tokenizer:
    """Return a copy of the tokenizer with the `response_template` that reads back its chat template's calls.

    Args:
        tokenizer: The run's tokenizer.
        options: The chat template's options.
        stop_tokens: The ids that end an answer. A server leaves them in the text that it parses.
    """
    found = ReplyParser(Encoder(tokenizer, options)).response_template
    if found is getattr(tokenizer, "response_template", None):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.response_template = None  # The model's own is for the template that was replaced.
    if found is not None:
        stops = dict.fromkeys(filter(None, [*(tokenizer.decode([one]) for one in stop_tokens), tokenizer.eos_token]))
        stop = rf"\s*(?:{'|'.join(map(re.escape, stops))})"
        fields = copy.deepcopy(found["fields"])
        fields["content"] = {**fields["content"], "close_pattern": stop}
        if (closing := fields["tool_calls"].get("close_pattern", "")).endswith("$"):
            fields["tool_calls"]["close_pattern"] = f"{closing.removesuffix('$')}(?:{stop}|$)"
        tokenizer.response_template = {**found, "fields": fields}
    return tokenizer
