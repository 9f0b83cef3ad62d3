"""Turns texts to embed into the tokens that sentence-transformers would give them."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framework.core.capabilities import Capability, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import RowError, Texts
from framework.data.tokens.vocabulary import Vocabulary
from framework.ops.tree import Tokens, common_prefix


@dataclass(frozen=True)
class TextFormat:
    query_prompt: str = ""
    document_prompt: str = ""
    default_prompt: str = ""
    """For texts that are neither query nor document."""
    pools_prompt: bool = True
    lower_case: bool = False
    chat: dict[str, Any] | None = None
    """The options of the chat template, if texts go through it. The prompt is then the system message."""
    chat_parts: bool = False
    """Whether that template takes a message's content as a list of parts."""


@declares(Capability.CACHEABLE)
class TextEncoder:
    def __init__(self, tokenizer: Any, form: TextFormat) -> None:
        self.tokenizer, self.form = tokenizer, form
        self.vocabulary = Vocabulary(tokenizer, frames=form.chat is None)
        self._unpooled: dict[str, int] = {"": 0}

    def settings(self) -> Any:
        return asdict(self.form)

    def draft(self, answers: Texts, max_length: int) -> tuple[tuple[Texts, list[tuple[str, str, str]]], list[str]]:
        """For each text: its prompt, and the text as it is tokenized with that and without."""
        form, count = self.form, len(answers.texts)
        asymmetric = [form.query_prompt, *[form.document_prompt] * (count - 1)]
        prompts = [form.default_prompt] * count if answers.symmetric else asymmetric
        wholes = [(p, self._whole(text, p), self._whole(text)) for p, text in zip(prompts, answers.texts, strict=True)]
        return (answers, wholes), [text for _, *both in wholes for text in both]

    def example(self, number: int, place: str, draft: tuple[Texts, list[tuple[str, str, str]]]) -> Example:
        answers, sequences, keys = draft[0], [], []
        for prompt, whole, bare in draft[1]:
            sequences.append([self._sequence(prompt, whole, bare)])
            keys.append(int.from_bytes(hashlib.blake2b(self._ids(bare).tobytes(), digest_size=7).digest()))
        return Example(
            number,
            place,
            sequences,
            has_target=False,
            score=answers.score,
            category=answers.category,
            keys=tuple(keys),
            remarks=RowFlag(RowFlag.SYMMETRIC * answers.symmetric),
        )

    def sequence(self, text: str, prompt: str) -> TokenSequence:
        return self._sequence(prompt, self._whole(text, prompt), text)

    def _sequence(self, prompt: str, whole: str, bare: str) -> TokenSequence:
        ids = self._ids(whole)
        pooled = np.arange(len(ids)) >= self._prompt_length(prompt)
        if not pooled.any():
            raise RowError(f"the text {bare[:40]!r} gives no token to embed. Change it or remove the row.")
        return TokenSequence(ids, pooled)

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """The special tokens around the text stay."""
        if len(sequence) <= max_length:
            return sequence
        before, after = self._frame
        if max_length <= max(before, int(sequence.trained.argmax())) + after:
            return None
        front = before if self.tokenizer.truncation_side == "left" else max_length - after
        kept = np.r_[:front, len(sequence) - (max_length - front) : len(sequence)]
        return TokenSequence(sequence.input_ids[kept], sequence.trained[:max_length])

    def _ids(self, whole: str) -> Tokens:
        return np.array(self.vocabulary.ids(whole), np.int32)

    def _whole(self, text: str, prompt: str = "") -> str:
        if self.form.chat is None:
            whole = prompt + text
        else:
            said = [("system", prompt), ("user", text)][not prompt :]
            messages = [
                {"role": role, "content": [{"type": "text", "text": words}] if self.form.chat_parts else words}
                for role, words in said
            ]
            whole = self.tokenizer.apply_chat_template(messages, **{**self.form.chat, "tokenize": False})
        return whole.lower() if self.form.lower_case else whole

    def _prompt_length(self, prompt: str) -> int:
        """How many tokens pooling leaves out: those of the prompt alone, less a closing special token."""
        if self.form.pools_prompt or self.form.chat is not None:
            return 0
        if prompt not in self._unpooled:
            ids = self._ids(self._whole(prompt)).tolist()
            self._unpooled[prompt] = len(ids) - any(token in self.tokenizer.all_special_ids for token in ids[-1:])
        return self._unpooled[prompt]

    @cached_property
    def _frame(self) -> tuple[int, int]:
        """How many tokens stand before and after any text."""
        one, other = (self._ids(self._whole(text)) for text in "a1")
        return common_prefix(one, other), common_prefix(one[::-1], other[::-1])
