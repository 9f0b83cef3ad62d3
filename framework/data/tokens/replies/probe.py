"""Renders small replies with a chat template, to show how it writes their parts."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile

from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import REASONING_KEYS, Message
from framework.data.layouts.values import RowError
from framework.data.tokens.encoder import Encoder
from framework.data.tokens.replies.markup import TAG
from framework.data.tokens.thinking import REASONING_MARKERS

ANSWER = "probeanswer"
REASONING = "probereasoning"
NAME = "probe_tool"
CALL_ID = "probecall"  # Mistral's templates want nine characters.
TEXT_KEY = "probetext"
TEXT_VALUE = "probevalue"
NUMBER_KEY = "probewhole"  # Some templates sort the arguments, and this one stays second.
NUMBER_VALUE = 271828
FUNCTION = {"name": NAME, "arguments": {TEXT_KEY: TEXT_VALUE, NUMBER_KEY: NUMBER_VALUE}}
CALL = {"id": CALL_ID, "type": "function", "function": FUNCTION}
_DESCRIPTION = "Probes the template."
_PROPERTIES = {
    TEXT_KEY: {"type": "string", "description": "A text."},
    NUMBER_KEY: {"type": "integer", "description": "A number."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
THOUGHT = dict.fromkeys(REASONING_KEYS, REASONING)
_QUESTION = "probequestion"
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_TAG_OR_CHARACTER = re.compile(rf"{TAG.pattern}|.", re.DOTALL)
_REASONING_MARKER = re.compile("|".join(map(re.escape, [*REASONING_MARKERS, *REASONING_MARKERS.values()])))


class Probe:
    """The texts that the chat template of `encoder` writes after a question. Each is "" if the template refuses it."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    @cached_property
    def header(self) -> str:
        """What stands between a question and any reply."""
        texts = [self.after_question([]), self._turn({"content": ANSWER}), self._turn({"content": ANSWER, **THOUGHT})]
        columns = zip(*(_TAG_OR_CHARACTER.findall(text) for text in texts if text), strict=False)
        shared = "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
        return _REASONING_MARKER.split(shared)[0]

    @cached_property
    def hides_tools(self) -> bool:
        """Whether the template renders a prompt with tools, and leaves them out."""
        prompt = self.rendered([], TOOLS)
        return bool(prompt) and _DESCRIPTION not in prompt

    def reply(self, fields: Message) -> str:
        """Return the text of an assistant's message with these fields, up to the token that ends it."""
        text = self._turn(fields).removeprefix(self.header)
        last = max(text.rfind(word) for word in (ANSWER, str(NUMBER_VALUE)))
        stops = filter(None, (self._encoder.tokenizer.decode([token]) for token in self._encoder.stop_tokens))
        return text[: min((end for stop in stops if (end := text.find(stop, max(last, 0))) >= 0), default=None)]

    def after_question(self, messages: Sequence[Message], tools: Sequence[Mapping[str, object]] | None = None) -> str:
        """Return the part of `rendered` that follows the question."""
        return self.rendered(messages, tools).partition(_QUESTION)[2]

    def rendered(self, messages: Sequence[Message], tools: Sequence[Mapping[str, object]] | None = None) -> str:
        """Render a question and then `messages`, with a generation prompt unless the last one is the assistant's."""
        template = self._encoder.template
        if not template.tokenizer.chat_template:
            return ""
        render = template.whole if messages and messages[-1]["role"] == "assistant" else template.prompt
        question = {"role": "user", "content": _QUESTION}
        for start in ([question], [{"role": "system", "content": "Probe"}, question]):  # Some insist on the latter.
            try:
                return render(Dialogue([*start, *messages], 0, list(tools) if tools else None, _THINKING_ON))
            except RowError:
                continue
        return ""

    def _turn(self, fields: Message) -> str:
        return self.after_question([{"role": "assistant", **fields}], TOOLS if "tool_calls" in fields else None)
