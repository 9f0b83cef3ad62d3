"""Rows that hold a prompt for the model to answer, and any other columns for the reward functions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from framework.core.capabilities import Capability, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.accounting import peek
from framework.data.layouts.checks import refuse_media
from framework.data.layouts.dialogue import Dialogue, RowError, read_messages
from framework.data.layouts.dialogue_layouts import CHAT_FIELDS, CONTEXT_FIELDS, read_prompt
from framework.data.layouts.parser import Answers, Fields, ParsedRow, RowParser, register_built_in
from framework.data.layouts.values import first_filled
from framework.data.tokens.encoder import Encoder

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
    """Reads a prompt, and keeps every column in the extra `columns`. `extra_fields` are those that must be there.

    A row without a `solution` gets its own answer as that.
    """

    def parse(self, row: Any) -> ParsedRow:
        fields = self._renamed(row)
        weight, answers = self._weight(fields), self._answers(fields)
        columns = {str(name): value for name, value in fields.items() if name != "prompt"}
        if SOLUTION not in columns and (solution := _own_answer(fields)) is not None:
            columns[SOLUTION] = solution
        self.require_extras({**fields, **columns})
        return ParsedRow(answers, weight, {"columns": json.loads(json.dumps(columns, default=_as_json))})

    def _answers(self, fields: Any) -> Any:
        layout = self._layout_of(fields)
        answers: Any = layout.read(fields)
        refuse_media(fields, answers)
        return answers


def _own_answer(fields: Fields) -> Any:
    if name := first_filled(fields, _ANSWER_FIELDS):
        answer = peek(fields, name)
        return answer[-1].get("content") if isinstance(answer, list) and isinstance(answer[-1], Mapping) else answer
    if name := first_filled(fields, CHAT_FIELDS):
        last = read_messages(fields[name], name)[-1]
        return last["content"] if last["role"] == "assistant" else None
    return None


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@declares(Capability.CACHEABLE)
class PromptEncoder(Encoder):
    """Makes an example of a prompt's tokens, without labels. Its extra `dialogue` holds the fields of a `Dialogue`.

    Args:
        tokenizer: A transformers tokenizer.
        template_options: Keyword arguments for the chat template.
        tools: The descriptions of the tools that every prompt offers, in place of any of its row.
    """

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any], tools: Sequence[Any] = ()) -> None:
        super().__init__(tokenizer, template_options)
        self.tools = list(tools)

    def settings(self) -> Any:
        return [super().settings(), self.tools]

    def draft(self, answers: Sequence[Any], max_length: int) -> tuple[Any, list[str]]:
        (dialogue,) = answers
        return (replace(dialogue, tools=self.tools, from_text=False) if self.tools else dialogue), []

    def example(self, number: int, place: str, draft: Any) -> Example:
        ids = np.array(self.prompt(draft), np.int32)
        has_marker = any(self.template.typed_marker.search(message["content"]) for message in draft.messages)
        fields = {name: getattr(draft, name) for name in ("messages", "template_options", "from_text")}
        return Example(
            number,
            place,
            [[TokenSequence(ids, np.zeros(len(ids), bool))]],
            has_gold_answer=False,
            remarks=RowFlag.TYPED_MARKER if has_marker and not draft.from_text else RowFlag.NONE,
            extras={"dialogue": json.loads(json.dumps(fields, default=_as_json))},
        )

    def dialogue_of(self, example: Example) -> Dialogue:
        """Return the dialogue from which `example` was made, with the tools that the model may call."""
        return Dialogue(**example.extras["dialogue"], tools=self.tools or None)
