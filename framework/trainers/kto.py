"""Training on single answers that are marked desirable or not."""

from collections.abc import Sequence
from dataclasses import replace

from framework.core.console import warn
from framework.data import Batch, Example, Rows, TokenizedSet
from framework.data.unpaired import borrow_answers, choose_partners, mismatched, split_pairs
from framework.losses import Totals, UnpairedLoss, UnpairedTotals
from framework.objectives.base import Objective
from framework.trainers.builder import TRAINERS
from framework.trainers.loop import EpochBasedTrainer

# The paper wants the desirable class's total weight at 1 to 4/3 times the other's. This far outside, the run warns.
BALANCED = (2 / 3, 2.0)


@TRAINERS.register_module(module_name="kto-trainer")
class KtoTrainer(EpochBasedTrainer):
    """Preference training on single answers, each desirable or not."""

    objective = Objective(
        rows="kto", loss_family=UnpairedLoss, dropout=False, loss="kto", metrics=(), lr=5e-6, lora_lr=5e-5
    )
    loss: UnpairedLoss

    def partners(self, examples: Sequence[Example]) -> list[int]:
        """For each row, the index of the row whose answer it borrows for the KL estimate."""
        return choose_partners(examples, self.cfg.train.seed)

    def prepare_rows(self, examples: Rows) -> Sequence[Example]:
        rows = split_pairs(examples)
        if not self.loss.uses_kl or len(rows) < 2:
            return rows
        return borrow_answers(rows, self.partners(rows), self.data.longest_allowed)

    @property
    def longest(self) -> int:
        """One row's prompt may meet another's answer."""
        return min(self.data.longest_allowed, self.data.longest * (1 + self.loss.uses_kl))

    def reference_row(self, example: Example) -> Example:
        """Both answers in one tree, under their common prompt."""
        if example.borrowed is None:
            return example
        return replace(example, answers=[*example.answers, [mismatched(example)]])

    def totals(self, examples: Sequence[Example]) -> Totals:
        kl = 0.0
        if rows := [replace(row, answers=[[mismatched(row)]]) for row in examples if row.borrowed is not None]:
            scores = self.scores(self.outputs(rows, self.max_tokens), Batch(rows))
            kl = float(scores.log_ratios.mean().clamp(min=0))
        sizes = super().totals(examples)
        return UnpairedTotals(sizes.rows, sizes.labels, _desirable(examples), kl)

    def loss_metric_names(self, data: TokenizedSet) -> list[str]:
        desirable = _desirable(data.examples)
        absent = {0: ("/chosen", "/margins"), len(data.examples): ("/rejected", "/margins")}.get(desirable, ())
        return [name for name in super().loss_metric_names(data) if not name.endswith(absent)]

    def report(self) -> None:
        super().report()
        for data in self.data.sets:
            if self.loss.uses_kl and len(data.examples) == 1:
                warn(f"{data.name} has one row, which has no answer to borrow, so its KL estimate is 0.")
        good = _desirable(self.data.train.examples)
        bad = len(self.data.train.examples) - good
        if not good or not bad:
            warn(f"every row of dataset.train is {'desirable' if good else 'undesirable'}. Check its labels.")
            return
        good_total, bad_total = good * self.loss.desirable_weight, bad * self.loss.undesirable_weight
        if not BALANCED[0] <= good_total / bad_total <= BALANCED[1]:
            name, weight = (
                ("undesirable", good_total / bad) if good_total > bad_total else ("desirable", bad_total / good)
            )
            warn(
                f"dataset.train has {good:,} desirable and {bad:,} undesirable rows, which the loss's weights do not "
                f"balance. Try train.loss.{name}_weight={weight:.3g}."
            )


def _desirable(examples: Sequence[Example]) -> int:
    if isinstance(examples, Rows):
        return int(examples.column("desirable").sum())
    return sum(example.desirable[0] for example in examples)
