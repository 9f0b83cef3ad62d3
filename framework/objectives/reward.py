"""Training a reward model on pairs of a chosen and a rejected answer."""

from typing import Any

from torch import Tensor

from framework.core.capabilities import Capability, declares
from framework.core.errors import ConfigError
from framework.core.runtime.device import upload
from framework.data import Batch, RowParser
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.engine import Engine
from framework.losses import RewardLoss, RewardScores
from framework.models import ClassifierSource, PackedModel
from framework.objectives.base import Defaults, Objective


class RewardObjective(Objective):
    """Each row has two answers, which share their prompt in the token tree, and each gets one score."""

    layouts = "dpo"
    loss_family = RewardLoss
    defaults = Defaults(loss="bradley-terry", lr=2e-5, lora_lr=2e-4, model="sequence-classifier")
    uses_dropout = False  # Its noise would count as a difference between the answers.
    marks = "judged"
    metric_input = values_key = "scores"
    progress_metrics = "loss", "accuracy"
    source: ClassifierSource

    @classmethod
    def row_parser(cls, columns: Any = None) -> RowParser:
        return RowParser(cls.layouts, columns, cls.extra_fields, number_fields=["margin"])

    def build_encoder(self, tokenizer: Any) -> RewardEncoder:
        if not self.source.is_decoder:
            raise ConfigError(
                f"model.name_or_path: '{self.source.name}' is an encoder, and reward-trainer takes decoders. Choose "
                "one, or train this model with reranker-trainer."
            )
        if self.cfg.evaluation.generation is not None:
            raise ConfigError("evaluation.generation: a reward model generates nothing. Remove it and text metrics.")
        return RewardEncoder(tokenizer, self.cfg.to_dict()["preprocessor"]["chat_template_kwargs"])

    def pack(self, model: Any) -> PackedModel:
        return self.source.packed(model, self.runtime, self.longest_sequence())

    def stop_tokens(self) -> list[int]:
        return []

    def scores(self, values: Tensor, batch: Batch) -> RewardScores:
        margins = [example.extras.get("margin", 0.0) for example in batch.examples]
        return RewardScores(values[0::2], values[1::2], upload(margins, values.device, values.dtype))

    @declares(Capability.KNOWN_METRICS)
    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `scores`: each row's chosen and rejected reward, row after row."""
        return {"scores": engine.forward(batch.examples, self.eval_max_tokens(engine)).values}
