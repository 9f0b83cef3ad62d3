"""The error for a step whose loss or gradient is not finite."""

from collections.abc import Sequence

from framework.core import StepNotTaken, bullets
from framework.core.runtime.device import FP32_OVERRIDES
from framework.data import Example


class NotFinite(StepNotTaken):
    """A step that has left the weights alone, since its loss or its gradient was not finite."""


def describe_step(
    step: int, loss: float, norm: float, is_fp16: bool, rows: Sequence[Example], culprits: Sequence[Example]
) -> str:
    """Return the error's message. `culprits` are those of the step's `rows` that fail by themselves, if known."""
    text = f"step {step} gave loss {loss} and gradient norm {norm}, so the weights were not updated. "
    if is_fp16:
        text += f"If the model exceeds the range of fp16, go on with {FP32_OVERRIDES}. "
    if culprits and len(culprits) < len(rows):
        text += "The other rows of the step are sound, and these are not:\n"
    else:
        text += "Every row of the step fails by itself:\n" if culprits else "The step's rows are:\n"
    return text + bullets(list(dict.fromkeys(row.place for row in culprits or rows)))
