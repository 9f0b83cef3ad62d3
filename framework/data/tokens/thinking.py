"""Templates whose generation prompt opens or closes a block of reasoning in a way that their finished turns do not."""

import re

from framework.data.layouts.dialogue import Message, RowError

MARKERS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
}


def continuation(prompt: str, whole: str, message: Message) -> str | None:
    """What the model must generate after `prompt` to give the turn that ends `whole`. None if that is unclear."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    for opener, closer in MARKERS.items():
        opens, closes = re.escape(opener), re.escape(closer)
        ending = re.search(rf"({opens}\s*({closes}\s*)?|{closes}\s*)\Z", prompt[-64:])
        if ending is None or not whole.startswith(header := prompt[: -len(ending[0])]):
            continue
        thought, was_closed, body = whole[len(header) :].rpartition(closer)
        if closer in ending[0]:
            if thought.replace(opener, "").strip():
                raise RowError(
                    "the row has reasoning, and the chat template's generation prompt turns reasoning off. Remove it, "
                    'or set preprocessor.chat_template_kwargs={"enable_thinking": true}.'
                )
            return body.lstrip("\n") if was_closed else body
        # The model finds the block open, so it must close it, after its reasoning if the row has any.
        written = message["content"].rpartition(closer)[0].replace(opener, "", 1)
        reasoning = (written.strip() or message.get("reasoning", "")).strip()
        newline = "\n" * prompt.endswith("\n")
        return f"{reasoning}{newline * bool(reasoning)}{closer}{body if was_closed else 2 * newline + body.lstrip()}"
    return None
