"""The pipelines that generate text. A prompt gets the tokens that it would have in training."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from framework.config.schema import Generation
from framework.core import Model, UserError, first_line, suggest, warn
from framework.data import Dialogue, Encoder, RowError, TokenSequence, read_messages, read_text
from framework.data.images.picture import PlacedImage
from framework.data.layouts.image_fields import with_own_images
from framework.data.layouts.tools import read_tools
from framework.data.layouts.values import kind_of
from framework.data.tokens.as_trained import encoder_as_trained
from framework.data.tokens.replies import ReplyParser
from framework.generation.decoding_weights import store_by_columns
from framework.generation.generator import Answer, Generator
from framework.generation.memory_estimate import GenerationMemory
from framework.models import PackedModel
from framework.models.forward.heads import FullLogitsHead
from framework.models.forward.image_check import plan_with_images
from framework.models.forward.probe import find_packing
from framework.models.forward.tree_support import rope_switch, sparse_parts
from framework.models.manifest import PIPELINE
from framework.models.patches.recurrent import find_mixers
from framework.models.patches.sparse import enable_sparse_attention
from framework.models.vision.inputs import Shown
from framework.ops import Tokens
from framework.pipelines.base import PIPELINES, Pipeline, count_option

Prompt = Tokens | TokenSequence
"""A prompt's token ids or, if it has images, a sequence that holds both."""
# The pipeline applies these options itself, and passes the others on to transformers' `generate`.
_PIPELINE_OPTIONS = (
    "batch_size",
    "chat_template_kwargs",
    "use_template",
    "max_length",
    "max_new_tokens",
    "eos_token_id",
    "seed",
)
# `generate` takes these beside the fields of its `GenerationConfig`.
_GENERATE_ARGUMENTS = "streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"
_SAMPLING_OPTIONS = "temperature", "top_p", "top_k", "min_p"
_SEVERAL_ANSWERS = "an input has one answer. For more, list it several times, or give espalier infer --samples."
# The names that OpenAI's API and vLLM have for what is done otherwise here.
_SERVERS_OPTIONS = {
    "n": _SEVERAL_ANSWERS,
    "max_tokens": "here it is called max_new_tokens.",
    "max_completion_tokens": "here it is called max_new_tokens.",
    "stop": "here it is called stop_strings.",
}


@PIPELINES.register_module("text-generation", PIPELINE)
class TextGenerationPipeline(Pipeline):
    """Takes text, or `{"text": ...}`, and gives `text`: what the model adds to it.

    `finish_reason` is `stop` if the text has ended, and `length` if a limit has cut it off.
    """

    model_type = "causal-lm"
    takes_images = True

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder that applies the chat template, with the options and the system prompt of the model's run."""
        return encoder_as_trained(Encoder, self.tokenizer, self.manifest, self.image_processor)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.encoder)

    def pack(self, model: Model) -> PackedModel:
        """Wrap the loaded model for generation, and find out whether its prompts can be batched."""
        # With LongRoPE, one long sequence would change the rotation of its whole batch.
        runs_singly = rope_switch(self.source.config.get_text_config()) is not None
        packed = PackedModel(model, self.runtime, "single" if runs_singly else "padded", FullLogitsHead())
        if any(sparse_parts(self.source.config.get_text_config())):
            enable_sparse_attention(model)
        if not runs_singly and not find_mixers(model):
            # Generating falls back to transformers' own cache, which needs no warning.
            plan = find_packing(packed, self.source.positions or 2**62, explain=lambda reason: None)
            if plan.packing == "tree" and plan.causal:
                packed.use_plan(plan)
        packed.use_plan(plan_with_images(packed, packed.plan, explain=lambda reason: None))
        store_by_columns(model, self.runtime)
        _ = self._memory  # It builds a model too, which must not happen in a call, beside another thread's loading.
        Generator(packed, [], None).check_model()
        return packed

    def dialogue(self, one: object, template_options: Mapping[str, Any]) -> Dialogue:
        """Convert one input to the dialogue that the model continues.

        Args:
            one: A text, or a mapping with the key `text`, and optionally `images`.
            template_options: The call's `chat_template_kwargs`.

        Returns:
            A dialogue of one user message.
        """
        text = one.get("text") if isinstance(one, Mapping) else one
        if not isinstance(text, str):
            raise RowError(f'expected text or {{"text": ...}}, got {kind_of(one)}. Messages are for the task chat.')
        dialogue = Dialogue([{"role": "user", "content": read_text(text, "text")}], 0, None, template_options, True)
        return with_own_images(one, dialogue) if isinstance(one, Mapping) else dialogue

    def preprocess(self, one: object, options: dict[str, Any]) -> Prompt:
        """Tokenize one input.

        Args:
            one: An input that `dialogue` accepts.
            options: The call's options. With `use_template=False`, the text is not put into the chat template.

        Returns:
            The prompt's token ids, an int32 array of shape `[tokens]`. With images, a `TokenSequence` of both.
        """
        dialogue = self.dialogue(one, options.get("chat_template_kwargs") or {})
        sequence = self.encoder.prompt_sequence(dialogue, as_it_is=not options.get("use_template", True))
        ids = sequence.input_ids
        if not len(ids):
            raise RowError("the prompt is empty. Give some text.")
        limit = self._length_limit(options)
        if limit and len(ids) >= limit:
            raise RowError(f"the prompt has {len(ids):,} tokens, which leaves no room within {limit:,}. Shorten it.")
        return sequence if sequence.images else ids

    def images_of(self, prepared: object) -> tuple[PlacedImage, ...]:
        prompt = prepared.ids if isinstance(prepared, _PromptWithTools) else prepared
        return prompt.images if isinstance(prompt, TokenSequence) else ()

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        answers = zip(prepared, self._generate(prepared, options), strict=True)
        return [
            self.result(self.text_of(prompt, tokens, options)) | {"finish_reason": reason}
            for prompt, (tokens, reason) in answers
        ]

    def text_of(self, prompt: Prompt, answer: list[int], options: Mapping[str, Any]) -> str:
        """Decode a whole or begun answer. After a chat template's prompt, its reasoning stands in `<think>` tags."""
        prompt = _ids_of(prompt)
        if options.get("use_template", True) and self.tokenizer.chat_template:
            return self._with_leading_space(prompt, answer, self._parser(prompt, answer, None).text)
        return self._decode(prompt, answer)

    def result(self, text: str) -> dict[str, Any]:
        """Return the result of one input, given the text that was generated for it."""
        return {"text": text}

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The ids of the tokens that end an answer: those that the export names, and those of the chat template."""
        return [*self.manifest.get("stop_tokens", []), *self.encoder.stop_tokens]

    def complete(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> list[str]:
        """Generate a continuation of each prompt.

        Args:
            prompts: The token ids of each prompt, with shape `[tokens]`, or what `preprocess` gives for images.
            options: Arguments of transformers' `generate`, and `batch_size`, which limits the prompts in one batch.
                `eos_token_id` adds to the model's stop tokens.

        Returns:
            The generated text of each prompt, without the prompt and without special tokens.
        """
        with self._lock:
            answers = self._generate(prompts, options)
        return [self._decode(ids, answer.tokens) for ids, answer in zip(map(_ids_of, prompts), answers, strict=True)]

    def draws_samples(self, options: Mapping[str, Any]) -> bool:
        """Return whether these options and the model's own settings sample, and do not decode greedily."""
        settings = self._generate_settings({name: value for name, value in options.items() if name != "tools"})
        return bool(settings.get("do_sample", self.model.generation_config.do_sample))

    def _generate(self, prompts: Sequence[Prompt], options: Mapping[str, Any]) -> list[Answer]:
        extra_stop_tokens = options.get("eos_token_id")
        if not isinstance(extra_stop_tokens, list):
            extra_stop_tokens = [extra_stop_tokens]
        stop_tokens = [*self.stop_tokens, *extra_stop_tokens]
        settings = self._generate_settings(options)
        generator = Generator(self.packed, stop_tokens, self._length_limit(options), settings, self._memory)
        max_new_tokens = (
            count_option(options, "max_new_tokens") or count_option(options, "max_length") or Generation.max_new_tokens
        )
        batch_size = 1 if options.get("streamer") else count_option(options, "batch_size")
        free = self.runtime.free_memory() // (settings.get("num_beams") or 1)
        seeds = _seeds(options.get("seed"), len(prompts))
        try:
            return generator.answers(prompts, max_new_tokens, self.runtime.default_max_tokens, batch_size, free, seeds)
        except (TypeError, ValueError) as error:
            raise UserError(f"cannot generate with these arguments: {first_line(error)}") from None

    @cached_property
    def _memory(self) -> GenerationMemory:
        mark = None if self.runtime.precision == "fp32" else self._mark_half_precision
        return GenerationMemory(self.source.meta_model, self.runtime.dtype, mark)

    def _decode(self, prompt: Tokens, answer: list[int]) -> str:
        return self._with_leading_space(prompt, answer, self.tokenizer.decode(answer, skip_special_tokens=True))

    def _with_leading_space(self, prompt: Tokens, answer: list[int], text: str) -> str:
        """Restore the space that some tokenizers drop from the first word of an answer's text."""
        context_ids = prompt[-4:].tolist()
        context = self.tokenizer.decode(context_ids, skip_special_tokens=True)
        in_context = self.tokenizer.decode(context_ids + answer, skip_special_tokens=True)
        return f" {text}" if context and in_context == f"{context} {text}" else text

    def _length_limit(self, options: Mapping[str, Any]) -> int | None:
        """Return the limit on the tokens of a prompt and its answer. `max_new_tokens` overrides `max_length`."""
        max_length = None if options.get("max_new_tokens") else count_option(options, "max_length")
        return min(filter(None, (max_length, self.source.positions)), default=None)

    def _generate_settings(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Check the call's options, and return the arguments that go to transformers' `generate`."""
        from transformers import GenerationConfig

        config_fields = [name for name in GenerationConfig().to_dict() if not name.startswith("_")]
        known = [*_PIPELINE_OPTIONS, *_GENERATE_ARGUMENTS, *config_fields]
        for name in options:
            if name in _SERVERS_OPTIONS:
                raise UserError(f"{name}: {_SERVERS_OPTIONS[name]}")
            if name not in known:
                raise UserError(f"{name}: generation takes no such argument. {suggest(name, known)}")
        if options.get("num_return_sequences", 1) != 1:
            raise UserError(f"num_return_sequences: {_SEVERAL_ANSWERS}")
        if options.get("return_dict_in_generate") is False:
            raise UserError("return_dict_in_generate: a pipeline's result is always a dictionary. Remove it.")
        settings = {name: value for name, value in options.items() if name not in (*_PIPELINE_OPTIONS, "pad_token_id")}
        if settings.get("temperature") == 0:  # Inference servers take this to mean greedy decoding.
            del settings["temperature"]
            settings["do_sample"] = False
        elif any(name in settings for name in _SAMPLING_OPTIONS):
            settings.setdefault("do_sample", True)
        if stop_strings := settings.get("stop_strings", self.model.generation_config.stop_strings):
            settings |= {"stop_strings": stop_strings, "tokenizer": self.tokenizer}
        elif stop_strings is not None:
            settings["stop_strings"] = None
        return settings


def _ids_of(prompt: Prompt) -> Tokens:
    return Shown.of(prompt).ids


def seed_parts(seed: object) -> tuple[int, ...]:
    """Check a seed, which is a whole number or a tuple of them, and return its numbers."""
    parts = seed if isinstance(seed, tuple) else (seed,)
    if not parts or not all(type(part) is int and 0 <= part < 2**32 for part in parts):
        raise UserError(f"seed: expected a whole number from 0 to {2**32 - 1}, got {seed!r:.80}.")
    return parts


def _seeds(seed: object, count: int) -> list[tuple[int, ...]] | None:
    """Return the seed of each of `count` inputs, given one for the call or a list with one for each."""
    if seed is None:
        return None
    if not isinstance(seed, list):
        return [(*seed_parts(seed), index, 0) for index in range(count)]
    if len(seed) != count:
        raise UserError(f"seed: there are {len(seed):,} for {count:,} inputs. Give one for each, or a single number.")
    return list(map(seed_parts, seed))


class _PromptWithTools(NamedTuple):
    ids: Prompt
    tools: Sequence[Mapping[str, Any]] | None


@PIPELINES.register_module("chat", PIPELINE)
class ChatPipeline(TextGenerationPipeline):
    """Takes `messages`, with optional `tools` and `images`, and gives `message`: the assistant's next one.

    Its `content` is the answer, its calls are in `tool_calls`, and any reasoning is in `reasoning_content`. If a call
    cannot be read, it stays in the content, and the result's `call_error` says why.
    """

    @cached_property
    def _reads_calls(self) -> bool:
        if not self._parser.reads_calls:
            warn("this model's chat template writes no calls that can be read back, so they stay in a reply's text.")
        return self._parser.reads_calls

    def preprocess(self, one: object, options: dict[str, Any]) -> Any:
        """Tokenize one input. The option `tools` serves the inputs that have none of their own."""
        if options.get("tools") and not (isinstance(one, Mapping) and one.get("tools")):
            one = {**(one if isinstance(one, Mapping) else {"messages": one}), "tools": options["tools"]}
        if isinstance(one, Mapping) and isinstance(one.get("tools"), list | tuple):
            one = {**one, "tools": [_described(tool) for tool in one["tools"]]}
        ids = super().preprocess(one, options)
        tools = read_tools(one.get("tools"), "tools") if isinstance(one, Mapping) else None
        if tools and self._parser.hides_tools:
            raise RowError(
                "this model's chat template leaves out tools, so the model would never see them. Remove the tools, or "
                "use a model whose template has them, such as one trained with preprocessor.chat_template=chatml."
            )
        return _PromptWithTools(ids, tools) if tools else ids

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each input's reply, with its answer, reasoning and calls apart."""
        options = {name: value for name, value in options.items() if name != "tools"}
        prompts = [one if isinstance(one, _PromptWithTools) else _PromptWithTools(one, None) for one in prepared]
        answers = self._generate([ids for ids, _ in prompts], options)
        return [
            self._reply(prompt, tokens) | {"finish_reason": reason}
            for prompt, (tokens, reason) in zip(prompts, answers, strict=True)
        ]

    def _reply(self, prompt: _PromptWithTools, answer: list[int]) -> dict[str, Any]:
        ids = _ids_of(prompt.ids)
        reply = self._parser(ids, answer, prompt.tools if prompt.tools and self._reads_calls else None)
        if reply.message.keys() == {"role", "content"}:
            return self.result(self._with_leading_space(ids, answer, reply.message["content"]))
        message = {key: value for key, value in reply.message.items() if key != "call_error"}
        return {"message": message} | ({"call_error": reply.call_error} if reply.call_error else {})

    def is_one_input(self, inputs: Sequence[object]) -> bool:
        return bool(inputs) and all(isinstance(item, Mapping) and "role" in item for item in inputs)

    def dialogue(self, one: object, template_options: Mapping[str, Any]) -> Dialogue:
        """Convert one input to the dialogue that the model answers.

        Args:
            one: A list of messages, or a mapping with `messages` and optionally `tools`, `images` and
                `chat_template_kwargs`.
            template_options: The call's `chat_template_kwargs`, which those of the input override.

        Returns:
            The dialogue, which does not end with an assistant's message.
        """
        fields: Mapping[str, Any] = one if isinstance(one, Mapping) else {"messages": one}
        if fields.get("messages") is None:
            raise RowError("""field 'messages' is missing. Give {"messages": [{"role": "user", "content": ...}]}.""")
        messages = read_messages(fields["messages"], "messages", "user")
        if messages[-1]["role"] == "assistant":
            raise RowError("field 'messages' already ends with an answer. End it with the user's turn.")
        if not self.tokenizer.chat_template:
            raise RowError("this model has no chat template. Use the task text-generation.")
        options = {**template_options, **(fields.get("chat_template_kwargs") or {})}
        return with_own_images(fields, Dialogue(messages, 0, read_tools(fields.get("tools"), "tools"), options))

    def result(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}


def _described(tool: object) -> object:
    """Return the description of a function, as training offers it, and any other tool as it is."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool) if inspect.isroutine(tool) else tool
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise RowError(f"field 'tools' has a function that cannot be described: {error}") from None
