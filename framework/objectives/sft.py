"""Supervised fine-tuning."""

from dataclasses import replace
from typing import ClassVar

from framework.core import DataError
from framework.losses import LikelihoodLoss, Loss
from framework.objectives.base import Defaults, Objective


class SftObjective(Objective):
    """Raises the likelihood of every assistant turn, or of a whole document."""

    layouts = "sft"
    loss_family: ClassVar[type[Loss]] = LikelihoodLoss
    defaults = Defaults(loss="cross-entropy", lr=2e-5, lora_lr=2e-4, metrics=("ppl",))

    def check_training_data(self) -> None:
        for rows in (data.examples for data in self.data.sets):
            counts = rows.column("answers")
            if (counts != counts[:1]).any():
                row = rows.first(counts > 1)
                raise DataError(f"{row.place}: its layout returned {len(row.answers)} answers. SFT takes one.")


class Gpt3Objective(SftObjective):
    """SFT on the rows of ModelScope's GPT-3 trainer, with metrics on generated text by default."""

    layouts = "gpt3"
    defaults = replace(SftObjective.defaults, metrics=("ppl", "text-gen-metric"))
