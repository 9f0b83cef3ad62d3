"""Turns a finished dialogue into the one sequence that a reward model scores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.values import RowError
from framework.data.tokens.encoder import AnswerDraft, Encoder
from framework.data.tokens.image_tokens import with_its_images, with_placed_images
from framework.ops.tree import Tokens, common_prefix


@declares(Capability.CACHEABLE)
class RewardEncoder(Encoder):
    """The `RowEncoder` for reward models. An answer is the tokens of `apply_chat_template` on the whole dialogue.

    The tokens of the last turn are marked as trained only so that a preview can show them.
    """

    def __init__(self, tokenizer: Tokenizer, template_options: Mapping[str, object] | None = None) -> None:
        super().__init__(tokenizer, template_options, train_turns="last")

    def tokens(self, dialogue: Dialogue) -> Tokens:
        """Return the token ids of a dialogue that ends with the answer to score."""
        if not self._skips_template(dialogue, -2):
            prepared, _ = self._for_template(dialogue)
            return np.array(self._ids(self.template.whole(prepared)), np.int32)
        turn, _ = self._plain_turn(dialogue)
        prompt, answer = self._tokenize_turn(turn)
        return np.array(self._with_start_tokens(prompt) + answer + self._missing_eos(turn.answer), np.int32)

    def sequence(self, dialogue: Dialogue) -> TokenSequence:
        """Return those tokens with the dialogue's images, and without labels."""
        dialogue = with_placed_images(dialogue, self.image_processor)
        ids = self.tokens(dialogue)
        return with_its_images(TokenSequence(ids, np.zeros(len(ids), bool)), dialogue)

    def example(self, number: int, place: str, draft: list[AnswerDraft]) -> Example:
        # A reward model writes no answers, so no answer is a target to compare with.
        return replace(super().example(number, place, draft), has_gold_answer=False)

    def _sequences(self, draft: AnswerDraft) -> list[TokenSequence]:
        if not isinstance(draft.answer, Dialogue):
            raise RowError("a reward model takes dialogues. Let the layout return those.")
        (trained,) = super()._sequences(draft)
        if RowFlag.UNMEASURED in draft.remarks:
            return [trained]
        ids = self.tokens(draft.answer)
        start = common_prefix(ids, trained.input_ids[: trained.trained.argmax()])
        return [TokenSequence(ids, np.arange(len(ids)) >= max(1, start))]
