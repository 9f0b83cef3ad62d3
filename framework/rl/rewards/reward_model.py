"""A reward model as a reward function."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from framework.config import Name
from framework.core.hub import Hub
from framework.data import Dialogue, Example, TokenSequence
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.engine import ModelSetup
from framework.engine.loading import LoadPlan, load_model
from framework.models import ClassifierSource, model_source
from framework.rl.rewards.base import KEY, REWARDS, Reward, TextOrMessages


@REWARDS.register_module(module_name="reward-model")
class RewardModel(Reward):
    """Gives the score of a sequence classifier with one label. Every rank holds it, and scores a part of the batch.

    It reads the dialogue through its own chat template and tokenizer. Without a template, it reads the prompt's text
    followed by the completion's.

    Attributes:
        weights: The hash of its weights, once it is loaded.
    """

    scores_each_alone = True
    weights: str | None = None

    def __init__(
        self, name_or_path: Name, revision: Name | None = None, hub: Hub = "auto", trust_remote_code: bool = False
    ) -> None:
        source = model_source(
            {
                "type": ClassifierSource,
                "name_or_path": name_or_path,
                "revision": revision,
                "hub": hub,
                "trust_remote_code": trust_remote_code,
            },
            KEY,
        )
        self.source = cast(ClassifierSource, source)
        if not self.source.has_trained_head or self.source.config.num_labels != 1:
            raise ValueError(f"'{name_or_path}' is no sequence classifier with one label. Name a reward model.")

    def resident_bytes(self, setup: ModelSetup) -> int:
        return sum(parameter.nbytes for parameter in self.source.meta_model.parameters())

    def load(self, setup: ModelSetup) -> None:
        source = self.source
        runtime = setup.runtime
        self.tokenizer = source.load_tokenizer()
        self.encoder = RewardEncoder(self.tokenizer, source.files.manifest.get("chat_template_kwargs"))
        longest = source.positions or 2**31
        plan = LoadPlan(runtime, lambda model: source.packed(model, runtime, longest), takes_fingerprint=True)
        loaded = load_model(source, plan)
        self.packed = loaded.packed
        self.weights = loaded.fingerprint.weights if loaded.fingerprint else None

    def __call__(self, prompts: Sequence[TextOrMessages], completions: Sequence[TextOrMessages]) -> list[float]:
        rows = [Example(1, "", [[sequence]]) for sequence in map(self._sequence, prompts, completions)]
        return self.packed.run(rows, self.packed.runtime.default_max_tokens).tolist()

    def _sequence(self, prompt: TextOrMessages, completion: TextOrMessages) -> TokenSequence:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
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
