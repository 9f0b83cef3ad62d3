"""Under every stock template, each part of a random dialogue is trained with its weight, masked, or reported."""

import itertools
import random

import pytest

from framework.data import Encoder, RowError
from framework.data.example import RowFlag
from tests.support.rows import TEMPLATE_NAMES, example_of, lenient_encoder, spans, tokenizer_for

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Looks it up.", "parameters": SCHEMA}}]


def random_row(draw):
    """Return a row, and the kind and weight of each of its words, which are all different."""
    words, numbers = {}, itertools.count()

    def word(kind, weight=0):
        words[text := f"W{next(numbers)}X"] = kind, weight
        return text

    def weighted(kind):
        weight = draw.choice([1, 1, 1, 0, 0.5, 2])
        return word(kind, weight), weight

    uses_tools = draw.random() < 0.5
    messages = [{"role": "system", "content": word("context")}] if draw.random() < 0.5 else []
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": word("context")})
        for call_count in [*([draw.randint(1, 2)] if uses_tools and draw.random() < 0.7 else []), 0]:
            parts = []
            kinds = ["reasoning"] * (draw.random() < 0.3) + ["text"] * draw.randint(0 if call_count else 1, 2)
            for kind in kinds:
                text, weight = weighted(kind)
                parts.append({"type": kind, "text": f"{text} ", "weight": weight})
            ids = [f"call{next(numbers):05d}" for _ in range(call_count)]
            for call_id in ids:
                port, weight = weighted("call")
                parts.append(
                    {"type": "tool_use", "id": call_id, "name": "tide", "input": {"port": port}, "weight": weight}
                )
            messages.append({"role": "assistant", "content": parts})
            messages += [
                {"role": "tool", "name": "tide", "tool_call_id": one, "content": word("context")} for one in ids
            ]
    messages[-1]["content"].append({"type": "text", "text": word("text", 1)})
    return {"messages": messages, "tools": TOOLS if uses_tools else None}, words


@pytest.mark.slow_except("gemma4", "gptoss", "llama3_1", "qwen2_5", "qwen3")
@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_nothing_is_lost_or_trained_unnoticed(name):
    tokenizer = tokenizer_for(name)
    encoder, draw, accepted = lenient_encoder(tokenizer), random.Random(name), 0
    for _ in range(25):
        row, words = random_row(draw)
        try:
            example = example_of(row, encoder)
        except RowError:
            continue
        accepted += 1
        everything = " ".join(tokenizer.decode(sequence.input_ids) for sequence in example.sequences)
        found = spans(example.sequences, name)
        for word, (kind, weight) in words.items():
            weights = [span_weight for text, span_weight in found if word in text]
            is_reported = (RowFlag.LOST_REASONING if kind == "reasoning" else RowFlag.LOST_TEXT) in example.remarks
            assert weights == [weight] * bool(weight) or (not weights and is_reported and kind != "call"), (word, row)
            assert word in everything or is_reported or (kind == "reasoning" and not weight), (word, row)
    assert accepted >= 3


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "mistral", "gptoss", "phi4", "deepseekv3"])
def test_tokenizing_in_sections_changes_no_token(name):
    tokenizer, draw = tokenizer_for(name), random.Random(0)
    vocabulary = Encoder(tokenizer).vocabulary
    pieces = [*vocabulary.added_tokens.values(), "<", "|", ">", " ", "\n", "\n\n", "the", " t", "he"]
    texts = ["".join(draw.choices(pieces, k=12)) for _ in range(200)]
    with vocabulary.pretokenized(texts):
        assert list(map(vocabulary.ids, texts)) == tokenizer(texts, add_special_tokens=False)["input_ids"]
