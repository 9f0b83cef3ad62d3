"""A reward model as a reward function."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from framework.config import Name
from framework.core import ConfigError, Tokenizer, warn
from framework.core.hub import Hub
from framework.data import Dialogue, Example, RowFlag, Rows, TokenSequence
from framework.data.images.picture import Picture
from framework.data.images.processor import ImageProcessor
from framework.data.layouts.messages import Message
from framework.data.tokens.as_trained import encoder_as_trained
from framework.data.tokens.replies import answer_of
from framework.data.tokens.reward_encoder import RewardEncoder
from framework.engine import ModelSetup
from framework.engine.loading import LoadPlan, load_model
from framework.models import ClassifierSource, model_source
from framework.rl.rewards.base import KEY, REWARDS, Reward, TextOrMessages

_MEASURED_PROMPTS = 200


@REWARDS.register_module(module_name="reward-model")
class RewardModel(Reward):
    """Gives the score of a sequence classifier with one label. Every rank holds it, and scores a part of the batch.

    It reads the dialogue through its own chat template and tokenizer. Without a template, it reads the prompt's text
    followed by the completion's. It is shown no reasoning.

    Attributes:
        weights: The hash of its weights, once it is loaded.
    """

    scores_each_alone = True
    weights: str | None = None
    _has_warned = False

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

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Its own tokenizer."""
        return self.source.load_tokenizer()

    @cached_property
    def encoder(self) -> RewardEncoder:
        """Renders a dialogue as the model's training did."""
        return encoder_as_trained(RewardEncoder, self.tokenizer, self.source.files.manifest, self._image_processor)

    @cached_property
    def _image_processor(self) -> ImageProcessor | None:
        return self.source.image_processor(self.tokenizer, {})

    def check_prompts(self, examples: Sequence[Example], max_new_tokens: int) -> None:
        with_images = Rows.of(examples).having(RowFlag.IMAGES)
        if with_images.any() and self._image_processor is None:
            raise ConfigError(
                f"{KEY}: the reward model '{self.source.name}' cannot see the image of "
                f"{examples[int(with_images.argmax())].place}. Choose one that was trained on images."
            )
        positions = self.source.positions
        if not positions or not examples:
            return
        # Another tokenizer ranks the prompts a little differently, so more than the longest are measured.
        longest = {
            example.place: (example.extras["dialogue"]["messages"], [image.picture for image in example.images])
            for size in (lambda one: one.length, lambda one: len(str(one.extras["dialogue"]["messages"])))
            for example in heapq.nlargest(_MEASURED_PROMPTS, examples, size)
        }
        length, place = max(
            (len(self._sequence(prompt, ".", pictures)) - 1, place) for place, (prompt, pictures) in longest.items()
        )
        room = positions - length
        if room < max(1, max_new_tokens):
            fix = f"Set train.rollout.max_new_tokens to {room} or less, shorten" if room > 0 else "Shorten"
            raise ConfigError(
                f"{KEY}: the reward model '{self.source.name}' has {positions:,} positions. The prompt of {place} "
                f"takes {length:,} of them, and a completion up to {max_new_tokens:,}. {fix} the longest prompts, or "
                "choose a reward model with a longer context."
            )

    def load(self, setup: ModelSetup) -> None:
        source = self.source
        runtime = setup.runtime
        longest = source.positions or 2**31
        if setup.source.seeing is not None and self._image_processor is not None:
            source.seeing = replace(setup.source.seeing, processor=self._image_processor)
        plan = LoadPlan(runtime, lambda model: source.packed(model, runtime, longest), takes_fingerprint=True)
        loaded = load_model(source, plan)
        self.packed = loaded.packed
        self.weights = loaded.fingerprint.weights if loaded.fingerprint else None

    def __call__(
        self,
        prompts: Sequence[TextOrMessages],
        completions: Sequence[TextOrMessages],
        prompt_pictures: Sequence[Sequence[Picture]] = (),
    ) -> list[float | None]:
        """Give None for a completion that its tokenizer has made longer than `check_prompts` could foresee."""
        sequences = list(map(self._sequence, prompts, completions, prompt_pictures or [()] * len(prompts)))
        fits = [len(sequence) <= (self.source.positions or len(sequence)) for sequence in sequences]
        rows = [Example(1, "", [[sequence]]) for sequence in itertools.compress(sequences, fits)]
        if not all(fits) and not self._has_warned:
            self._has_warned = True
            warn(
                f"a completion is too long for the reward model '{self.source.name}', and such ones are not trained. "
                "Lower train.rollout.max_new_tokens."
            )
        scores = iter(self.packed.run(rows, self.packed.runtime.default_max_tokens).tolist() if rows else ())
        return [next(scores) if does_fit else None for does_fit in fits]

    def _sequence(
        self, prompt: TextOrMessages, completion: TextOrMessages, pictures: Sequence[Picture]
    ) -> TokenSequence:
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        completion = list(map(_as_shown, completion))
        if self.tokenizer.chat_template or self.source.is_decoder or pictures:
            is_text = not self.tokenizer.chat_template
            return self.encoder.sequence(Dialogue([*prompt, *completion], from_text=is_text, images=pictures))
        encoded = self.tokenizer(*(["\n".join(one["content"] for one in part)] for part in (prompt, completion)))
        ids = np.array(encoded["input_ids"][0], np.int32)
        types = np.array(encoded.get("token_type_ids", [[0] * len(ids)])[0])
        return TokenSequence(ids, types == 1)


def _as_shown(message: Message) -> Message:
    """Return a turn as a user would see it, so that reasoning cannot earn what the answer does not."""
    if message["role"] != "assistant":
        return message
    shown = {key: value for key, value in message.items() if key in ("role", "content", "tool_calls")}
    answer = answer_of([message])
    return shown if answer == message["content"].strip() else {**shown, "content": answer}
