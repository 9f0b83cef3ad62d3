import argparse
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
    data = trainer.data
    if arguments.json:
        _print_json(data.rows)
    else:
        out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        out.print(f"Trained tokens stand between {OPEN} and {CLOSE}.")
        for example in data.rows.examples[: max(0, arguments.rows)]:
            _print_example(out, example, data.tokenizer)
        for row in data.rows.dropped:
            out.print(printable(f"dropped {row.place}: {row.reason}"), style="yellow")
    trainer.report()


def _print_json(rows: "TokenizedSet") -> None:
    lines: dict[int, dict[str, Any]] = {row.row: {"dropped": row.reason} for row in rows.dropped}
    examples = {example.row: example for example in rows.examples}
    for number in sorted([*lines, *examples]):
        sequences = examples[number].sequences if number in examples else []
        listed = [{"input_ids": one.input_ids.tolist(), "labels": one.labels.tolist()} for one in sequences]
        print(json.dumps({"row": number, **lines.get(number, {"sequences": listed})}))


def _print_example(out: Console, example: "Example", tokenizer: Any) -> None:
    names = ["chosen", "rejected"] if len(example.answers) == 2 else ["answer"] * len(example.answers)
    names = ["desirable" if desirable else "undesirable" for desirable in example.desirable] or names
    for name, answer in zip(names, example.answers, strict=True):
        for sequence in answer:
            note = ", truncated" if example.truncated else ""
            title = f"\n{example.place}, {name}: {len(sequence)} tokens, {sequence.label_count} trained{note}"
            out.print(printable(title), style="bold")
            out.print(_marked(sequence, tokenizer))
    out.print()


def _marked(sequence: "TokenSequence", tokenizer: Any) -> Text:
    text = Text()
    for trained, run in itertools.groupby(zip(sequence.trained, sequence.input_ids, strict=True), lambda pair: pair[0]):
        piece = printable(tokenizer.decode([int(token) for _, token in run]))
        text.append(f"{OPEN}{piece}{CLOSE}" if trained else piece, style="green" if trained else "dim")
    return text
