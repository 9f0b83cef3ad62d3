"""A chat template: what it puts around a turn, and each answer's text after its inference-time prompt."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from framework.core.errors import ConfigError, first_line
from framework.core.files import open_text
from framework.data.layouts.dialogue import Dialogue, Message, RowError
from framework.data.tokens.thinking import MARKERS, continuation
from framework.data.tokens.vocabulary import Vocabulary

_QUESTION, _ANSWER, _TOOL = "Probe question", "Probe answer", "probe_tool"
_CALL = {"id": "probecall", "type": "function", "function": {"name": _TOOL, "arguments": {}}}
_OTHER_TEMPLATE = "Change the row, or give another template in preprocessor.chat_template."


def read_template(value: str) -> str:
    """The Jinja text of `preprocessor.chat_template`, which is that or a file's name."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if "{{" not in value and "{%" not in value:
        if not Path(value).expanduser().is_file():
            raise ConfigError(f"preprocessor.chat_template: there is no file '{value}'. Give a Jinja file or its text.")
        with open_text(Path(value).expanduser()) as file:
            value = file.read()
    try:
        render_jinja_template([], chat_template=value)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"preprocessor.chat_template: not valid Jinja at line {error.lineno} ({error}).") from None
    return value


class Template:
    """`options` are for every row that does not set them itself."""

    def __init__(self, vocabulary: Vocabulary, options: Mapping[str, Any]) -> None:
        self.vocabulary, self.tokenizer, self.options = vocabulary, vocabulary.tokenizer, options

    def prompt(self, dialogue: Dialogue) -> str:
        """What the model is given to answer the whole of `dialogue`."""
        return self._render(dialogue, len(dialogue.messages), add_generation_prompt=True)

    def turn(self, dialogue: Dialogue, index: int) -> tuple[str, str]:
        """The prompt that message `index` would have at inference, and what must be generated after it."""
        message = dialogue.messages[index]
        prompt = self._render(dialogue, index, add_generation_prompt=True)
        whole = self._render(dialogue, index + 1, add_generation_prompt=False).removesuffix(self._unasked_prompt)
        answer = continuation(prompt, whole, message)
        if answer is None and (word := _last_word(dialogue.messages[index - 1])) and word in prompt:
            # The new turn has made the template rewrite an earlier one. From the last message on, the two agree.
            _, found, rest = whole.rpartition(prompt[prompt.rindex(word) :])
            answer = rest if found and not prompt.rstrip().endswith(word) else None
        if answer is None:
            raise RowError(
                f"the chat template does not render message {index + 1} as a continuation of its generation "
                f"prompt, which ends with {prompt[-40:]!r}. {_OTHER_TEMPLATE}"
            )
        _check_rendered(dialogue, index, prompt, answer)
        return prompt, answer

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The template's marker for the end of an answer, then any other with which it ends a tool call."""
        added = self.vocabulary.added_tokens
        ends = [token for token in self.vocabulary.ids(self._scaffold[2]) if token in added][:1]
        try:
            call = self.turn(self._probe({"content": "", "tool_calls": [_CALL]}), -1)[1] if ends else ""
        except RowError:
            call = ""
        ids = self.vocabulary.ids(call.rstrip())
        return ends + [token for token in ids[-1:] if token in added and ends[0] not in ids]

    @cached_property
    def markers(self) -> list[str]:
        """Text whose presence shows that a prompt has been through the template already."""
        before, between, _ = self._scaffold
        return self._special(before + between) or [marker for marker in [between.strip()] if len(marker) > 3]

    @cached_property
    def typed_marker(self) -> re.Pattern[str]:
        """Finds the special tokens of the template in a message."""
        return re.compile("|".join(map(re.escape, self._special("".join(self._scaffold)))) or r"(?!)")

    def _special(self, text: str) -> list[str]:
        found = {self.vocabulary.added_tokens.get(token, "") for token in self.vocabulary.ids(text)}
        # These also occur in ordinary text: <s> is an HTML tag.
        return sorted(found - {"", "<s>", "</s>", *MARKERS, *MARKERS.values()})

    def _render(self, dialogue: Dialogue, length: int, add_generation_prompt: bool, parts: bool | None = None) -> str:
        messages = dialogue.messages[: length or None]
        if self._takes_parts if parts is None else parts:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        options = {**self.options, **dialogue.template_options}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=dialogue.tools, add_generation_prompt=add_generation_prompt, tokenize=False, **options
            )
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise RowError(f"the chat template refuses the row ({first_line(error)}). {_OTHER_TEMPLATE}") from None

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of some models for images take a message's content as a list only."""

        def shows_it(parts: bool) -> bool:
            try:
                return _QUESTION in self._render(Dialogue([{"role": "user", "content": _QUESTION}]), 1, True, parts)
            except RowError:
                return False

        return not shows_it(False) and shows_it(True)

    def _probe(self, answer: Message) -> Dialogue:
        probe = Dialogue([{"role": "user", "content": _QUESTION}, {"role": "assistant", **answer}])
        try:
            self._render(probe, 1, add_generation_prompt=True)
        except RowError:  # Such as a template that insists on a system message.
            return replace(probe, messages=[{"role": "system", "content": "Probe"}, *probe.messages])
        return probe

    @cached_property
    def _unasked_prompt(self) -> str:
        """Some templates end with a generation prompt even after an answer, where it is no part of the turn."""
        probe = self._probe({"content": _ANSWER})
        asked, unasked = (self._render(probe, -1, flag).partition(_QUESTION)[2] for flag in (True, False))
        after = self._render(probe, 0, False).partition(_ANSWER)[2]
        if asked != unasked or after != asked:
            return ""
        end = re.match(r"\s*<[^<>]*>\s*", after)
        return after[end.end() :] if end else ""

    @cached_property
    def _scaffold(self) -> tuple[str, str, str]:
        """What the template writes before a question, between it and the answer, and after the answer."""
        if not self.tokenizer.chat_template:
            return "", "", ""
        whole = self._render(self._probe({"content": _ANSWER}), 0, add_generation_prompt=False)
        before, _, rest = whole.removesuffix(self._unasked_prompt).partition(_QUESTION)
        between, _, after = rest.partition(_ANSWER)
        return before, between, after


def _check_rendered(dialogue: Dialogue, index: int, prompt: str, answer: str) -> None:
    """A template leaves out what it does not know, without a word."""
    message, before = dialogue.messages[index], dialogue.messages[index - 1]
    if any(call["function"]["name"] not in answer for call in message.get("tool_calls", [])):
        raise RowError(f"the row has tool calls, which the chat template does not render. {_OTHER_TEMPLATE}")
    names = [tool["function"].get("name") for tool in dialogue.tools or [] if isinstance(tool.get("function"), dict)]
    if names and not any(str(name) in prompt for name in names):
        raise RowError(f"the row has tools, which the chat template does not render. {_OTHER_TEMPLATE}")
    if not message.get("tool_calls") and _last_word(message) not in answer:
        raise RowError(f"the chat template leaves out the text of an answer. {_OTHER_TEMPLATE}")
    if before["role"] in ("user", "tool") and _last_word(before) not in prompt:
        raise RowError(f"the chat template leaves out the text of a {before['role']} message. {_OTHER_TEMPLATE}")


def _last_word(message: Message) -> str:
    """Only plain characters, since a template may escape others, or take markers of its own out."""
    text = re.sub(r"<[^<>]*>|/(no_?)?think\b", " ", message["content"][-200:].rpartition("</think>")[2])
    return "".join(re.findall(r"[A-Za-z0-9]+", text)[-1:])
