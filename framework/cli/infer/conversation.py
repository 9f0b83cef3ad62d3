"""Answers what is typed, a token at a time as it is generated."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import TextStreamer

from framework.core.console import printable, say, say_error
from framework.core.errors import UserError
from framework.data.layouts.dialogue import Message
from framework.pipelines import ChatPipeline, Pipeline, TextGenerationPipeline


class _Streamer(TextStreamer):
    """A model's text must not steer the terminal, and its stop token is no part of it."""

    def __init__(self, pipe: TextGenerationPipeline) -> None:
        super().__init__(pipe.tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stop_tokens = pipe.stop_tokens

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stop_tokens:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def converse(pipe: Pipeline, opening: list[Message], prompt: str | None) -> None:
    """Answer `prompt`, or else each line of stdin."""
    is_typed = prompt is None and sys.stdin.isatty()
    if is_typed:
        say(f"Type a text. {'/clear starts a new chat, and ' * isinstance(pipe, ChatPipeline)}/exit or Ctrl-D leaves.")
    messages = opening
    for text in _lines(is_typed) if prompt is None else [prompt]:
        if text == "/clear" and prompt is None:
            messages = opening
            continue
        try:
            messages = _answer(pipe, messages, text)
        except UserError as error:
            if not is_typed:
                raise
            say_error(f"error: {error}")
        except KeyboardInterrupt:  # It ends the answer, and the chat goes on without that turn.
            if not is_typed:
                raise
            print()


def _lines(is_typed: bool) -> Iterator[str]:
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) != "/exit":
            if line:
                yield line


def _answer(pipe: Pipeline, messages: list[Message], text: str) -> list[Message]:
    """Returns the chat so far."""
    if isinstance(pipe, ChatPipeline):
        asked = [*messages, {"role": "user", "content": text}]
        return [*asked, pipe({"messages": asked}, streamer=_Streamer(pipe))["message"]]
    if isinstance(pipe, TextGenerationPipeline):
        pipe(text, streamer=_Streamer(pipe))
    else:
        print(json.dumps(pipe(text)["text_embedding"][0].tolist()), flush=True)
    return messages
