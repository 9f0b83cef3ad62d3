"""Answers prompts from the terminal or from stdin, and prints each answer while it is generated."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.cli.infer.images import content_with, read_picture
from framework.cli.infer.streamer import Streamer
from framework.core import UserError, warn
from framework.core.console import printable, say, say_error
from framework.data.images.picture import Picture
from framework.data.layouts.messages import Message
from framework.pipelines import ChatPipeline, Pipeline, TextClassificationPipeline, TextGenerationPipeline


def converse(
    pipe: Pipeline, system_messages: list[Message], prompt: str | None, pictures: Sequence[Picture] = ()
) -> None:
    """Answer `prompt`, or else each line of stdin. At a terminal, an error or Ctrl-C ends only the current answer.

    The `pictures` go with the first message of each chat, or outside a chat with each text.
    """
    sees = pipe.image_processor is not None
    is_interactive = prompt is None and sys.stdin.isatty()
    if is_interactive:
        clear_hint = "/clear starts a new chat, and " if isinstance(pipe, ChatPipeline) else ""
        image_hint = "/image FILE adds an image to the next one. " if sees else ""
        say(f"Type a text. {image_hint}{clear_hint}/exit or Ctrl-D leaves.")
    for field, template in pipe.manifest.get("templates", {}).items():
        if field in ("prompt", "text", "query", "instruction", "question"):
            warn(f"in training, '{field}' was written as {template!r:.200}. Type it in that form, or use --input.")
    messages = system_messages
    waiting = list(pictures)
    texts = _read_lines(is_interactive) if prompt is None else [prompt]
    for text in texts:
        if text == "/clear" and prompt is None:
            messages = system_messages
            waiting = list(pictures)
            continue
        try:
            if text.startswith("/image ") and prompt is None:
                if not sees:
                    raise UserError("/image: this model, or this task, takes no images. Choose one that does.")
                waiting.append(read_picture(Path(text.removeprefix("/image ").strip(" '\"")), "/image"))
                continue
            is_result = bool(_open_calls(messages))
            messages = _answer(pipe, messages, text, waiting)
            if not is_result:
                waiting = [] if isinstance(pipe, ChatPipeline) else list(pictures)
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


def _answer(pipe: Pipeline, messages: list[Message], text: str, pictures: Sequence[Picture]) -> list[Message]:
    """Print the answer to `text`, its classes or its embedding, and return the chat's messages so far."""
    if isinstance(pipe, ChatPipeline):
        return _chat(pipe, messages, text, pictures)
    if isinstance(pipe, TextGenerationPipeline):
        _generated(pipe, {"text": text, "images": list(pictures)} if pictures else text, streamer=Streamer(pipe))
    elif isinstance(pipe, TextClassificationPipeline):
        print(printable(json.dumps(pipe(text), ensure_ascii=False)), flush=True)
    else:
        print(json.dumps(pipe(text)["text_embedding"][0].tolist()), flush=True)
    return messages


def _generated(pipe: Pipeline, one: object, **options: object) -> dict[str, Any]:
    """Return the pipeline's result, and say so if the answer was cut off or holds a broken call."""
    result = pipe(one, **options)
    if result.get("finish_reason") == "length":
        say("(finish_reason: length. The answer was cut off at max_new_tokens, or at the end of the model's context.)")
    if result.get("call_error"):
        say(f"({printable(result['call_error'])})")
    return result


def _open_calls(messages: list[Message]) -> list[Message]:
    open_calls: list[Message] = []
    for message in messages:  # A reply opens its calls, and each later message answers the first one that is open.
        open_calls = message.get("tool_calls", []) if message["role"] == "assistant" else open_calls[1:]
    return open_calls


def _chat(pipe: ChatPipeline, messages: list[Message], text: str, pictures: Sequence[Picture]) -> list[Message]:
    """Print the reply, with each call as a line of JSON. No call is run: the next lines of input are their results."""
    if open_calls := _open_calls(messages):
        result = {"role": "tool", "name": open_calls[0]["function"]["name"], "content": text}
        messages = [*messages, result | ({"tool_call_id": open_calls[0]["id"]} if open_calls[0].get("id") else {})]
        if len(open_calls) > 1:
            return messages
    else:
        messages = [*messages, {"role": "user", "content": content_with(text, pictures)}]
    if not pipe.defaults.get("tools"):
        return [*messages, _generated(pipe, {"messages": messages}, streamer=Streamer(pipe))["message"]]
    reply = _generated(pipe, {"messages": messages})["message"]
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls", [])]
    print(printable("\n".join(filter(None, [reply["content"], *calls]))), flush=True)
    if calls and sys.stdin.isatty():
        say("Type the result of each call on a line.")
    return [*messages, reply]
