"""Turns dialogues into tokens, so that each answer is trained after exactly the prompt that inference would give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framework.core.capabilities import Capability, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Dialogue, Document, Message, RowError
from framework.data.tokens.template import Template, Turn
from framework.data.tokens.vocabulary import Vocabulary

# A prompt with this many characters for each token of the length limit is measured before any later turn is rendered.
_CHARACTERS_PER_TOKEN = 16
# Texts after which an answer is tokenized when its first token would merge with the end of its real prompt.
_NEUTRAL_PREFIXES = "\n", "0", "."


@dataclass(frozen=True)
class _Draft:
    """One answer of a row, rendered but not yet tokenized."""

    answer: Dialogue | Document
    turns: list[Turn]
    """The trained turns. A document has none."""
    is_templated: bool = False
    remarks: RowFlag = RowFlag.NONE


@declares(Capability.CACHEABLE)
class Encoder:
    """The `RowEncoder` for language models. It renders dialogues with the chat template and marks the answers' tokens.

    Args:
        tokenizer: A transformers tokenizer.
        template_options: Keyword arguments for the chat template. A row's `chat_template_kwargs` override them.
    """

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.template = Template(self.vocabulary, template_options or {})
        self._ids = self.vocabulary.ids

    def settings(self) -> Any:
        """Return the template's options, which are part of the cache key."""
        return dict(self.template.options)

    def encode(self, answer: Dialogue | Document) -> list[TokenSequence]:
        """Tokenize one dialogue or document, with no length limit.

        Returns:
            One sequence, and one more for each turn before which the template rewrites the earlier turns.
        """
        return self._sequences(self._draft(answer, None))

    def prompt(self, dialogue: Dialogue, as_it_is: bool = False) -> list[int]:
        """Return the token ids after which an answer to `dialogue` is generated, and would be trained.

        Args:
            dialogue: The messages so far.
            as_it_is: Whether to skip the chat template, and only join the messages with line breaks.
        """
        if as_it_is or self._skips_template(dialogue, dialogue.messages[-1]):
            return self._with_start_tokens(self._ids("\n".join(message["content"] for message in dialogue.messages)))
        return self._ids(self.template.prompt(dialogue))

    def draft(self, answers: Sequence[Dialogue | Document], max_length: int) -> tuple[list[_Draft], list[str]]:
        """Render a row's answers. Return a draft of each, and the texts that `example` will tokenize."""
        drafts = [self._draft(answer, max_length) for answer in answers]
        texts = []
        for draft in drafts:
            for turn in draft.turns:
                texts += [turn.prompt, turn.prompt + turn.answer]
        return drafts, texts + [answer.text for answer in answers if isinstance(answer, Document)]

    def example(self, number: int, place: str, draft: Sequence[_Draft]) -> Example:
        """Tokenize what `draft` returned for a row. `number` and `place` become the example's `row` and `place`."""
        answers = [answer_draft.answer for answer_draft in draft]
        dialogues = [answer for answer in answers if not isinstance(answer, Document)]
        desirable = tuple(dialogue.desirable for dialogue in dialogues if dialogue.desirable is not None)
        is_undesirable = len(desirable) > 0 and not desirable[0]
        return Example(
            number,
            place,
            [self._sequences(answer_draft) for answer_draft in draft],
            has_target=not isinstance(answers[0], Document) and not is_undesirable,
            desirable=desirable,
            remarks=draft[0].remarks | draft[-1].remarks,
        )

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Cut the sequence after its last label within `max_length` tokens. Return None if it has no label there."""
        labels = np.flatnonzero(sequence.trained[:max_length])
        return sequence[: labels[-1] + 1] if len(labels) else None

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The ids of the tokens that end an answer: the template's, and the end-of-sequence token."""
        tokens = [*self.template.stop_tokens, self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def _draft(self, answer: Dialogue | Document, max_length: int | None) -> _Draft:
        if isinstance(answer, Document):
            return _Draft(answer, [])
        if self._skips_template(answer, answer.messages[-2]):
            *context, reply = (message["content"] for message in answer.messages)
            return _Draft(answer, [Turn("\n".join(context), reply)])
        turns = []
        remarks = RowFlag.NONE
        for index in answer.trained_turns:
            turn = self.template.turn(answer, index)
            turns.append(turn)
            if answer.messages[index].get("reasoning", "").strip() not in turn.answer:
                remarks |= RowFlag.LOST_REASONING
            # Every turn renders all before it, so a row that is too long already is not followed to its end.
            if max_length and self._is_far_too_long(turn.prompt, max_length):
                break
        if any(self.template.typed_marker.search(message["content"]) for message in answer.messages):
            remarks |= RowFlag.TYPED_MARKER
        return _Draft(answer, turns, is_templated=True, remarks=remarks)

    def _is_far_too_long(self, prompt: str, max_length: int) -> bool:
        return len(prompt) > _CHARACTERS_PER_TOKEN * max_length and len(self._ids(prompt)) > max_length

    def _sequences(self, draft: _Draft) -> list[TokenSequence]:
        if isinstance(draft.answer, Document):
            ids = self._with_start_tokens(self._ids(draft.answer.text)) + self._missing_eos(draft.answer.text)
            return [_to_sequence(ids, [False] + [True] * (len(ids) - 1))]
        sequences: list[tuple[list[int], list[bool]]] = []
        for turn in draft.turns:
            prompt, answer = self._tokenize_turn(turn)
            if not draft.is_templated:
                prompt = self._with_start_tokens(prompt)
                answer = answer + self._missing_eos(turn.answer)
            elif not any(token in answer for token in self.stop_tokens):
                answer = answer + self._missing_eos("")
            # A turn extends the previous sequence if its prompt begins with all of it, and else starts a new one.
            trained: list[bool] = []
            if sequences and _starts_with(prompt, sequences[-1][0]):
                _, trained = sequences.pop()
            trained += [False] * (len(prompt) - len(trained)) + [True] * len(answer)
            sequences.append((prompt + answer, trained))
        return [_to_sequence(ids, trained) for ids, trained in sequences]

    def _skips_template(self, dialogue: Dialogue, question: Message) -> bool:
        """Return whether the row is plain text that has been through the template already, or there is no template."""
        if self.tokenizer.chat_template:
            return dialogue.from_text and any(marker in question["content"] for marker in self.template.markers)
        if not dialogue.from_text:
            raise RowError(
                "the row holds messages, but the model has no chat template. Set preprocessor.chat_template."
            )
        return True

    def _tokenize_turn(self, turn: Turn) -> tuple[list[int], list[int]]:
        """Return the prompt's tokens as at inference, and the answer's, even where one token would span the two."""
        prompt_ids = self._ids(turn.prompt)
        if self.vocabulary.segmenter is not None:  # ModelScope tokenizes the two separately for these models.
            return prompt_ids, self._ids(turn.answer)
        joined_ids = self._ids(turn.prompt + turn.answer)
        if _starts_with(joined_ids, prompt_ids):
            return prompt_ids, joined_ids[len(prompt_ids) :]
        # Some tokenizers put a space before any text, so tokenizing the answer alone is the last resort.
        if self._adds_leading_space:
            for prefix in _NEUTRAL_PREFIXES:
                prefix_ids, joined_ids = self._ids(prefix), self._ids(prefix + turn.answer)
                if _starts_with(joined_ids, prefix_ids):
                    return prompt_ids, joined_ids[len(prefix_ids) :]
        return prompt_ids, self._ids(turn.answer)

    def _with_start_tokens(self, ids: list[int]) -> list[int]:
        return ids if _starts_with(ids, self._start_tokens) else self._start_tokens + ids

    def _missing_eos(self, text: str) -> list[int]:
        """Return the end-of-sequence token in a list, or an empty list if `text` ends with it already."""
        if self.tokenizer.eos_token is None:
            raise RowError("the tokenizer has no end-of-sequence token to end the text with. Give it an eos_token.")
        return [] if text.rstrip().endswith(self.tokenizer.eos_token) else [self.tokenizer.eos_token_id]

    @cached_property
    def _adds_leading_space(self) -> bool:
        return self.tokenizer.decode(self._ids("a") + self._ids("b")).strip() != "ab"

    @cached_property
    def _start_tokens(self) -> list[int]:
        """The special tokens that the tokenizer puts before plain text."""
        ids = self.tokenizer.encode("a")
        return ids[: ids.index(self.tokenizer.encode("a", add_special_tokens=False)[0])]


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix


def _to_sequence(ids: list[int], trained: list[bool]) -> TokenSequence:
    if not any(trained) or trained[0]:
        raise RowError("the row gives no token to train, or no token before it. Lengthen it or remove it.")
    return TokenSequence(np.array(ids, np.int32), np.array(trained, bool))
