"""Generating text. A prompt gets the tokens that it would have in training."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from framework.core.config.schema import Generation
from framework.core.errors import UserError, first_line, suggest
from framework.data import Dialogue, Encoder, RowError
from framework.data.layouts.dialogue import kind_of, read_messages, read_text, read_tools
from framework.models import Generator, LabelScorer, PackedModel
from framework.models.export.manifest import PIPELINE
from framework.models.forward.probe import rope_switch
from framework.ops.tree import Tokens
from framework.pipelines.base import PIPELINES, Pipeline, count_option

_OWN_OPTIONS = "batch_size", "chat_template_kwargs", "use_template", "max_length", "max_new_tokens", "eos_token_id"
_OBJECTS = "streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"


@PIPELINES.register_module("text-generation", PIPELINE)
class TextGenerationPipeline(Pipeline):
    """Takes text, or `{"text": ...}`, and gives `text`: what the model adds to it."""

    model_type = "causal-lm"

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self.manifest.get("chat_template_kwargs"))

    def pack(self, model: Any) -> PackedModel:
        is_alone = rope_switch(self.source.config.get_text_config()) is not None
        scorer = LabelScorer(model, self.runtime, "single" if is_alone else "padded", None)
        Generator(scorer, [], None).takes_left_padding()
        return scorer

    def dialogue(self, one: Any, template_options: Mapping[str, Any]) -> Dialogue:
        text = one.get("text") if isinstance(one, Mapping) else one
        if not isinstance(text, str):
            raise RowError(f'expected text or {{"text": ...}}, got {kind_of(one)}. Messages are for the task chat.')
        return Dialogue([{"role": "user", "content": read_text(text, "text")}], 0, None, template_options, True)

    def preprocess(self, one: Any, options: dict[str, Any]) -> Tokens:
        dialogue = self.dialogue(one, options.get("chat_template_kwargs") or {})
        ids = self.encoder.prompt(dialogue, as_it_is=not options.get("use_template", True))
        if not ids:
            raise RowError("the prompt is empty. Give some text.")
        if (limit := self._positions(options)) and len(ids) >= limit:
            raise RowError(f"the prompt has {len(ids):,} tokens, which leaves no room within {limit:,}. Shorten it.")
        return np.array(ids, np.int32)

    def forward(self, prepared: list[Any], options: dict[str, Any]) -> list[dict[str, Any]]:
        return [self.result(text) for text in self.complete(prepared, options)]

    def result(self, text: str) -> dict[str, Any]:
        return {"text": text}

    @cached_property
    def stop_tokens(self) -> list[int]:
        return [*self.manifest.get("stop_tokens", []), *self.encoder.stop_tokens]

    def complete(self, prompts: Sequence[Tokens], options: Mapping[str, Any]) -> list[str]:
        """The text that follows each of `prompts`, which are tokens."""
        asked = options.get("eos_token_id")
        stops = [*self.stop_tokens, *(asked if isinstance(asked, list) else [asked])]
        generator = Generator(self.packed, stops, self._positions(options), self._settings(options))
        wanted = (
            count_option(options, "max_new_tokens") or count_option(options, "max_length") or Generation.max_new_tokens
        )
        most_rows = 1 if options.get("streamer") else count_option(options, "batch_size")
        try:
            answers = generator(prompts, wanted, self.runtime.default_max_tokens, most_rows)
        except (TypeError, ValueError) as error:
            raise UserError(f"cannot generate with these arguments: {first_line(error)}") from None
        return [self._decoded(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]

    def _decoded(self, prompt: Tokens, answer: list[int]) -> str:
        """Some tokenizers drop the space before the first word that they decode."""
        tail = prompt[-4:].tolist()
        before, whole = (self.tokenizer.decode(ids, skip_special_tokens=True) for ids in (tail, tail + answer))
        alone = self.tokenizer.decode(answer, skip_special_tokens=True)
        return f" {alone}" if before and whole == f"{before} {alone}" else alone

    def _positions(self, options: Mapping[str, Any]) -> int | None:
        asked = None if options.get("max_new_tokens") else count_option(options, "max_length")
        return min(filter(None, (asked, self.source.positions)), default=None)

    def _settings(self, options: Mapping[str, Any]) -> dict[str, Any]:
        from transformers import GenerationConfig

        known = [*_OWN_OPTIONS, *_OBJECTS, *(name for name in vars(GenerationConfig()) if not name.startswith("_"))]
        for name in options:
            if name not in known:
                raise UserError(f"{name}: generation takes no such argument. {suggest(name, known)}")
        if options.get("num_return_sequences", 1) != 1 or options.get("return_dict_in_generate") is False:
            raise UserError("num_return_sequences: an input has one answer, as text. For more, list it several times.")
        settings = {name: value for name, value in options.items() if name not in (*_OWN_OPTIONS, "pad_token_id")}
        if settings.get("temperature") == 0:  # As servers take it.
            del settings["temperature"]
            settings["do_sample"] = False
        elif any(name in settings for name in ("temperature", "top_p", "top_k", "min_p")):
            settings.setdefault("do_sample", True)
        return settings | ({"tokenizer": self.tokenizer} if settings.get("stop_strings") else {})


@PIPELINES.register_module("chat", PIPELINE)
class ChatPipeline(TextGenerationPipeline):
    """Takes `messages`, with optional `tools`, and gives `message`: the assistant's next one."""

    def is_one_input(self, inputs: Sequence[Any]) -> bool:
        return bool(inputs) and all(isinstance(item, Mapping) and "role" in item for item in inputs)

    def dialogue(self, one: Any, template_options: Mapping[str, Any]) -> Dialogue:
        row = one if isinstance(one, Mapping) else {"messages": one}
        if row.get("messages") is None:
            raise RowError("""field 'messages' is missing. Give {"messages": [{"role": "user", "content": ...}]}.""")
        messages = read_messages(row["messages"], "messages", "user")
        if messages[-1]["role"] == "assistant":
            raise RowError("field 'messages' already ends with an answer. End it with the user's turn.")
        if not self.tokenizer.chat_template:
            raise RowError("this model has no chat template. Use the task text-generation.")
        return Dialogue(
            messages,
            0,
            read_tools(row.get("tools"), "tools"),
            {**template_options, **(row.get("chat_template_kwargs") or {})},
        )

    def result(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}
