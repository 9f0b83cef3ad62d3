"""Turns a query and its documents into the tokens that sentence-transformers' `CrossEncoder` would give them."""

import datetime
import json
import re
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Dialogue, Texts
from framework.data.layouts.documents import split_instruction
from framework.data.layouts.values import RowError, check_unicode
from framework.data.targets import TextRelations, text_hash
from framework.data.tokens.dates import on_day
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.vocabulary import Vocabulary
from framework.ops.tree import Tokens, common_prefix

# This is the input that Qwen3-Reranker was trained on, and that ms-swift gives any decoder.
_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the "
    'answer can only be "yes" or "no".'
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
# A date that the model's own template writes becomes a fixed part of the pair's, so it must not depend on the day.
_DAY = datetime.date(2025, 1, 1)
_TEXT_OF_ROLE = (
    "{%- macro text_of(role) %}{% set content = (messages | selectattr('role', 'eq', role) | first).content %}"
    "{{ content if content is string else content[0].text }}{% endmacro %}"
)


def is_pair_template(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer's chat template knows the roles `query` and `document`."""
    return all(re.search(rf"""["']{role}["']""", str(tokenizer.chat_template)) for role in ("query", "document"))


def pair_template(tokenizer: Tokenizer, instruction: str | None) -> str:
    """Return a template that asks a language model, in its own chat format, whether a document suits a query.

    A pair's system message takes the place of `instruction`.
    """
    question = "<Instruct>: \0system\0\n<Query>: \0query\0\n<Document>: \0document\0"
    text = f"{tokenizer.bos_token or ''}{_SYSTEM}\n{question}\n<Answer>:\n"
    if tokenizer.chat_template:
        template = Encoder(on_day(tokenizer, _DAY), {"enable_thinking": False}).template
        try:
            text = template.prompt(
                Dialogue([{"role": "system", "content": _SYSTEM}, {"role": "user", "content": question}])
            )
        except RowError:  # It takes no system message.
            text = template.prompt(Dialogue([{"role": "user", "content": f"{_SYSTEM}\n{question}"}]))
    # Literals keep the instruction from being read as Jinja.
    expressions = [json.dumps(part, ensure_ascii=False) for part in text.split("\0")]
    expressions[1::2] = [f"text_of({role})" for role in expressions[1::2]]
    default = json.dumps(instruction or _INSTRUCTION, ensure_ascii=False)
    expressions[1] += f' if messages[0].role == "system" else {default}'
    return _TEXT_OF_ROLE + "".join("{{ " + expression + " }}" for expression in expressions)


@dataclass(frozen=True)
class PairFormat:
    """How a reranker expects its input.

    Attributes:
        answers: The ids of "yes" and "no", or None for a classifier.
        prompt: The model's saved prompt. It is the system message, or else goes before the query.
        template_options: Keyword arguments for the chat template.
        truncates: Whether a pair that is too long is cut.
        label_range: The labels of a negative and of a positive.
    """

    answers: tuple[int, int] | None = None
    prompt: str = ""
    template_options: dict[str, Any] = field(default_factory=dict)
    truncates: bool = False
    label_range: tuple[float, float] = (0, 1)


@declares(Capability.CACHEABLE)
class PairEncoder:
    """The `RowEncoder` for rerankers. An example has an answer for each document, and their `labels` as an extra.

    For a classifier, an answer is one sequence, whose mask holds the token types. For a language model, it is the
    prompt followed by "yes" and the prompt followed by "no", which differ only in their label. The extra `gains` has
    each label's distance from that of a negative.
    """

    def __init__(self, tokenizer: Tokenizer, form: PairFormat) -> None:
        self.tokenizer = tokenizer
        self.form = form
        self.vocabulary = Vocabulary(tokenizer)
        self.is_templated = is_pair_template(tokenizer)

    def settings(self) -> object:
        return asdict(self.form)

    def draft(self, answers: Texts, max_length: int) -> tuple[tuple[Texts, int], list[str]]:
        if len(answers.texts) == 1:
            raise RowError("it has a text with a class, and no documents. Make those with: espalier mine")
        return (answers, max_length), []

    def example(self, number: int, place: str, draft: tuple[Texts, int]) -> Example:
        texts, max_length = draft
        query, first, *negatives = texts.texts
        positives = [first, *texts.more_positives]
        lowest, highest = map(float, self.form.label_range)
        best = highest if texts.score is None else texts.score
        labels = texts.labels or [best] * len(positives) + [lowest] * len(negatives)
        answers, is_cut = self.answers(query, positives + negatives, max_length)
        return Example(
            number,
            place,
            answers,
            has_gold_answer=False,
            targets=TextRelations((text_hash(query.encode()),)),
            remarks=RowFlag.TRUNCATED if is_cut else RowFlag.NONE,
            extras={"labels": list(labels), "gains": [label - lowest for label in labels]},
        )

    def answers(self, query: str, documents: list[str], max_length: int) -> tuple[list[list[TokenSequence]], bool]:
        """Return the sequences of each document, and whether any has been cut to `max_length`.

        A document's own instruction wins over the query's, and that over the model's.
        """
        check_unicode(query + "".join(documents))
        of_query, query = split_instruction(query)
        parts = list(map(split_instruction, documents))
        instructions = [own or of_query for own, _ in parts]
        query = self.vocabulary.enough_of(query, max_length)
        documents = [self.vocabulary.enough_of(text, max_length) for _, text in parts]
        if self.is_templated:
            inputs = [self._prompt_ids(query, *pair) for pair in zip(documents, instructions, strict=True)]
            room = max_length - (self.form.answers is not None)
            is_cut = self.form.truncates and max(map(len, inputs)) > room
            return [self._sequences(self._cut(ids, room) if is_cut else ids) for ids in inputs], is_cut
        queries = [
            f"{instruction} {query}" if instruction else self.form.prompt + query for instruction in instructions
        ]
        encoded = self.tokenizer(queries, documents, verbose=False)
        is_cut = self.form.truncates and max(map(len, encoded["input_ids"])) > max_length
        if is_cut:
            encoded = self.tokenizer(queries, documents, truncation="longest_first", max_length=max_length)
        types = encoded.get("token_type_ids") or [[0] * len(ids) for ids in encoded["input_ids"]]
        pairs = zip(encoded["input_ids"], types, strict=True)
        return [[TokenSequence(np.array(ids, np.int32), np.array(kinds) == 1)] for ids, kinds in pairs], is_cut

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Return the sequence if it fits, and else None, since `answers` has cut all that can be cut."""
        return sequence if len(sequence) <= max_length else None

    def _prompt_ids(self, query: str, document: str, instruction: str = "") -> Tokens:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        if instruction or self.form.prompt:
            messages.insert(0, {"role": "system", "content": instruction or self.form.prompt})
        rendered = self.tokenizer.apply_chat_template(messages, **{**self.form.template_options, "tokenize": False})
        if instruction.strip() not in rendered:
            raise RowError(
                "its system message is an instruction, which the model's template for pairs leaves out. Put it into "
                "the query, or remove it."
            )
        return np.array(self.vocabulary.ids(rendered), np.int32)

    def _cut(self, ids: Tokens, length: int) -> Tokens:
        """Cut the end off the document, and keep what the template writes after it."""
        if len(ids) <= length or length <= self._suffix_length:
            return ids
        return np.concatenate([ids[: length - self._suffix_length], ids[len(ids) - self._suffix_length :]])

    @cached_property
    def _suffix_length(self) -> int:
        return common_prefix(self._prompt_ids("a", "a")[::-1], self._prompt_ids("a", "1")[::-1])

    def _sequences(self, ids: Tokens) -> list[TokenSequence]:
        if self.form.answers is None:
            return [TokenSequence(ids, np.zeros(len(ids), bool))]
        is_last = np.arange(len(ids) + 1) == len(ids)
        return [TokenSequence(np.append(ids, np.int32(answer)), is_last) for answer in self.form.answers]
