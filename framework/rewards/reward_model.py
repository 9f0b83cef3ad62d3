"""A reward model as a reward function."""

from collections.abc import Sequence
from typing import Any

import torch

from framework.core.config.checker import Name
from framework.core.config.schema import Hub
from framework.core.runtime.device import Runtime
from framework.models import ModelSource
from framework.rewards.base import REWARDS, Reward


class _Classifier(ModelSource):
    auto_class = "AutoModelForSequenceClassification"
    key = "train.rewards"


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
        self.source = _Classifier(name_or_path, revision, hub, trust_remote_code)
        config = self.source.config
        is_classifier = self.source.adapter or any("Classification" in name for name in config.architectures or ())
        if not is_classifier or config.num_labels != 1:
            raise ValueError(f"'{name_or_path}' is no sequence classifier with one label. Name a reward model.")

    def resident_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.source.meta_model.parameters())

    def load(self, runtime: Runtime) -> None:
        self.source.download_once_per_machine()
        self.runtime, self.tokenizer = runtime, self.source.load_tokenizer()
        self.model = self.source.load_model().to(runtime.device).eval().requires_grad_(False)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        scores = []
        with self.runtime.autocast():
            for ids in map(self._tokens, prompts, completions):  # Alone, each is free of padding.
                scores.append(self.model(torch.tensor([ids], device=self.runtime.device)).logits[0, 0])
        return torch.stack(scores).tolist()

    def _tokens(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        if self.tokenizer.chat_template:
            ids = self.tokenizer.apply_chat_template([*prompt, *completion], return_dict=False)
        else:
            question, answer = ("\n".join(one["content"] for one in messages) for messages in (prompt, completion))
            ids = self.tokenizer(question, answer)["input_ids"]
        if self.source.positions and len(ids) > self.source.positions:
            raise ValueError(
                f"{len(ids):,} tokens are more than the reward model's {self.source.positions:,} positions"
            )
        return ids
