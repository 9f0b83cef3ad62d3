from collections.abc import Mapping, Sequence
from typing import Any, Self

from framework.core.registry import Registry

METRICS = Registry("METRICS")


class Metric:
    """Gathers one evaluation. A new one is built for the next."""

    names: tuple[str, ...] = ()
    """The keys of `evaluate`. Optional: with them, a wrong `metric_key` is named before any weights load."""
    needs_text = False
    """Whether evaluation must generate, so that `outputs` has `preds` and `tgts`."""

    reads: str | None = None
    """The entry of `outputs` that it needs, if it is for one kind of model only: `logps` or `embeddings`."""

    def declared_names(self) -> tuple[str, ...]:
        """Return the `names` that this very instance or its class sets.

        Inherited names do not count, since a subclass may return other keys from `evaluate`.
        """
        if "names" in vars(self) or "names" in vars(type(self)):
            return self.names
        return ()

    def suits(self, examples: Sequence[Any]) -> bool:
        """Whether it can be measured on a validation set with these rows."""
        return not self.needs_text or any(example.has_target for example in examples)

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        """Take in what `evaluation_step` returned for the batch `inputs`."""
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Take in what another instance gathered from other rows."""
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        raise NotImplementedError
