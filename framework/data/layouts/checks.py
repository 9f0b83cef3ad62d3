"""Checks what a layout has read from a row."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from framework.core import first_line
from framework.data.layouts.accounting import TrackedFields, remark
from framework.data.layouts.dialogue import Answer, Dialogue, Document, Texts, Verbatim
from framework.data.layouts.rules import FieldRules
from framework.data.layouts.values import (
    MaskedRow,
    RowError,
    UndesirableRow,
    kind_of,
    peek,
    truth_of,
)

Result = TypeVar("Result")
LABEL_FIELDS = "label", "kto_tag"


def read_checked(
    name: str, read: Callable[[Mapping[str, Any]], Result], fields: Mapping[str, Any], group: str
) -> Result:
    """Call `read` of the user's layout `name` on a row, and report the layout's mistakes as errors of that row."""
    try:
        result = read(fields)
    except RowError:
        raise
    except Exception as error:
        # The first frame is this function, and the second, if there is one, is `read`.
        frame = traceback.extract_tb(error.__traceback__, limit=2)[-1]
        raise RowError(
            f"the layout {name} raised {type(error).__name__} ({first_line(error)}) at {frame.filename}, line "
            f"{frame.lineno}. Correct the row or the layout."
        ) from error
    if problem := _result_problem(result, group):
        raise RowError(f"the layout {name} returned {problem}.")
    return result


def _result_problem(result: object, group: str) -> str | None:
    if group in ("embedding", "reranker"):
        if isinstance(result, Texts) and result.texts and all(isinstance(text, str) for text in result.texts):
            return None
        return f"{result!r:.80}. It should return one Texts, with a list of strings"
    if group == "classification":
        if isinstance(result, Texts) and len(result.texts) in (1, 2) and isinstance(result.category, str):
            return None
        return f"{result!r:.80}. It should return one Texts, with one or two strings and its class as category"
    if not isinstance(result, list | tuple) or not result or not all(isinstance(one, Answer) for one in result):
        if group not in ("sft", "gpt3", "dpo", "kto"):  # A plug-in's group may have an encoder of its own.
            return None
        return f"{result!r:.80}. It should return a list with a Dialogue for each answer"
    if group == "dpo" and len(result) != 2:
        return f"a list of {len(result)}. It should return two answers: the chosen, then the rejected"
    if group == "kto" and any(not isinstance(answer, Dialogue) or answer.desirable is None for answer in result):
        return "an answer without a label. Each should be a Dialogue with desirable=True or False"
    return next(filter(None, map(_answer_problem, result)), None)


def _answer_problem(answer: Answer) -> str | None:
    if isinstance(answer, Verbatim):
        return None
    if isinstance(answer, Document):
        return None if isinstance(answer.text, str) else f"a Document of {kind_of(answer.text)}. Use read_text"
    messages = answer.messages
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        return "a Dialogue that does not hold a list of messages. Use read_messages"
    for message in messages:
        for key in ("role", "content"):
            if not isinstance(message.get(key), str):
                return f"a message whose '{key}' is {kind_of(message.get(key))}. Use read_text or read_messages"
    return None


def check_answer(answer: Answer, names: str, may_be_blank: bool, advice: str = "") -> None:
    """Raise `RowError` if an answer has nothing to train. `names` are the fields that it was read from.

    `advice` is added to the error of a dialogue without an assistant turn.
    """
    if isinstance(answer, Document):
        if not answer.text.strip():
            raise RowError(f"field '{names}' is empty. Fill it in or remove the row.")
        return
    if isinstance(answer, Verbatim):
        if not any(weight for _, weight in answer.parts):
            raise MaskedRow("all of its tokens are masked.")
        return
    turns = answer.trained_turns
    messages = answer.messages
    if not turns:
        if any(message["role"] == "assistant" for message in messages[answer.first_answer :]):
            raise MaskedRow("every turn of its answer is masked.")
        raise RowError(f"'{names}' has no assistant turn to train. Add the answer or remove the row. {advice}".rstrip())
    if answer.needs_prompt and all(map(_is_blank, messages[: turns[0]])):
        raise RowError(f"'{names}' has no prompt before its first answer. Add one or remove the row.")
    if not may_be_blank and any(_is_blank(messages[turn]) for turn in turns):
        raise RowError(f"'{names}' has an empty answer. Fill it in or remove the row.")
    if messages[-1]["role"] != "assistant":
        remark("end with messages that no answer follows, which are left out")


def check_label(fields: TrackedFields, answer: Answer, rules: FieldRules) -> None:
    """Raise `UndesirableRow` if a row whose answer would be imitated has a label that calls it a bad one."""
    for name in LABEL_FIELDS:
        value = peek(fields, name)
        truth = None if name in fields.used else truth_of(value)
        if truth is None:
            continue
        is_number = not isinstance(value, bool) and str(value).strip()[0].isdigit()
        if not isinstance(answer, Dialogue):
            if is_number:  # It is the class of a text.
                continue
        elif name == "label" and truth_of(answer.messages[-1]["content"].rstrip(". ")) == truth:
            fields.used.add(name)  # It is the answer to a question of yes or no.
            continue
        if truth:
            fields.used.add(name)
        elif is_number and name == "label":
            raise RowError(
                "field 'label' is 0, which may mark a bad answer or be a class. To leave such rows out, call the field "
                f"'kto_tag', as with dataset.columns.kto_tag=label. To train them, set {rules.ignoring([name])}."
            )
        else:
            raise UndesirableRow(f"its '{name}' is false, and only kto-trainer learns from bad answers.")


def _is_blank(message: Mapping[str, Any]) -> bool:
    return not message["content"].strip() and not message.get("tool_calls")
