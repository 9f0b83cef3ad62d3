"""Reads rows that need no chat template: token ids with their labels, and axolotl's segments of text."""

import itertools
from collections.abc import Mapping
from typing import Any

from framework.data.example import IGNORED
from framework.data.layouts.accounting import note_unused
from framework.data.layouts.dialogue import Verbatim
from framework.data.layouts.parser import Answers, Fields
from framework.data.layouts.rules import present_rules
from framework.data.layouts.values import (
    RowError,
    is_filled,
    kind_of,
    peek,
    read_cell,
    read_number,
    read_text,
    read_truth,
)

_MASK_FIELDS = "completion_mask", "assistant_masks", "loss_mask", "loss_weights"
# The optional fields that give a value for each token.
VERBATIM_FIELDS = "labels", "attention_mask", *_MASK_FIELDS
# The optional fields that say where the samples of a packed row begin.
PACKING_FIELDS = "seq_lengths", "seq_lens", "cu_seqlens", "position_ids"


def read_segments(row: Fields, name: str) -> Answers:
    """Read axolotl's list of segments, each of which has a `text`, and a `label` that says whether it is trained."""
    segments = read_cell(row[name])
    if not isinstance(segments, list) or not segments or not all(isinstance(one, Mapping) for one in segments):
        raise RowError(f"field '{name}' should be a list of objects, each with a 'text' and a 'label'.")
    parts: list[tuple[str | list[int], float]] = []
    for index, segment in enumerate(segments):
        place = f"{name}[{index}]"
        note_unused(segment, place, ("text", "label"), is_answer=True)
        parts.append(
            (read_text(segment.get("text"), f"{place}.text"), read_truth(segment.get("label"), f"{place}.label"))
        )
    return [Verbatim(parts)]


def read_token_ids(row: Fields, name: str, *_: str) -> Answers:
    """Read `input_ids`. A token is trained unless its label is -100 or a mask says 0. Padding is removed."""
    ids = _read_numbers(row, name)
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise RowError(f"field '{name}' should hold token ids, which are whole numbers from 0.")
    given = {key: _read_numbers(row, key, len(ids)) for key in VERBATIM_FIELDS if is_filled(peek(row, key))}
    is_real = given.get("attention_mask", [1] * len(ids))
    if not set(is_real) <= {0, 1}:
        raise RowError("field 'attention_mask' should hold only 0 and 1. Give packed samples their 'seq_lengths'.")
    weights = [1.0] * len(ids)
    for index, label in enumerate(given.get("labels", ())):
        if label == IGNORED:
            weights[index] = 0.0
        elif label != ids[index] and is_real[index]:
            raise RowError(
                f"field 'labels' has {label} at index {index}, where '{name}' has {ids[index]}. A label should be the "
                "token at its own index, or -100: do not shift them."
            )
    for key in given.keys() & _MASK_FIELDS:
        if min(given[key]) < 0:
            raise RowError(f"field '{key}' has a negative value. It should be 0 to leave a token out, or more.")
        weights = [weight * factor for weight, factor in zip(weights, given[key], strict=True)]
    tokens = itertools.compress(zip(ids, weights, strict=True), is_real)
    spans = itertools.groupby(tokens, lambda pair: pair[1])
    parts: list[tuple[str | list[int], float]] = [([token for token, _ in span], weight) for weight, span in spans]
    return [Verbatim(parts, _read_starts(row, is_real) if present_rules().is_strict else ())]


def _read_starts(row: Fields, is_real: list[int]) -> tuple[int, ...]:
    """Return where each packed sample but the first begins, among the tokens that are not padding."""
    found = {}
    for name in PACKING_FIELDS:
        if is_filled(peek(row, name)):
            samples = list(itertools.compress(_sample_numbers(row, name, is_real), is_real))
            found[name] = tuple(index for index in range(1, len(samples)) if samples[index] != samples[index - 1])
    if len(set(found.values())) > 1:
        raise RowError(f"the fields {' and '.join(found)} disagree on where the packed samples begin. Remove one.")
    return next(iter(found.values()), ())


def _sample_numbers(row: Fields, name: str, is_real: list[int]) -> list[int]:
    """Return the number of each token's sample, as the field `name` gives it."""
    if name == "position_ids":
        positions = _read_numbers(row, name, len(is_real))
        real = [-1, *itertools.compress(positions, is_real)]
        if any(position not in (0, previous + 1) for previous, position in itertools.pairwise(real)):
            raise RowError(f"field '{name}' should count 0, 1, 2 and so on in each sample. Correct it or remove it.")
        return list(itertools.accumulate(int(position == 0) for position in positions))
    lengths = _read_numbers(row, name)
    if name == "cu_seqlens":
        lengths = [end - start for start, end in itertools.pairwise([0, *lengths])]
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise RowError(f"field '{name}' should give each packed sample a whole number of tokens. Correct it.")
    if sum(lengths) not in (len(is_real), sum(is_real)):
        raise RowError(f"field '{name}' covers {sum(lengths):,} tokens, and the row has {len(is_real):,}. Correct it.")
    numbers = (number for number, length in enumerate(lengths) for _ in range(length))
    covers_padding = sum(lengths) == len(is_real)
    return [next(numbers) if real or covers_padding else -1 for real in is_real]


def _read_numbers(row: Fields, name: str, count: int | None = None) -> list[Any]:
    values = row[name].tolist() if hasattr(row[name], "tolist") else read_cell(row[name])
    if not isinstance(values, list) or not values:
        raise RowError(f"field '{name}' is {kind_of(values)}. It should be a list with a number for each token.")
    if count is not None and len(values) != count:
        raise RowError(f"field '{name}' has {len(values):,} values for {count:,} tokens. Give one for each token.")
    return [
        value if type(value) is int else read_number(value, f"{name}[{index}]") for index, value in enumerate(values)
    ]
