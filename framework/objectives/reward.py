"""Training a reward model on pairs of a chosen and a rejected answer."""

from typing import Any

from torch import Tensor

from framework.core import ConfigError, Model, Tokenizer
from framework.core.runtime.device import upload
from framework.data import Batch, RowParser
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.engine import Engine
from framework.hooks import Display
from framework.losses import RewardLoss, RewardScores
from framework.models import ClassifierSource, ModelSource, PackedModel
from framework.objectives.base import Defaults, Objective
from framework.objectives.row_reader import RowReader


class RewardReader(RowReader):
    """Reads pairs of answers, each with an optional `margin`."""

    def parser(self, columns: dict[str, str | int]) -> RowParser:
        return RowParser(self.layouts, columns, self.extra_fields, number_fields=["margin"])

    def encoder(self, tokenizer: Tokenizer, source: ModelSource) -> RewardEncoder:
        assert isinstance(source, ClassifierSource)
        if not source.is_decoder:
            raise ConfigError(
                f"model.name_or_path: '{source.name}' is an encoder, and reward-trainer takes decoders. Choose "
                "one, or train this model with reranker-trainer."
            )
        if self.cfg.evaluation.generation is not None:
            raise ConfigError("evaluation.generation: a reward model generates nothing. Remove it and text metrics.")
        return RewardEncoder(tokenizer, self.cfg.preprocessor.chat_template_kwargs)


class RewardObjective(Objective):
    """Each row has two answers, which share their prompt in the token tree, and each gets one score."""

    layouts = "dpo"
    reader_class = RewardReader
    loss_family = RewardLoss
    defaults = Defaults(loss="bradley-terry", lr=1e-4, lora_lr=2e-4, max_epochs=3, model="sequence-classifier")
    uses_dropout = False  # Its noise would count as a difference between the answers.
    metric_input = values_key = "scores"
    display = Display(("loss", "accuracy"), marks="judged")
    source: ClassifierSource

    def pack(self, model: Model) -> PackedModel:
        return self.source.packed(model, self.runtime, self.longest_sequence())

    def scores(self, values: Tensor, batch: Batch) -> RewardScores:
        margins = [example.extras.get("margin", 0.0) for example in batch.examples]
        return RewardScores(values[0::2], values[1::2], upload(margins, values.device, values.dtype))

    def eval_outputs(self, batch: Batch, engine: Engine) -> dict[str, Any]:
        """Return `scores`: each row's chosen and rejected reward, row after row."""
        return {"scores": engine.forward(batch.examples, engine.eval_max_tokens).values}
