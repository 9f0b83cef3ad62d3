"""Generation in batches, with a key-value cache."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from framework.models.forward.packed import PackedModel
from framework.models.forward.probe import is_close, probe_sequences
from framework.models.lora import base_model_of
from framework.ops.tree import Tokens

# A token in the key-value cache takes far less memory than one whose activations are kept for backward.
CACHED_PER_TRAINED_TOKEN = 16
_SEE_PADDING = "min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"


def all_stop_tokens(generation_config: Any, *others: int | None) -> list[int]:
    """The model's own stop tokens and then `others`, each once."""
    own = generation_config.eos_token_id
    tokens = dict.fromkeys([*(own if isinstance(own, list) else [own]), *others])
    return [token for token in tokens if token is not None]


class Generator:
    """Each prompt gets the answer that it would get alone. `positions` is the longest sequence the model takes.

    `settings` are arguments of transformers' `generate`, on top of the model's own. Without any, decoding is greedy.
    """

    def __init__(
        self,
        scorer: PackedModel,
        stop_tokens: Collection[int | None],
        positions: int | None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.scorer, self.model, self.positions = scorer, base_model_of(scorer.model), positions
        self.stop_tokens = sorted(all_stop_tokens(self.model.generation_config, *stop_tokens))
        self.settings = settings

    def __call__(
        self, prompts: Sequence[Tokens], max_new_tokens: int, max_tokens: int, most_rows: int | None = None
    ) -> list[list[int]]:
        """The answers, without their stop token."""
        answers: list[list[int]] = [[] for _ in prompts]
        for rows, limit in self._batches(prompts, max_new_tokens, max_tokens * CACHED_PER_TRAINED_TOKEN, most_rows):
            with self.scorer.runtime.autocast():
                generated = self._generate([prompts[row] for row in rows], limit, self.settings)
            for row, tokens in zip(rows, generated.sequences[:, len(prompts[rows[0]]) :].tolist(), strict=True):
                answers[row] = self.until_stop(tokens)
        return answers

    def until_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((place for place, token in enumerate(tokens) if token in self.stop_tokens), None)]

    def _batches(
        self, prompts: Sequence[Tokens], wanted: int, budget: int, most_rows: int | None
    ) -> Iterator[tuple[list[int], int]]:
        """Rows of similar length, the longest first, and how many tokens they may generate."""
        rows = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        while rows:
            width = len(prompts[rows[0]])
            limit = min(wanted, self.positions - width) if self.positions else wanted
            size = max(1, min(budget // (width + limit), most_rows or len(rows)))
            if limit < wanted or self._counts_padding or not self.takes_left_padding():
                size = min(size, sum(len(prompts[row]) == width for row in rows))
            yield rows[:size], limit
            rows = rows[size:]

    @property
    def _counts_padding(self) -> bool:
        if self.settings is None:
            return False
        return any(self.settings.get(name, getattr(self.model.generation_config, name, None)) for name in _SEE_PADDING)

    def takes_left_padding(self) -> bool:
        """Some recurrent models ignore the attention mask, and some models count positions from the first column."""
        if self.scorer.takes_left_padding is None:
            self.scorer.takes_left_padding = self._tries_left_padding()
        return self.scorer.takes_left_padding

    def _tries_left_padding(self) -> bool:
        if self.scorer.packing == "single":
            return False
        long, *_, short = probe_sequences(self.model)
        padded, alone = (self._generate(prompts, 2, None, output_logits=True) for prompts in ([long, short], [short]))
        return all(is_close(one[-1], other[-1]) for one, other in zip(padded.logits, alone.logits, strict=False))

    def _generate(
        self, prompts: Sequence[Tokens], limit: int, settings: Mapping[str, Any] | None, **options: Any
    ) -> Any:
        from transformers import GenerationConfig

        lengths = np.array([len(prompt) for prompt in prompts])
        real = np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None]
        # Padded with a token of the row's own, which a repetition penalty counts anyway.
        ids = np.array([prompt[0] for prompt in prompts], np.int64)[:, None].repeat(real.shape[1], 1)
        ids[real] = np.concatenate(prompts)
        inputs = {"input_ids": ids, "attention_mask": real.astype(np.int64)}
        tensors = {name: torch.from_numpy(array).to(self.scorer.runtime.device) for name, array in inputs.items()}
        # The model's own settings fill in whatever a call leaves open, so greedy decoding must put them aside.
        own = self.model.generation_config
        self.model.generation_config = config = (
            GenerationConfig(do_sample=False) if settings is None else copy.copy(own)
        )
        config.max_length, config.max_new_tokens = None, limit
        config.use_cache = config.return_dict_in_generate = True
        config.eos_token_id, config.pad_token_id = self.stop_tokens or None, (self.stop_tokens or [0])[0]
        try:
            return self.model.generate(**tensors, **(settings or {}), **options)
        finally:
            self.model.generation_config = own
