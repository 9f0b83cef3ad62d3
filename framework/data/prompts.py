"""Rows that hold a prompt for the model to answer, and any other columns for the rewards and the environment."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Protocol

from framework.data.choices import CHOICE_FIELDS, Choices
from framework.data.layouts.accounting import TrackedFields, accounting, note_unused, remark, unread_keys
from framework.data.layouts.dialogue import CHAT_FIELDS, Dialogue, Prompt, Texts
from framework.data.layouts.dialogue_layouts import CONTEXT_FIELDS, INPUT_FIELDS, read_prompt
from framework.data.layouts.image_fields import with_images
from framework.data.layouts.messages import read_messages
from framework.data.layouts.parser import Answers, Fields, ParsedRow, RowParser, register_built_in
from framework.data.layouts.rules import following
from framework.data.layouts.unread import is_material, refuse_unread, refuse_unshown_options, without_answers
from framework.data.layouts.values import RowError, first_filled, is_filled, peek
from framework.data.solutions import SOLUTION, find_solution, last_answer, last_content

ENVIRONMENT = "environment"
SEED = "seed"
"""The only column of the rows that are made for an environment."""
_OPTIONS = re.compile("choice|option|ending|candidate", re.IGNORECASE)
_QUESTION_FIELDS = "instruction", "query", "question", "problem"


def _read_prompt(row: Fields, name: str) -> Answers:
    dialogue = read_prompt(row, name)
    if name != "prompt" or not isinstance(row[name], list):
        return [dialogue]
    with accounting():  # Its keys have been accounted for.
        last = read_messages(row[name], name)[-1]
    if last["role"] != "assistant":
        return [dialogue]
    if "tool_calls" in last:
        raise RowError("field 'prompt' ends with a call, which cannot be continued. Add its result, or remove it.")
    return [Prompt.of(dialogue, prefill=last)]


register_built_in(
    "prompt",
    dict.fromkeys(("prompt", *CHAT_FIELDS, *_QUESTION_FIELDS), _read_prompt),
    optional_fields=(*CONTEXT_FIELDS, SOLUTION),
    fallbacks={"input": _read_prompt},
)


@dataclass(frozen=True)
class ColumnUse:
    """Which columns of a row a run's reward functions and environments read.

    Attributes:
        by_rewards: The columns that a reward function names.
        by_reset: Those that an environment's `reset` names.
        rewards_take_all: Whether a reward function passes its `**kwargs` on, and so may read any.
        reset_takes_all: The same for a `reset`.
        has_environment: Whether there is an environment, which may add to the prompt or give all of it.
        environments: The names among which a row's `environment` chooses, if there are several.
    """

    by_rewards: tuple[str, ...] = ()
    by_reset: tuple[str, ...] = ()
    rewards_take_all: bool = False
    reset_takes_all: bool = False
    has_environment: bool = False
    environments: tuple[str, ...] = ()

    @property
    def named(self) -> set[str]:
        """The columns that are read by name."""
        return {*self.by_rewards, *self.by_reset, *([ENVIRONMENT] if self.environments else [])}

    def reads(self, column: str) -> bool:
        """Return whether the column counts as used. One such as `passage` is for the model, unless it is named."""
        if column in self.by_rewards or column in self.by_reset or self.reset_takes_all:
            return True
        if self.has_environment and column in (ENVIRONMENT, SEED):
            return True
        return self.rewards_take_all and not is_material(column)


class ColumnCheck(Protocol):
    """Judges a row's columns for the code that will read them."""

    def __call__(self, columns: Mapping[str, object]) -> str | None:
        """Return what is wrong and the fix, or None."""

    def settings(self) -> object:
        """Return, as a JSON value for the cache key, all that the verdicts depend on."""


class PromptParser(RowParser):
    """Reads rows that hold a prompt, and keeps all their other fields in the example's extra `columns`.

    Where the row's own `solution` is a worked one, the answer for the built-in rewards is the extra `final_answer`.

    A field that neither the prompt nor `use` accounts for follows the rules of any other row, unless it is an answer.

    Args:
        group: The group of `LAYOUTS`.
        columns: The config's `dataset.columns`.
        extra_fields: The columns that every row must have.
        use: The columns that the rewards and the environments read.
        check: Refuses rows that the rewards cannot judge.
    """

    def __init__(
        self,
        group: str,
        columns: Mapping[str, str | int] | None = None,
        extra_fields: Sequence[str] = (),
        use: ColumnUse | None = None,
        check: ColumnCheck | None = None,
    ) -> None:
        self.check = check
        self.use = use or ColumnUse()
        super().__init__(group, columns, extra_fields)

    @property
    def field_names(self) -> set[str]:
        return super().field_names | self.use.named

    def settings(self) -> object:
        return [super().settings(), asdict(self.use), self.check.settings() if self.check else None]

    def parse(self, row: object) -> ParsedRow:
        with following(self.rules):
            fields = self._visible(row)  # A field that the config ignores stays out of the prompt, and is a column.
            assert isinstance(row, Mapping)
            columns = self._columns(row)
            weight = self._weight(fields)
            of_solution, working = self._choose_solution(columns)
            self._resolve_choice(row, fields, columns)
            answers = self._prompt(fields, columns)
            if not self.use.reset_takes_all:
                others = {name: value for name, value in fields.items() if name not in self.use.named}
                refuse_unshown_options(others, answers[0], self.rules)
            fields.used.update(of_solution, self.extra_fields, filter(self.use.reads, fields))
            self._require_extras({**fields, **columns})
            note_unused(fields, "", fields.used.union(self.metric_fields))
        if unread := unread_keys():
            refuse_unread(without_answers(unread, answers[0], columns.get(SOLUTION)), answers, self.rules)
        plain = as_json(columns)
        if self.check and (problem := self.check(plain)):
            raise RowError(problem)
        if working is None:
            return ParsedRow(answers, weight, {"columns": plain})
        as_given = plain | as_json({SOLUTION: working})
        return ParsedRow(answers, weight, {"columns": as_given, "final_answer": plain[SOLUTION]})

    def _answers(self, fields: TrackedFields) -> Answers | Texts:
        layout = self._layout_of(fields)
        answers = with_images(fields, layout.read(fields))
        fields.used.update(layout.fields)
        if layout.is_built_in and not self.use.has_environment:
            (dialogue,) = _dialogues(answers)
            if not any(message["content"].strip() for message in dialogue.messages):
                raise RowError(f"field '{layout.fields[0]}' is empty. Fill it in or remove the row.")
        return answers

    def _columns(self, row: Mapping[str, object]) -> dict[str, object]:
        """Return the renamed fields. Code that names a column as the file does still gets it, and gets it whole."""
        fields = self._renamed(row)
        kept = fields.keys() | self.use.named
        whole = {name: value for name, value in row.items() if name in kept and name not in self.names.columns}
        columns = self._without_images(fields | whole)
        if not (
            self.use.has_environment or "prompt" in self.use.named
        ):  # As in TRL, rewards get `prompts`, and `reset` gets the whole row.
            columns.pop("prompt", None)
        return columns

    def _prompt(self, fields: TrackedFields, columns: Fields) -> list[Prompt]:
        if self.use.has_environment:
            # What `reset` takes by name, it shows or hides as it sees fit.
            for name in {*_QUESTION_FIELDS, *INPUT_FIELDS}.intersection(self.use.by_reset):
                fields.pop(name, None)
            layouts = *self.layouts, *self.fallbacks
            if not any(all(is_filled(peek(fields, name)) for name in layout.fields) for layout in layouts):
                fields["prompt"] = [{"role": "user", "content": ""}]
        (dialogue,) = _dialogues(self._answers(fields))
        prompt = dialogue if isinstance(dialogue, Prompt) else Prompt.of(dialogue)
        if prompt.prefill is not None:
            remark("end their prompt with the assistant's turn, which the model continues")
        if not self.use.has_environment:
            return [prompt]
        return [replace(prompt, is_open=True, environment=self._environment(columns))]

    def _environment(self, columns: Fields) -> str | None:
        if not self.use.environments:
            return None
        name = columns.get(ENVIRONMENT)
        if name not in self.use.environments:
            problem = "is missing" if name is None else f"is {name!r:.80}"
            raise RowError(f"field '{ENVIRONMENT}' {problem}. It should be one of: {', '.join(self.use.environments)}.")
        return str(name)

    def _resolve_choice(self, row: Mapping[str, object], fields: TrackedFields, columns: dict[str, object]) -> None:
        """Turn an option's place into a solution that the model can say, and letter the options in `context`."""
        name = first_filled(row, CHOICE_FIELDS)
        if SOLUTION not in self.use.named or name in self.use.named:  # Code that reads the options needs the index.
            return
        in_context = Choices.of(peek(fields, "context"))
        is_shown = "context" in self.names.columns and (name is None or peek(fields, "context") == row[name])
        is_shown = is_shown and (name is not None or bool(_OPTIONS.search(str(self.names.columns["context"]))))
        choices = in_context if is_shown else Choices.of(row[name]) if name else None
        solution = columns.get(SOLUTION)
        if choices is None or not (is_shown or str(solution).isdecimal()):
            return
        if (index := choices.index_of(solution)) is None:
            return
        if is_shown:
            fields["context"], columns[SOLUTION] = choices.lettered(index)
        else:
            columns[SOLUTION] = choices.options[index]

    def _choose_solution(self, columns: dict[str, object]) -> tuple[tuple[str, ...], object]:
        """Put the final answer into `columns`. Return the fields that are so used, and any working it replaces."""
        with accounting():
            found = find_solution(columns, is_mapped=SOLUTION in self.names.columns)
        if found is None or (found.replaces_working and SOLUTION not in self.use.named):
            return (SOLUTION,), None
        working = columns[SOLUTION] if found.replaces_working else None
        if found.replaces_working:
            remark(f"have a worked '{SOLUTION}', so built-in rewards take the final answer in '{found.field}'")
        columns[SOLUTION] = found.value
        # A chat beside the prompt may hold more than the answer.
        return ((SOLUTION,) if found.field in CHAT_FIELDS else (SOLUTION, found.field)), working


class EarlierPromptParser(PromptParser):
    """Reads prompts under `dataset.rules` 1 and 2. A run that began under those recognises its rows by every column."""

    def __init__(
        self, group: str, columns: Mapping[str, str | int] | None = None, extra_fields: Sequence[str] = ()
    ) -> None:
        super().__init__(group, columns, extra_fields)
        self.fallbacks = []

    def parse(self, row: object) -> ParsedRow:
        fields = self._renamed(row)
        with following(self.rules):
            visible = self._visible(row)
            weight = self._weight(visible)
            answers = self._answers(visible)
        if any(isinstance(dialogue, Prompt) for dialogue in _dialogues(answers)):
            raise RowError("field 'prompt' ends with the assistant's turn, which needs dataset.rules=3 or above.")
        columns = {name: value for name, value in self._without_images(fields).items() if name != "prompt"}
        if SOLUTION not in columns:
            if name := first_filled(fields, ("answer", "completion", "response", "output")):
                if (answer := last_content(fields[name])) is not None:
                    columns[SOLUTION] = answer
            elif last := last_answer(fields):
                columns[SOLUTION] = last.value
        self._require_extras({**fields, **columns})
        return ParsedRow(answers, weight, {"columns": as_json(columns)})


def _dialogues(answers: Answers | Texts) -> list[Dialogue]:
    dialogues = [] if isinstance(answers, Texts) else [answer for answer in answers if isinstance(answer, Dialogue)]
    if len(dialogues) != 1:
        raise RowError(f"the layout returned {answers!r:.80}. It should return a list of one Dialogue.")
    return dialogues


def as_json(fields: Mapping[str, object]) -> dict[str, object]:
    """Return the fields as plain JSON values. An array becomes a list, and any other foreign object becomes text."""
    text = json.dumps(fields, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
    return dict(json.loads(text))
