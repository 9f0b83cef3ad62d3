"""Turns dialogues into tokens, so that each answer is trained after exactly the prompt that inference would give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framework.core.capabilities import Capability, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Dialogue, Document, Message, RowError
from framework.data.tokens.template import Template
from framework.data.tokens.vocabulary import Vocabulary

# A prompt with this many characters for each token of the length limit is measured before any later turn is rendered.
_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class _Draft:
    answer: Dialogue | Document
    turns: list[tuple[str, str]]
    """Each prompt and what follows it. A document has none."""
    is_templated: bool = False
    remarks: RowFlag = RowFlag.NONE


@declares(Capability.CACHEABLE)
class Encoder:
    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.vocabulary = tokenizer, Vocabulary(tokenizer)
        self.template, self._ids = Template(self.vocabulary, template_options or {}), self.vocabulary.ids

    def settings(self) -> Any:
        return dict(self.template.options)

    def encode(self, answer: Dialogue | Document) -> list[TokenSequence]:
        """One sequence, or one more for each turn before which the template rewrites the turns so far."""
        return self._sequences(self._draft(answer, None))

    def prompt(self, dialogue: Dialogue, as_it_is: bool = False) -> list[int]:
        """The tokens after which an answer to `dialogue` is generated, and would be trained."""
        if as_it_is or self._takes_no_template(dialogue, dialogue.messages[-1]):
            return self._begun(self._ids("\n".join(message["content"] for message in dialogue.messages)))
        return self._ids(self.template.prompt(dialogue))

    def draft(self, answers: Sequence[Dialogue | Document], max_length: int) -> tuple[list[_Draft], list[str]]:
        drafts = [self._draft(answer, max_length) for answer in answers]
        texts = [text for draft in drafts for prompt, reply in draft.turns for text in (prompt, prompt + reply)]
        return drafts, texts + [answer.text for answer in answers if isinstance(answer, Document)]

    def example(self, number: int, place: str, draft: Sequence[_Draft]) -> Example:
        answers, remarks = [one.answer for one in draft], draft[0].remarks | draft[-1].remarks
        classes = tuple(a.desirable for a in answers if not isinstance(a, Document) and a.desirable is not None)
        has_target = not isinstance(answers[0], Document) and classes[:1] != (False,)
        sequences = list(map(self._sequences, draft))
        return Example(number, place, sequences, has_target=has_target, desirable=classes, remarks=remarks)

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        labels = np.flatnonzero(sequence.trained[:max_length])
        return sequence[: labels[-1] + 1] if len(labels) else None

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Those that end an answer: the template's, and the end-of-sequence token."""
        tokens = [*self.template.stop_tokens, self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def _draft(self, answer: Dialogue | Document, max_length: int | None) -> _Draft:
        if isinstance(answer, Document):
            return _Draft(answer, [])
        if self._takes_no_template(answer, answer.messages[-2]):
            *context, reply = (message["content"] for message in answer.messages)
            return _Draft(answer, [("\n".join(context), reply)])
        turns, is_lost = [], False
        for index in answer.trained_turns:
            turns.append(turn := self.template.turn(answer, index))
            is_lost |= answer.messages[index].get("reasoning", "").strip() not in turn[1]
            # Every turn renders all before it, so a row that is too long already is not followed to its end.
            if (
                max_length
                and len(turn[0]) > _CHARACTERS_PER_TOKEN * max_length
                and len(self._ids(turn[0])) > max_length
            ):
                break
        is_typed = any(self.template.typed_marker.search(message["content"]) for message in answer.messages)
        return _Draft(answer, turns, True, RowFlag(RowFlag.LOST_REASONING * is_lost | RowFlag.TYPED_MARKER * is_typed))

    def _sequences(self, draft: _Draft) -> list[TokenSequence]:
        if isinstance(draft.answer, Document):
            ids = self._begun(self._ids(draft.answer.text)) + self._missing_end(draft.answer.text)
            return [_sequence(ids, [False] + [True] * (len(ids) - 1))]
        sequences: list[tuple[list[int], list[bool]]] = []
        for texts in draft.turns:
            prompt, reply = self._split(*texts)
            if not draft.is_templated:
                prompt, reply = self._begun(prompt), reply + self._missing_end(texts[1])
            elif not any(token in reply for token in self.stop_tokens):
                reply = reply + self._missing_end("")
            ids, trained = sequences[-1] if sequences else ([], [])
            if sequences and prompt[: len(ids)] == ids:
                sequences.pop()
            else:
                trained = []
            sequences.append((prompt + reply, trained + [False] * (len(prompt) - len(trained)) + [True] * len(reply)))
        return [_sequence(ids, trained) for ids, trained in sequences]

    def _takes_no_template(self, dialogue: Dialogue, question: Message) -> bool:
        if self.tokenizer.chat_template:
            return dialogue.from_text and any(marker in question["content"] for marker in self.template.markers)
        if not dialogue.from_text:
            raise RowError(
                "the row holds messages, but the model has no chat template. Set preprocessor.chat_template."
            )
        return True

    def _split(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """The prompt's tokens as at inference, and the answer's, even where one token would span the two."""
        prompt_ids = self._ids(prompt)
        if self.vocabulary.segmenter is not None:  # As ModelScope does it.
            return prompt_ids, self._ids(answer)
        # Some tokenizers put a space before any text, so the answer alone is the last resort.
        for before in (prompt, *(["\n", "0", "."] if self._adds_space else [])):
            before_ids = prompt_ids if before is prompt else self._ids(before)
            ids = self._ids(before + answer)
            if ids[: len(before_ids)] == before_ids:
                return prompt_ids, ids[len(before_ids) :]
        return prompt_ids, self._ids(answer)

    def _begun(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._beginning)] == self._beginning else self._beginning + ids

    def _missing_end(self, text: str) -> list[int]:
        if self.tokenizer.eos_token is None:
            raise RowError("the tokenizer has no end-of-sequence token to end the text with. Give it an eos_token.")
        return [] if text.rstrip().endswith(self.tokenizer.eos_token) else [self.tokenizer.eos_token_id]

    @cached_property
    def _adds_space(self) -> bool:
        return self.tokenizer.decode(self._ids("a") + self._ids("b")).strip() != "ab"

    @cached_property
    def _beginning(self) -> list[int]:
        """The special tokens that the tokenizer puts before plain text."""
        ids = self.tokenizer.encode("a")
        return ids[: ids.index(self.tokenizer.encode("a", add_special_tokens=False)[0])]


def _sequence(ids: list[int], trained: list[bool]) -> TokenSequence:
    if not any(trained) or trained[0]:
        raise RowError("the row gives no token to train, or no token before it. Lengthen it or remove it.")
    return TokenSequence(np.array(ids, np.int32), np.array(trained, bool))
