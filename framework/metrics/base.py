"""The base class of all metrics, and their registry."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from framework.core import Registry
from framework.data import Batch, Example
from framework.metrics.directions import Directions

METRICS = Registry("METRICS")


class Metric:
    """Accumulates the outputs of one validation set. A new instance is built for each evaluation.

    `add` is called for every batch, and then `evaluate` once.

    Attributes:
        needs_text: Whether evaluation must generate text, so that `outputs` has `preds` and `tgts`.
        needs_turns: Whether every trained turn must be generated, so that `outputs` has `turns`. It needs `needs_text`.
        needs_likeliest: Whether `outputs` must have `is_likeliest`, which takes a second forward pass.
        reads: The entry of `outputs` that the metric needs, such as `logps` or `embeddings`. An objective that does not
            give it refuses the metric. None suits every objective.
        directions: For each of its results, by name or by a pattern such as `recall@*`, whether `max` or `min` is
            better, or None if neither is. `rule: auto` follows it.
    """

    needs_text = False
    needs_turns = False
    needs_likeliest = False
    reads: str | None = None
    directions: Directions = MappingProxyType({})

    def suits(self, examples: Sequence[Example]) -> bool:
        """Return whether the metric applies to a validation set with these tokenized examples."""
        return not self.needs_text or any(example.has_gold_answer for example in examples)

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        """Accumulate one batch.

        Args:
            outputs: What `evaluation_step` returned. From a language model, these keys:

                - `logps`: (rows, answers) The log-probability of each answer. In a pair, the chosen one is first.
                - `lengths`: (rows, answers) The number of labels in each answer.
                - `token_logps`: (labels,) The log-probability of each label, ordered by row and then by answer.
                - `preds`, `tgts`: The generated text and the target of each row that has a target. They are
                  present only if evaluation generates: see `needs_text`.
                - `replies`: For each of `preds`, its `finish_reason`, and any `reasoning`, `tool_calls` or
                  `call_error`.
                - `turns`: For each of `preds`, a list with the messages `reply` and `target` of each trained turn.
                - `is_likeliest`: (labels,) Whether no token is likelier than the label.

                From an embedding model, `embeddings`: (texts, width), with each row's query, positive and any
                negatives in turn. From a classifier, `logits`: (rows, classes), with `preds` and `tgts`.
            inputs: The batch. Its `examples` are the tokenized rows, each with its `columns` and its `prompt`.
        """
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Add what another instance accumulated from other rows.

        The trainer never calls this, since every rank sees the outputs of all rows.
        """
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        """Return the metric's values by name, over all batches that were added."""
        raise NotImplementedError
