"""KTO: preference training on single answers, each of which is marked as desirable or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from framework.core import warn
from framework.data import Batch, Example, Feedback, Rows, TokenSequence
from framework.data.rows import group_together
from framework.engine import Engine, Step
from framework.hooks import Display
from framework.losses import Totals, UnpairedLoss, UnpairedTotals
from framework.objectives.base import Defaults, Objective

# The paper wants the total weight of the desirable rows at 1 to 4/3 times that of the others. The run warns outside
# this wider range.
BALANCED_RATIOS = (2 / 3, 2.0)
# A validation set is scored this many rows at a time, or a step's if those are more.
_MIN_KL_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class FeedbackWithPartner(Feedback):
    """The targets of a row that also has another row's answer, for the KL estimate."""

    borrowed: TokenSequence


class KtoObjective(Objective):
    """Each row has one answer. For the KL estimate, its prompt is also scored with an answer from another row."""

    layouts = "kto"
    loss_family = UnpairedLoss
    defaults = Defaults(loss="kto", lr=5e-6, lora_lr=5e-5)
    uses_dropout = False  # Its noise would count as a difference from the reference.
    display = Display(detail_metrics=r"logps/|rewards/(chosen|rejected)")
    criterion: UnpairedLoss

    def prepare_dataset(self, rows: Rows) -> Sequence[Example]:
        rows = split_pairs(rows)
        if not self.criterion.uses_kl or len(rows) < 2:
            return rows
        return borrow_answers(rows, choose_partners(rows, self.cfg.train.seed), self.tokenized.longest_allowed)

    def longest_sequence(self) -> int:
        # One row's prompt may be followed by another row's answer.
        longest = 2 * self.data.longest if self.criterion.uses_kl else self.data.longest
        return min(self.data.longest_allowed, longest)

    def reference_row(self, example: Example) -> Example:
        if not isinstance(example.targets, FeedbackWithPartner):
            return example
        return replace(example, answers=[*example.answers, [mismatched(example)]])

    def totals(self, rows: Sequence[Example], engine: Engine) -> Totals:
        """Add the KL estimate to the counts. It has no gradient, so it is taken before the step's backward passes."""
        log_ratios = []
        weights = []
        size = max(_MIN_KL_ROWS_AT_ONCE, self.cfg.train.dataloader.global_batch_size)
        for start in range(0, len(rows), size):
            lent = [row for row in rows[start : start + size] if isinstance(row.targets, FeedbackWithPartner)]
            if kl_rows := [replace(row, answers=[[mismatched(row)]]) for row in lent]:
                log_ratios.append(self.scores(engine.forward(kl_rows).values, Batch(kl_rows)).log_ratios)
                weights += [row.weight for row in kl_rows]
        kl = 0.0
        if log_ratios:
            relative_weights = log_ratios[0].new_tensor(np.array(weights) / np.mean(weights))
            kl = float((torch.cat(log_ratios) * relative_weights[:, None]).mean().clamp(min=0))
        return self._totals_with(kl, rows, engine)

    def step_of_part(self, rows: Sequence[Example], whole: Step, engine: Engine) -> Step:
        """A part of a validation set has the KL estimate of the whole."""
        assert isinstance(whole.totals, UnpairedTotals)
        return replace(whole, rows=rows, totals=self._totals_with(whole.totals.kl, rows, engine))

    def _totals_with(self, kl: float, rows: Sequence[Example], engine: Engine) -> Totals:
        counts = super().totals(rows, engine)
        desirable = sum(row.weight for row in rows if row.targets_of(Feedback).desirable[0])
        return UnpairedTotals(counts.rows, counts.labels, desirable, kl)

    def check_training_data(self) -> None:
        for data in self.data.sets:
            if self.criterion.uses_kl and len(data.examples) == 1:
                warn(f"{data.name} has one row, which has no answer to borrow, so its KL estimate is 0.")
        good = int(self.data.train.examples.column("desirable").sum())
        bad = len(self.data.train.examples) - good
        if not good or not bad:
            warn(f"every row of dataset.train is {'desirable' if good else 'undesirable'}. Check its labels.")
            return
        good_weight = good * self.criterion.desirable_weight
        bad_weight = bad * self.criterion.undesirable_weight
        if BALANCED_RATIOS[0] <= good_weight / bad_weight <= BALANCED_RATIOS[1]:
            return
        if good_weight > bad_weight:
            advice = f"undesirable_weight={good_weight / bad:.3g}"
        else:
            advice = f"desirable_weight={bad_weight / good:.3g}"
        warn(
            f"dataset.train has {good:,} desirable and {bad:,} undesirable rows, which the loss's weights do not "
            f"balance. Try train.loss.{advice}."
        )


def split_pairs(examples: Sequence[Example]) -> Rows:
    """Turn each row with a chosen and a rejected answer into two rows. Rows with one answer stay as they are."""
    rows = Rows.of(examples)
    counts = rows.column("answers")
    repeated = rows.picked(np.arange(len(rows)).repeat(counts))
    is_from_pair = (counts > 1).repeat(counts)
    is_second = np.zeros(len(repeated), bool)
    is_second[counts.cumsum()[counts > 1] - 1] = True

    def make_row(index: int) -> Example:
        row = repeated[index]
        if not is_from_pair[index]:
            return row
        side = 1 if is_second[index] else 0
        desirable = row.targets_of(Feedback).desirable[side]
        place = f"{row.place} ({'chosen' if desirable else 'rejected'})"
        return replace(
            row, place=place, answers=[row.answers[side]], targets=Feedback((desirable,)), has_gold_answer=desirable
        )

    def column(name: str) -> np.ndarray:
        """Derive a column from those of the pairs, without reading any row."""
        pairs = repeated.column
        by_side: dict[str, Callable[[], tuple[Any, Any]]] = {
            "answers": lambda: (1, 1),
            "length": lambda: (pairs("first_length"), pairs("last_length")),
            "tokens": lambda: (pairs("first_length"), pairs("last_length")),
            "labels": lambda: (pairs("first_labels"), pairs("labels") - pairs("first_labels")),
            "has_gold_answer": lambda: (True, False),
            "desirable": lambda: (1, 0),
            "content": lambda: (pairs("content"), ~pairs("content")),
        }
        if name not in by_side:
            return pairs(name)
        first, second = by_side[name]()
        return np.where(is_from_pair, np.where(is_second, second, first), pairs(name))

    return Rows(len(repeated), make_row, column)


def choose_partners(examples: Sequence[Example], seed: int) -> list[int]:
    """Return, for each of two or more rows, the row whose answer it borrows. Each lends once, and never to itself.

    The two rows also have different prompts, unless more than half of all rows have the same one.
    """
    order = np.random.RandomState(seed).permutation(len(examples))
    # Rows with one prompt are neighbours in this ring, so a shift by the largest group's size leaves every group.
    ring, group_sizes = group_together(Rows.of(examples).column("prompt"), order)
    return np.roll(ring, -min(group_sizes.max(), len(ring) // 2))[ring.argsort()].tolist()


def borrow_answers(rows: Rows, partners: Sequence[int], max_length: int) -> Rows:
    """Give each row its partner's answer as `borrowed`, truncated so that prompt and answer fit `max_length`."""

    def make_row(index: int) -> Example:
        row = rows[index]
        lender = rows[partners[index]].sequences[-1]
        borrowed = lender[lender.last_answer :][: max_length - len(_prompt(row))]
        return replace(row, targets=FeedbackWithPartner(row.targets_of(Feedback).desirable, borrowed))

    return Rows(len(rows), make_row, rows.column)


def mismatched(example: Example) -> TokenSequence:
    """Return the row's prompt, followed by the answer that it has borrowed."""
    borrowed = example.targets_of(FeedbackWithPartner).borrowed
    parts = _prompt(example), borrowed
    ids = np.concatenate([p.input_ids for p in parts])
    trained = np.concatenate([p.trained for p in parts])
    weights = borrowed.weights
    weights = None if weights is None else np.pad(weights, (len(parts[0]), 0))
    return TokenSequence(ids, trained, weights, parts[0].images)


def _prompt(example: Example) -> TokenSequence:
    first = example.sequences[0]
    return first[: int(first.trained.argmax())]
