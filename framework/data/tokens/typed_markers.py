"""Decides what a marker that is typed in a row means: text, the end of its answer, or a sign of a rendered chat."""

import re
from dataclasses import replace
from functools import cached_property

from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import Message
from framework.data.layouts.values import RowError
from framework.data.tokens.markers import Disguises
from framework.data.tokens.template import Template

# Rows hold these on purpose, for reasoning and tool calls, also where the template writes them too.
_ON_PURPOSE = re.compile(r"think|thought|reason|tool|function|call|answer|response|<\|channel>|<channel\|>", re.I)
_ENDS = re.compile(r"end.?of.?(text|turn|sentence)|\b(eos|eot|eom)(_id)?\b", re.I)
_MIN_HEADER_LENGTH = 4
_BEGINS = re.compile(r"(begin|start).?of.?(text|sentence)", re.I)


class TypedMarkers:
    """The turn markers of a template and its tokenizer.

    They are the added tokens that the template writes around turns, and those that begin, end or pad a text. The
    `placeholder` of images counts as one. Any other added token is a word of the vocabulary, which a row may use.
    """

    def __init__(self, template: Template, placeholder: int | None = None) -> None:
        self.placeholder = placeholder
        self.template = template
        self.tokenizer = template.tokenizer
        self._added = set(template.vocabulary.added_tokens.values())

    @cached_property
    def disguises(self) -> Disguises:
        """The forms in which these markers pass through the template as text."""
        # A token that is a plain word, such as a role's name, is that word in a text too.
        around_turns = {one for one in self.template.turn_tokens if not (one.isalnum() or _ON_PURPOSE.search(one))}
        named = {self.tokenizer.bos_token, *filter(_BEGINS.search, self._added)} & self._added
        if self.placeholder in self.template.vocabulary.added_tokens:
            named.add(self.template.vocabulary.added_tokens[self.placeholder])
        return Disguises(around_turns | named | set(self._ends))

    def as_text(self, dialogue: Dialogue) -> tuple[Dialogue, bool]:
        """Return the dialogue with its typed markers disguised, and whether it has any besides the ends of answers."""
        parts = [dialogue.messages, dialogue.tools, dialogue.template_options.get("documents")]
        if not self.disguises.is_typed_in(parts):
            return dialogue, False
        parts[0] = list(map(self._without_end, dialogue.messages))
        messages, tools, documents = self.disguises.applied(parts)
        options = {**dialogue.template_options, "documents": documents} if documents else dialogue.template_options
        changed = replace(dialogue, messages=messages, tools=tools, template_options=options)
        return changed, self.disguises.is_typed_in(parts)

    def plain_as_text(self, text: str) -> tuple[str, bool]:
        """Do as `as_text` does for a text that takes no template. A marker at its end ends it."""
        if not self.disguises.is_typed_in(text):
            return text, False
        body = self.without_end(text)
        end = (self.tokenizer.eos_token or "") if len(body) < len(text) else ""
        return self.disguises.applied(body) + end, self.disguises.is_typed_in(body)

    def is_rendered(self, text: str) -> bool:
        """Return whether a text is a chat in the template's own form, or without a template begins with a token."""
        begins_with_token = text.lstrip().startswith(tuple(self._added))
        if not self.tokenizer.chat_template:
            return begins_with_token
        header = "".join(self.template.answer_header.split())
        # A header with a token in it may also be typed inside a question, which then does not begin as a chat does.
        begins_as_chat = begins_with_token or text.lstrip().startswith(self.template.openings)
        if not begins_as_chat and any(token in header for token in self._added):
            return False
        return len(header) >= _MIN_HEADER_LENGTH and header in "".join(text.split())

    def is_formatted(self, document: str) -> bool:
        """Return whether a document's author has written its tokens: it is a chat, or begins with the start token."""
        start = self.tokenizer.bos_token
        has_start = bool(start) and document.startswith(start) and start not in self.template.answer_header
        return has_start or self.is_rendered(document)

    def without_end(self, answer: str) -> str:
        """Return an answer without the markers that end it, however many they are."""
        end = len(answer)
        while True:
            last = end
            while last and answer[last - 1].isspace():
                last -= 1
            marker = next((marker for marker in self._ends if answer.endswith(marker, 0, last)), None)
            if marker is None:
                return answer[:end]
            end = last - len(marker)

    def _without_end(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        return {**message, "content": self.without_end(message["content"])}

    @cached_property
    def _ends(self) -> list[str]:
        """The markers that end an answer or a text."""
        try:
            stops = [self.template.vocabulary.added_tokens[token] for token in self.template.stop_tokens]
        except RowError:
            stops = []
        named = {self.tokenizer.eos_token, self.tokenizer.pad_token, *filter(_ENDS.search, self._added)}
        # A template may end a call with its closing tag, which a row that writes its calls out holds on purpose.
        return sorted({*stops[:1], *(stop for stop in stops if stop.startswith("<|"))} | (named & self._added))
