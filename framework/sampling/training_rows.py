"""Makes rows for SFT, DPO or another RL run of the completions of one prompt.

Each row is read back as its trainer would read it under default settings, and is only written if that works.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.core.limits import exceeded_limit
from framework.data import Dialogue, Encoder, Example, PromptEncoder, RowError, RowFlag, RowParser
from framework.data.image_records import as_row_gives
from framework.data.images.finder import ImageFinder, finding_with
from framework.data.layouts.accounting import accounting
from framework.data.layouts.messages import Message, read_messages
from framework.data.tokens.replies import text_with_reasoning
from framework.sampling.attempt import REASONING, Attempt

Line = dict[str, Any]


class LeftOut(Exception):
    """A prompt gives no row.

    Attributes:
        reason: The name under which the summary counts it.
        detail: Why a row that was made cannot be trained, if that is the reason.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class AnswerRows:
    """Makes the rows of `--as sft` and `--as pairs`.

    Args:
        encoder: Has the model's tokenizer and template, and default settings.
        max_length: The default limit on a row's tokens.
        needs_pass: Whether only a completion that has passed can be the best.
        folder: Where the rows' paths of images start.
    """

    def __init__(self, encoder: Encoder, max_length: int, needs_pass: bool, folder: Path) -> None:
        self.folder = folder
        self.encoder = encoder
        self.max_length = max_length
        self.needs_pass = needs_pass
        self._parsers = {1: RowParser("sft"), 2: RowParser("dpo")}

    def sft(self, row: Example, group: Sequence[Attempt]) -> Line:
        """Return the best completion as a row, or raise `LeftOut`."""
        return self._first_trainable(row, [[best] for best in self._best_first(group)])

    def pair(self, row: Example, group: Sequence[Attempt]) -> Line:
        """Return the best completion against the worst one of the very same prompt, or raise `LeftOut`."""
        worst_first = sorted(_finished(group), key=_reward)
        unequal = [
            [best, worst]
            for best in self._best_first(group)
            for worst in worst_first
            if _reward(best) > _reward(worst) and not math.isclose(_reward(best), _reward(worst))
        ]
        if not unequal:
            raise LeftOut("no_worse_answer")
        # An environment may begin each episode with another task.
        pairs = [[best, worst] for best, worst in unequal if _prompt(best.dialogue) == _prompt(worst.dialogue)]
        if not pairs:
            raise LeftOut("different_prompts")
        return self._first_trainable(row, pairs)

    def _best_first(self, group: Sequence[Attempt]) -> list[Attempt]:
        fit = [attempt for attempt in _finished(group) if attempt.has_passed or not self.needs_pass]
        if not fit:
            raise LeftOut("none_passed")
        return sorted(fit, key=lambda attempt: (-_reward(attempt), attempt.failed_calls))

    def _first_trainable(self, row: Example, candidates: Sequence[Sequence[Attempt]]) -> Line:
        problems = []
        of_row = images_field(row, self.folder) | ({} if row.weight == 1 else {"weight": row.weight})
        for attempts in candidates:
            # Some templates show reasoning only where it is part of the content.
            for inlines_reasoning in (False, True):
                try:
                    line = self._line(attempts, inlines_reasoning) | of_row
                    self._read_back(line, len(attempts))
                except RowError as error:
                    problems.append(str(error))
                else:
                    return line
        raise LeftOut("untrainable", problems[0])

    def _line(self, attempts: Sequence[Attempt], inlines_reasoning: bool) -> Line:
        """Return the row of the best attempt, or of that and the worst."""
        dialogue = attempts[0].dialogue
        prompt = _prompt(dialogue)
        names = ["completion"] if len(attempts) == 1 else ["chosen", "rejected"]
        if self._takes_no_template(replace(dialogue, messages=prompt)):
            line: Line = {"system": prompt[0]["content"]} if len(prompt) > 1 else {}
            line["prompt"] = prompt[-1]["content"]
            return line | {name: attempt.text for name, attempt in zip(names, attempts, strict=True)}
        answers = [_answer(attempt.dialogue, attempt is attempts[0], inlines_reasoning) for attempt in attempts]
        if len(answers) == 1:
            return {"messages": [*map(_untrained, prompt), *answers[0]], **context_of(dialogue)}
        return {"prompt": prompt, **dict(zip(names, answers, strict=True)), **context_of(dialogue)}

    def _takes_no_template(self, prompt: Dialogue) -> bool:
        """Return whether the model has no template, or the prompt is text that has been through it already."""
        if not (prompt.from_text and self.encoder.tokenizer.chat_template):
            return prompt.from_text
        return self.encoder.prompt(prompt) != self.encoder.prompt(replace(prompt, from_text=False))

    def _read_back(self, line: Line, answers: int) -> None:
        example = _example(self._parsers[answers], self.encoder, line, self.max_length, self.folder)
        if example.length > self.max_length or RowFlag.UNMEASURED in example.remarks:
            raise RowError(f"it has more than the model's {self.max_length:,} tokens.")
        if answers > 1 and example.answers[0][-1].content == example.answers[1][-1].content:
            raise RowError("its two answers are the same.")


class PromptRows:
    """Makes the rows of `--as prompts`: each prompt with its columns, and the share of its completions that passed.

    Args:
        parser: Reads prompts for the run's rewards, under default settings.
        encoder: The run's encoder.
        ignored: The config's `dataset.ignore_fields`.
        folder: Where the rows' paths of images start.
    """

    def __init__(self, parser: RowParser, encoder: PromptEncoder, ignored: Sequence[str], folder: Path) -> None:
        self.folder = folder
        self.parser = parser
        self.encoder = encoder
        self.ignored = ignored

    def __call__(self, row: Example, group: Sequence[Attempt]) -> Line:
        """Return the row, or raise `LeftOut`."""
        verdicts = [attempt.has_passed for attempt in group if attempt.has_passed is not None]
        if not verdicts:
            raise LeftOut("not_scored")
        problem = "it would be read as another prompt."
        images = images_field(row, self.folder)
        for line in self._spellings(row):
            line |= images
            line["pass_rate"] = sum(verdicts) / len(verdicts)
            try:
                read = _example(self.parser, self.encoder, line, row.length, self.folder)
            except RowError as error:
                problem = str(error)
                continue
            # A prompt that the run has shortened is written whole, and has other tokens for that reason.
            is_same = read.sequences[0].content == row.sequences[0].content or RowFlag.TRUNCATED in row.remarks
            if is_same and read.extras["dialogue"]["messages"] == row.extras["dialogue"]["messages"]:
                return line
        raise LeftOut("untrainable", problem)

    def _spellings(self, row: Example) -> Iterator[Line]:
        """Yield ways to write the row, beginning with those nearest to how it was given."""
        dialogue = row.extras["dialogue"]
        messages = dialogue["messages"]
        if "prefill" in row.extras:
            messages = [
                *messages,
                {"role": "assistant", "content": self.encoder.tokenizer.decode(row.extras["prefill"])},
            ]
        columns = row.extras["columns"]
        if row.images:  # Their paths would start at another folder, so such messages are written anew.
            columns = {name: value for name, value in columns.items() if not _holds_image_parts(value)}
        needed = {name.partition(".")[0] for name in self.parser.extra_fields}
        visible = {name: value for name, value in columns.items() if name not in self.ignored or name in needed}
        for kept in (columns, visible):
            yield dict(kept)
            if dialogue["from_text"]:
                yield {"prompt": messages[-1]["content"], **kept}
        for kept in (columns, visible):
            yield {**kept, "prompt": messages}


def context_of(dialogue: Dialogue) -> Line:
    """Return the fields for what a dialogue's prompt holds besides its messages."""
    fields = {"tools": dialogue.tools, "chat_template_kwargs": dict(dialogue.template_options)}
    return {name: value for name, value in fields.items() if value}


def images_field(row: Example, folder: Path) -> Line:
    """Return the field for a row's images in a file in `folder`, or nothing if it has none."""
    return {"images": [as_row_gives(image.picture, folder) for image in row.images]} if row.images else {}


def _holds_image_parts(value: object) -> bool:
    """Return whether a column has messages, or one message's parts, that name or hold an image."""
    for messages in (value, {"role": "user", "content": value}):
        with suppress(RowError), accounting():
            return any(any(message.get("images", ())) for message in read_messages(messages, ""))
    return False


def _example(parser: RowParser, encoder: Encoder, line: Line, max_length: int, folder: Path) -> Example:
    """Read a line as a run reads it from a file in `folder`, or raise `RowError`."""
    if "images" in line and (problem := exceeded_limit(line)):
        raise RowError(problem)
    with accounting():
        answers = parser.parse(json.loads(json.dumps(line))).answers
    assert isinstance(answers, list)
    with finding_with(ImageFinder(str(folder.resolve()))):
        return encoder.example(1, "", encoder.draft(answers, max_length)[0])


def _finished(group: Sequence[Attempt]) -> list[Attempt]:
    """Return the completions that have a reward and their own end. A row would give a truncated one a stop token."""
    scored = [attempt for attempt in group if attempt.reward is not None]
    finished = [attempt for attempt in scored if not attempt.is_truncated]
    if not finished:
        raise LeftOut("truncated" if scored else "not_scored")
    return finished


def _reward(attempt: Attempt) -> float:
    assert attempt.reward is not None
    return attempt.reward


def _prompt(dialogue: Dialogue) -> list[Message]:
    return dialogue.messages[: dialogue.first_answer]


def _untrained(message: Message) -> Message:
    return {**message, "weight": 0} if message["role"] == "assistant" else message


def _answer(dialogue: Dialogue, is_best: bool, inlines_reasoning: bool) -> list[Message]:
    """Return the messages after the prompt. A call that could not be read is context in the best, and not trained."""
    messages = []
    for message in dialogue.messages[dialogue.first_answer :]:
        written = {key: value for key, value in message.items() if key != "call_error"}
        if inlines_reasoning and REASONING in written:
            written["content"] = text_with_reasoning([message])
            del written[REASONING]
        messages.append(_untrained(written) if is_best and "call_error" in message else written)
    return messages
