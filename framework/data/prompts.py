"""Rows that hold a prompt for the model to answer, and any other columns for the reward functions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.accounting import TrackedFields
from framework.data.layouts.checks import refuse_media
from framework.data.layouts.dialogue import CHAT_FIELDS, Answer, Dialogue, Texts
from framework.data.layouts.dialogue_layouts import CONTEXT_FIELDS, read_prompt
from framework.data.layouts.messages import read_messages
from framework.data.layouts.parser import Answers, Fields, ParsedRow, RowParser, register_built_in
from framework.data.layouts.rules import following
from framework.data.layouts.values import RowError, first_filled
from framework.data.tokens.encoder import AnswerDraft, Encoder

SOLUTION = "solution"
_ANSWER_FIELDS = "answer", "completion", "response", "output"


def _read_prompt(row: Fields, name: str) -> Answers:
    dialogue = read_prompt(row, name)
    if not any(message["content"].strip() for message in dialogue.messages):
        raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    if name == "prompt" and isinstance(row[name], list) and read_messages(row[name], name)[-1]["role"] == "assistant":
        raise RowError("field 'prompt' ends with the assistant's turn, which is not continued. End it with the user's.")
    return [dialogue]


_NAMES = "prompt", *CHAT_FIELDS, "instruction", "query", "question", "problem"
register_built_in("prompt", dict.fromkeys(_NAMES, _read_prompt), (), (*CONTEXT_FIELDS, SOLUTION))


class PromptParser(RowParser):
    """Reads rows that hold a prompt, and keeps all their other fields in the example's extra `columns`.

    `extra_fields` names the fields that every row must have. A row without a `solution` gets its own answer as that.
    """

    def parse(self, row: object) -> ParsedRow:
        fields = self._renamed(row)
        with following(self.rules):
            visible = self._visible(row)  # A field that the config ignores stays out of the prompt, and is a column.
            weight = self._weight(visible)
            answers = self._answers(visible)
        columns = {str(name): value for name, value in fields.items() if name != "prompt"}
        if SOLUTION not in columns and (solution := _own_answer(fields)) is not None:
            columns[SOLUTION] = solution
        self._require_extras({**fields, **columns})
        return ParsedRow(answers, weight, {"columns": _as_json(columns)})

    def _answers(self, fields: TrackedFields) -> Answers | Texts:
        answers = self._layout_of(fields).read(fields)
        refuse_media(fields, answers)
        return answers


def _own_answer(fields: Fields) -> object:
    if name := first_filled(fields, _ANSWER_FIELDS):
        answer = fields[name]
        return answer[-1].get("content") if isinstance(answer, list) and isinstance(answer[-1], Mapping) else answer
    if name := first_filled(fields, CHAT_FIELDS):
        last = read_messages(fields[name], name)[-1]
        return last["content"] if last["role"] == "assistant" else None
    return None


def _as_json(value: object) -> object:
    """Return `value` as plain JSON values. An array becomes a list, and any other foreign object becomes text."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))


@declares(Capability.CACHEABLE)
class PromptEncoder(Encoder):
    """Makes an example of a prompt's tokens, without labels. Its extra `dialogue` holds the fields of a `Dialogue`.

    Args:
        tokenizer: A transformers tokenizer.
        template_options: Keyword arguments for the chat template.
        tools: The descriptions of the tools that every prompt offers, in place of any of its row.
    """

    def __init__(
        self, tokenizer: Tokenizer, template_options: Mapping[str, object], tools: Sequence[Mapping[str, object]] = ()
    ) -> None:
        super().__init__(tokenizer, template_options)
        self.tools = list(tools)

    def settings(self) -> object:
        return [super().settings(), self.tools]

    def draft(self, answers: Sequence[Answer], max_length: int) -> tuple[list[AnswerDraft], list[str]]:
        (dialogue,) = answers
        if self.tools and isinstance(dialogue, Dialogue):
            dialogue = replace(dialogue, tools=self.tools, from_text=False)
        return [AnswerDraft(dialogue, turns=[])], []

    def example(self, number: int, place: str, draft: list[AnswerDraft]) -> Example:
        dialogue = draft[0].answer
        assert isinstance(dialogue, Dialogue), "a layout of prompts must return a Dialogue"
        self._check_options(dialogue)
        ids = np.array(self.prompt(dialogue), np.int32)
        fields = {
            "messages": dialogue.messages,
            "template_options": dialogue.template_options,
            "from_text": dialogue.from_text,
        }
        _, remarks = self._for_template(dialogue)
        return Example(
            number,
            place,
            [[TokenSequence(ids, np.zeros(len(ids), bool))]],
            has_gold_answer=False,
            remarks=RowFlag.NONE if self._skips_template(dialogue, -1) else remarks,
            extras={"dialogue": _as_json(fields)},
        )

    def dialogue_of(self, example: Example) -> Dialogue:
        """Return the dialogue from which `example` was made, with the tools that the model may call."""
        return Dialogue(**example.extras["dialogue"], tools=self.tools or None)
