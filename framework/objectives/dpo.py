"""Preference training on pairs of a chosen and a rejected answer: DPO, its variants, SimPO, ORPO and CPO."""

from framework.hooks import Display
from framework.losses import PreferenceLoss
from framework.objectives.base import Defaults, Objective


class DpoObjective(Objective):
    """Each row has two answers, which share their prompt in the token tree. The losses are in `framework.losses`."""

    layouts = "dpo"
    loss_family = PreferenceLoss
    defaults = Defaults(loss="sigmoid", lr=5e-6, lora_lr=5e-5)
    uses_dropout = False  # Its noise would count as a difference from the reference.
    display = Display(("loss", "rewards/accuracies"), detail_metrics=r"logps/|rewards/(chosen|rejected)")
