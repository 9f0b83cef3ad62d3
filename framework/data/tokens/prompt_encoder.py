"""Turns a prompt into the tokens after which the model's completions are sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.layouts.dialogue import Answer, Dialogue, Prompt
from framework.data.prompts import ENVIRONMENT, as_json
from framework.data.tokens.encoder import AnswerDraft, Encoder
from framework.data.tokens.image_tokens import with_its_images, with_placed_images
from framework.data.tokens.prefill import prefilled_turn
from framework.data.tokens.template import Turn
from framework.data.tokens.tracing import refuse_lost, trace_turn

Tools = Sequence[Mapping[str, object]]


@declares(Capability.CACHEABLE)
class PromptEncoder(Encoder):
    """Makes an example of a prompt's tokens, without labels.

    Its extra `dialogue` holds the fields of a `Dialogue`. If the row begins the model's reply, the extra `prefill`
    holds those tokens, with which the example ends.

    Args:
        tokenizer: A transformers tokenizer.
        template_options: Keyword arguments for the chat template.
        tools: The descriptions of the tools that every prompt offers, in place of any of its row.
        tools_by_environment: What replaces `tools` in a row that chooses its environment by name.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_options: Mapping[str, object],
        tools: Tools = (),
        tools_by_environment: Mapping[str, Tools] | None = None,
    ) -> None:
        super().__init__(tokenizer, template_options)
        self.tools = list(tools)
        self.tools_by_environment = {name: list(own) for name, own in (tools_by_environment or {}).items()}

    def settings(self) -> object:
        return [super().settings(), self.tools, self.tools_by_environment]

    def draft(self, answers: Sequence[Answer], max_length: int) -> tuple[list[AnswerDraft], list[str]]:
        (dialogue,) = answers
        assert isinstance(dialogue, Dialogue)
        return [AnswerDraft(with_placed_images(dialogue, self.image_processor), turns=[])], []

    def example(self, number: int, place: str, draft: list[AnswerDraft]) -> Example:
        given = draft[0].answer
        assert isinstance(given, Dialogue)
        self._check_options(given)
        offered = self._offered(given.environment if isinstance(given, Prompt) else None)
        dialogue = replace(given, tools=offered, from_text=False) if offered else given
        fields: dict[str, object] = {
            "messages": dialogue.messages,
            "template_options": dialogue.template_options,
            "from_text": dialogue.from_text,
        }
        extras: dict[str, object] = {"dialogue": fields}
        prefill: list[int] = []
        if self._skips_template(dialogue, -1):
            ids = self.prompt(dialogue)
            remarks = RowFlag.NONE
        else:
            prepared, remarks = self._for_template(dialogue)
            text = self.template.prompt(prepared)
            ids = self._ids(text)
            if isinstance(prepared, Prompt):
                # Whether the template can write the run's own tools is checked once, for the run.
                remarks |= self._trace(replace(prepared, tools=None) if offered else prepared, text)
                prefill = self._prefill(dialogue)
        if isinstance(given, Prompt) and given.is_open:
            remarks |= RowFlag.OPEN_PROMPT
            if given.tools and not offered:
                fields["tools"] = given.tools
        if prefill:
            extras["prefill"] = prefill
        sequence = TokenSequence(np.array(ids + prefill, np.int32), np.zeros(len(ids) + len(prefill), bool))
        sequence = with_its_images(sequence, dialogue)
        remarks |= self._lone_mark_flag(dialogue) | self._lone_placeholder_flag([sequence])
        extras["dialogue"] = as_json(fields)
        return Example(number, place, [[sequence]], has_gold_answer=False, remarks=remarks, extras=extras)

    def dialogue_of(self, example: Example) -> Dialogue:
        """Return the dialogue from which `example` was made, without a prefill, and with the tools on offer."""
        environment = example.extras["columns"][ENVIRONMENT] if self.tools_by_environment else None
        fields = {"tools": self._offered(environment) or None, **example.extras["dialogue"]}
        return Dialogue(**fields, images=example.images)

    def _offered(self, environment: str | None) -> list[Mapping[str, object]]:
        return self.tools if environment is None else self.tools_by_environment[environment]

    def _trace(self, prompt: Dialogue, text: str) -> RowFlag:
        """Look for each part of the prompt in its rendered `text`, as for the prompt of a trained answer."""
        answered = replace(prompt, messages=[*prompt.messages, {"role": "assistant", "content": ""}])
        flags = trace_turn(answered, 0, len(prompt.messages), Turn(text, ""))
        if self._section.unrendered == "error":
            refuse_lost(flags)
        return flags

    def _prefill(self, prompt: Dialogue) -> list[int]:
        if not isinstance(prompt, Prompt) or prompt.prefill is None:
            return []
        begun, _ = self._for_template(replace(prompt, messages=[*prompt.messages, prompt.prefill]))
        _, tokens = self._tokenize_turn(prefilled_turn(self.template, begun))
        return tokens
