from framework.losses import PreferenceLoss
from framework.objectives.base import Objective
from framework.trainers.builder import TRAINERS
from framework.trainers.loop import EpochBasedTrainer


@TRAINERS.register_module(module_name="dpo-trainer")
class DpoTrainer(EpochBasedTrainer):
    """Preference training on pairs. Dropout is off: its noise would count as a difference from the reference."""

    objective = Objective(
        rows="dpo", loss_family=PreferenceLoss, dropout=False, loss="sigmoid", metrics=(), lr=5e-6, lora_lr=5e-5
    )
