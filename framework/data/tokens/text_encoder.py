"""Turns texts to embed into the tokens that sentence-transformers would give them."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Texts
from framework.data.layouts.values import RowError
from framework.data.targets import TextRelations, text_hash
from framework.data.tokens.vocabulary import Vocabulary
from framework.ops.tree import Tokens, common_prefix, content_bytes


@dataclass(frozen=True)
class TextFormat:
    """How an embedding model expects its input texts to be written.

    Attributes:
        query_prompt: The text that is put before a query.
        document_prompt: The text that is put before a positive or a negative.
        default_prompt: The text that is put before one that is neither query nor document.
        pools_prompt: Whether pooling includes the prompt's tokens.
        lower_case: Whether texts are put in lower case before they are tokenized.
        chat: The options of the chat template, if texts go through it. The prompt is then the system message.
        chat_parts: Whether that template takes a message's content as a list of parts.
    """

    query_prompt: str = ""
    document_prompt: str = ""
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    chat: dict[str, Any] | None = None
    chat_parts: bool = False


class _RenderedText(NamedTuple):
    prompt: str
    with_prompt: str
    without_prompt: str


TextsDraft = tuple[Texts, list[_RenderedText], RowFlag]


@declares(Capability.CACHEABLE)
class TextEncoder:
    """The `RowEncoder` for embedding models. It puts a prompt before each text and marks the tokens to pool.

    Args:
        tokenizer: A transformers tokenizer.
        form: How the model expects its texts to be written.
    """

    def __init__(self, tokenizer: Tokenizer, form: TextFormat) -> None:
        self.tokenizer = tokenizer
        self.form = form
        # A chat template writes the special tokens itself.
        self.vocabulary = Vocabulary(tokenizer, add_special_tokens=form.chat is None)
        self._prompt_lengths: dict[str, int] = {"": 0}

    def settings(self) -> object:
        return asdict(self.form)

    def draft(self, answers: Texts, max_length: int) -> tuple[TextsDraft, list[str]]:
        """Render each text of a row with its prompt and without. Return the draft, and all the rendered texts."""
        rendered = []
        remarks = RowFlag.SYMMETRIC if answers.symmetric else RowFlag.NONE
        texts = [*answers.texts, *answers.more_positives]
        if answers.symmetric:
            prompts = [self.form.default_prompt] * len(texts)
        elif answers.document_id is not None:
            prompts = [self.form.document_prompt]
        else:
            prompts = [self.form.query_prompt] + [self.form.document_prompt] * (len(texts) - 1)
        for whole, prompt in zip(texts, prompts, strict=True):
            text = self.vocabulary.enough_of(whole, max_length, from_end=self.tokenizer.truncation_side == "left")
            if len(text) < len(whole):
                remarks |= RowFlag.UNMEASURED
            rendered.append(_RenderedText(prompt, self._render(text, prompt), self._render(text)))
        to_tokenize = [text for one in rendered for text in (one.with_prompt, one.without_prompt)]
        return (answers, rendered, remarks), to_tokenize

    def example(self, number: int, place: str, draft: TextsDraft) -> Example | list[Example]:
        """Tokenize what `draft` returned for a row. A row with several positives gives an example for each."""
        texts, rendered, remarks = draft
        answers = [[self._sequence(*text)] for text in rendered]
        text_hashes = [text_hash(content_bytes(self._ids(text.without_prompt))) for text in rendered]
        count = len(texts.texts)
        of_corpus = {"search": texts.search, "document_id": texts.document_id}
        # Each further positive takes the first one's place between the query and the negatives.
        choices = [range(count), *([0, positive, *range(2, count)] for positive in range(count, len(answers)))]
        examples = [
            Example(
                number,
                place,
                [answers[index] for index in chosen],
                has_gold_answer=False,
                targets=TextRelations(tuple(text_hashes[index] for index in chosen), texts.score, texts.category),
                remarks=remarks,
                extras={name: value for name, value in of_corpus.items() if value is not None},
            )
            for chosen in choices
        ]
        return examples if texts.more_positives else examples[0]

    def sequence(self, text: str, prompt: str) -> TokenSequence:
        """Tokenize one text after `prompt`, with no length limit. `trained` marks the tokens to pool."""
        return self._sequence(prompt, self._render(text, prompt), text)

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Cut the text on the tokenizer's truncation side, and keep the special tokens around it.

        Returns:
            A sequence of at most `max_length` tokens, or None if no token of the text would be left.
        """
        if len(sequence) <= max_length:
            return sequence
        leading, trailing = self._special_token_counts
        first_pooled = int(sequence.trained.argmax())
        if max_length <= max(leading, first_pooled) + trailing:
            return None
        from_start = leading if self.tokenizer.truncation_side == "left" else max_length - trailing
        from_end = max_length - from_start
        ids = np.concatenate([sequence.input_ids[:from_start], sequence.input_ids[len(sequence) - from_end :]])
        return TokenSequence(ids, sequence.trained[:max_length])

    def _sequence(self, prompt: str, rendered: str, text_for_errors: str) -> TokenSequence:
        ids = self._ids(rendered)
        pooled = np.arange(len(ids)) >= self._unpooled_length(prompt)
        if not pooled.any():
            raise RowError(f"the text {text_for_errors[:40]!r} gives no token to embed. Change it or remove the row.")
        return TokenSequence(ids, pooled)

    def _ids(self, rendered: str) -> Tokens:
        return np.array(self.vocabulary.ids(rendered), np.int32)

    def _render(self, text: str, prompt: str = "") -> str:
        if self.form.chat is None:
            rendered = prompt + text
        else:
            messages = [self._message("user", text)]
            if prompt:
                messages.insert(0, self._message("system", prompt))
            rendered = self.tokenizer.apply_chat_template(messages, **{**self.form.chat, "tokenize": False})
        return rendered.lower() if self.form.lower_case else rendered

    def _message(self, role: str, text: str) -> dict[str, object]:
        return {"role": role, "content": [{"type": "text", "text": text}] if self.form.chat_parts else text}

    def _unpooled_length(self, prompt: str) -> int:
        """Return how many tokens pooling leaves out: those of the prompt alone, less a closing special token."""
        if self.form.pools_prompt or self.form.chat is not None:
            return 0
        if prompt not in self._prompt_lengths:
            ids = self._ids(self._render(prompt)).tolist()
            if ids and ids[-1] in self.tokenizer.all_special_ids:
                ids.pop()
            self._prompt_lengths[prompt] = len(ids)
        return self._prompt_lengths[prompt]

    @cached_property
    def _special_token_counts(self) -> tuple[int, int]:
        """The number of tokens before any text, and after it. They are what two unlike texts have in common."""
        letter = self._ids(self._render("a"))
        digit = self._ids(self._render("1"))
        return common_prefix(letter, digit), common_prefix(letter[::-1], digit[::-1])
