"""Answers prompts from the terminal or from stdin, and prints each answer while it is generated."""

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
    """Prints generated text without its stop token, and with control characters escaped to protect the terminal."""

    def __init__(self, pipe: TextGenerationPipeline) -> None:
        super().__init__(pipe.tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stop_tokens = pipe.stop_tokens

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stop_tokens:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def converse(pipe: Pipeline, system_messages: list[Message], prompt: str | None) -> None:
    """Answer `prompt`, or else each line of stdin. At a terminal, an error or Ctrl-C ends only the current answer."""
    is_interactive = prompt is None and sys.stdin.isatty()
    if is_interactive:
        clear_hint = "/clear starts a new chat, and " if isinstance(pipe, ChatPipeline) else ""
        say(f"Type a text. {clear_hint}/exit or Ctrl-D leaves.")
    messages = system_messages
    texts = _read_lines(is_interactive) if prompt is None else [prompt]
    for text in texts:
        if text == "/clear" and prompt is None:
            messages = system_messages
            continue
        try:
            messages = _answer(pipe, messages, text)
        except UserError as error:
            if not is_interactive:
                raise
            say_error(f"error: {error}")
        except KeyboardInterrupt:  # The chat goes on without the interrupted turn.
            if not is_interactive:
                raise
            print()


def _read_lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
    with suppress(EOFError):
        while True:
            line = input("> " if is_interactive else "").strip()
            if line == "/exit":
                return
            if line:
                yield line


def _answer(pipe: Pipeline, messages: list[Message], text: str) -> list[Message]:
    """Print the answer to `text`, or its embedding, and return the chat's messages so far."""
    if isinstance(pipe, ChatPipeline):
        messages = [*messages, {"role": "user", "content": text}]
        reply = pipe({"messages": messages}, streamer=_Streamer(pipe))["message"]
        return [*messages, reply]
    if isinstance(pipe, TextGenerationPipeline):
        pipe(text, streamer=_Streamer(pipe))
    else:
        print(json.dumps(pipe(text)["text_embedding"][0].tolist()), flush=True)
    return messages
