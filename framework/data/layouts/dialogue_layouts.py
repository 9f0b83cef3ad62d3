"""The built-in layouts of rows for language models. The tables at the end list them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from framework.data.layouts.accounting import note_unused, remark
from framework.data.layouts.checks import LABEL_FIELDS
from framework.data.layouts.content import is_part, read_text_parts
from framework.data.layouts.dialogue import CHAT_FIELDS, Dialogue, Document
from framework.data.layouts.image_fields import IMAGE_FIELDS, REJECTED_IMAGE_FIELDS
from framework.data.layouts.messages import REASONING_KEYS, Message, continued, is_message, read_messages, says_the_same
from framework.data.layouts.parser import Answers, Fields, register_built_in
from framework.data.layouts.preferences import has_candidates, read_candidates, read_completions, shared_beginning
from framework.data.layouts.rules import present_rules
from framework.data.layouts.tools import read_tools, without_padding
from framework.data.layouts.unread import is_repeated
from framework.data.layouts.values import (
    RowError,
    first_filled,
    is_filled,
    kind_of,
    peek,
    read_cell,
    read_json,
    read_text,
    read_text_or_json,
    read_truth,
)
from framework.data.layouts.verbatim_layouts import PACKING_FIELDS, VERBATIM_FIELDS, read_segments, read_token_ids
from framework.data.layouts.written_calls import are_calls, with_real_calls

# The fields that may hold the prompt of a row given for inference, in order of preference.
PROMPT_FIELDS = *CHAT_FIELDS, "prompt", "instruction", "query", "src_txt", "text", "question"
_SYSTEM_FIELDS = "system", "system_prompt", "systemInstruction", "system_instruction"
INPUT_FIELDS = "input", "context"  # Alpaca's name, and Dolly's.
REASONING = "reasoning"
_SHORTEST_QUOTE = 20  # In characters.
# The optional fields that add to a prompt.
CONTEXT_FIELDS = (
    *_SYSTEM_FIELDS,
    "history",
    *INPUT_FIELDS,
    "tools",
    "functions",
    "toolConfig",
    "chat_template_kwargs",
    *IMAGE_FIELDS,
)
_TRANSCRIPT_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_PRINTED_ARRAY = re.compile(r"\[\{'(role|content|from|value)': ")


def _build_dialogue(
    row: Fields, messages: list[Message], from_text: bool = False, tools_name: str = "tools"
) -> Dialogue:
    options = read_json(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, Mapping):
        raise RowError(f"field 'chat_template_kwargs' is {kind_of(options)}. It should be an object.")
    if name := first_filled(row, _SYSTEM_FIELDS):
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": _read_system(row[name], name)}, *messages]
        elif peek(row, name) == messages[0]["content"]:
            row.get(name)  # It only repeats the message, so nothing of it is unused.
    tools = _read_row_tools(row, tools_name)
    if tools:
        messages = [without_padding(message, tools) for message in messages]
    opens_with_answer = messages[0]["role"] == "assistant" and len(messages) > 1
    if opens_with_answer and messages[0].get("weight", 1):
        remark("open with the assistant's turn, which is trained after an empty message of the user")
        return Dialogue([{"role": "user", "content": ""}, *messages], 0, tools, options, needs_prompt=False)
    return Dialogue(messages, tools=tools, template_options=options, from_text=from_text)


def _read_system(value: object, name: str) -> str:
    if isinstance(value, Mapping) and (key := first_filled(value, ("parts", "content"))):
        note_unused(value, name, (key, "role"))
        return read_text_parts(value[key], f"{name}.{key}")
    return read_text_parts(value, name)


def _read_row_tools(row: Fields, preferred_name: str) -> list[Any] | None:
    name = first_filled(row, (preferred_name, "tools", "functions", "toolConfig"))
    if name != "toolConfig":
        return None if name is None else read_tools(row[name], name)
    if not isinstance(peek(row, name), Mapping) or "tools" not in peek(row, name):  # Gemini's holds other settings.
        return None
    note_unused(row[name], name, ("tools",))
    return read_tools(row[name]["tools"], f"{name}.tools")


def _read_history(row: Fields) -> list[Message]:
    history = read_cell(row.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
        raise RowError("field 'history' should be a list of [question, answer] pairs.")
    return [
        {"role": role, "content": read_text(text, f"history[{index}]")}
        for index, turn in enumerate(history)
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _as_messages(value: object, name: str) -> list[Message] | Mapping[str, Any] | None:
    """Return the message or messages that `value` holds, as they are or as JSON text, or else None."""
    items = read_cell(value)
    if isinstance(items, str) and _PRINTED_ARRAY.match(items) and items.endswith("}]"):
        raise RowError(
            f"field '{name}' holds messages as NumPy prints them, which cannot be read back. Save the data set as JSON "
            "Lines or Parquet."
        )
    if isinstance(items, Mapping):
        return items if is_message(items) else None
    if not isinstance(items, list) or not items:
        return None
    # Text that only looks like a list is common, so all of its items must be messages.
    holds_messages = all(map(is_message, items)) if isinstance(value, str) else any(map(is_message, items))
    return items if holds_messages else None


def _prompt_messages(value: object, name: str) -> list[Message] | None:
    if name in CHAT_FIELDS and not isinstance(read_cell(value), str):
        return read_messages(value, name)
    items = _as_messages(value, name)
    if items is None:
        return None
    messages = read_messages(items, name)
    # JSON text that ends with an answer is a conversation for the model to read, as when it is to judge one.
    return None if isinstance(value, str) and messages[-1]["role"] == "assistant" else messages


def _read_plain(value: object, name: str, role: str) -> list[Message]:
    """Read what `role` says: text, content parts, or an object that stands for its JSON."""
    if isinstance(value, list) and any(
        isinstance(part, Mapping) and "type" in part and is_part(part) for part in value
    ):
        return read_messages({"role": role, "content": value}, name)
    if value == []:
        raise RowError(f"field '{name}' is empty. It should be text.")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str) and name in ("answers", "targets"):
        value = value[0]
    elif isinstance(value, list | Mapping):
        remark(f"have an object or a list in '{name}', which is trained as JSON text")
    return [{"role": role, "content": read_text_or_json(value, name)}]


def _with_context(row: Fields, name: str) -> object:
    """Return the value of the field `name`. A question in plain text is followed by the row's input and context."""
    value = row[name]
    others = [other for other in INPUT_FIELDS if other != name and is_filled(peek(row, other))]
    if name == "instruction" and others:
        first = others.pop(0)
        value = "\n".join(filter(None, [read_text(value, name), read_text_or_json(row[first], first)]))
    if others and present_rules().is_strict and isinstance(value, str) and _as_messages(value, name) is None:
        for other in others:
            text = read_text_or_json(row[other], other)
            if not _is_quoted(text, value):
                value = "\n".join(filter(None, [value, text]))
    return value


def _is_quoted(text: str, question: str) -> bool:
    """Return whether the question holds this text already. A short one may be there by chance, unless it is a line."""
    text = text.strip()
    if len(text) < _SHORTEST_QUOTE:
        return not text or text in map(str.strip, question.splitlines())
    before, found, after = question.partition(text)
    return bool(found) and not (before[-1:] + after[:1]).strip(" \t\r\n\"'`.:")


def _read_prompt_field(row: Fields, name: str) -> tuple[Dialogue, bool]:
    """Read messages, or a question that follows the row's `history`. Also return whether they were messages."""
    value = _with_context(row, name)
    if (messages := _prompt_messages(value, name)) is not None:
        return _build_dialogue(row, messages), True
    history = _read_history(row)
    return _build_dialogue(row, history + _read_plain(value, name, "user"), from_text=not history), False


def _read_answer(value: object, name: str, prompt: Dialogue, prompt_is_messages: bool) -> list[Message]:
    """Read a field that holds an answer. JSON text counts as messages only where it fits the prompt as such."""
    if items := _as_messages(value, name):
        messages = read_messages(items, name)
        fits = prompt_is_messages or messages[0]["role"] == "assistant" or prompt.messages[-1] in messages
        if fits or not isinstance(value, str):
            return messages
    if are_calls(value, prompt.tools):
        return read_messages({"role": "tool_call", "content": value}, name)
    if name == "answers" and prompt.tools and value == "[]" and present_rules().reads_native_forms:
        raise RowError(f"field '{name}' lists no call. Put there what the model should say instead, or remove the row.")
    return _read_plain(value, name, "assistant")


def read_prompt(row: Fields, name: str) -> Dialogue:
    """Read a row for inference, up to where its last answer would begin. `name` is one of `PROMPT_FIELDS`."""
    if name in CHAT_FIELDS:
        dialogue = _build_dialogue(row, read_messages(row[name], name))
    else:
        dialogue, _ = _read_prompt_field(row, name)
    dialogue = with_real_calls(dialogue, is_imitated=False)
    questions = [index for index, message in enumerate(dialogue.messages) if message["role"] != "assistant"]
    if not questions:
        raise RowError(f"field '{name}' holds only answers. Add a question.")
    return replace(dialogue, messages=dialogue.messages[: questions[-1] + 1])


def _append_answer(prompt: Dialogue, answer: list[Message], first_answer: int) -> Dialogue:
    is_plain = len(answer) == 1 and answer[0].keys() == {"role", "content"}
    return replace(
        prompt, messages=prompt.messages + answer, first_answer=first_answer, from_text=prompt.from_text and is_plain
    )


def _with_reasoning(row: Fields, dialogue: Dialogue) -> Dialogue:
    """Give the last answer the row's `reasoning`, if the config maps that. Otherwise it may be a judge's."""
    if REASONING not in present_rules().named or not is_filled(peek(row, REASONING)):
        return dialogue
    *earlier, last = dialogue.messages
    reasoning = read_text(row[REASONING], REASONING)
    has_own = "reasoning" in last or "</think>" in last["content"]
    if has_own and is_repeated(reasoning, last.get("reasoning") or last["content"]):
        return dialogue
    if has_own or last["role"] != "assistant" or "piece_weights" in last:
        raise RowError(
            f"field '{REASONING}' needs a last answer that has no reasoning of its own, and no weights on its parts. "
            "Put it into that message instead."
        )
    return replace(dialogue, messages=[*earlier, last | dict.fromkeys(REASONING_KEYS, reasoning)], from_text=False)


def _read_conversation(row: Fields, name: str) -> Answers:
    if _is_bedrock_pair(row) or (name == "contents" and _is_gemini_pair(row)):
        raise RowError("it has a preferred answer and another one, so this is a preference row. Use dpo-trainer.")
    dialogue = _build_dialogue(row, read_messages(row[name], name))
    last = dialogue.messages[-1]
    if last["role"] != "assistant" and peek(row, "chosen") is not None:
        raise RowError("the answers are in 'chosen' and 'rejected', so this is a preference row. Use dpo-trainer.")
    if len(dialogue.messages) == 1 and last == {"role": "assistant", "content": last["content"]}:
        return [Document(last["content"])]  # This is how ms-swift writes text for pre-training.
    return [_with_reasoning(row, dialogue)]


def _read_prompt_and_answer(row: Fields, prompt_name: str, answer_name: str) -> Answers:
    prompt, is_messages = _read_prompt_field(row, prompt_name)
    answer = _read_answer(row[answer_name], answer_name, prompt, is_messages)
    # Assistant turns in a list that the row itself calls the prompt are only context. Those of `history` are trained.
    first_answer = len(prompt.messages) if is_messages else 0
    last = prompt.messages[-1]
    if last["role"] == answer[0]["role"] == "assistant" and "tool_calls" not in last:  # The prompt begins the answer.
        prompt = replace(prompt, messages=prompt.messages[:-1])
        answer = [continued(last, answer[0]), *answer[1:]]
        first_answer -= 1
    return [_with_reasoning(row, _append_answer(prompt, answer, first_answer))]


def _read_document(row: Fields, name: str) -> Answers:
    return [Document(read_text(row[name], name))]


def _mark_shared_prompt(chosen: Dialogue, rejected: Dialogue, names: str) -> list[Dialogue]:
    """Mark the messages that two complete dialogues begin with as their prompt. `names` is for the error message."""
    shared = 0
    shortest = min(len(chosen.messages), len(rejected.messages))
    while shared < shortest - 1 and says_the_same(chosen.messages[shared], rejected.messages[shared]):
        shared += 1
    if {chosen.messages[shared]["role"], rejected.messages[shared]["role"]} != {"assistant"}:
        raise RowError(
            f"{names} should share a prompt and then differ in an assistant turn. Check message {shared + 1}."
        )
    return [replace(dialogue, first_answer=shared) for dialogue in (chosen, rejected)]


def _is_transcript(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _read_whole_dialogue(value: object, name: str) -> list[Message]:
    """Read messages, or a transcript in which "Human:" and "Assistant:" begin the turns, as in Anthropic's HH data."""
    if not isinstance(value, str) or _as_messages(value, name):
        return read_messages(value, name)
    before, *turns = _TRANSCRIPT_SPEAKER.split(value)
    if before or "Assistant" not in turns[::2]:
        raise RowError(
            f"field 'prompt' is missing, and '{name}' is text rather than a list of messages. "
            "Add it, or name the field that holds it in dataset.columns."
        )
    return read_messages(
        [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)], name
    )


def _read_two_dialogues(row: Fields, chosen_name: str, rejected_name: str) -> list[Dialogue]:
    """Read a preference row in which each of the two fields holds a complete dialogue, prompt included."""
    chosen = _build_dialogue(row, _read_whole_dialogue(row[chosen_name], chosen_name))
    rejected = _build_dialogue(
        row, _read_whole_dialogue(row[rejected_name], rejected_name), tools_name="rejected_tools"
    )
    return _mark_shared_prompt(chosen, rejected, f"'{chosen_name}' and '{rejected_name}'")


def _read_repeating_pair(row: Fields, prompt: Dialogue, prompt_name: str, *answer_names: str) -> list[Dialogue]:
    """Read two complete dialogues, beside which the row's `prompt` must say nothing new."""
    dialogues = _read_two_dialogues(row, *answer_names)
    chosen = row[answer_names[0]]
    said = "\n".join([message["content"] for message in dialogues[0].messages] + [chosen] * _is_transcript(chosen))
    if not all(is_repeated(message["content"], said) for message in prompt.messages):
        rules = present_rules()
        if rules.is_strict:
            raise RowError(
                f"field '{prompt_name}' holds text that the dialogue in '{answer_names[0]}' does not repeat. Give the "
                "whole prompt in one place: there, with the answers alone, or in both dialogues. To train without "
                f"it, set {rules.ignoring([prompt_name])}."
            )
        remark(f"have a '{prompt_name}' that '{answer_names[0]}' does not repeat, and which is left out")
    return dialogues


def _read_pair(row: Fields, prompt_name: str, *answer_names: str) -> list[Dialogue]:
    """Read a preference row with one field for the prompt, one for the chosen answer and one for the rejected."""
    prompt, is_messages = _read_prompt_field(row, prompt_name)
    if all(_is_transcript(row[name]) for name in answer_names):
        return _read_repeating_pair(row, prompt, prompt_name, *answer_names)
    answers = [_read_answer(row[name], name, prompt, is_messages) for name in answer_names]
    repeats_prompt = prompt.messages[-1]["role"] == "user" or prompt.messages == answers[0]
    if answers[0][0]["role"] in ("system", "user") and repeats_prompt:
        # The answers repeat the prompt, as in UltraFeedback, where `messages` is the chosen dialogue too.
        return _read_repeating_pair(row, prompt, prompt_name, *answer_names)
    if prompt.messages[-1]["role"] == "assistant" and answers[0][0]["role"] == "assistant":
        raise RowError(f"field '{prompt_name}' already ends with an answer. End it with the user's turn.")
    return [_append_answer(prompt, answer, len(prompt.messages)) for answer in answers]


def _read_swift_pair(row: Fields, name: str, rejected_name: str) -> list[Dialogue]:
    """Read ms-swift's preference row: the chosen dialogue, and a rejected one or what follows its last user turn."""
    chosen = _build_dialogue(row, read_messages(row[name], name))
    if chosen.messages[-1]["role"] != "assistant":
        raise RowError(f"field '{name}' should end with the chosen answer, as an assistant turn.")
    rejected = _read_answer(row[rejected_name], rejected_name, chosen, prompt_is_messages=True)
    if rejected[0]["role"] == "assistant":
        questions = [index for index, message in enumerate(chosen.messages) if message["role"] == "user"]
        prompt_end = questions[-1] + 1 if questions else -1
        rejected = chosen.messages[:prompt_end] + rejected
    other = _build_dialogue(row, rejected, tools_name="rejected_tools")
    return _mark_shared_prompt(chosen, other, f"'{name}' and '{rejected_name}'")


def _read_openai_pair(row: Fields, name: str, *answer_names: str) -> list[Dialogue]:
    """Read OpenAI's preference row, whose prompt and tools are nested in one request object."""
    request = row[name]
    if not isinstance(request, Mapping) or "messages" not in request:
        raise RowError(f"field '{name}' should be an object with 'messages'.")
    note_unused(request, name, ("messages", "tools"))
    inner = f"{name}.messages"
    outer = {key: row[key] for key in (*answer_names, *_SYSTEM_FIELDS, "chat_template_kwargs") if key in row}
    return _read_pair({**outer, inner: request["messages"], "tools": request.get("tools")}, inner, *answer_names)


def _read_given_pair(row: Fields, prompt: list[Message], answers: Sequence[object], name: str) -> list[Dialogue]:
    """Return the dialogues of a prompt and of the two messages that the field `name` has for it."""
    dialogue = _build_dialogue(row, prompt)
    if dialogue.messages[-1]["role"] == "assistant":
        raise RowError(f"the prompt of '{name}' already ends with an answer. End it with the user's turn.")
    return [_append_answer(dialogue, read_messages(answer, name), len(dialogue.messages)) for answer in answers]


def _is_gemini_pair(row: Fields) -> bool:
    return present_rules().reads_native_forms and is_filled(peek(row, "completions"))


def _read_gemini_pair(row: Fields, prompt_name: str, name: str) -> list[Dialogue]:
    prompt = read_messages(row[prompt_name], prompt_name)
    return _read_given_pair(row, prompt, read_completions(row[name], name), f"{name}[].completion")


def _is_bedrock_pair(row: Fields) -> bool:
    return present_rules().reads_native_forms and has_candidates(peek(row, "messages"))


def _read_bedrock_pair(row: Fields, name: str) -> list[Dialogue]:
    prompt, answers = read_candidates(row[name], name)
    return _read_given_pair(row, read_messages(prompt, name), answers, f"{name}[].candidates[]")


def _read_unprompted_pair(row: Fields, *names: str) -> list[Dialogue]:
    """Read two complete dialogues, or TRL's two texts whose shared beginning is the prompt."""
    texts = [row[name] for name in names]
    are_texts = all(
        isinstance(text, str) and not _as_messages(text, name) and not _TRANSCRIPT_SPEAKER.match(text)
        for text, name in zip(texts, names, strict=True)
    )
    prompt = shared_beginning(*texts) if are_texts and present_rules().reads_native_forms else ""
    if not prompt.strip():
        return _read_two_dialogues(row, *names)
    question = {"role": "user", "content": prompt}
    answers = [{"role": "assistant", "content": text.removeprefix(prompt)} for text in texts]
    return [Dialogue([question, answer], 1, from_text=True, is_running_text=True) for answer in answers]


def _read_labelled(reader: Callable[..., Answers], row: Fields, *names: str) -> Answers:
    """Read an SFT row for KTO. Its last field labels the last turn, and all earlier turns are the prompt."""
    *sft_names, label_name = names
    (dialogue,) = reader(row, *sft_names)
    if not isinstance(dialogue, Dialogue):
        raise RowError(f"'{sft_names[0]}' has no prompt before its first answer. Add one or remove the row.")
    if dialogue.messages[-1]["role"] != "assistant":
        raise RowError(f"field '{sft_names[-1]}' should end with the answer that '{label_name}' judges.")
    desirable = read_truth(row[label_name], label_name)
    return [replace(dialogue, first_answer=len(dialogue.messages) - 1, desirable=desirable)]


def _read_pair_as_labelled(reader: Callable[..., list[Dialogue]], row: Fields, *names: str) -> Answers:
    chosen, rejected = reader(row, *names)
    return [replace(chosen, desirable=True), replace(rejected, desirable=False)]


def _kto_readers(
    sft: Mapping[str, Callable[..., Answers]], dpo: Mapping[str, Callable[..., list[Dialogue]]]
) -> dict[str, Callable[..., Answers]]:
    """Return the readers for KTO, which takes any SFT dialogue that has a label, and any preference row."""
    labelled: dict[str, Callable[..., Answers]] = {
        f"{name}/{label}": partial(_read_labelled, reader) for name, reader in sft.items() for label in LABEL_FIELDS
    }
    return labelled | {name: partial(_read_pair_as_labelled, reader) for name, reader in dpo.items()}


def _read_with_real_calls(reader: Callable[..., Answers], row: Fields, *names: str) -> Answers:
    return [
        with_real_calls(answer, index == 0 and answer.desirable is not False)
        if isinstance(answer, Dialogue)
        else answer
        for index, answer in enumerate(reader(row, *names))
    ]


def _register(
    group: str,
    readers: Mapping[str, Callable[..., Answers]],
    fallbacks: Mapping[str, Callable[..., Answers]],
) -> None:
    """Register a group's layouts, each of which then also reads the calls that are written as text."""
    readers, fallbacks = (
        {name: partial(_read_with_real_calls, reader) for name, reader in table.items()}
        for table in (readers, fallbacks)
    )
    if group in ("dpo", "kto"):
        register_built_in(group, readers, (), _PAIR_FIELDS, fallbacks, _PAIR_CONDITIONS)
    else:
        register_built_in(group, readers, _LAST_RESORTS, _SFT_FIELDS, fallbacks)


# A layout's name is its fields, joined by slashes. Its reader is called with a row and the names of those fields.
_SFT_DIALOGUES: dict[str, Callable[..., Answers]] = {
    "prompt/completion": _read_prompt_and_answer,
    "messages": _read_conversation,
    "conversations": _read_conversation,
    "instruction/output": _read_prompt_and_answer,
    "query/response": _read_prompt_and_answer,
    "src_txt/tgt_txt": _read_prompt_and_answer,
    "conversation": _read_conversation,
    "contents": _read_conversation,
}
_SFT_LAYOUTS = _SFT_DIALOGUES | {
    "segments": read_segments,
    **{f"input_ids/{name}": read_token_ids for name in VERBATIM_FIELDS if name != "attention_mask"},
    "text": _read_document,
    "input_ids": read_token_ids,
}
_DPO_LAYOUTS: dict[str, Callable[..., list[Dialogue]]] = {
    "conversations/chosen/rejected": _read_pair,
    "instruction/chosen/rejected": _read_pair,
    "prompt/chosen/rejected": _read_pair,
    "input/preferred_output/non_preferred_output": _read_openai_pair,
    "query/response/rejected_response": _read_pair,
    "messages/rejected_response": _read_swift_pair,
    "messages/rejected_messages": _read_swift_pair,
    "messages/chosen/rejected": _read_pair,
    "chosen/rejected": _read_unprompted_pair,
    "chosen_messages/rejected_messages": _read_two_dialogues,
    "conversation/rejected_response": _read_swift_pair,
}

# ms-swift takes any of these names for a question and its answer. They are tried when no layout fits a row better.
_QUESTION_NAMES = "instruction", "query", "prompt", "question", "problem", "input"
_ANSWER_NAMES = (
    "response",
    "answer",
    "output",
    "completion",
    "targets",
    "target",
    "answer_key",
    "answers",
    "solution",
    "content",
)
_SFT_FALLBACKS = {
    f"{question}/{answer}": _read_prompt_and_answer for question in _QUESTION_NAMES for answer in _ANSWER_NAMES
}
_DPO_FALLBACKS: dict[str, Callable[..., list[Dialogue]]] = {
    **{f"{question}/chosen/rejected": _read_pair for question in _QUESTION_NAMES},
    **{f"{name}/rejected_response": _read_pair for name in _SFT_FALLBACKS},
    "contents/completions": _read_gemini_pair,
    "messages": _read_bedrock_pair,
}
_PAIR_CONDITIONS = {"contents/completions": _is_gemini_pair, "messages": _is_bedrock_pair}

_LAST_RESORTS = "text", "src_txt", "input_ids"
_SFT_FIELDS = *CONTEXT_FIELDS, *VERBATIM_FIELDS, *PACKING_FIELDS, *LABEL_FIELDS
_PAIR_FIELDS = *CONTEXT_FIELDS, "rejected_tools", *REJECTED_IMAGE_FIELDS
_register("sft", _SFT_LAYOUTS, _SFT_FALLBACKS)
_register("dpo", _DPO_LAYOUTS, _DPO_FALLBACKS)
_register("kto", _kto_readers(_SFT_DIALOGUES, _DPO_LAYOUTS), _kto_readers(_SFT_FALLBACKS, _DPO_FALLBACKS))
_register("gpt3", _SFT_LAYOUTS | {"src_txt": _read_document}, _SFT_FALLBACKS)
