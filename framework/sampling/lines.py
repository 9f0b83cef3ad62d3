"""Turns the completions of a row into the lines that `--as` asks for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from framework.core import UserError
from framework.data import Encoder, Example
from framework.rl.records import without_credentials
from framework.sampling.attempt import Attempt
from framework.sampling.passing import PassRule
from framework.sampling.training_rows import AnswerRows, Line, PromptRows, context_of, images_field
from framework.trainers import EpochBasedTrainer

Form = Literal["rollouts", "sft", "pairs", "prompts"]


class LineMaker:
    """Returns the lines of one row, or raises `LeftOut`. A key that a tool has quoted is hidden in them.

    Their paths of images start at `folder`, which is that of the output.
    """

    def __init__(self, form: Form, trainer: EpochBasedTrainer, rule: PassRule, folder: Path) -> None:
        if form == "prompts" and not rule.judges:
            raise UserError("--as prompts: none of these rewards has a full mark. Say what passes with --pass-at.")
        self.form = form
        tokenizer = trainer.data.encoder.tokenizer
        self.folder = folder
        encoder = Encoder(tokenizer)
        if processor := trainer.data.image_processor:
            template = processor.chat_template if trainer.cfg.preprocessor.chat_template is None else None
            encoder.see_images(processor, template, types_placeholders=False)
        self._answers = AnswerRows(encoder, trainer.source.default_max_length(tokenizer), bool(rule.judges), folder)
        parser = trainer.objective.reader(trainer.cfg).parser({})
        self._prompts = PromptRows(parser, trainer.data.encoder, trainer.cfg.dataset.ignore_fields, folder)

    def __call__(self, row: Example, group: Sequence[Attempt]) -> list[Line]:
        if self.form == "prompts":
            return [self._prompts(row, group)]
        if self.form == "rollouts":
            images = images_field(row, self.folder)
            lines = [_rollout(row, number, attempt) | images for number, attempt in enumerate(group, 1)]
        else:
            lines = [(self._answers.sft if self.form == "sft" else self._answers.pair)(row, group)]
        return [dict(without_credentials(line)) for line in lines]


def _rollout(row: Example, number: int, attempt: Attempt) -> Line:
    line = {
        "row": row.row,
        "sample": number,
        "messages": attempt.dialogue.messages,
        **context_of(attempt.dialogue),
        "reward": attempt.reward,
        "rewards": attempt.rewards,
        "truncated": attempt.is_truncated,
        "passed": attempt.has_passed,
    }
    if attempt.fault is not None:
        line["fault"] = attempt.fault
    return line | ({"logged": attempt.logged} if attempt.logged else {})
