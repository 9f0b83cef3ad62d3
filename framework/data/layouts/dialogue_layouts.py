"""The built-in layouts of rows for language models. The tables at the end list them."""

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
"""The fields that may hold the prompt of a row given for inference, in order of preference."""


def _build_dialogue(row: Fields, messages: list[Message], from_text: bool = False) -> Dialogue:
    """Build a dialogue from `messages` and the row's system prompt, tools and template options."""
    options = read_json(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, Mapping):
        raise RowError(f"field 'chat_template_kwargs' is {kind_of(options)}. It should be an object.")
    if row.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": read_text(row["system"], "system")}, *messages]
    tools = read_tools(row.get("tools"), "tools")
    return Dialogue(messages, tools=tools, template_options=options, from_text=from_text)


def _read_history(row: Fields) -> list[Message]:
    history = read_cell(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
        raise RowError("field 'history' should be a list of [question, answer] pairs.")
    return [
        {"role": role, "content": read_text(text, f"history[{index}]")}
        for index, turn in enumerate(history)
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _read_prompt_field(row: Fields, name: str) -> Dialogue:
    """Read a field that holds messages, or a question as text that follows the row's `history`."""
    value = row[name]
    if name == "instruction" and row.get("input") not in (None, ""):
        parts = [read_text(value, name), read_text(row["input"], "input")]
        value = "\n".join(part for part in parts if part)
    if isinstance(value, list | Mapping):
        return _build_dialogue(row, read_messages(value, name))
    history = _read_history(row)
    return _build_dialogue(row, history + read_messages(value, name, "user"), from_text=not history)


def read_prompt(row: Fields, name: str) -> Dialogue:
    """Read a row for inference, up to where its last answer would begin. `name` is one of `PROMPT_FIELDS`."""
    if name in ("messages", "conversations"):
        dialogue = _build_dialogue(row, read_messages(row[name], name))
    else:
        dialogue = _read_prompt_field(row, name)
    questions = [index for index, message in enumerate(dialogue.messages) if message["role"] != "assistant"]
    if not questions:
        raise RowError(f"field '{name}' holds only answers. Add a question.")
    return replace(dialogue, messages=dialogue.messages[: questions[-1] + 1])


def _append_answer(prompt: Dialogue, answer: list[Message], first_answer: int) -> Dialogue:
    is_plain = len(answer) == 1 and answer[0].keys() == {"role", "content"}
    return replace(
        prompt, messages=prompt.messages + answer, first_answer=first_answer, from_text=prompt.from_text and is_plain
    )


def _read_conversation(row: Fields, name: str) -> Answers:
    dialogue = _build_dialogue(row, read_messages(row[name], name))
    if dialogue.messages[-1]["role"] != "assistant" and row.get("chosen") is not None:
        raise RowError("the answers are in 'chosen' and 'rejected', so this is a preference row. Use dpo-trainer.")
    return [dialogue]


def _read_prompt_and_answer(row: Fields, prompt_name: str, answer_name: str) -> Answers:
    prompt = _read_prompt_field(row, prompt_name)
    # Assistant turns in a list that the row itself calls the prompt are only context. Those of `history` are trained.
    first_answer = len(prompt.messages) if isinstance(row[prompt_name], list) else 0
    return [_append_answer(prompt, read_messages(row[answer_name], answer_name, "assistant"), first_answer)]


def _read_document(row: Fields, name: str) -> Answers:
    return [Document(read_text(row[name], name))]


def _mark_shared_prompt(chosen: Dialogue, rejected: Dialogue, names: str) -> Answers:
    """Mark the messages that two complete dialogues begin with as their prompt. `names` is for the error message."""
    shared = 0
    shortest = min(len(chosen.messages), len(rejected.messages))
    while shared < shortest - 1 and chosen.messages[shared] == rejected.messages[shared]:
        shared += 1
    if {chosen.messages[shared]["role"], rejected.messages[shared]["role"]} != {"assistant"}:
        raise RowError(
            f"{names} should share a prompt and then differ in an assistant turn. Check message {shared + 1}."
        )
    return [replace(dialogue, first_answer=shared) for dialogue in (chosen, rejected)]


def _read_two_dialogues(row: Fields, chosen_name: str, rejected_name: str) -> Answers:
    """Read a preference row in which each of the two fields holds a complete dialogue, prompt included."""
    if isinstance(row[chosen_name], str):
        raise RowError(
            f"field 'prompt' is missing, and '{chosen_name}' is text rather than a list of messages. "
            "Add it, or name the field that holds it in dataset.columns."
        )
    chosen, rejected = (_build_dialogue(row, read_messages(row[name], name)) for name in (chosen_name, rejected_name))
    return _mark_shared_prompt(chosen, rejected, f"'{chosen_name}' and '{rejected_name}'")


def _read_pair(row: Fields, prompt_name: str, *answer_names: str) -> Answers:
    """Read a preference row with one field for the prompt, one for the chosen answer and one for the rejected."""
    answers = [read_messages(row[name], name, "assistant") for name in answer_names]
    prompt = _read_prompt_field(row, prompt_name)
    repeats_prompt = prompt.messages[-1]["role"] == "user" or prompt.messages == answers[0]
    if answers[0][0]["role"] in ("system", "user") and repeats_prompt:
        # The answers repeat the prompt, as in UltraFeedback, where `messages` is the chosen dialogue too.
        return _read_two_dialogues(row, *answer_names)
    chosen, rejected = (_append_answer(prompt, answer, len(prompt.messages)) for answer in answers)
    if prompt.messages[-1]["role"] == "assistant" and answers[0][0]["role"] == "assistant":
        raise RowError(f"field '{prompt_name}' already ends with an answer. End it with the user's turn.")
    return [chosen, rejected]


def _read_swift_pair(row: Fields, name: str, rejected_name: str) -> Answers:
    """Read ms-swift's preference row: the chosen dialogue, and a rejected last answer or complete dialogue."""
    chosen = _build_dialogue(row, read_messages(row[name], name))
    if chosen.messages[-1]["role"] != "assistant":
        raise RowError(f"field '{name}' should end with the chosen answer, as an assistant turn.")
    rejected = read_messages(row[rejected_name], rejected_name, "assistant")
    if rejected[0]["role"] == "assistant":
        rejected = chosen.messages[:-1] + rejected
    return _mark_shared_prompt(chosen, _build_dialogue(row, rejected), f"'{name}' and '{rejected_name}'")


def _read_openai_pair(row: Fields, name: str, *answer_names: str) -> Answers:
    """Read OpenAI's preference row, whose prompt and tools are nested in one request object."""
    request = row[name]
    if not isinstance(request, Mapping) or "messages" not in request:
        raise RowError(f"field '{name}' should be an object with 'messages'.")
    inner = f"{name}.messages"
    return _read_pair({**row, inner: request["messages"], "tools": request.get("tools")}, inner, *answer_names)


def _read_labelled(reader: Callable[..., Answers], row: Fields, *names: str) -> Answers:
    """Read an SFT row for KTO. Its last field labels the last turn, and all earlier turns are the prompt."""
    *sft_names, label_name = names
    (dialogue,) = reader(row, *sft_names)
    assert isinstance(dialogue, Dialogue)
    if dialogue.messages[-1]["role"] != "assistant":
        raise RowError(f"field '{sft_names[-1]}' should end with the answer that '{label_name}' judges.")
    desirable = read_truth(row[label_name], label_name)
    return [replace(dialogue, first_answer=len(dialogue.messages) - 1, desirable=desirable)]


def _read_pair_as_labelled(reader: Callable[..., Answers], row: Fields, *names: str) -> Answers:
    """Read a preference row for KTO, as one desirable and one undesirable answer."""
    chosen, rejected = reader(row, *names)
    assert isinstance(chosen, Dialogue)
    assert isinstance(rejected, Dialogue)
    return [replace(chosen, desirable=True), replace(rejected, desirable=False)]


# A layout's name is its fields, joined by slashes. Its reader is called with a row and the names of those fields.
_SFT_LAYOUTS: dict[str, Callable[..., Answers]] = {
    "prompt/completion": _read_prompt_and_answer,
    "messages": _read_conversation,
    "conversations": _read_conversation,
    "instruction/output": _read_prompt_and_answer,
    "query/response": _read_prompt_and_answer,
    "src_txt/tgt_txt": _read_prompt_and_answer,
    "text": _read_document,
}
_DPO_LAYOUTS: dict[str, Callable[..., Answers]] = {
    "conversations/chosen/rejected": _read_pair,
    "instruction/chosen/rejected": _read_pair,
    "prompt/chosen/rejected": _read_pair,
    "input/preferred_output/non_preferred_output": _read_openai_pair,
    "query/response/rejected_response": _read_pair,
    "messages/rejected_response": _read_swift_pair,
    "messages/rejected_messages": _read_swift_pair,
    "messages/chosen/rejected": _read_pair,
    "chosen/rejected": _read_two_dialogues,
}
# KTO takes any SFT dialogue that has a label, and any preference row.
_KTO_LAYOUTS = {
    f"{name}/{label}": partial(_read_labelled, reader)
    for name, reader in _SFT_LAYOUTS.items()
    if reader is not _read_document
    for label in ("label", "kto_tag")
} | {name: partial(_read_pair_as_labelled, reader) for name, reader in _DPO_LAYOUTS.items()}

register_built_in("sft", _SFT_LAYOUTS, last_resort=_read_document)
register_built_in("dpo", _DPO_LAYOUTS)
register_built_in("kto", _KTO_LAYOUTS)
register_built_in("gpt3", _SFT_LAYOUTS | {"src_txt": _read_document}, last_resort=_read_document)
