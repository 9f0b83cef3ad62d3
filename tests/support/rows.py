"""Tokenizes rows under stock chat templates, and shows what is trained."""

import functools
import itertools
import re
from importlib.util import find_spec
from pathlib import Path

from framework.config.data_sections import Preprocessor
from framework.data import Encoder, RowParser, tokenize_sources
from framework.data.audit import data_warnings
from framework.data.readers.sources import sources_of
from tests.support import tiny

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if "_training" not in path.stem)
CASES = Path(__file__).parents[1] / "data" / "cases"


@functools.cache
def tokenizer_for(name):
    """Whatever the template writes in angle or capital brackets is a token, as in the model's own tokenizer."""
    if name is None:
        return tiny.tokenizer()
    text = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny.tokenizer(text, eos="</s>")
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s{}'\"]{2,40}>|\[/?[A-Z_]{3,}\]", text))), special_tokens=True)
    return tokenizer


def load(rows, template=None, kind="sft", max_length=10**5, columns=None, train_turns="all", **settings):
    """`rows` is anything that `dataset.train` takes. `preprocessor` gives further keys of that section."""
    encoder = Encoder(tokenizer_for(template), None, train_turns, settings.get("overflow") == "split")
    is_strict = settings.pop("is_strict", True)
    encoder.follow(Preprocessor(**settings.pop("preprocessor", {})), is_strict)
    parser = RowParser(kind, columns).under(is_strict, settings.pop("ignored", ()), settings.pop("rules", 4))
    return tokenize_sources("set", sources_of(rows, "dataset.train"), parser, encoder, max_length, **settings)


def lenient_encoder(tokenizer, options=None):
    """An encoder that trains a row without what the template leaves out."""
    encoder = Encoder(tokenizer, options)
    encoder.follow(Preprocessor(unrendered="drop"), is_strict=True)
    return encoder


def example_of(row, encoder):
    """One row for SFT, tokenized without the batches, the length limit and the store."""
    with encoder.vocabulary.remembering():
        draft, _ = encoder.draft(RowParser("sft")(row), 10**6)
        return encoder.example(1, "", draft)


def tokens(data):
    return [
        [(one.input_ids.tolist(), one.trained.tolist(), one.label_weights.tolist()) for one in row.sequences]
        for row in data.examples
    ]


def spans(sequences, template=None):
    """The text and the weight of each run of trained tokens that have one weight."""
    found = []
    for sequence in sequences:
        weights = sequence.trained if sequence.weights is None else sequence.weights * sequence.trained
        pairs = zip(weights.tolist(), sequence.input_ids.tolist(), strict=True)
        for weight, run in itertools.groupby(pairs, lambda pair: pair[0]):
            if weight:
                found.append((tokenizer_for(template).decode([token for _, token in run]), float(weight)))
    return found


def trained(rows, template=None, **settings):
    """For each row, its spans of trained text."""
    return [[text for text, _ in spans(row.sequences, template)] for row in load(rows, template, **settings).examples]


def warnings_of(data):
    return "\n".join(data_warnings(data))
