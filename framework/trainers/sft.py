from framework.trainers.builder import TRAINERS
from framework.trainers.loop import EpochBasedTrainer


@TRAINERS.register_module(module_name="sft-trainer")
@TRAINERS.register_module(module_name="text-generation-trainer")
@TRAINERS.register_module(module_name="trainer")
class SftTrainer(EpochBasedTrainer):
    """Supervised fine-tuning on every assistant turn, which is the loop's own objective."""
