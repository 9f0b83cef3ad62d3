"""Turns a finished dialogue into the one sequence that a reward model scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from framework.core.capabilities import Capability, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Dialogue, RowError
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.template import Turn
from framework.ops.tree import Tokens, common_prefix


@declares(Capability.CACHEABLE)
class RewardEncoder(Encoder):
    """Gives the tokens of `apply_chat_template` on the whole dialogue. The last answer is marked only to be shown."""

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(tokenizer, template_options, train_turns="last")

    def tokens(self, dialogue: Dialogue) -> Tokens:
        """Return the token ids of a dialogue that ends with the answer to score."""
        if not self._skips_template(dialogue, dialogue.messages[max(-2, -len(dialogue.messages))]):
            return np.array(self._ids(self.template.whole(dialogue)), np.int32)
        *context, reply = (message["content"] for message in dialogue.messages)
        prompt, answer = self._tokenize_turn(Turn("\n".join(context), reply))
        return np.array(self._with_start_tokens(prompt) + answer + self._missing_eos(reply), np.int32)

    def example(self, number: int, place: str, draft: Any) -> Example:
        """A reward model writes no answers, so no answer is a target to compare with."""
        return replace(super().example(number, place, draft), has_gold_answer=False)

    def _sequences(self, draft: Any) -> list[TokenSequence]:
        if not isinstance(draft.answer, Dialogue):
            raise RowError("a reward model takes dialogues. Let the layout return those.")
        (trained,) = super()._sequences(draft)
        if RowFlag.UNMEASURED in draft.remarks:
            return [trained]
        ids = self.tokens(draft.answer)
        start = common_prefix(ids, trained.input_ids[: trained.trained.argmax()])
        return [TokenSequence(ids, np.arange(len(ids)) >= max(1, start))]
