"""The table in which `espalier eval` compares models."""

from typing import TYPE_CHECKING

from framework.core.log import format_metric

if TYPE_CHECKING:
    from collections.abc import Sequence

    from framework.trainers.comparison import Comparison, Difference


def comparison_table(comparison: "Comparison", keys: "Sequence[str]") -> str:
    """Return a line for each of the results `keys` and each model, with its differences from the first and the best."""
    from framework.trainers.comparison import CONFIDENCE

    first = comparison.models[0]
    lines = [["metric", "model", "value", f"minus {first.name}", "minus the best"]]
    for key in keys:
        best = comparison.best(key)
        for model in comparison.models:
            from_first = "" if model is first else _cell(comparison.difference(key, model, first))
            from_best = (
                "" if best is None else "best" if model is best else _cell(comparison.difference(key, model, best))
            )
            value = format_metric(model.estimates[key].value)
            lines.append([key if model is first else "", model.name, value, from_first, from_best])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in lines]
    return "\n".join([*text, f"In brackets is the {CONFIDENCE:.0%} interval over the rows. With *, it leaves out 0."])


def _cell(difference: "Difference | None") -> str:
    if difference is None:
        return "other tokens"
    text = _signed(difference.value)
    if difference.low is not None and difference.high is not None:
        text += f" [{_signed(difference.low)}, {_signed(difference.high)}]"
    return text + " *" * difference.is_clear


def _signed(value: float) -> str:
    return "+" * (value > 0) + format_metric(value)
