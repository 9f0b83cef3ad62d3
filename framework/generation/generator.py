"""Generates answers in batches: with `TokenSampler`, or with transformers' `generate` for settings that it lacks."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import groupby, takewhile
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch

from framework.core.private.transformers_names import default_generation_settings
from framework.core.runtime.device import not_finite_error
from framework.core.runtime.true_fp32 import true_fp32
from framework.data import TokenSequence
from framework.generation.batch_decoders import Decoder, left_padded
from framework.generation.batch_limit import BatchLimit
from framework.generation.drawing import Sampling
from framework.generation.feed import Request
from framework.generation.memory_estimate import GenerationMemory
from framework.generation.sampler import TokenSampler, without_cudnn_attention
from framework.generation.seeded_generate import seeded_draws, seeded_torch
from framework.models.end_token import all_stop_tokens
from framework.models.forward.closeness import is_close
from framework.models.forward.packed import PackedModel, PackingPlan
from framework.models.forward.probe import probe_sequences
from framework.models.lora import base_model_of
from framework.models.patches.replace import replacing
from framework.models.vision.inputs import Shown
from framework.models.vision.parts import with_towers_of
from framework.ops import Tokens

_SAMPLING = "do_sample", "temperature", "top_p", "top_k"
# These fields of a generation config are replaced for every call, or change no token.
_WITHOUT_EFFECT = "max_length", "max_new_tokens", "use_cache", "cache_implementation", "transformers_version"
_SPECIAL_TOKENS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "mask_token_id",
    "sep_token_id",
)
# These settings count or look at padding tokens, so padding would change an answer.
_PADDING_SENSITIVE = "min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"
# Whether `generate` is exact on left-padded prompts, for each model that no decoder with a cache can run.
_takes_left_padding: WeakKeyDictionary[PackingPlan, bool] = WeakKeyDictionary()


class Answer(NamedTuple):
    """A generated answer.

    Attributes:
        tokens: Its token ids, without the stop token.
        finish_reason: `stop` if the model or the caller's own criteria ended it, and `length` if a limit cut it off.
    """

    tokens: list[int]
    finish_reason: Literal["stop", "length"]


class Generator:
    """Generates in batches, such that each prompt gets the answer that it would get alone.

    The first one that is made for a model tests how it can be decoded, and so needs it in fp32 and not sharded.

    Args:
        packed: The packed language model.
        stop_tokens: The ids that end an answer, besides the model's end-of-sequence tokens.
        positions: The length of the longest sequence that the model takes, or None for no limit.
        settings: Arguments of transformers' `generate`, on top of the model's generation config. With None, that
            config is ignored and decoding is greedy.
        memory: The estimate of a batch's memory, if batches are to be kept within what is free.
        batch_limit: What splits a batch that runs out of memory all the same. By default it is a new one.
        is_trained: Whether the model also makes training passes, whose memory is free while it samples.
    """

    def __init__(
        self,
        packed: PackedModel,
        stop_tokens: Collection[int | None],
        positions: int | None,
        settings: Mapping[str, Any] | None = None,
        memory: GenerationMemory | None = None,
        batch_limit: BatchLimit | None = None,
        is_trained: bool = False,
    ) -> None:
        self.packed = packed
        self.model = base_model_of(packed.model)
        self.positions = positions
        self.stop_tokens = sorted(all_stop_tokens(self.model.generation_config, *stop_tokens))
        self.settings = settings
        self.sampler = TokenSampler(packed, self.stop_tokens, memory, batch_limit, is_trained)

    def __call__(
        self,
        prompts: Sequence[Tokens | TokenSequence],
        max_new_tokens: int,
        max_tokens: int,
        most_rows: int | None = None,
        free: int | None = None,
    ) -> list[list[int]]:
        """Return only the tokens of the `answers`."""
        return [answer.tokens for answer in self.answers(prompts, max_new_tokens, max_tokens, most_rows, free)]

    def answers(
        self,
        prompts: Sequence[Tokens | TokenSequence],
        max_new_tokens: int,
        max_tokens: int,
        most_rows: int | None = None,
        free: int | None = None,
        seeds: Sequence[tuple[int, ...]] | None = None,
    ) -> list[Answer]:
        """Return each prompt's answer.

        Args:
            prompts: The token ids of each prompt, or a sequence that has its images too.
            max_new_tokens: The limit on an answer's length.
            max_tokens: The token budget of a training micro-batch, from which the size of a batch is derived.
            most_rows: The limit on the number of prompts in a batch, if any.
            free: The bytes that a batch may take. Ranks that generate together must give the same number.
            seeds: For each prompt, the numbers on which alone its draws depend. By default they are torch's own.
        """
        requests = [
            Request(one.ids, min(max_new_tokens, (self.positions or 2**62) - len(one.ids)), seed, None, one.images)
            for one, seed in zip(map(Shown.of, prompts), seeds or [()] * len(prompts), strict=True)
        ]
        sampling = self._plain_sampling()
        if sampling is not None and self.sampler.decoder is not Decoder:
            samples = self.sampler(requests, sampling, max_tokens, most_rows, free)
            return [self._answer(sample.tokens, request) for sample, request in zip(samples, requests, strict=True)]
        answers: dict[int, Answer] = {}
        is_seeded = bool(seeds and self._setting("do_sample"))
        # Beams draw together, and guessed tokens take draws too. Such a prompt runs alone, on torch's generator.
        is_alone = is_seeded and ((self._setting("num_beams") or 1) > 1 or self._setting("prompt_lookup_num_tokens"))
        most_rows = 1 if is_alone else most_rows

        def drawing(rows: Sequence[int]) -> AbstractContextManager[None]:
            if is_alone:
                return seeded_torch(requests[rows[0]].seed, self.packed.runtime.device)
            return seeded_draws(self.model, [requests[row].seed for row in rows]) if is_seeded else nullcontext()

        def answer_rows(rows: Sequence[int]) -> None:
            checking = self.model.register_forward_hook(self._require_finite_logits)
            first = requests[rows[0]]
            images = self._stock_image_inputs(first)
            with checking, drawing(rows), self.packed.runtime.autocast(), without_cudnn_attention(), images as inputs:
                generated = self._generate([requests[row].prompt for row in rows], first.limit, self.settings, **inputs)
            for row, tokens in zip(rows, generated.sequences[:, len(prompts[rows[0]]) :].tolist(), strict=True):
                answers[row] = self._answer(tokens, requests[row])

        pads = not self._is_padding_sensitive and self.takes_left_padding()
        # A streamer cannot tell whose answer it gets, so it gets them in order.
        order = sorted(range(len(prompts)), key=lambda row: 0 if self._setting("streamer") else -len(prompts[row]))
        # `generate` takes one limit for a whole batch, and each family batches images in a way of its own.
        for (_, has_images), rows in groupby(order, key=lambda row: (requests[row].limit, bool(requests[row].images))):
            size = 1 if has_images else most_rows
            self.sampler.in_batches(answer_rows, requests, list(rows), max_tokens, size, free, pads)
        return [answers[row] for row in range(len(prompts))]

    @contextmanager
    def _stock_image_inputs(self, request: Request) -> Iterator[dict[str, Any]]:
        """Yield the further arguments of `generate` for a prompt. Inside the block, the model has its towers."""
        vision = self.packed.vision
        if vision is None or not request.images:
            yield {}
            return
        inputs = vision.processor.inputs(request.images)
        inputs |= dict.fromkeys(vision.processor.type_inputs, torch.from_numpy(request.keys < 0)[None].long())
        with with_towers_of(vision.outside_towers, self.model):
            yield {name: tensor.to(self.packed.runtime.device) for name, tensor in inputs.items()}

    def _answer(self, generated: list[int], request: Request) -> Answer:
        tokens = self.until_stop(generated)
        if len(tokens) < len(generated):  # `generate` also pads with a stop token, after any row that has ended.
            return Answer(tokens, "stop")
        settings = self.settings or {}
        # Of the settings that end an answer before its limit, only `max_time` is a limit itself.
        was_ended = len(tokens) < request.limit and not settings.get("max_time")
        return Answer(tokens, "stop" if was_ended or self._ends_in_stop_string(tokens) else "length")

    def _ends_in_stop_string(self, tokens: list[int]) -> bool:
        if not self.settings or not (strings := self.settings.get("stop_strings")):
            return False
        text = self.settings["tokenizer"].decode(tokens)
        return any(string in text for string in ([strings] if isinstance(strings, str) else strings))

    def _require_finite_logits(self, model: torch.nn.Module, arguments: object, output: Any) -> None:
        if not output.logits[:, -1].amax(-1).isfinite().all():
            raise not_finite_error(self.packed.runtime)

    def check_model(self) -> None:
        """Finish the tests of how the model can be decoded. Call this while it is in fp32, and before it is sharded."""
        self.takes_left_padding()

    def _plain_sampling(self) -> Sampling | None:
        """Return the distribution that the settings ask for, or None if they need more of `generate` than that."""
        if self.settings is None:
            return Sampling(0.0)
        defaults = default_generation_settings()
        given = {
            name: value
            for name, value in {**self.model.generation_config.to_diff_dict(), **self.settings}.items()
            if not (name.startswith("_") or name in (*_WITHOUT_EFFECT, *_SPECIAL_TOKENS) or value is None)
        }
        if any(value not in (defaults.get(name), False) for name, value in given.items() if name not in _SAMPLING):
            return None
        is_sampled, temperature, top_p, top_k = (given.get(name, defaults[name]) for name in _SAMPLING)
        if not is_sampled:
            return Sampling(0.0)
        is_valid = temperature > 0 and 0 <= top_p <= 1 and top_k >= 0  # Otherwise `generate` says what is wrong.
        return Sampling(temperature, top_p, top_k) if is_valid else None

    def until_stop(self, tokens: list[int]) -> list[int]:
        """Return the tokens before the first stop token."""
        return list(takewhile(lambda token: token not in self.stop_tokens, tokens))

    @property
    def _is_padding_sensitive(self) -> bool:
        return any(map(self._setting, _PADDING_SENSITIVE))

    def _setting(self, name: str) -> Any:
        """Return the value that `generate` takes from the call or from the model, or None."""
        if self.settings is None:
            return None
        return self.settings.get(name, getattr(self.model.generation_config, name, None))

    def takes_left_padding(self) -> bool:
        """Return whether left padding leaves the model's logits unchanged. This is tested once for each model.

        Some recurrent models ignore the attention mask, and some models count positions from the first column.
        """
        if self.sampler.decoder is not Decoder:
            return self.sampler.decoder.pads
        if self.packed.plan not in _takes_left_padding:
            _takes_left_padding[self.packed.plan] = self._test_left_padding()
        return _takes_left_padding[self.packed.plan]

    @true_fp32()
    def _test_left_padding(self) -> bool:
        if self.packed.packing == "single":
            return False
        long, *_, short = probe_sequences(self.model)
        padded = self._generate([long, short], 2, None, output_logits=True)
        alone = self._generate([short], 2, None, output_logits=True)
        return all(is_close(one[-1], other[-1]) for one, other in zip(padded.logits, alone.logits, strict=False))

    def _generate(
        self, prompts: Sequence[Tokens], limit: int, settings: Mapping[str, Any] | None, **options: object
    ) -> Any:
        from transformers import GenerationConfig

        device = self.packed.runtime.device
        tensors = {name: torch.from_numpy(array).to(device) for name, array in left_padded(prompts).items()}
        # The model's generation config fills in whatever a call leaves open, so greedy decoding must replace it.
        config = GenerationConfig(do_sample=False) if settings is None else copy.copy(self.model.generation_config)
        config.max_length = None
        config.max_new_tokens = limit
        config.use_cache = True
        config.num_return_sequences = 1
        config.return_dict_in_generate = True
        config.eos_token_id = self.stop_tokens or None
        config.pad_token_id = self.stop_tokens[0] if self.stop_tokens else 0
        if self.packed.vision is not None:
            config.suppress_tokens = [*(config.suppress_tokens or ()), self.packed.vision.token]
        with replacing(self.model, "generation_config", config):
            return self.model.generate(**tensors, **(settings or {}), **options)
