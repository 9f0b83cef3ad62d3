"""Decides whether a key that no layout has read bears on training, so that its row cannot be trained without it.

Two kinds do: text that the row holds nowhere else, and a flag that may say whether to train something. Any other key,
such as an id or a topic, is bookkeeping.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from framework.data.layouts.accounting import Unread
from framework.data.layouts.dialogue import CHAT_FIELDS, Answer, Dialogue, Document, Prompt, Texts, Verbatim
from framework.data.layouts.messages import is_answer
from framework.data.layouts.rules import FieldRules
from framework.data.layouts.values import RowError, is_filled, read_cell, truth_of


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(words.split())})(?:e?s)?")


# These three are matched with the last word of a key, which says what it holds, as in `source_text` and `prompt_id`.
_RECORDS = _any_of("meta metadata info annotation licen[sc]e signature usage logprob stat provenance url uri path")
_LABELS = _any_of(
    "id uid uuid source origin link file filename date time timestamp at by author annotator model generator dataset "
    "split subset version lang language category categorie topic domain tag type kind subject task name difficulty "
    "label class intent keyword role from format status reason"
)
_CONTENT = _any_of(
    "context input passage document doc paragraph article body content text table schema choice option candidate "
    "ending question query instruction prompt system history evidence hint reasoning rationale thinking thought [a-e]"
)
# What a question may be about, and what would give its answer away there.
_MATERIAL = _any_of("passage document paragraph article table schema choice option evidence")
_OF_ANSWERS = _any_of("reasoning rationale thinking thought cot solution explanation answer response output summary")
# An answer or the way to one, which a run that samples its own answers has no use for.
_REASONING = _any_of("reasoning rationale thinking thought cot")
_GIVEN_ANSWERS = _any_of("solution explanation answer response output completion generation chosen truth")
# A question as it stood before it was processed.
_ORIGINAL = re.compile("(?:source|original|orig|raw) (?:prompt|question|problem|messages)")
# One option of a multiple choice, in a column of its own.
_OPTION = re.compile(
    r"[A-J]|(?i:op[a-e]|(?:.*[ _-])?(?:(?:incorrect|wrong|false)[ _-]?answer|distractor|option|choice)[ _-]?"
    r"(?:\d|[a-j])|answer[ _-]?[a-e])"
)
# These two are matched with any word of a flag's key. The first says to train when it is true, and the second not to.
_KEEPS = _any_of(
    r"train(?:ed|able|ing)? learn loss weight label keep include use enabled? active valid correct good desirable "
    "accepted approved chosen preferred success(?:ful)? passed"
)
_SKIPS = _any_of(
    r"mask(?:ed)? skip(?:ped)? ignored? excluded? drop(?:ped)? deleted? disabled? bad wrong incorrect invalid "
    "undesirable rejected"
)
_NEGATIONS = frozenset(("no", "not", "dont"))
_FILLERS = _any_of("no not dont is should do on for in from to this it row sample turn message factor")
_WORD_OF_KEY = re.compile(r"[A-Z]?[a-zß-öø-ž]+|[A-Z]+(?![a-zß-öø-ž])")
# Scripts that put no spaces between words, of which two characters count as one.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\W\d_][^\s\u0e00-\u0eff\u3040-\u9fff]*")
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_MIN_WORDS_OF_TEXT = 3
_MAX_WORDS_OF_LABEL = 8
_CHARACTERS_COUNTED = 1000
_MAX_KEYS_SHOWN = 10


def refuse_unread(unread: Sequence[Unread], answers: Sequence[Answer] | Texts, rules: FieldRules) -> None:
    """Raise `RowError` if any of a row's `unread` keys bears on training. `answers` is what was read of the row."""
    masks = (key.path for key in unread if _is_flag(key) or _is_token_mask(key, answers))
    flags = list(dict.fromkeys(masks))[:_MAX_KEYS_SHOWN]
    lost = list(_lost_texts(unread, answers))[:_MAX_KEYS_SHOWN]
    problems = []
    if flags:
        problems.append(
            f"{_listed(flags)} may say what to train, and is not read. To keep an answer or a row out of the loss, "
            "give it \"weight\": 0 instead, and for token ids use 'loss_mask' and 'seq_lengths'."
        )
    if lost:
        takes_context = not isinstance(answers, Texts) and isinstance(answers[0], Dialogue) and answers[0].from_text
        mapping = ""
        if any(path.partition("[")[0] in CHAT_FIELDS for path in lost):
            mapping = ", or train the chat by listing the row's other fields in dataset.ignore_fields"
        elif any(key.path in lost and _contents(read_cell(key.value)) for key in unread):
            mapping = ", or map its field to 'prompt' in dataset.columns if those messages are the prompt"
        elif takes_context and not any(_OF_ANSWERS.fullmatch(_words_of(path)[-1]) for path in lost):
            mapping = ", or map its field to 'context' in dataset.columns"
        elif _takes_reasoning(lost, answers):
            mapping = ", or map its field to 'reasoning' in dataset.columns"
        is_prompt = not isinstance(answers, Texts) and isinstance(answers[0], Prompt)
        fate = "the model would not see, and that no reward names" if is_prompt else "would not be trained"
        problems.append(f"{_listed(lost)} holds text that {fate}. Put it into a field that is read{mapping}.")
    if problems:
        raise RowError(f"{' '.join(problems)} To train without it, set {rules.ignoring(flags + lost)}.")


def refuse_unshown_options(fields: Mapping[str, object], prompt: Prompt, rules: FieldRules) -> None:
    """Raise `RowError` if a row for RL has a column for each option of its question, and the prompt lacks them."""
    options = {name: value for name, value in fields.items() if _OPTION.fullmatch(str(name)) and is_filled(value)}
    shown = "\n".join(message["content"] for message in prompt.messages)
    if len(options) > 1 and not all(is_repeated(str(value), shown) for value in options.values()):
        raise RowError(
            f"{_listed(list(options))} holds an option that the model would not see. Put all options, with the right "
            "one at a random place, into one list 'choices' instead, give the right one's letter as 'answer', and set "
            f"dataset.columns.context=choices. To ask without options, set {rules.ignoring(list(options))}."
        )


def _contents(value: object) -> list[object]:
    """Return the content of each message, if the value is a list of messages, and otherwise nothing."""
    if isinstance(value, list) and all(isinstance(one, Mapping) and {"role", "content"} <= one.keys() for one in value):
        return [message["content"] for message in value]
    return []


def _is_original(key: Unread, prompt: Prompt) -> bool:
    """Return whether a key such as `source_prompt` holds the whole question, inside an earlier wording."""
    if not _ORIGINAL.fullmatch(" ".join(_words_of(key.path))):
        return False
    text = "\n".join(text for _, text in strings_in(read_cell(key.value)))
    return all(is_repeated(line, text) for line in _said(prompt))


def _takes_reasoning(lost: Sequence[str], answers: Sequence[Answer] | Texts) -> bool:
    if isinstance(answers, Texts) or len(answers) > 1 or not isinstance(answers[0], Dialogue):
        return False
    return any(_REASONING.fullmatch(_words_of(path)[-1]) for path in lost)


def without_answers(unread: Sequence[Unread], prompt: Prompt, solution: object) -> list[Unread]:
    """Return the unread keys of a row for RL without its given answers, and without its whole text in another form."""
    kept = []
    for key in unread:
        kind = _words_of(key.path)[-1]
        value = read_cell(key.value)
        contents = _contents(value)
        if _is_original(key, prompt) or (contents and all(one in _contents(list(prompt.messages)) for one in contents)):
            continue
        if key.path in CHAT_FIELDS and isinstance(value, list):
            kept.append(key._replace(value=[message for message in value if not is_answer(message)]))
        elif key.path == "text" and isinstance(value, str) and solution is not None:  # Alpaca's ends with the answer.
            before, found, after = value.rpartition(str(solution).strip() or value)
            is_whole = found and len(after.split()) <= 1 and all(is_repeated(line, before) for line in _said(prompt))
            kept += [] if is_whole else [key]
        elif not (_GIVEN_ANSWERS.fullmatch(kind) or _REASONING.fullmatch(kind)):
            kept.append(key)
    return kept


def is_material(name: str) -> bool:
    """Return whether a field is called as one is that a question needs, such as `passage`, `body` or `choices`."""
    return bool(_CONTENT.fullmatch(_words_of(name)[-1]))


def material_left_out(fields: Mapping[str, object], dialogue: Dialogue) -> list[str]:
    """Return the fields of a row for inference, such as `passage` or `choices`, whose text its prompt lacks."""
    keys = [Unread(name, value) for name, value in fields.items() if _MATERIAL.fullmatch(_words_of(str(name))[-1])]
    return list(_lost_texts(keys, [dialogue]))


def is_repeated(text: str, within: str) -> bool:
    """Return whether `within` holds `text`, apart from whitespace."""
    return text in within or _squeezed(text) in _squeezed(within)


def strings_in(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string inside a JSON value, after the nearest key above it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for inner_key, inner in value.items():
            yield from strings_in(inner, str(inner_key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from strings_in(inner, key)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _listed(paths: Sequence[str]) -> str:
    names = ", ".join(f"'{path}'" for path in paths)
    return f"field {names}" if len(paths) == 1 else f"each of the fields {names}"


@lru_cache(maxsize=4096)
def _words_of(path: str) -> list[str]:
    return [word.lower() for word in _WORD_OF_KEY.findall(path.rpartition(".")[2])] or [""]


def _is_flag(key: Unread) -> bool:
    """Return whether the key may say not to train its row, or anything about how to train its answer."""
    if "." in key.path and not key.is_on_answer:
        return False
    words = _words_of(key.path)
    truth = truth_of(key.value)
    keeps = any(map(_KEEPS.fullmatch, words))
    skips = any(map(_SKIPS.fullmatch, words))
    if not isinstance(key.value, bool):
        # A number or a word is a flag only by its name, which `num_correct` and `score_rejected` do not suggest.
        is_named_so = all(any(kind.fullmatch(word) for kind in (_KEEPS, _SKIPS, _FILLERS)) for word in words)
        if key.path in ("chosen", "rejected", "label") or not (is_named_so and (keeps or skips)):
            return key.is_on_answer and str(key.value).lower() in ("true", "false")
    if truth is None:
        return key.is_on_answer and isinstance(key.value, int | float | list)
    if keeps != skips and _NEGATIONS.isdisjoint(words):
        return truth == skips
    return keeps or skips or key.is_on_answer


def _is_token_mask(key: Unread, answers: Sequence[Answer] | Texts) -> bool:
    """Return whether the key tells the tokens of a row of ids apart, as a mask or the numbers of packed samples do."""
    if isinstance(answers, Texts) or not isinstance(answers[0], Verbatim) or key.path == "special_tokens_mask":
        return False
    values = read_cell(key.value)
    if not isinstance(values, list) or len(values) < sum(len(part) for part, _ in answers[0].parts):
        return False
    return all(isinstance(value, int | float) for value in values) and len(set(values)) > 1


def _lost_texts(unread: Sequence[Unread], answers: Sequence[Answer] | Texts) -> Iterator[str]:
    """Yield the path of each key with a text that is neither a part of what was read, nor all that in another form."""
    dialogue = None if isinstance(answers, Texts) or not isinstance(answers[0], Dialogue) else answers[0]
    candidates = [(key.path, text) for key in unread for text in _texts_of(key, dialogue is not None)]
    read = _texts_read(answers) if candidates else []
    if not read:  # Token ids cannot be compared with the text that they came from.
        return
    whole = _squeezed("".join(read))
    # A text that repeats a bare question, as a post does its title, is not the dialogue in another form.
    lines = list(map(_squeezed, _said(dialogue))) if dialogue and not isinstance(dialogue, Prompt) else []
    lost = set()
    for path, text in candidates:
        squeezed = _squeezed(text)
        if path not in lost and squeezed not in whole and not (lines and all(line in squeezed for line in lines)):
            lost.add(path)
            yield path


def _texts_of(key: Unread, has_dialogue: bool) -> Iterator[str]:
    """Yield the strings under a key that a model might be meant to read or write."""
    words = _words_of(key.path)
    # An objective that takes one answer leaves out the rejected one, and a document stands without its title.
    if _RECORDS.fullmatch(words[-1]) or words[0] == "rejected" or (words[-1] == "title" and not has_dialogue):
        return
    value = read_cell(key.value)
    is_content = _CONTENT.fullmatch(words[-1]) or words[-1] in ("numbers", "nums")
    if is_content and isinstance(value, list | Mapping):
        yield from _numbers_in(value)
    for inner_key, text in strings_in(value, key.path):
        kind = _words_of(inner_key)[-1]
        count = len(_WORD.findall(text[:_CHARACTERS_COUNTED]))
        if _LABELS.fullmatch(kind):
            is_sentence = count >= _MIN_WORDS_OF_TEXT and text.rstrip().endswith(_SENTENCE_ENDS)
            is_text = is_sentence or count > _MAX_WORDS_OF_LABEL
        else:
            is_named_so = bool(is_content or _CONTENT.fullmatch(kind))
            is_text = not _RECORDS.fullmatch(kind) and (count >= _MIN_WORDS_OF_TEXT or is_named_so)
        if is_text:
            yield text


def _numbers_in(value: object, is_listed: bool = False) -> Iterator[str]:
    """Yield, as text, the numbers that stand in lists at any depth, such as the cells of a table."""
    if isinstance(value, list | Mapping):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers_in(inner, isinstance(value, list))
    elif is_listed and type(value) in (int, float):
        yield str(value)


def _texts_read(answers: Sequence[Answer] | Texts) -> list[str]:
    if isinstance(answers, Texts):
        return [*answers.texts, *answers.more_positives]
    parts: list[object] = []
    for answer in answers:
        if isinstance(answer, Dialogue):
            parts += [answer.messages, answer.tools, answer.template_options]
            parts += [answer.prefill] if isinstance(answer, Prompt) else []
        elif isinstance(answer, Document):
            parts.append(answer.text)
    return [text for _, text in strings_in(parts)]


def _said(dialogue: Dialogue) -> list[str]:
    """Return the lines of a dialogue's questions and answers."""
    messages = (message for message in dialogue.messages if message["role"] != "system")
    return [line for message in messages for line in message["content"].splitlines()]
