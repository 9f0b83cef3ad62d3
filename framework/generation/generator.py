"""Generates answers in batches: with `TokenSampler`, or with transformers' `generate` for settings that it lacks."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from framework.core.runtime.device import not_finite_error
from framework.core.runtime.true_fp32 import true_fp32
from framework.generation.batch_limit import BatchLimit
from framework.generation.decoders import Decoder, decoder_class, left_padded
from framework.generation.drawing import Sampling
from framework.generation.memory_estimate import GenerationMemory
from framework.generation.sampler import CACHED_PER_TRAINED_TOKEN, Request, TokenSampler, without_cudnn_attention
from framework.models.end_token import all_stop_tokens
from framework.models.forward.packed import PackedModel
from framework.models.forward.probe import is_close, probe_sequences
from framework.models.lora import base_model_of
from framework.ops.tree import Tokens

_SAMPLING = "do_sample", "temperature", "top_p", "top_k"
# These fields of a generation config are replaced for every call, or change no token.
_WITHOUT_EFFECT = "max_length", "max_new_tokens", "use_cache", "cache_implementation", "transformers_version"
# These settings count or look at padding tokens, so padding would change an answer.
_PADDING_SENSITIVE = "min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"


class Generator:
    """Generates in batches, such that each prompt gets the answer that it would get alone.

    Args:
        scorer: The packed language model.
        stop_tokens: The ids that end an answer, besides the model's end-of-sequence tokens.
        positions: The length of the longest sequence that the model takes, or None for no limit.
        settings: Arguments of transformers' `generate`, on top of the model's generation config. With None, that
            config is ignored and decoding is greedy.
        memory: The estimate of a batch's memory, if batches are to be kept within what is free.
        batch_limit: What splits a batch that runs out of memory all the same. By default it is a new one.
    """

    def __init__(
        self,
        scorer: PackedModel,
        stop_tokens: Collection[int | None],
        positions: int | None,
        settings: Mapping[str, Any] | None = None,
        memory: GenerationMemory | None = None,
        batch_limit: BatchLimit | None = None,
    ) -> None:
        self.scorer, self.model, self.positions = scorer, base_model_of(scorer.model), positions
        self.stop_tokens = sorted(all_stop_tokens(self.model.generation_config, *stop_tokens))
        self.settings, self.memory = settings, memory
        self.batch_limit = batch_limit or BatchLimit(scorer.runtime)

    def __call__(
        self,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        max_tokens: int,
        most_rows: int | None = None,
        free: int | None = None,
    ) -> list[list[int]]:
        """Return the token ids of each prompt's answer, without its stop token.

        Args:
            prompts: The token ids of each prompt.
            max_new_tokens: The limit on an answer's length.
            max_tokens: The token budget of a training micro-batch, from which the size of a batch is derived.
            most_rows: The limit on the number of prompts in a batch, if any.
            free: The bytes that a batch may take. Ranks that generate together must give the same number.
        """
        if (sampling := self._plain_sampling()) is not None and decoder_class(self.scorer) is not Decoder:
            requests = [Request(one, min(max_new_tokens, (self.positions or 2**62) - len(one))) for one in prompts]
            samples = self.sampler(requests, sampling, max_tokens, most_rows, free)
            return [self.until_stop(sample.tokens) for sample in samples]
        answers: list[list[int]] = [[] for _ in prompts]

        def answer_rows(limit: int, rows: Sequence[int]) -> None:
            checking = self.model.register_forward_hook(self._require_finite_logits)
            with checking, self.scorer.runtime.autocast(), without_cudnn_attention():
                generated = self._generate([prompts[row] for row in rows], limit, self.settings)
            for row, tokens in zip(rows, generated.sequences[:, len(prompts[rows[0]]) :].tolist(), strict=True):
                answers[row] = self.until_stop(tokens)

        budget = max_tokens * CACHED_PER_TRAINED_TOKEN
        for rows, limit in self._batches(prompts, max_new_tokens, budget, most_rows, free):
            self.batch_limit.run(partial(answer_rows, limit), rows, len(prompts[rows[0]]) + limit)
        return answers

    def _require_finite_logits(self, model: Any, arguments: Any, output: Any) -> None:
        if not output.logits[:, -1].amax(-1).isfinite().all():
            raise not_finite_error(self.scorer.runtime)

    @property
    def sampler(self) -> TokenSampler:
        return TokenSampler(self.scorer, self.stop_tokens, self.memory, self.batch_limit)

    def check_model(self) -> None:
        """Find out how the model can be decoded. Call this while it is in fp32, and before it is sharded."""
        if decoder_class(self.scorer) is Decoder:
            self.takes_left_padding()
        else:
            self.scorer.takes_left_padding = decoder_class(self.scorer).pads

    def _plain_sampling(self) -> Sampling | None:
        """Return the distribution that the settings ask for, or None if they need more of `generate` than that."""
        from transformers import GenerationConfig

        if self.settings is None:
            return Sampling(0.0)
        defaults = GenerationConfig._get_default_generation_params()
        given = {
            name: value
            for name, value in {**self.model.generation_config.to_diff_dict(), **self.settings}.items()
            if not (name.startswith("_") or name.endswith("_token_id") or name in _WITHOUT_EFFECT or value is None)
        }
        if any(value not in (defaults.get(name), False) for name, value in given.items() if name not in _SAMPLING):
            return None
        is_sampled, temperature, top_p, top_k = (given.get(name, defaults[name]) for name in _SAMPLING)
        if not is_sampled:
            return Sampling(0.0)
        return Sampling(temperature, top_p, top_k) if temperature > 0 and 0 <= top_p <= 1 and top_k >= 0 else None

    def until_stop(self, tokens: list[int]) -> list[int]:
        """Return the tokens before the first stop token."""
        return list(takewhile(lambda token: token not in self.stop_tokens, tokens))

    def _batches(
        self, prompts: Sequence[Tokens], max_new_tokens: int, budget: int, max_rows: int | None, free: int | None
    ) -> Iterator[tuple[list[int], int]]:
        """Yield the indices of prompts of similar length, longest first, and how many tokens they may generate."""
        rows = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        while rows:
            width = len(prompts[rows[0]])
            limit = min(max_new_tokens, self.positions - width) if self.positions else max_new_tokens
            size = max(1, min(budget // (width + limit), max_rows or len(rows), len(rows)))
            if self.memory is not None and free is not None:
                size = self.memory.most_rows(size, width, limit, free)
            # Where padding would shorten or change an answer, only prompts of equal length share a batch.
            if limit < max_new_tokens or self._is_padding_sensitive or not self.takes_left_padding():
                size = min(size, sum(len(prompts[row]) == width for row in rows))
            yield rows[:size], limit
            rows = rows[size:]

    @property
    def _is_padding_sensitive(self) -> bool:
        if self.settings is None:
            return False
        defaults = self.model.generation_config
        return any(self.settings.get(name, getattr(defaults, name, None)) for name in _PADDING_SENSITIVE)

    def takes_left_padding(self) -> bool:
        """Return whether left padding leaves the model's logits unchanged. This is tested once for each model.

        Some recurrent models ignore the attention mask, and some models count positions from the first column.
        """
        if self.scorer.takes_left_padding is None:
            self.scorer.takes_left_padding = self._test_left_padding()
        return self.scorer.takes_left_padding

    @true_fp32()
    def _test_left_padding(self) -> bool:
        if self.scorer.packing == "single":
            return False
        long, *_, short = probe_sequences(self.model)
        padded = self._generate([long, short], 2, None, output_logits=True)
        alone = self._generate([short], 2, None, output_logits=True)
        return all(is_close(one[-1], other[-1]) for one, other in zip(padded.logits, alone.logits, strict=False))

    def _generate(
        self, prompts: Sequence[Tokens], limit: int, settings: Mapping[str, Any] | None, **options: Any
    ) -> Any:
        from transformers import GenerationConfig

        device = self.scorer.runtime.device
        tensors = {name: torch.from_numpy(array).to(device) for name, array in left_padded(prompts).items()}
        # The model's generation config fills in whatever a call leaves open, so greedy decoding must replace it.
        original = self.model.generation_config
        config = GenerationConfig(do_sample=False) if settings is None else copy.copy(original)
        config.max_length, config.max_new_tokens = None, limit
        config.use_cache = config.return_dict_in_generate = True
        config.eos_token_id = self.stop_tokens or None
        config.pad_token_id = self.stop_tokens[0] if self.stop_tokens else 0
        self.model.generation_config = config
        try:
            return self.model.generate(**tensors, **(settings or {}), **options)
        finally:
            self.model.generation_config = original
