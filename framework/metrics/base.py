from collections.abc import Mapping
from typing import Any, Self

from framework.core.registry import Registry

METRICS = Registry("METRICS")


class Metric:
    """Gathers one evaluation. A new one is built for the next."""

    names: tuple[str, ...] = ()
    """The keys of `evaluate`. Optional: with them, a wrong `metric_key` is named before any weights load."""
    needs_text = False
    """Whether evaluation must generate, so that `outputs` has `preds` and `tgts`."""

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        """Take in what `evaluation_step` returned for the batch `inputs`."""
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Take in what another instance gathered from other rows."""
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        raise NotImplementedError
