"""Tells from a chat template whether the model will reason before it answers."""

import re

from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.values import RowError
from framework.data.tokens.template import Template
from framework.data.tokens.thinking import REASONING_MARKERS

_MENTION = re.compile(r"think|thought|reasoning_", re.IGNORECASE)
_SWITCHES = "enable_thinking", "thinking"


def expects_reasoning(template: Template) -> bool:
    """Return whether the template knows of reasoning, and under its options leaves that on."""
    source = re.sub(r"\{#.*?#\}", "", str(template.tokenizer.chat_template or ""), flags=re.DOTALL)
    if not _MENTION.search(source):
        return False

    def prompt(**options: bool) -> str:
        return template.prompt(Dialogue([{"role": "user", "content": "Why?"}], template_options=options)).rstrip()

    try:
        given = prompt()
        is_off = any(prompt(**{switch: False}) == given != prompt(**{switch: True}) for switch in _SWITCHES)
    except RowError:
        return True
    return not (is_off or given.endswith(tuple(REASONING_MARKERS.values())))
