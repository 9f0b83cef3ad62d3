"""Turns dialogues into tokens, so that each answer is trained after exactly the prompt that inference would give it."""

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from framework.config.data_sections import Preprocessor
from framework.core import Capability, Tokenizer, declares
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.images.processor import ImageProcessor
from framework.data.layouts.dialogue import Answer, Dialogue, Document, Verbatim
from framework.data.layouts.image_fields import has_marks
from framework.data.layouts.values import RowError
from framework.data.targets import Feedback
from framework.data.tokens.image_tokens import with_its_images, with_placed_images, with_places
from framework.data.tokens.markers import Disguises
from framework.data.tokens.template import Template, Turn
from framework.data.tokens.template_checks import option_problem
from framework.data.tokens.tracing import has_reasoning, refuse_lost, trace_turn
from framework.data.tokens.typed_markers import TypedMarkers
from framework.data.tokens.vocabulary import MAX_SECTION_CHARACTERS, Vocabulary
from framework.data.tokens.weights import Span, token_weights, weighted_spans
from framework.data.tokens.windows import MIN_TURNS, joined, windows

# A prompt with this many characters for each token of the length limit is measured before any later turn is rendered.
_CHARACTERS_PER_TOKEN = 4
# Earlier turns of a long dialogue share nearly all their text with these, and the rest is tokenized when it is needed.
_MAX_TURNS_AHEAD = 8
# Texts after which an answer is tokenized when its first token would merge with the end of its real prompt.
_NEUTRAL_PREFIXES = "\n", "0", "."


@dataclass(frozen=True)
class AnswerDraft:
    """One answer of a row, rendered but not yet tokenized.

    Attributes:
        answer: What the layout has read.
        turns: The trained turns. Only a dialogue has any.
        spans: The weights within each of those turns.
        is_templated: Whether the turns have been through the chat template.
        remarks: What was noticed while they were rendered.
        sequence: The tokens of a long dialogue that has been tokenized already, in place of its `turns`.
    """

    answer: Answer
    turns: list[Turn]
    spans: Sequence[list[Span]] = ()
    is_templated: bool = False
    remarks: RowFlag = RowFlag.NONE
    sequence: TokenSequence | None = None


@declares(Capability.CACHEABLE)
class Encoder:
    """The `RowEncoder` for language models. It renders dialogues with the chat template and marks the answers' tokens.

    Args:
        tokenizer: A transformers tokenizer.
        template_options: Keyword arguments for the chat template. A row's `chat_template_kwargs` override them.
        train_turns: Whether `all` of a dialogue's answers are trained, only the `last` that is not masked, or the
            `whole` text up to the end of that one.
        splits: Whether long documents will be split, and so must be tokenized to their end.

    Attributes:
        keeps_text: Whether a turn marker that is typed inside a text is tokenized as ordinary characters.
        image_processor: What gives images their tokens, if the model sees any.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_options: Mapping[str, object] | None = None,
        train_turns: str = "all",
        splits: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.train_turns = train_turns
        self.splits = splits
        self.vocabulary = Vocabulary(tokenizer)
        self.template = Template(self.vocabulary, template_options or {})
        self._ids = self.vocabulary.ids
        self._too_long: Turn | None = None
        self.vocabulary.cut_before(self.template.structural_tokens)
        self._typed = TypedMarkers(self.template)
        self.image_processor: ImageProcessor | None = None
        self._image_settings: object = None
        self.follow(Preprocessor(), is_strict=True)

    def follow(self, section: Preprocessor, is_strict: bool) -> None:
        """Take the settings of a run that are no arguments of the constructor. A run calls this before it reads rows.

        Args:
            section: Gives `system_prompt`, `markers`, `unrendered` and `max_turns`.
            is_strict: Whether a row is refused for an option that the template does not read.
        """
        self._section = section
        self._is_strict = is_strict
        # A segmenter cuts any marker into words.
        self.keeps_text = section.markers == "text" and self.vocabulary.segmenter is None
        self.vocabulary.disguises = self._typed.disguises if self.keeps_text else Disguises()

    def see_images(self, processor: ImageProcessor, chat_template: str | None, types_placeholders: bool) -> None:
        """Take dialogues with images from here on.

        Args:
            processor: The model's.
            chat_template: What renders those dialogues, if not the tokenizer's template.
            types_placeholders: Whether a placeholder that is typed in a text becomes that token, as it once did.
        """
        self.image_processor = processor
        self._image_settings = [processor.settings, processor.token, chat_template, types_placeholders]
        self.template.show_images_with(processor, chat_template)
        self._typed = TypedMarkers(self.template, None if types_placeholders else processor.token)
        self.follow(self._section, self._is_strict)

    def settings(self) -> object:
        section = self._section
        followed = [section.system_prompt, section.markers, section.unrendered, section.max_turns, self._is_strict]
        return [dict(self.template.options), self.train_turns, self.splits, followed, self._image_settings]

    def prompt_sequence(self, dialogue: Dialogue, as_it_is: bool = False) -> TokenSequence:
        """Return the tokens that `prompt` does, with the dialogue's images and without labels."""
        dialogue = with_placed_images(dialogue, self.image_processor)
        ids = np.array(self.prompt(dialogue, as_it_is), np.int32)
        return with_its_images(TokenSequence(ids, np.zeros(len(ids), bool)), dialogue)

    def prompt(self, dialogue: Dialogue, as_it_is: bool = False) -> list[int]:
        """Return the token ids after which an answer to `dialogue` is generated, and would be trained.

        Args:
            dialogue: The messages so far.
            as_it_is: Whether to skip the chat template, and only join the messages with line breaks.
        """
        if as_it_is:
            _refuse_images(dialogue)
            return self._with_start_tokens(self._ids("\n".join(message["content"] for message in dialogue.messages)))
        if self._skips_template(dialogue, -1):
            unanswered = replace(dialogue, messages=[*dialogue.messages, {"role": "assistant", "content": ""}])
            turn, _ = self._plain_turn(unanswered)
            return self._with_start_tokens(self._ids(turn.prompt))
        prepared, _ = self._for_template(dialogue)
        return self._ids(self.template.prompt(prepared))

    def draft(self, answers: Sequence[Answer], max_length: int) -> tuple[list[AnswerDraft], list[str]]:
        """Render a row's answers. Return a draft of each, and the texts that `example` will tokenize."""
        drafts = [self._draft(answer, max_length) for answer in answers]
        texts = []
        for draft in drafts:
            for turn in draft.turns[-_MAX_TURNS_AHEAD:]:
                texts += [turn.prompt, turn.prompt + turn.answer]
            if isinstance(draft.answer, Document):
                texts.append(draft.answer.text)
        return drafts, texts

    def example(self, number: int, place: str, draft: list[AnswerDraft]) -> Example:
        """Tokenize what `draft` returned for a row. `number` and `place` become the example's `row` and `place`."""
        dialogues = [one.answer for one in draft if isinstance(one.answer, Dialogue)]
        desirable = tuple(dialogue.desirable for dialogue in dialogues if dialogue.desirable is not None)
        is_undesirable = len(desirable) > 0 and not desirable[0]
        answers = list(map(self._sequences_with_images, draft))
        trains_prompts = self.train_turns == "whole" and len(dialogues) > 0
        if trains_prompts:
            answers = [[_all_trained(last)] for *_, last in answers]
        return Example(
            number,
            place,
            answers,
            has_gold_answer=RowFlag.DOCUMENT not in draft[0].remarks and not is_undesirable and not trains_prompts,
            targets=Feedback(desirable) if desirable else None,
            remarks=draft[0].remarks | draft[-1].remarks | self._lone_placeholder_flag(itertools.chain(*answers)),
        )

    def _lone_mark_flag(self, dialogue: Dialogue) -> RowFlag:
        """Flag a dialogue, as it was typed, that marks the place of an image and has none."""
        is_lone = self.image_processor is not None and not dialogue.images and has_marks(dialogue)
        return RowFlag.LONE_IMAGE_MARK if is_lone else RowFlag.NONE

    def _lone_placeholder_flag(self, sequences: Iterable[TokenSequence]) -> RowFlag:
        """Flag a row whose tokens hold the placeholder of an image that it does not have."""
        processor = self.image_processor
        is_lone = processor is not None and any(processor.token in one.input_ids for one in sequences if not one.images)
        return RowFlag.LONE_IMAGE_MARK if is_lone else RowFlag.NONE

    def _sequences_with_images(self, draft: AnswerDraft) -> list[TokenSequence]:
        sequences = self._sequences(draft)
        if not (isinstance(draft.answer, Dialogue) and draft.answer.images):
            return sequences
        if RowFlag.UNMEASURED in draft.remarks:  # Its text may end within an image.
            raise RowError("it has images, and is far longer than preprocessor.max_length. Shorten it.")
        return [with_its_images(sequence, draft.answer) for sequence in sequences]

    def truncate(self, sequence: TokenSequence, max_length: int) -> TokenSequence | None:
        """Cut the sequence after its last label within `max_length` tokens. Return None if it has no label there."""
        labels = np.flatnonzero(sequence.trained[:max_length])
        return sequence[: labels[-1] + 1] if len(labels) else None

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The ids of the tokens that end an answer: the template's, and the end-of-sequence token."""
        tokens = [*self.template.stop_tokens, self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def _draft(self, answer: Answer, max_length: int) -> AnswerDraft:
        if isinstance(answer, Verbatim):
            (first, first_weight), *later = answer.parts
            # The first token is never a label, so running text may have that one masked.
            is_running_text = all(weight for _, weight in later) and (first_weight or len(first) == 1)
            return AnswerDraft(answer, [], remarks=RowFlag.DOCUMENT if is_running_text else RowFlag.NONE)
        if isinstance(answer, Document):
            return self._draft_document(answer.text, max_length)
        self._check_options(answer)
        answer = with_placed_images(answer, self.image_processor)
        if self._skips_template(answer, -2):
            turn, remarks = self._plain_turn(answer)
            draft = AnswerDraft(answer, [turn], [[Span(0, 1.0)]], remarks=remarks)
        else:
            draft = self._draft_dialogue(answer, max_length)
        if flag := self._lone_mark_flag(answer):
            draft = replace(draft, remarks=draft.remarks | flag)
        return self._shortened(draft, max_length)

    def _draft_document(self, whole: str, max_length: int) -> AnswerDraft:
        remarks = RowFlag.DOCUMENT
        if self.vocabulary.disguises.is_typed_in(whole) and not self._typed.is_formatted(whole):
            whole, has_marker = self._typed.plain_as_text(whole)
            remarks |= _marker_flag(has_marker)
        text = whole if self.splits else self.vocabulary.enough_of(whole, max_length)
        if len(text) < len(whole):
            remarks |= RowFlag.UNMEASURED
        return AnswerDraft(Document(text), [], remarks=remarks)

    def _check_options(self, dialogue: Dialogue) -> None:
        if self._is_strict and (problem := option_problem(self.template, dialogue.template_options)):
            raise RowError("field 'chat_template_kwargs.{}': {}".format(*problem))

    def _plain_turn(self, dialogue: Dialogue) -> tuple[Turn, RowFlag]:
        """Return the prompt and the answer of a dialogue that takes no template, and what was noticed."""
        _refuse_images(dialogue)
        is_rendered = self._is_rendered(dialogue, -2)
        messages = (dialogue if is_rendered else self._with_system_prompt(dialogue)).messages
        *context, reply = (message["content"] for message in messages)
        turn = Turn("\n".join(context), reply)
        if is_rendered or not self.keeps_text:
            return turn, RowFlag.NONE
        (prompt, in_prompt), (answer, in_answer) = map(self._typed.plain_as_text, turn)
        return Turn(prompt, answer), _marker_flag(in_prompt or in_answer)

    def _for_template(self, dialogue: Dialogue) -> tuple[Dialogue, RowFlag]:
        """Return the dialogue as the template is given it, and what was noticed."""
        dialogue = self._with_system_prompt(self._with_places(dialogue))
        if not self.keeps_text:
            return dialogue, RowFlag.NONE
        dialogue, has_marker = self._typed.as_text(dialogue)
        return dialogue, _marker_flag(has_marker)

    def _with_places(self, dialogue: Dialogue) -> Dialogue:
        dialogue = with_placed_images(dialogue, self.image_processor)
        return with_places(dialogue) if dialogue.images else dialogue

    def _with_system_prompt(self, dialogue: Dialogue) -> Dialogue:
        text = self._section.system_prompt
        if text is None or dialogue.messages[0]["role"] == "system":
            return dialogue
        messages = [{"role": "system", "content": text}, *dialogue.messages]
        return replace(dialogue, messages=messages, first_answer=dialogue.first_answer + 1)

    def _draft_dialogue(self, typed: Dialogue, max_length: int) -> AnswerDraft:
        dialogue, remarks = self._for_template(typed)
        if RowFlag.TYPED_MARKER in remarks and not typed.images:
            self.template.whole(self._with_system_prompt(typed))  # Some refuse their own markup, and say where it goes.
        indices = dialogue.trained_turns if self.train_turns == "all" else dialogue.trained_turns[-1:]
        has_windows = len(indices) >= MIN_TURNS and not dialogue.images
        draft = self._draft_in_windows(dialogue, max_length) if has_windows else None
        if draft is None:
            self._check_turn_count(dialogue, indices, max_length)
            draft = self._draft_turns(dialogue, indices, max_length)
        if self._section.unrendered == "error":
            refuse_lost(draft.remarks)
        return replace(draft, remarks=draft.remarks | remarks)

    def _draft_in_windows(self, dialogue: Dialogue, max_length: int) -> AnswerDraft | None:
        """Tokenize a long dialogue. Return None if windows do not give its tokens, or if it is far too long."""
        last = self.template.turn(dialogue, dialogue.trained_turns[-1])
        text = "".join(last)
        if len(self.vocabulary.enough_of(text, max_length)) < len(text):
            return None
        parts: list[TokenSequence] = []
        remarks = RowFlag.NONE
        length = 0
        for window in windows(dialogue):
            if length > max_length:  # No later turn can be trained, and the last one gives the row's length.
                break
            try:
                draft = self._draft_turns(window, window.trained_turns, sys.maxsize)
                sequence, *rewritten = self._sequences(draft)
            except RowError:  # The whole dialogue gives the error, with the message's real number.
                return None
            if rewritten:
                return None
            parts.append(sequence[len(self._sequence_of(window, draft.turns[0])) if parts else 0 :])
            length += len(parts[-1])
            remarks |= draft.remarks
        expected = self._sequence_of(dialogue, last)
        whole = joined([*parts, expected[length:]] if length > max_length else parts)
        if not np.array_equal(whole.input_ids, expected.input_ids):
            return None
        return AnswerDraft(dialogue, [], is_templated=True, remarks=remarks, sequence=whole)

    def _sequence_of(self, dialogue: Dialogue, turn: Turn) -> TokenSequence:
        (sequence,) = self._sequences(AnswerDraft(dialogue, [turn], [[Span(0, 1.0)]], is_templated=True))
        return sequence

    def _draft_turns(self, dialogue: Dialogue, indices: Sequence[int], max_length: int) -> AnswerDraft:
        turns: list[Turn] = []
        spans = []
        remarks = RowFlag.NONE
        traced = 0
        for index in indices:
            # Every turn renders all before it. Once a row is too long, only its last turn is needed, for its length.
            if turns and index != indices[-1] and self._stays_too_long(dialogue, turns[-1], max_length):
                continue
            turn = self.template.turn(dialogue, index)
            turns.append(turn)
            remarks |= trace_turn(dialogue, traced, index, turn)
            spans.append(weighted_spans(self.template, dialogue, index, turn))
            traced = index
        if len(turns) < len(indices) and has_reasoning(dialogue):
            remarks |= RowFlag.UNMEASURED
        return AnswerDraft(dialogue, turns, spans, is_templated=True, remarks=remarks)

    def _check_turn_count(self, dialogue: Dialogue, indices: Sequence[int], max_length: int) -> None:
        """Refuse a dialogue that has more turns to train within the length limit than the config allows."""
        most = self._section.max_turns
        if most is None or len(indices) <= most:
            return
        turn = self.template.turn(dialogue, indices[most])
        if len(self._ids(self.vocabulary.enough_of(turn.prompt, max_length))) <= max_length:
            raise RowError(
                f"it has {len(indices):,} turns to train, more than preprocessor.max_turns ({most:,}). This chat "
                "template needs a pass over the dialogue for each. Split the dialogue, set "
                "preprocessor.train_turns=last, or raise that limit."
            )

    def _stays_too_long(self, dialogue: Dialogue, turn: Turn, max_length: int) -> bool:
        """Return whether no later turn can have a label within the limit, even if reasoning is removed."""
        if len(turn.prompt) <= _CHARACTERS_PER_TOKEN * max_length:
            return False
        if self._too_long is not turn:
            if len(turn.prompt) <= 4 * _CHARACTERS_PER_TOKEN * max_length and has_reasoning(dialogue):
                return False
            if len(self._ids(self.vocabulary.enough_of(turn.prompt, max_length))) > max_length:
                self._too_long = turn
        return self._too_long is turn

    def _shortened(self, draft: AnswerDraft, max_length: int) -> AnswerDraft:
        """Leave out the ends of huge texts, which would take long to tokenize and could not be trained."""
        if all(len(turn.prompt) + len(turn.answer) <= MAX_SECTION_CHARACTERS for turn in draft.turns):
            return draft
        turns = [Turn(*(self.vocabulary.enough_of(text, max_length) for text in turn)) for turn in draft.turns]
        if turns == draft.turns:
            return draft
        return replace(draft, turns=turns, remarks=draft.remarks | RowFlag.UNMEASURED)

    def _sequences(self, draft: AnswerDraft) -> list[TokenSequence]:
        """Return one sequence, and one more for each turn before which the template rewrites the earlier turns."""
        if draft.sequence is not None:
            return [draft.sequence]
        if isinstance(draft.answer, Verbatim):
            parts = [
                (self._ids(part) if isinstance(part, str) else part, weight) for part, weight in draft.answer.parts
            ]
            weights = np.repeat(np.array([weight for _, weight in parts], np.float32), [len(ids) for ids, _ in parts])
            return _samples([token for ids, _ in parts for token in ids], weights, draft.answer.starts)
        if isinstance(draft.answer, Document):
            ids = self._with_start_tokens(self._ids(draft.answer.text)) + self._missing_eos(draft.answer.text)
            return [_to_sequence(ids, np.arange(len(ids)) > 0)]
        sequences: list[TokenSequence] = []
        ids = []
        weights = np.zeros(0, np.float32)
        for turn, spans in zip(draft.turns, draft.spans, strict=True):
            prompt, answer = self._tokenize_turn(turn)
            if not draft.is_templated:
                prompt = self._with_start_tokens(prompt)
                answer = answer + self._missing_eos(turn.answer)
            elif not any(token in answer for token in self.stop_tokens):
                answer = answer + self._missing_eos("")
            # A turn extends the previous sequence if its prompt begins with all of it, and else starts a new one.
            if not _starts_with(prompt, ids):
                if weights.any():  # The template may have left out all of a turn that is not masked.
                    sequences.append(_to_sequence(ids, weights))
                weights = weights[:0]
            ids = prompt + answer
            weights = np.concatenate([weights, np.zeros(len(ids) - len(weights), np.float32)])
            weights[len(prompt) :] = token_weights(spans, turn, answer, self._tokenize_turn)
        if weights.any() or not sequences:
            sequences.append(_to_sequence(ids, weights))
        return sequences

    def _is_rendered(self, dialogue: Dialogue, question: int) -> bool:
        """Return whether the message at the index `question` has been through the template already."""
        texts = [message["content"] for message in dialogue.messages[question:]]
        if self.keeps_text:
            return self._typed.is_rendered("".join(texts))
        return any(marker in texts[0] for marker in self.template.markers)

    def _skips_template(self, dialogue: Dialogue, question: int) -> bool:
        """Return whether the row is plain text that has been through the template already, or there is no template."""
        if self.tokenizer.chat_template:
            return dialogue.is_running_text or (dialogue.from_text and self._is_rendered(dialogue, question))
        if not dialogue.from_text:
            raise RowError(
                "the row holds messages, but the model has no chat template. Set preprocessor.chat_template."
            )
        return True

    def _tokenize_turn(self, turn: Turn) -> tuple[list[int], list[int]]:
        """Return the prompt's tokens as at inference, and the answer's, even where one token would span the two."""
        prompt_ids = self._ids(turn.prompt)
        if self.vocabulary.segmenter is not None:  # ModelScope tokenizes the two separately for these models.
            return prompt_ids, self._ids(turn.answer)
        joined_ids = self._ids(turn.prompt + turn.answer)
        if _starts_with(joined_ids, prompt_ids):
            return prompt_ids, joined_ids[len(prompt_ids) :]
        # Some tokenizers put a space before any text, so tokenizing the answer alone is the last resort.
        if self._adds_leading_space:
            for prefix in _NEUTRAL_PREFIXES:
                prefix_ids = self._ids(prefix)
                joined_ids = self._ids(prefix + turn.answer)
                if _starts_with(joined_ids, prefix_ids):
                    return prompt_ids, joined_ids[len(prefix_ids) :]
        return prompt_ids, self._ids(turn.answer)

    def _with_start_tokens(self, ids: list[int]) -> list[int]:
        return ids if _starts_with(ids, self._start_tokens) else self._start_tokens + ids

    def _missing_eos(self, text: str) -> list[int]:
        if self.tokenizer.eos_token is None:
            raise RowError("the tokenizer has no end-of-sequence token to end the text with. Give it an eos_token.")
        return [] if text.rstrip().endswith(self.tokenizer.eos_token) else [self.tokenizer.eos_token_id]

    @cached_property
    def _adds_leading_space(self) -> bool:
        return self.tokenizer.decode(self._ids("a") + self._ids("b")).strip() != "ab"

    @cached_property
    def _start_tokens(self) -> list[int]:
        ids = self.tokenizer.encode("a")
        return ids[: ids.index(self.tokenizer.encode("a", add_special_tokens=False)[0])]


def _refuse_images(dialogue: Dialogue) -> None:
    if dialogue.images:
        raise RowError("it has images, which only the chat template can place, and text that skips it. Give messages.")


def _all_trained(sequence: TokenSequence) -> TokenSequence:
    """Make a label of every token but the first, and those that stand for an image."""
    trained = (np.arange(len(sequence)) > 0) & (sequence.content_keys >= 0)
    return TokenSequence(sequence.input_ids, trained, images=sequence.images)


def _marker_flag(has_marker: bool) -> RowFlag:
    return RowFlag.TYPED_MARKER if has_marker else RowFlag.NONE


def _samples(ids: list[int], weights: np.ndarray, starts: Sequence[int]) -> list[TokenSequence]:
    """Return a sequence for each of the packed samples that has a label."""
    for start in (0, *starts):
        weights[start : start + 1] = 0  # Nothing predicts a sample's first token.
    spans = [slice(*bounds) for bounds in itertools.pairwise([0, *starts, len(ids)])]
    return [_to_sequence(ids[span], weights[span]) for span in [one for one in spans if weights[one].any()] or spans]


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix


def _to_sequence(ids: list[int], weights: np.ndarray) -> TokenSequence:
    trained = weights > 0
    if not trained.any() or trained[0]:
        raise RowError("the row gives no token to train, or no token before it. Lengthen it or remove it.")
    is_uniform = (weights == trained).all()
    return TokenSequence(np.array(ids, np.int32), trained, None if is_uniform else weights)
