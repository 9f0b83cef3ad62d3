"""`espalier preview` shows the rows as they will be trained, without loading any weights."""

import argparse
import heapq
import itertools
import json
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from framework.cli.arguments import add_config_arguments, trainer_from
from framework.core import Tokenizer, printable

if TYPE_CHECKING:
    from framework.data import Example, TokenizedSet, TokenSequence
    from framework.data.targets import TextRelations

OPEN = "⟦"
CLOSE = "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every row of dataset.train as a line of JSON")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many rows to show as text (default 3)")


def run(arguments: argparse.Namespace) -> None:
    trainer = trainer_from(arguments)

    from framework.core.runtime.distributed import is_main

    data = trainer.data  # Every rank prepares the data, and only the first prints it.
    if is_main():
        if arguments.json:
            _print_json(data.rows)
        else:
            _print_text(data.rows, data.tokenizer, arguments.rows, trainer.display.marks)
    trainer.report()


def _print_json(dataset: "TokenizedSet") -> None:
    """Print a line for every row, kept or dropped, in the order of the data."""
    merged: Any = heapq.merge(dataset.examples, dataset.dropped, key=lambda item: item.row)
    for row, group in itertools.groupby(merged, lambda item: item.row):
        items = list(group)
        if hasattr(items[0], "reason"):
            print(json.dumps({"row": row, "dropped": items[0].reason}))
        else:
            sequences = [_as_json(sequence) for item in items for sequence in item.sequences]
            weight = {} if items[0].weight == 1 else {"weight": items[0].weight}
            print(json.dumps({"row": row, "sequences": sequences, **weight}))


def _as_json(sequence: "TokenSequence") -> dict[str, Any]:
    from framework.data.image_records import image_spans, record_of

    line: dict[str, Any] = {"input_ids": sequence.input_ids.tolist(), "labels": sequence.labels.tolist()}
    if sequence.weights is not None:
        line["weights"] = (sequence.weights * sequence.trained).tolist()
    if sequence.images:
        placed = zip(sequence.images, image_spans(sequence), strict=True)
        line["images"] = [record_of(image) | {"start": span.start, "end": span.stop} for image, span in placed]
    return line


def _print_text(dataset: "TokenizedSet", tokenizer: Tokenizer, count: int, marks: str) -> None:
    from framework.data.dataset import describe_dropped

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"{marks.capitalize()} tokens stand between {OPEN} and {CLOSE}.")
    for example in dataset.examples[: max(0, count)]:
        _print_example(console, example, tokenizer, marks)
    for line in describe_dropped(dataset.dropped):
        console.print(printable(f"dropped {line}"), style="yellow")


def _print_example(console: Console, example: "Example", tokenizer: Tokenizer, verb: str) -> None:
    from framework.data.example import RowFlag

    names = _answer_names(example)
    note = ", truncated" if RowFlag.TRUNCATED in example.remarks else ""
    if example.weight != 1:
        note += f", weight {example.weight:g}"
    for name, answer in zip(names, example.answers, strict=True):
        for sequence in answer:
            title = f"\n{example.place}, {name}: {len(sequence)} tokens, {sequence.label_count} {verb}{note}"
            console.print(printable(title), style="bold")
            console.print(_highlight_trained(sequence, tokenizer))
            for mark, image in zip(_image_marks(sequence), sequence.images, strict=True):
                width, height = image.picture.size
                where = image.picture.path or "held in the row"
                line = f"{mark} {where}, {width} x {height} pixels, {image.form.tokens:,} tokens"
                console.print(printable(line), style="cyan")
    console.print()


def _image_marks(sequence: "TokenSequence") -> list[str]:
    return [f"[image {number}]" for number in range(1, len(sequence.images) + 1)]


def _answer_names(example: "Example") -> list[str]:
    from framework.data.targets import ClassLabels, Feedback, TextRelations

    if isinstance(example.targets, ClassLabels):
        return [f"labelled {', '.join(example.targets.names) or 'nothing'}"]
    if isinstance(example.targets, TextRelations):
        return _embedding_text_names(example, example.targets)
    if isinstance(example.targets, Feedback):
        return ["desirable" if desirable else "undesirable" for desirable in example.targets.desirable]
    if len(example.answers) == 2:
        return ["chosen", "rejected"]
    if not example.sequences[0].label_count:
        return ["prompt"]
    return ["answer"] * len(example.answers)


def _embedding_text_names(example: "Example", relations: "TextRelations") -> list[str]:
    if "labels" in example.extras:
        return [f"document with label {label:g}" for label in example.extras["labels"]]
    of_class = "" if relations.category is None else f" of class {relations.category!r}"
    if len(example.answers) == 1:
        return [f"text{of_class}"]
    if relations.score is None:
        pair = [f"query{of_class}", "positive"]
    else:
        pair = ["first text", f"second text, with score {relations.score:g}"]
    return pair + ["negative"] * (len(example.answers) - 2)


def _highlight_trained(sequence: "TokenSequence", tokenizer: Tokenizer) -> Text:
    """Decode the sequence, with each span of trained tokens in colour and between brackets."""
    from framework.data.image_records import image_spans, marked_text

    text = Text()
    weights = sequence.trained.copy() if sequence.weights is None else sequence.weights * sequence.trained
    for span in image_spans(sequence):
        weights[span] = 0  # The tokens between an image's tiles belong to its mark.
    start = 0
    for weight, alike in itertools.groupby(weights):
        stop = start + len(list(alike))
        decoded = printable(marked_text(tokenizer, sequence, start, stop, _image_marks(sequence)))
        start = stop
        if weight:
            text.append(f"{OPEN}{decoded}{CLOSE}", style="green")
            if weight != 1:
                text.append(f"(weight {weight:g})", style="bold")
        else:
            text.append(decoded, style="dim")
    return text
