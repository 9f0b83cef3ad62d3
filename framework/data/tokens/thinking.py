"""Handles templates whose generation prompt opens or closes a reasoning block, unlike their finished turns."""

import re

from framework.data.layouts.messages import Message
from framework.data.layouts.values import RowError

# The text that opens a reasoning block in each family of templates, and the text that closes it.
REASONING_MARKERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
}


def continuation(prompt: str, rendered: str, message: Message) -> str | None:
    """Return the text that the model must generate after `prompt` to give `message`, or None if that is unclear.

    Args:
        prompt: The messages before `message`, rendered with the generation prompt.
        rendered: The messages up to and including `message`, rendered without it.
        message: The assistant's turn.
    """
    if rendered.startswith(prompt):
        return rendered[len(prompt) :]
    for opener, closer in REASONING_MARKERS.items():
        opens = re.escape(opener)
        closes = re.escape(closer)
        # The prompt may end with an open block, an empty block, or only the closer.
        ending = re.search(rf"({opens}\s*({closes}\s*)?|{closes}\s*)\Z", prompt[-64:])
        if ending is None or not rendered.startswith(prompt.removesuffix(ending[0])):
            continue
        turn = rendered[len(prompt) - len(ending[0]) :]
        if closer in ending[0]:
            return _after_closed_block(turn, opener, closer)
        return _after_open_block(turn, message, opener, closer, newline="\n" if prompt.endswith("\n") else "")
    return None


def _after_closed_block(turn: str, opener: str, closer: str) -> str:
    reasoning, was_closed, answer = turn.rpartition(closer)
    if reasoning.replace(opener, "").strip():
        raise RowError(
            "the row has reasoning, and the chat template's generation prompt turns reasoning off. Remove it, "
            'or set preprocessor.chat_template_kwargs={"enable_thinking": true}.'
        )
    return answer.lstrip("\n") if was_closed else answer


def _after_open_block(turn: str, message: Message, opener: str, closer: str, newline: str) -> str:
    # The model finds the block open, so it must close it, after its reasoning if the row has any.
    inline_reasoning = message["content"].rpartition(closer)[0].replace(opener, "", 1)
    reasoning = inline_reasoning.strip() or message.get("reasoning", "").strip()
    if reasoning:
        reasoning += newline
    _, was_closed, answer = turn.rpartition(closer)
    if not was_closed:
        answer = newline + newline + answer.lstrip()
    return reasoning + closer + answer
