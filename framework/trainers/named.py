"""The built-in trainers. Each is a registered name and an objective."""

from framework.core import Capability, declares
from framework.objectives import (
    ClassificationObjective,
    DistillObjective,
    DpoObjective,
    EmbeddingObjective,
    Gpt3Objective,
    GrpoObjective,
    KtoObjective,
    RerankerObjective,
    RewardObjective,
    SftObjective,
)
from framework.trainers.builder import TRAINERS
from framework.trainers.trainer import EpochBasedTrainer


@TRAINERS.register_module(module_name="sft-trainer")
@TRAINERS.register_module(module_name="text-generation-trainer")
@TRAINERS.register_module(module_name="trainer")
class SftTrainer(EpochBasedTrainer):
    """Supervised fine-tuning on every assistant turn."""

    objective_class = SftObjective


@TRAINERS.register_module(module_name="dpo-trainer")
@declares(Capability.CACHEABLE)
class DpoTrainer(EpochBasedTrainer):
    """Preference training on pairs of a chosen and a rejected answer."""

    objective_class = DpoObjective


@TRAINERS.register_module(module_name="embedding-trainer")
class EmbeddingTrainer(EpochBasedTrainer):
    """Tunes an encoder or a decoder for retrieval or similarity."""

    objective_class = EmbeddingObjective


@TRAINERS.register_module(module_name="nlp-gpt3-trainer")
class Gpt3Trainer(SftTrainer):
    """SFT as in ModelScope's GPT-3 trainer: a `src_txt` alone is trained in full, and a `tgt_txt` is generated."""

    objective_class = Gpt3Objective


@TRAINERS.register_module(module_name="kto-trainer")
@declares(Capability.CACHEABLE)
class KtoTrainer(EpochBasedTrainer):
    """Preference training on single answers, each desirable or not."""

    objective_class = KtoObjective


@TRAINERS.register_module(module_name="grpo-trainer")
class GrpoTrainer(EpochBasedTrainer):
    """Online RL: samples completions for each prompt, and makes those with a higher reward likelier."""

    objective_class = GrpoObjective


@TRAINERS.register_module(module_name="distill-trainer")
@declares(Capability.CACHEABLE)
class DistillTrainer(EpochBasedTrainer):
    """Teaches a student the next-token distributions of a teacher."""

    objective_class = DistillObjective


@TRAINERS.register_module(module_name="reward-trainer")
class RewardTrainer(EpochBasedTrainer):
    """Trains a reward model on pairs of a chosen and a rejected answer."""

    objective_class = RewardObjective


@TRAINERS.register_module(module_name="reranker-trainer")
class RerankerTrainer(EpochBasedTrainer):
    """Trains a cross-encoder, or a decoder that answers yes or no, to rank a query's documents."""

    objective_class = RerankerObjective


@TRAINERS.register_module(module_name="classification-trainer")
class ClassificationTrainer(EpochBasedTrainer):
    """Trains an encoder or a decoder to give a text or a chat one label, or several."""

    objective_class = ClassificationObjective
