"""Reads a job's rows once, for the facts that decide whether a peer would train them as we do."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.convert.image_survey import ImageSurvey
from framework.core import say

_DIALOGUE_FIELDS = "messages", "conversations", "conversation", "prompt", "chosen", "completion"
_ANSWER_FIELDS = "completion", "chosen", "output", "response"
_TEXT_FIELDS = "system", "prompt", "instruction", "input", "query", "question", "problem", *_ANSWER_FIELDS
_ASSISTANT_ROLES = "assistant", "gpt", "function_call"
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_MOST_TAGS = 10_000
_TOOL_ROLES = "tool", "observation", "function_call", "tool_call", "tool_response"


@dataclass
class Survey:
    """What some rows have.

    Attributes:
        count: The number of rows.
        columns: The names that the files give their fields.
        roles: The roles of their messages.
        message_keys: The keys that their messages fill.
        has_messages: Whether a row has a list of messages.
        has_history: Whether a row has several answers of the assistant.
        has_tools: Whether a row offers or calls tools.
        with_reasoning: The number of rows in which the assistant reasons.
        has_odd_turns: Whether a row's turns do not go from a question to an answer and back, up to a last answer.
        has_empty_system: Whether a row's system prompt is there, and is empty.
        tags: The first words in angle brackets that their texts have, which may be a tokenizer's own.
        longest_text: The texts of the dialogue that has the most characters.
        positives: The different numbers of positives that rows in ms-swift's form have.
        negatives: The same for their negatives.
        images: What their images have.
    """

    count: int = 0
    columns: set[str] = field(default_factory=set)
    roles: set[str] = field(default_factory=set)
    message_keys: set[str] = field(default_factory=set)
    has_messages: bool = False
    has_history: bool = False
    has_tools: bool = False
    with_reasoning: int = 0
    has_odd_turns: bool = False
    has_empty_system: bool = False
    tags: set[str] = field(default_factory=set)
    longest_text: str = ""
    positives: set[int] = field(default_factory=set)
    negatives: set[int] = field(default_factory=set)
    images: ImageSurvey = field(default_factory=ImageSurvey)

    def include(self, other: "Survey") -> None:
        """Add the rows of another survey."""
        self.count += other.count
        self.columns |= other.columns
        self.roles |= other.roles
        self.message_keys |= other.message_keys
        self.has_messages |= other.has_messages
        self.has_history |= other.has_history
        self.has_tools |= other.has_tools
        self.with_reasoning += other.with_reasoning
        self.has_odd_turns |= other.has_odd_turns
        self.has_empty_system |= other.has_empty_system
        self.tags |= other.tags
        self.longest_text = max(self.longest_text, other.longest_text, key=len)
        self.positives |= other.positives
        self.negatives |= other.negatives
        self.images.include(other.images)

    def add(self, row: Mapping[str, Any], image_folders: Sequence[str]) -> None:
        """Add one row, whose fields have our names. Its images are looked for in the `image_folders`."""
        lists = [row[name] for name in _DIALOGUE_FIELDS if isinstance(row.get(name), list)]
        messages = [message for one in lists for message in one if isinstance(message, Mapping)]
        answers = [message for message in messages if _role(message) in _ASSISTANT_ROLES]
        answers += [row[name] for name in _ANSWER_FIELDS if row.get(name) and not isinstance(row[name], list)]
        self.count += 1
        self.images.add(row, messages, image_folders)
        self.roles.update(str(_role(message)) for message in messages)
        self.message_keys.update(key for message in messages for key, value in message.items() if value is not None)
        self.has_messages |= bool(messages)
        self.has_history |= len(answers) > 1 or bool(row.get("history"))
        self.has_tools |= row.get("tools") not in (None, "", "[]", []) or any(map(_uses_tools, messages))
        self.with_reasoning += any(map(_reasons, answers))
        self.has_odd_turns |= _has_odd_turns(row)
        systems = [row.get("system"), *(one.get("content") for one in messages if _role(one) == "system")]
        self.has_empty_system |= "" in systems
        texts = [one.get("content") or one.get("value") for one in messages] + [row.get(name) for name in _TEXT_FIELDS]
        joined = "\n".join(text for text in texts if isinstance(text, str))
        self.longest_text = max(self.longest_text, joined, key=len)
        if len(self.tags) < _MOST_TAGS:
            self.tags.update(_TAG.findall(f"{joined} {row.get('text')}"))
        if "positive_messages" in row:
            self.positives.add(len(row["positive_messages"] or ()))
            self.negatives.add(len(row.get("negative_messages") or ()))


def survey(
    entry: Mapping[str, Any], columns: Mapping[str, str], used: Collection[str] | None, image_folders: Sequence[str]
) -> Survey:
    """Read the rows of a data entry. Raise `UserError` if they cannot be had.

    Args:
        entry: An item of `dataset.train`.
        columns: The files' name for some of our fields.
        used: The files' columns that the peer reads, if it ignores the others.
        image_folders: The folders in which the peer looks for images.
    """
    from framework.data import RowParser  # It imports torch.
    from framework.data.readers.bounds import within_limits
    from framework.data.readers.sources import sources_of

    say(f"reading {entry['name_or_path']}")
    found = Survey()
    names = RowParser("sft", columns).names
    for source in sources_of(entry, "dataset.train"):
        for row, _ in within_limits(source.read(names)):
            if isinstance(row.fields, Mapping):
                found.columns.update(map(str, row.fields))
                visible = {name: value for name, value in row.fields.items() if used is None or name in used}
                found.add(names.renamed(visible), image_folders)
    return found


def _has_odd_turns(row: Mapping[str, Any]) -> bool:
    roles = {
        name: [_role(message) for message in row[name] if isinstance(message, Mapping)]
        for name in ("messages", "conversations", "completion")
        if isinstance(row.get(name), list)
    }
    if any(role not in _ASSISTANT_ROLES for role in roles.pop("completion", ())):
        return True
    for of_dialogue in roles.values():
        turns = "".join(_turn_letter(role) for role in of_dialogue if role not in ("system", "developer"))
        if "qq" in turns or not re.fullmatch("([qt]++a)++", turns):
            return True
    return False


def _turn_letter(role: object) -> str:
    """Return a for an answer, t for a tool's message, and q for a question."""
    return "a" if role in _ASSISTANT_ROLES else "t" if role in _TOOL_ROLES else "q"


def _role(message: Mapping[str, Any]) -> object:
    return message.get("role") or message.get("from")


def _uses_tools(message: Mapping[str, Any]) -> bool:
    return _role(message) in _TOOL_ROLES or bool(message.get("tool_calls"))


def _reasons(answer: object) -> bool:
    if isinstance(answer, Mapping):
        return bool(answer.get("reasoning_content")) or _reasons(answer.get("content") or answer.get("value"))
    before, closing, _ = str(answer).partition("</think>")
    return bool(closing and before.replace("<think>", "").strip())
