import argparse
import heapq
import itertools
import json
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from framework.cli.arguments import add_config_arguments, trainer_from
from framework.core.console import printable

if TYPE_CHECKING:
    from framework.data import Example, TokenizedSet, TokenSequence

OPEN, CLOSE = "⟦", "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print every row of dataset.train as a line of JSON")
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many rows to show as text (default 3)")


def run(arguments: argparse.Namespace) -> None:
    trainer = trainer_from(arguments)

    from framework.core.runtime.distributed import is_main

    data = trainer.data
    if is_main() and arguments.json:
        _print_json(data.rows)
    elif is_main():
        out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        kind = "Pooled" if trainer.objective.layouts == "embedding" else "Trained"
        out.print(f"{kind} tokens stand between {OPEN} and {CLOSE}.")
        for example in data.rows.examples[: max(0, arguments.rows)]:
            _print_example(out, example, data.tokenizer)
        for row in data.rows.dropped:
            out.print(printable(f"dropped {row.place}: {row.reason}"), style="yellow")
    trainer.report()


def _print_json(rows: "TokenizedSet") -> None:
    row: Any
    for row in heapq.merge(rows.examples, rows.dropped, key=lambda row: row.row):
        if hasattr(row, "reason"):
            print(json.dumps({"row": row.row, "dropped": row.reason}))
        else:
            listed = [{"input_ids": one.input_ids.tolist(), "labels": one.labels.tolist()} for one in row.sequences]
            print(json.dumps({"row": row.row, "sequences": listed}))


def _print_example(out: Console, example: "Example", tokenizer: Any) -> None:
    names = ["chosen", "rejected"] if len(example.answers) == 2 else ["answer"] * len(example.answers)
    names = ["desirable" if desirable else "undesirable" for desirable in example.desirable] or names
    if example.keys:
        names = _text_names(example)
    for name, answer in zip(names, example.answers, strict=True):
        for sequence in answer:
            verb, note = "pooled" if example.keys else "trained", ", truncated" if example.truncated else ""
            title = f"\n{example.place}, {name}: {len(sequence)} tokens, {sequence.label_count} {verb}{note}"
            out.print(printable(title), style="bold")
            out.print(_marked(sequence, tokenizer))
    out.print()


def _text_names(example: "Example") -> list[str]:
    of_class = "" if example.category is None else f" of class {example.category!r}"
    if len(example.answers) == 1:
        return [f"text{of_class}"]
    second = "positive" if example.score is None else f"second text, with score {example.score:g}"
    return [
        f"query{of_class}" if example.score is None else "first text",
        second,
        *["negative"] * len(example.answers[2:]),
    ]


def _marked(sequence: "TokenSequence", tokenizer: Any) -> Text:
    text = Text()
    for trained, run in itertools.groupby(zip(sequence.trained, sequence.input_ids, strict=True), lambda pair: pair[0]):
        piece = printable(tokenizer.decode([int(token) for _, token in run]))
        text.append(f"{OPEN}{piece}{CLOSE}" if trained else piece, style="green" if trained else "dim")
    return text
