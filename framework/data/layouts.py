"""Row layouts. LAYOUTS has a group for each kind of row, and the first layout that fits a row reads it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from framework.core.registry import Registry
from framework.data.dialogue import (
    Dialogue,
    Document,
    Message,
    RowError,
    kind_of,
    read_json,
    read_messages,
    read_text,
    read_tools,
)

Fields = Mapping[str, Any]
Answers = list[Dialogue | Document]

LAYOUTS = Registry("LAYOUTS")
_OPTIONAL_FIELDS = ("system", "history", "input", "tools", "chat_template_kwargs")


class Layout:
    """Reads rows that have all of `fields` into one dialogue per answer: one for SFT, chosen then rejected for DPO."""

    fields: tuple[str, ...] = ()

    def read(self, row: Fields) -> Answers:
        raise NotImplementedError


class RowParser:
    """Renames a row's fields by `columns`, finds its layout in one group of LAYOUTS, and reads it."""

    def __init__(self, group: str, columns: Mapping[str, str] | None = None) -> None:
        self.columns = columns or {}
        layouts = [build() for build in LAYOUTS.modules[group].values()]
        # A user's layout comes before the built-in ones, which its rows may also fit.
        self.layouts: list[Layout] = sorted(layouts, key=lambda layout: isinstance(layout, _BuiltIn))

    @property
    def field_names(self) -> set[str]:
        return {name for layout in self.layouts for name in layout.fields} | set(_OPTIONAL_FIELDS)

    def __call__(self, row: Any) -> Answers:
        if not isinstance(row, Mapping):
            raise RowError(f"the row is {kind_of(row)}. It should be an object with named fields.")
        fields = {name: value for name, value in row.items() if name not in self.columns.values()}
        fields |= {ours: row[theirs] for ours, theirs in self.columns.items() if theirs in row}
        fitting = [layout for layout in self.layouts if all(name in fields for name in layout.fields)]
        if not fitting:
            raise RowError(self._no_layout(fields))
        layout = max(fitting, key=lambda layout: _fit(layout, fields))
        answers = layout.read(fields)
        for number, answer in enumerate(answers):
            _check(answer, layout, may_be_blank=number > 0)
        return answers

    def _no_layout(self, fields: Fields) -> str:
        has = ", ".join(map(str, fields)) or "none"
        nearest = max(self.layouts, key=lambda layout: sum(name in fields for name in layout.fields))
        missing = [name for name in nearest.fields if name not in fields]
        if len(missing) < len(nearest.fields):
            return (
                f"field '{missing[0]}' is missing (the row has: {has}). Add it, name the field that holds it in "
                "dataset.columns, or check that train.type suits this file."
            )
        known = "; ".join("/".join(layout.fields) for layout in self.layouts)
        return f"no layout has these fields: {has}. Map them with dataset.columns to one of: {known}."


def _fit(layout: Layout, fields: Fields) -> tuple[bool, bool]:
    """Ranks layouts for a row with nulls, which merged data sets put in the fields of other layouts.

    A row that lacks only its answer must be reported, not trained on a `text` field that it happens to have too.
    """
    filled = [fields[name] is not None for name in layout.fields]
    return all(filled) and layout.fields != ("text",), any(filled)


def _check(answer: Dialogue | Document, layout: Layout, may_be_blank: bool) -> None:
    names = "/".join(layout.fields)
    if isinstance(answer, Document):
        if not answer.text.strip():
            raise RowError(f"field '{names}' is empty. Fill it in or remove the row.")
        return
    turns = answer.trained_turns
    if not turns:
        raise RowError(f"'{names}' has no assistant turn to train. Add the answer or remove the row.")
    if not any(m["content"].strip() or m.get("tool_calls") for m in answer.messages[: turns[0]]):
        raise RowError(f"'{names}' has no prompt before its first answer. Add one or remove the row.")
    for turn in turns:
        message = answer.messages[turn]
        if not (may_be_blank or message["content"].strip() or message.get("tool_calls")):
            raise RowError(f"'{names}' has an empty answer. Fill it in or remove the row.")


class _BuiltIn(Layout):
    def __init__(self, fields: tuple[str, ...], reader: Callable[..., Answers]) -> None:
        self.fields, self.reader = fields, reader

    def read(self, row: Fields) -> Answers:
        return self.reader(row, *self.fields)


def _dialogue(row: Fields, messages: list[Message], from_text: bool = False) -> Dialogue:
    """`messages`, with the row's optional fields."""
    options = read_json(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, Mapping):
        raise RowError(f"field 'chat_template_kwargs' is {kind_of(options)}. It should be an object.")
    if row.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": read_text(row["system"], "system")}, *messages]
    return Dialogue(messages, 0, read_tools(row.get("tools"), "tools"), options, from_text)


def _history(row: Fields) -> list[Message]:
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
        raise RowError("field 'history' should be a list of [question, answer] pairs.")
    return [
        {"role": role, "content": read_text(text, f"history[{index}]")}
        for index, turn in enumerate(history)
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _prompt(row: Fields, name: str) -> Dialogue:
    value = row[name]
    if name == "instruction" and row.get("input") not in (None, ""):
        parts = [read_text(value, name), read_text(row["input"], "input")]
        value = "\n".join(part for part in parts if part)
    if isinstance(value, list | Mapping):
        return _dialogue(row, read_messages(value, name))
    history = _history(row)
    return _dialogue(row, history + read_messages(value, name, "user"), from_text=not history)


def _continued(prompt: Dialogue, answer: list[Message], first_answer: int) -> Dialogue:
    is_plain = len(answer) == 1 and answer[0].keys() == {"role", "content"}
    return replace(
        prompt, messages=prompt.messages + answer, first_answer=first_answer, from_text=prompt.from_text and is_plain
    )


def _conversation(row: Fields, name: str) -> Answers:
    dialogue = _dialogue(row, read_messages(row[name], name))
    if dialogue.messages[-1]["role"] != "assistant" and row.get("chosen") is not None:
        raise RowError("the answers are in 'chosen' and 'rejected', so this is a preference row. Use dpo-trainer.")
    return [dialogue]


def _prompt_and_answer(row: Fields, prompt_name: str, answer_name: str) -> Answers:
    prompt = _prompt(row, prompt_name)
    # Assistant turns inside a list called `prompt` are context by the row's own word; those of `history` are not.
    first_answer = len(prompt.messages) if isinstance(row[prompt_name], list) else 0
    return [_continued(prompt, read_messages(row[answer_name], answer_name, "assistant"), first_answer)]


def _document(row: Fields, name: str) -> Answers:
    return [Document(read_text(row[name], name))]


def _diverging(chosen: Dialogue, rejected: Dialogue, names: str) -> Answers:
    """Two whole dialogues. Their prompt is the messages they have in common."""
    shared = 0
    shortest = min(len(chosen.messages), len(rejected.messages))
    while shared < shortest - 1 and chosen.messages[shared] == rejected.messages[shared]:
        shared += 1
    if {chosen.messages[shared]["role"], rejected.messages[shared]["role"]} != {"assistant"}:
        raise RowError(
            f"{names} should share a prompt and then differ in an assistant turn. Check message {shared + 1}."
        )
    return [replace(dialogue, first_answer=shared) for dialogue in (chosen, rejected)]


def _whole_dialogues(row: Fields, chosen_name: str, rejected_name: str) -> Answers:
    if isinstance(row[chosen_name], str):
        raise RowError(
            f"field 'prompt' is missing, and '{chosen_name}' is text rather than a list of messages. "
            "Add it, or name the field that holds it in dataset.columns."
        )
    chosen, rejected = (_dialogue(row, read_messages(row[name], name)) for name in (chosen_name, rejected_name))
    return _diverging(chosen, rejected, f"'{chosen_name}' and '{rejected_name}'")


def _pair(row: Fields, prompt_name: str, *answer_names: str) -> Answers:
    answers = [read_messages(row[name], name, "assistant") for name in answer_names]
    prompt = _prompt(row, prompt_name)
    repeats_prompt = prompt.messages[-1]["role"] == "user" or prompt.messages == answers[0]
    if answers[0][0]["role"] in ("system", "user") and repeats_prompt:
        return _whole_dialogues(row, *answer_names)  # As in UltraFeedback, where `messages` is the chosen dialogue.
    chosen, rejected = (_continued(prompt, answer, len(prompt.messages)) for answer in answers)
    if prompt.messages[-1]["role"] == "assistant" == answers[0][0]["role"]:
        raise RowError(f"field '{prompt_name}' already ends with an answer. End it with the user's turn.")
    return [chosen, rejected]


def _rejected_variant(row: Fields, name: str, rejected_name: str) -> Answers:
    """ms-swift: the chosen dialogue, and either another last answer or another whole dialogue."""
    chosen = _dialogue(row, read_messages(row[name], name))
    if chosen.messages[-1]["role"] != "assistant":
        raise RowError(f"field '{name}' should end with the chosen answer, as an assistant turn.")
    rejected = read_messages(row[rejected_name], rejected_name, "assistant")
    if rejected[0]["role"] == "assistant":
        rejected = chosen.messages[:-1] + rejected
    return _diverging(chosen, _dialogue(row, rejected), f"'{name}' and '{rejected_name}'")


def _openai_pair(row: Fields, name: str, *answer_names: str) -> Answers:
    request = row[name]
    if not isinstance(request, Mapping) or "messages" not in request:
        raise RowError(f"field '{name}' should be an object with 'messages'.")
    inner = f"{name}.messages"
    return _pair({**row, inner: request["messages"], "tools": request.get("tools")}, inner, *answer_names)


_TABLE: dict[str, dict[str, Callable[..., Answers]]] = {
    "sft": {
        "prompt/completion": _prompt_and_answer,
        "messages": _conversation,
        "conversations": _conversation,
        "instruction/output": _prompt_and_answer,
        "query/response": _prompt_and_answer,
        "src_txt/tgt_txt": _prompt_and_answer,
        "text": _document,
    },
    "dpo": {
        "conversations/chosen/rejected": _pair,
        "instruction/chosen/rejected": _pair,
        "prompt/chosen/rejected": _pair,
        "input/preferred_output/non_preferred_output": _openai_pair,
        "query/response/rejected_response": _pair,
        "messages/rejected_response": _rejected_variant,
        "messages/rejected_messages": _rejected_variant,
        "messages/chosen/rejected": _pair,
        "chosen/rejected": _whole_dialogues,
    },
}
for _group, _readers in _TABLE.items():
    for _name, _reader in _readers.items():
        LAYOUTS.register_module(_group, _name, module_cls=partial(_BuiltIn, tuple(_name.split("/")), _reader))
