"""Renders dialogues with a chat template, and finds out what the template does by rendering small probe dialogues."""

import copy
import inspect
import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from framework.core import ConfigError, UserError, first_line
from framework.core.files import open_text
from framework.core.hub import locate
from framework.data.images.processor import ImageProcessor
from framework.data.layouts.dialogue import Dialogue
from framework.data.layouts.messages import Message
from framework.data.layouts.values import RowError
from framework.data.tokens.image_tokens import as_parts, place_count
from framework.data.tokens.thinking import REASONING_MARKERS, continuation
from framework.data.tokens.vocabulary import Vocabulary
from framework.ops.tree import common_prefix

_PROBE_QUESTION = "Probe question"
_PROBE_ANSWER = "Probe answer"
_SYSTEM: Message = {"role": "system", "content": "Probe"}
_QUESTION: Message = {"role": "user", "content": _PROBE_QUESTION}
_OPENING_LENGTH = 6
_PROBE_CALL: Message = {"id": "probecall", "type": "function", "function": {"name": "probe_tool", "arguments": {}}}
_ROLE_OF_RESULTS = re.compile("observation|ipython|environment", re.IGNORECASE)
TEMPLATE_ADVICE = "Change the row, or give another template in preprocessor.chat_template."
_REASONING_TAGS = *REASONING_MARKERS, *REASONING_MARKERS.values()
# These special tokens also occur in ordinary text: <s> is an HTML tag.
_ORDINARY_MARKERS = {"<s>", "</s>", *_REASONING_TAGS}


def read_template(value: str) -> str | dict[str, str]:
    """Return the checked chat template that `preprocessor.chat_template` gives or names.

    That is Jinja text, or for a model that has several templates, a mapping from their names to their texts.
    """
    from transformers.utils.chat_template_utils import render_jinja_template

    if "{{" not in value and "{%" not in value:
        path = Path(value).expanduser()
        if value == "chatml" and not path.is_file():
            path = Path(__file__).with_name("chatml.jinja")
        if not path.is_file():
            return _template_of_model(value)
        with open_text(path) as file:
            value = file.read()
    try:
        render_jinja_template([], chat_template=value)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"preprocessor.chat_template: not valid Jinja at line {error.lineno} ({error}).") from None
    return value


def _template_of_model(name: str) -> str | dict[str, str]:
    from transformers import AutoTokenizer

    key = "preprocessor.chat_template"
    path = Path(name).expanduser()
    is_hub_id = name.count("/") == 1 and not path.parent.exists() and path.suffix not in (".jinja", ".j2", ".txt")
    if not (is_hub_id or path.is_dir()):
        raise ConfigError(
            f"{key}: there is no file '{name}'. Give chatml, the folder or hub id of a model, a Jinja file or its text."
        )
    try:
        location = locate(name)
        tokenizer = AutoTokenizer.from_pretrained(location.path, revision=location.pinned, trust_remote_code=False)
    except (OSError, UserError, ValueError) as error:
        raise ConfigError(f"{key}: cannot load the tokenizer of '{name}': {first_line(error)}") from None
    if not tokenizer.chat_template:
        raise ConfigError(f"{key}: '{name}' has no chat template. Name an instruct model, or use chatml.")
    return tokenizer.chat_template


class Turn(NamedTuple):
    """The prompt that an answer has at inference, and the text that must be generated after it."""

    prompt: str
    answer: str


class _Scaffold(NamedTuple):
    before_question: str
    before_answer: str
    after_answer: str


class Template:
    """The chat template of a tokenizer.

    Args:
        vocabulary: The tokenizer's vocabulary.
        options: Keyword arguments for the template. A row's `chat_template_kwargs` override them.
    """

    def __init__(self, vocabulary: Vocabulary, options: Mapping[str, object]) -> None:
        self.vocabulary = vocabulary
        self.tokenizer = vocabulary.tokenizer
        self.options = options
        self._images: tuple[ImageProcessor, Template] | None = None
        self._render_directly = None
        if vocabulary.inherits("apply_chat_template"):
            from transformers.utils.chat_template_utils import render_jinja_template

            self._render_directly = render_jinja_template
            self._special_tokens = self.tokenizer.special_tokens_map
            self._own_arguments = set(inspect.signature(self.tokenizer.apply_chat_template).parameters)

    def show_images_with(self, processor: ImageProcessor, chat_template: str | None) -> None:
        """Let `processor` expand the images of dialogues. Any `chat_template` renders those in place of this one."""
        template = self
        if chat_template is not None:
            tokenizer = copy.copy(self.tokenizer)
            tokenizer.chat_template = chat_template
            template = Template(Vocabulary(tokenizer), self.options)
        self._images = processor, template

    def prompt(self, dialogue: Dialogue) -> str:
        """Return the text that the model is given to answer the dialogue's last message."""
        return self._render(dialogue, add_generation_prompt=True)

    def whole(self, dialogue: Dialogue) -> str:
        """Return the text of the finished dialogue."""
        return self._render(dialogue, add_generation_prompt=False)

    def turn(self, dialogue: Dialogue, index: int) -> Turn:
        """Render the assistant's message at `index`. Raise `RowError` if it does not follow the generation prompt."""
        prompt = self._render(dialogue, end=index, add_generation_prompt=True)
        rendered = self._render(dialogue, end=index + 1, add_generation_prompt=False)
        rendered = rendered.removesuffix(self._forced_generation_prompt)
        answer = continuation(prompt, rendered, dialogue.messages[index])
        if answer is None:
            answer = _continuation_after_rewrite(prompt, rendered, dialogue.messages[index - 1])
        if answer is None:
            raise RowError(
                f"the chat template does not render message {index + 1} as a continuation of its generation "
                f"prompt, which ends with {prompt[-40:]!r}. {TEMPLATE_ADVICE}"
            )
        return Turn(prompt, answer)

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The token with which the template ends an answer, then any other with which it ends a tool call."""
        added = self.vocabulary.added_tokens
        after_answer = self.vocabulary.ids(self._scaffold.after_answer)
        answer_end = next((token for token in after_answer if token in added and token not in self._mid_turn), None)
        if answer_end is None:
            return []
        probe = self._probe({"content": "", "tool_calls": [_PROBE_CALL]})
        try:
            call = self.turn(probe, len(probe.messages) - 1).answer
        except RowError:
            return [answer_end]
        call_ids = self.vocabulary.ids(call.rstrip())
        if (
            _PROBE_CALL["function"]["name"] in call
            and call_ids
            and call_ids[-1] in added
            and answer_end not in call_ids
        ):
            return [answer_end, call_ids[-1]]
        return [answer_end]

    @cached_property
    def _mid_turn(self) -> list[int]:
        """The tokens between a turn's reasoning and its answer. Inkling's template ends both with the same one."""
        if self.tokenizer.chat_template:
            with suppress(RowError):
                text = self.whole(self._probe({"content": _PROBE_ANSWER, "reasoning_content": "Probe thought"}))
                return self.vocabulary.ids(text.partition("Probe thought")[2].partition(_PROBE_ANSWER)[0])
        return []

    @cached_property
    def markers(self) -> list[str]:
        """The texts by which a prompt counts as rendered already, where typed markers are tokens."""
        if special_tokens := self._special_tokens_in(self._scaffold.before_question + self._scaffold.before_answer):
            return special_tokens
        answer_header = self._scaffold.before_answer.strip()
        return [answer_header] if len(answer_header) > 3 else []

    @cached_property
    def typed_marker(self) -> re.Pattern[str]:
        """A pattern that finds the template's special tokens where they are typed inside a message."""
        special_tokens = self._special_tokens_in("".join(self._scaffold))
        return re.compile("|".join(map(re.escape, special_tokens)) or r"(?!)")  # The latter matches nothing.

    @property
    def structural_tokens(self) -> list[str]:
        """The added tokens that the template writes around a question and its answer."""
        return sorted(self._added_tokens_in(self.text_around_answer[0]))

    @property
    def text_around_answer(self) -> tuple[str, str]:
        """All that the template writes around a question and its answer, and the part of that after the answer."""
        try:
            return "".join(self._scaffold), self._scaffold.after_answer
        except RowError:
            return "", ""

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The added tokens that the template writes around the turns of any role."""
        call: Message = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
        result: Message = {"role": "tool", "name": "probe_tool", "tool_call_id": _PROBE_CALL["id"], "content": "Probe"}
        around_system = self._added_tokens_in(self._prompt_or_nothing([_SYSTEM, _QUESTION]))
        around_call = self._added_tokens_in(self._prompt_or_nothing([_QUESTION, call, result]))
        # The other tokens around a call are a part of the call.
        return {*self.structural_tokens, *around_system, *filter(_ROLE_OF_RESULTS.search, around_call)}

    @cached_property
    def answer_header(self) -> str:
        """What the template writes between a question and its answer, up to any reasoning."""
        if not self.text_around_answer[0]:
            return ""
        prompt = self._render(self._probe({"content": _PROBE_ANSWER}), end=-1, add_generation_prompt=True)
        finished = self._scaffold.before_answer
        header = finished[
            : common_prefix(np.array(list(finished)), np.array(list(prompt.partition(_PROBE_QUESTION)[2])))
        ]
        return re.split("|".join(map(re.escape, _REASONING_TAGS)), header)[0]

    @cached_property
    def openings(self) -> tuple[str, ...]:
        """The first few characters of a rendered dialogue, with a system prompt and without."""
        texts = [self.text_around_answer[0], self._prompt_or_nothing([_SYSTEM, _QUESTION])]
        return tuple(text.lstrip()[:_OPENING_LENGTH] for text in texts if text.strip())

    @cached_property
    def variables(self) -> set[str] | None:
        """The names under which an option can have an effect, or None if the tokenizer renders with code of its own."""
        if self._render_directly is None:
            return None
        template = self.tokenizer.chat_template or ""
        names = self._own_arguments - {"documents", "kwargs"}
        for text in template.values() if isinstance(template, Mapping) else [template]:
            tokens = [(kind, value) for _, kind, value in jinja2.Environment().lex(text) if kind != "whitespace"]
            pairs = itertools.pairwise(tokens)
            names |= {value for (_, before), (kind, value) in pairs if kind == "name" and before not in (".", "|")}
        return names

    def _prompt_or_nothing(self, messages: list[Message]) -> str:
        if self.tokenizer.chat_template:
            with suppress(RowError):
                return self.prompt(Dialogue(messages))
        return ""

    def _added_tokens_in(self, text: str) -> set[str]:
        added = self.vocabulary.added_tokens
        return {added[token] for token in self.vocabulary.ids(text) if token in added}

    def _special_tokens_in(self, text: str) -> list[str]:
        return sorted(self._added_tokens_in(text) - _ORDINARY_MARKERS)

    def _render(self, dialogue: Dialogue, *, add_generation_prompt: bool, end: int | None = None) -> str:
        messages = dialogue.messages[:end]
        if not dialogue.images:
            return self._apply(self._in_own_form(messages), dialogue, add_generation_prompt)
        assert self._images is not None
        processor, template = self._images
        shown = [_with_parts(one) if place_count([one]) else template._in_own_form([one])[0] for one in messages]
        text = template._apply(shown, dialogue, add_generation_prompt)
        return processor.expanded(text, dialogue.images[: place_count(messages)])

    def _in_own_form(self, messages: list[Message]) -> list[Message]:
        return list(map(_with_parts, messages)) if self._needs_content_parts else messages

    def _apply(self, messages: list[Message], dialogue: Dialogue, add_generation_prompt: bool) -> str:
        options = {**self.options, **dialogue.template_options}
        try:
            has_nulls = any(None in message.values() for message in messages)
            if self._render_directly and not has_nulls and options.keys().isdisjoint(self._own_arguments):
                # This is all that `apply_chat_template` does for plain messages, without two more copies of them.
                return self._render_directly(
                    [messages],
                    tools=dialogue.tools,
                    chat_template=self.tokenizer.get_chat_template(None, dialogue.tools),
                    add_generation_prompt=add_generation_prompt,
                    **(self._special_tokens | options),
                )[0][0]
            return self.tokenizer.apply_chat_template(
                messages, tools=dialogue.tools, add_generation_prompt=add_generation_prompt, tokenize=False, **options
            )
        except (jinja2.TemplateError, LookupError, TypeError, ValueError) as error:
            raise RowError(f"the chat template refuses the row ({first_line(error)}). {TEMPLATE_ADVICE}") from None

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether the template takes a message's content only as a list of parts, as some for vision models do."""
        probe = Dialogue([_QUESTION])

        def shows_question(messages: list[Message]) -> bool:
            try:
                return _PROBE_QUESTION in self._apply(messages, probe, add_generation_prompt=True)
            except RowError:
                return False

        return not shows_question(probe.messages) and shows_question([_with_parts(_QUESTION)])

    def _probe(self, answer: Message) -> Dialogue:
        """Build a dialogue of one question and `answer` that the template accepts."""
        probe = Dialogue([_QUESTION, {"role": "assistant", **answer}])
        try:
            self._render(probe, end=1, add_generation_prompt=True)
        except RowError:  # Some templates insist on a system message.
            return replace(probe, messages=[_SYSTEM, *probe.messages])
        return probe

    @cached_property
    def _forced_generation_prompt(self) -> str:
        """The generation prompt that some templates write even after an answer, where it is no part of the turn."""
        probe = self._probe({"content": _PROBE_ANSWER})
        with_prompt = self._render(probe, end=-1, add_generation_prompt=True).partition(_PROBE_QUESTION)[2]
        without_prompt = self._render(probe, end=-1, add_generation_prompt=False).partition(_PROBE_QUESTION)[2]
        after_answer = self._render(probe, add_generation_prompt=False).partition(_PROBE_ANSWER)[2]
        if not with_prompt == without_prompt == after_answer:
            return ""
        end_of_turn = re.match(r"\s*<[^<>]*>\s*", after_answer)
        return after_answer[end_of_turn.end() :] if end_of_turn else ""

    @cached_property
    def _scaffold(self) -> _Scaffold:
        if not self.tokenizer.chat_template:
            return _Scaffold("", "", "")
        rendered = self._render(self._probe({"content": _PROBE_ANSWER}), add_generation_prompt=False)
        before_question, _, rest = rendered.removesuffix(self._forced_generation_prompt).partition(_PROBE_QUESTION)
        before_answer, _, after_answer = rest.partition(_PROBE_ANSWER)
        return _Scaffold(before_question, before_answer, after_answer)


def _with_parts(message: Message) -> Message:
    return {**message, "content": as_parts(message["content"])}


def _continuation_after_rewrite(prompt: str, rendered: str, previous: Message) -> str | None:
    """Find the answer where adding it has made the template rewrite an earlier turn.

    The two texts still agree from the end of the `previous` message on, so its last word anchors the search.
    """
    word = _last_word(previous)
    if not word or word not in prompt or prompt.rstrip().endswith(word):
        return None
    _, found, answer = rendered.rpartition(prompt[prompt.rindex(word) :])
    return answer if found else None


def _last_word(message: Message) -> str:
    """Return the message's last word of ASCII letters and digits, or "" if it has none.

    A template may escape other characters, and may remove tags, reasoning and switches such as /no_think.
    """
    text = message["content"][-200:].rpartition("</think>")[2]
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"<[^<>]*>|/(no_?)?think\b", " ", text))
    return words[-1] if words else ""
