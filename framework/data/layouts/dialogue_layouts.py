"""The built-in layouts of rows for language models."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from framework.data.layouts.dialogue import (
    Dialogue,
    Document,
    Message,
    RowError,
    kind_of,
    read_cell,
    read_json,
    read_messages,
    read_text,
    read_tools,
    read_truth,
)
from framework.data.layouts.parser import Answers, Fields, register_built_in

PROMPT_FIELDS = "messages", "conversations", "prompt", "instruction", "query", "src_txt", "text"


def _dialogue(row: Fields, messages: list[Message], from_text: bool = False) -> Dialogue:
    """`messages`, with the row's optional fields."""
    options = read_json(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, Mapping):
        raise RowError(f"field 'chat_template_kwargs' is {kind_of(options)}. It should be an object.")
    if row.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": read_text(row["system"], "system")}, *messages]
    return Dialogue(messages, 0, read_tools(row.get("tools"), "tools"), options, from_text)


def _history(row: Fields) -> list[Message]:
    history = read_cell(row.get("history")) or []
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


def read_prompt(row: Fields, name: str) -> Dialogue:
    """A row up to where its last answer would begin. `name` is one of PROMPT_FIELDS."""
    is_chat = name in ("messages", "conversations")
    dialogue = _dialogue(row, read_messages(row[name], name)) if is_chat else _prompt(row, name)
    asked = [index for index, message in enumerate(dialogue.messages) if message["role"] != "assistant"]
    if not asked:
        raise RowError(f"field '{name}' holds only answers. Add a question.")
    return replace(dialogue, messages=dialogue.messages[: asked[-1] + 1])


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


def _labelled(reader: Callable[..., Answers], row: Fields, *names: str) -> Answers:
    """An SFT row with a class in its last field. The class judges the last turn; earlier ones are its prompt."""
    (dialogue,) = reader(row, *names[:-1])
    assert isinstance(dialogue, Dialogue)
    if dialogue.messages[-1]["role"] != "assistant":
        raise RowError(f"field '{names[-2]}' should end with the answer that '{names[-1]}' judges.")
    return [replace(dialogue, first_answer=len(dialogue.messages) - 1, desirable=read_truth(row[names[-1]], names[-1]))]


def _unpaired(reader: Callable[..., Answers], row: Fields, *names: str) -> Answers:
    chosen, rejected = reader(row, *names)
    assert isinstance(chosen, Dialogue)
    assert isinstance(rejected, Dialogue)
    return [replace(chosen, desirable=True), replace(rejected, desirable=False)]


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
_TABLE["kto"] = {
    f"{name}/{label}": partial(_labelled, reader)
    for name, reader in _TABLE["sft"].items()
    if reader is not _document
    for label in ("label", "kto_tag")
} | {name: partial(_unpaired, reader) for name, reader in _TABLE["dpo"].items()}
_TABLE["gpt3"] = _TABLE["sft"] | {"src_txt": _document}
for _group, _readers in _TABLE.items():
    register_built_in(_group, _readers, last_resort=_document)
