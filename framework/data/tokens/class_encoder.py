"""Turns a text, a pair of texts or a chat into the one sequence that a classifier reads."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from framework.config.data_sections import Preprocessor
from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.class_layouts import Labelled
from framework.data.layouts.dialogue import Dialogue, Texts
from framework.data.layouts.values import RowError, check_unicode
from framework.data.targets import ClassLabels
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.data.tokens.tokenizing import is_mostly_unknown
from framework.data.tokens.vocabulary import Vocabulary


@declares(Capability.CACHEABLE)
class ClassEncoder:
    """The `RowEncoder` for classifiers. A sequence's mask holds its token types.

    A text or a pair gets the tokens that transformers' pipeline gives it, and a chat those of `apply_chat_template`.

    Args:
        tokenizer: A transformers tokenizer.
        truncates: Whether a text or a pair that is too long is cut. A chat never is.
        template_options: Keyword arguments for the chat template.
        system_prompt: The system prompt of chats that have none.
        makes_chats: Whether a single text becomes a user's message.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        truncates: bool,
        template_options: Mapping[str, object] | None = None,
        system_prompt: str | None = None,
        makes_chats: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.truncates = truncates
        self.template_options = dict(template_options or {})
        self.system_prompt = system_prompt
        self.makes_chats = makes_chats

    def settings(self) -> object:
        return [self.truncates, self.template_options, self.system_prompt, self.makes_chats]

    def draft(self, answers: Texts, max_length: int) -> tuple[tuple[Labelled, int], list[str]]:
        if not isinstance(answers, Labelled):  # It comes from a user's layout.
            answers = Labelled(answers.texts, classes=(str(answers.category),))
        return (answers, max_length), []

    def example(self, number: int, place: str, draft: tuple[Labelled, int]) -> Example:
        row, max_length = draft
        check_unicode("".join(row.texts))
        dialogue = self.dialogue_of(row)
        if dialogue is None:
            sequence, remarks = self._plain(row.texts, max_length)
        else:
            ids = self._chats.tokens(dialogue)
            sequence = TokenSequence(ids, np.zeros(len(ids), bool))
            remarks = RowFlag.NONE
        if is_mostly_unknown(sequence.input_ids, self.vocabulary):
            remarks |= RowFlag.UNKNOWN_TOKENS
        targets = ClassLabels(row.classes, row.is_list, is_chat=dialogue is not None)
        return Example(number, place, [[sequence]], has_gold_answer=False, targets=targets, remarks=remarks)

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Return the sequence if it fits, and else None, since `example` has cut all that can be cut."""
        return sequence if len(sequence) <= max_length else None

    def dialogue_of(self, row: Labelled) -> Dialogue | None:
        """Return the chat that goes through the template, or None if the row is tokenized as text."""
        if row.dialogue is not None:
            is_one_question = [message["role"] for message in row.dialogue.messages] == ["user"]
            takes_no_template = is_one_question and not (self.tokenizer.chat_template or self.makes_chats)
            return None if takes_no_template else row.dialogue
        if not self.makes_chats:
            return None
        if len(row.texts) > 1:
            raise RowError("it has two texts, and this model reads chats. Join them, as dataset.templates can.")
        return Dialogue([{"role": "user", "content": row.texts[0]}])

    def _plain(self, texts: list[str], max_length: int) -> tuple[TokenSequence, RowFlag]:
        texts = [self.vocabulary.enough_of(text, max_length) for text in texts]
        encoded = self.tokenizer(*texts, verbose=False)
        remarks = RowFlag.NONE
        if self.truncates and len(encoded["input_ids"]) > max_length:
            encoded = self.tokenizer(*texts, truncation=True, max_length=max_length)
            remarks = RowFlag.TRUNCATED
        ids = np.array(encoded["input_ids"], np.int32)
        if not len(ids):
            raise RowError("its text gives no token. Fill it in or remove the row.")
        return TokenSequence(ids, np.array(encoded.get("token_type_ids", np.zeros(len(ids)))) == 1), remarks

    @cached_property
    def _chats(self) -> RewardEncoder:
        encoder = RewardEncoder(self.tokenizer, self.template_options)
        encoder.follow(Preprocessor(system_prompt=self.system_prompt), is_strict=True)
        return encoder
