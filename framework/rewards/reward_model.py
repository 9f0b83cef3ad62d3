"""A reward model as a reward function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.core.config.checker import Name
from framework.core.config.schema import Hub
from framework.core.runtime.device import Runtime
from framework.data import Dialogue, Example, TokenSequence
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.engine import LoadPlan, load_model
from framework.models import ClassifierSource
from framework.rewards.base import REWARDS, Reward


@REWARDS.register_module(module_name="reward-model")
class RewardModel(Reward):
    """Gives the score of a sequence classifier with one label. Every rank holds it, and scores a part of the batch.

    It reads the dialogue through its own chat template and tokenizer. Without a template, it reads the prompt's text
    followed by the completion's.
    """

    scores_each_alone = True

    def __init__(
        self, name_or_path: Name, revision: Name | None = None, hub: Hub = "auto", trust_remote_code: bool = False
    ) -> None:
        self.source = ClassifierSource(name_or_path, revision, hub, trust_remote_code)
        self.source.key = "train.rewards"
        if not self.source.is_trained or self.source.config.num_labels != 1:
            raise ValueError(f"'{name_or_path}' is no sequence classifier with one label. Name a reward model.")

    def resident_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.source.meta_model.parameters())

    def load(self, runtime: Runtime) -> None:
        source, self.runtime = self.source, runtime
        self.tokenizer = source.load_tokenizer()
        self.encoder = RewardEncoder(self.tokenizer, source.manifest.get("chat_template_kwargs"))
        longest = source.positions or 2**31
        self.packed = load_model(source, LoadPlan(runtime, lambda model: source.packed(model, runtime, longest))).packed

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        rows = [Example(1, "", [[sequence]]) for sequence in map(self._sequence, prompts, completions)]
        return self.packed.run(rows, self.runtime.default_max_tokens).tolist()

    def _sequence(self, prompt: Any, completion: Any) -> TokenSequence:
        if isinstance(prompt, str):
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        if self.tokenizer.chat_template or self.source.is_decoder:
            ids = self.encoder.tokens(Dialogue([*prompt, *completion], from_text=not self.tokenizer.chat_template))
            types = np.zeros(len(ids))
        else:
            encoded = self.tokenizer(*(["\n".join(one["content"] for one in part)] for part in (prompt, completion)))
            ids = np.array(encoded["input_ids"][0], np.int32)
            types = np.array(encoded.get("token_type_ids", [[0] * len(ids)])[0])
        if self.source.positions and len(ids) > self.source.positions:
            raise ValueError(
                f"{len(ids):,} tokens are more than the reward model's {self.source.positions:,} positions"
            )
        return TokenSequence(ids, types == 1)
