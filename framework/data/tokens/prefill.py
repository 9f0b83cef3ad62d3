"""Renders an assistant's turn that a row has begun, and that the model is to continue."""

from dataclasses import replace

from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import REASONING_KEYS
from framework.data.layouts.values import RowError
from framework.data.tokens.template import TEMPLATE_ADVICE, Template, Turn
from framework.data.tokens.thinking import REASONING_MARKERS

# It stands where the model will go on, and keeps the template from trimming the spaces before that place.
_REST = "RestOfTheTurn"


def prefilled_turn(template: Template, dialogue: Dialogue) -> Turn:
    """Return the generation prompt of the dialogue's last message, and as much of that message as has been written.

    The text is what would be trained of a whole answer that begins so.
    """
    *earlier, begun = dialogue.messages
    prompt = template.prompt(replace(dialogue, messages=earlier))
    content: str = begun["content"]
    reasoning: str = begun.get("reasoning", "")
    if not (content or reasoning):
        return Turn(prompt, "")
    for opener, closer in REASONING_MARKERS.items():
        # Templates take reasoning that never ends for an answer, and would write a block of their own before it.
        if not reasoning and content.rfind(opener) > content.rfind(closer):
            is_opened_twice = prompt.rstrip().endswith(opener) and content.lstrip().startswith(opener)
            return Turn(prompt, content.lstrip().removeprefix(opener).lstrip("\n") if is_opened_twice else content)
    rest = {"content": content + _REST} if content else dict.fromkeys(REASONING_KEYS, reasoning + _REST)
    turn = template.turn(replace(dialogue, messages=[*earlier, begun | rest]), len(earlier))
    written, found, _ = turn.answer.rpartition(_REST)
    if not found or reasoning.strip() not in written:
        raise RowError(f"the chat template leaves out the assistant's turn that ends the prompt. {TEMPLATE_ADVICE}")
    return Turn(prompt, written)
