"""Picks the rows on which an export compares QLoRA's two merges. Checkpoints keep them, so that no data is needed."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from framework.data import Example, TokenSequence
from framework.data.targets import Feedback, TextRelations
from framework.models import RerankerSource
from framework.objectives import Objective

# Both merges run on the host's CPU, so a larger model gets fewer tokens.
_TOKENS_TIMES_PARAMETERS = 4e12
_FEWEST_TOKENS = 1024
_MOST_TOKENS = 16384
_LONGEST_SEQUENCE = 1024
# Each pass converts all weights, which takes about as long as this many tokens.
_TOKENS_OF_A_PASS = 64
_LABEL = "*"


def merge_rows(objective: Objective) -> list[list[str]] | None:
    """Return a seeded sample of the validation rows, or else of the training rows, or None without quantization.

    For a language model, a row has the sequences of a good answer. For a model that scores, it has those of a better
    text and then those of a worse one. For an embedding model, it has a query and its positive.
    """
    source = objective.source
    if source.quantization is None:
        return None
    if objective.data.image_processor is not None:
        return []  # Tokens without their images could not tell the better merge, so the trained one stands.
    parameters = sum(parameter.numel() for parameter in source.meta_model.parameters())
    budget = min(max(_TOKENS_TIMES_PARAMETERS / parameters, _FEWEST_TOKENS), _MOST_TOKENS)
    rows: list[list[str]] = []
    for sequences in _comparable(objective, _sample(objective)):
        if budget <= 0 and len(rows) > 1:
            break
        ends = [sequence[-_LONGEST_SEQUENCE:] for sequence in sequences]
        budget -= sum(max(len(end), _TOKENS_OF_A_PASS) for end in ends)
        rows.append([_as_text(end) for end in ends])
    return rows


def read_sequence(text: str) -> TokenSequence:
    """Return the sequence that one text of `merge_rows` stands for."""
    words = text.split()
    ids = np.array([int(word.removesuffix(_LABEL)) for word in words], np.int32)
    return TokenSequence(ids, np.array([word.endswith(_LABEL) for word in words]))


def _as_text(sequence: TokenSequence) -> str:
    pairs = zip(sequence.input_ids.tolist(), sequence.trained.tolist(), strict=True)
    return " ".join(f"{token}{_LABEL if is_trained else ''}" for token, is_trained in pairs)


def _sample(objective: Objective) -> list[Example]:
    data = objective.data
    sets = [one.examples for one in data.val.values() if len(one.examples)] or [data.train.examples]
    generator = np.random.default_rng(0)
    most = _MOST_TOKENS // _TOKENS_OF_A_PASS
    rows = [one[int(index)] for one in sets for index in generator.choice(len(one), min(most, len(one)), replace=False)]
    return [rows[index] for index in generator.permutation(len(rows))]


def _comparable(objective: Objective, rows: list[Example]) -> Iterable[list[TokenSequence]]:
    task = objective.source.task
    if task == "sentence-embedding":
        return _matching_pairs(rows)
    if isinstance(objective.source, RerankerSource):
        return _ranked_documents(rows)
    if task == "reward":
        return (list(row.sequences) for row in rows if len(row.sequences) == 2)
    return _good_answers(rows) if task == "text-generation" else ()


def _good_answers(rows: Iterable[Example]) -> Iterator[list[TokenSequence]]:
    """A prompt without an answer counts as a document."""
    for row in rows:
        if isinstance(row.targets, Feedback) and not row.targets.desirable[0]:
            continue
        answer = row.answers[0]
        with_labels = [sequence for sequence in answer if sequence.label_count]
        yield with_labels or [replace(sequence, trained=np.ones(len(sequence), bool)) for sequence in answer]


def _matching_pairs(rows: Iterable[Example]) -> Iterator[list[TokenSequence]]:
    """Of pairs that have a score, those match that reach the mean."""
    pairs = [(row.targets_of(TextRelations).score, row) for row in rows if len(row.sequences) > 1]
    scores = [score for score, _ in pairs if score is not None]
    middle = statistics.fmean(scores) if scores else 0.0
    return (list(row.sequences[:2]) for score, row in pairs if score is None or score >= middle)


def _ranked_documents(rows: Iterable[Example]) -> Iterator[list[TokenSequence]]:
    """A row whose documents all have one label is compared with the next row that has another."""
    documents: dict[float, list[TokenSequence]] = {}
    for row in rows:
        labels = row.extras["labels"]
        size = len(row.sequences) // len(labels)
        documents |= {label: list(row.sequences[size * at : size * (at + 1)]) for at, label in enumerate(labels)}
        if len(documents) > 1:
            yield documents[max(documents)] + documents[min(documents)]
            documents = {}
