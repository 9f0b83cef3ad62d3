"""`espalier mine` adds hard negatives to rows of a query and its positive."""

import argparse
import json
from contextlib import closing, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path

from framework.cli.arguments import add_code_arguments, check_files, prepare_loading, whole_number
from framework.cli.choice import add_choice_arguments
from framework.core import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from_zero = partial(whole_number, minimum=0)
    parser.add_argument("model", help="an embedding model's folder or hub id, or a work folder")
    parser.add_argument("--input", type=Path, required=True, metavar="FILE", help="queries with positives, or classes")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a new file for the JSON Lines")
    parser.add_argument(
        "--corpus", type=Path, metavar="FILE", help="further documents, in a field 'text' or a line each"
    )
    parser.add_argument("--columns", type=_columns, metavar="JSON", help="as dataset.columns, for --input")
    parser.add_argument("--corpus-columns", type=_columns, metavar="JSON", help="the same for --corpus")
    parser.add_argument("--negatives", type=whole_number, default=5, help="how many for each row (default %(default)s)")
    parser.add_argument("--range-min", type=from_zero, default=0, help="skip this many of the nearest (default 0)")
    parser.add_argument("--range-max", type=whole_number, default=50, help="look among this many (default %(default)s)")
    parser.add_argument("--margin", type=float, help="by how much a negative's cosine must be below the positive's")
    parser.add_argument("--sampling", choices=["top", "random"], default="top", help="which of the range to take")
    parser.add_argument("--seed", type=from_zero, default=42)
    parser.add_argument("--hub", choices=["auto", "huggingface", "modelscope"], default="auto")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "npu"], default="auto")
    add_choice_arguments(parser.add_mutually_exclusive_group())
    add_code_arguments(parser)


def _columns(text: str) -> dict[str, str | int]:
    """Parse what `dataset.columns` takes, as an argparse `type`. A list names the columns in their order."""
    with suppress(TypeError, ValueError):
        given = json.loads(text)
        columns = {name: at for at, name in enumerate(given) if name} if isinstance(given, list) else dict(given)
        if all(isinstance(name, str) and isinstance(column, str | int) for name, column in columns.items()):
            return columns
    raise argparse.ArgumentTypeError("""expected JSON such as '{"text": "body"}' or '["id", "text"]'""")


def run(arguments: argparse.Namespace) -> None:
    from framework.run.choice import exported_model

    check_files(arguments.output, input=arguments.input, corpus=arguments.corpus)
    if arguments.range_max - arguments.range_min < arguments.negatives:
        raise UserError(f"--range-max: the range holds fewer than {arguments.negatives} negatives. Raise it.")
    if not -2 <= (arguments.margin or 0) <= 2:
        raise UserError("--margin: it is a difference of cosines. Give a number from -2 to 2.")
    model = exported_model(arguments.model, arguments.which)
    prepare_loading(arguments)

    from framework.core.console import say, warn
    from framework.core.files import write_text, writing
    from framework.pipelines import SentenceEmbeddingPipeline
    from framework.pipelines.builder import detect_task
    from framework.pipelines.mining import Miner, Mining

    how = Mining(**{field.name: getattr(arguments, field.name) for field in fields(Mining)})
    source = {"hub": arguments.hub, "trust_remote_code": arguments.trust_remote_code}
    with closing(Miner(arguments.input, arguments.corpus, arguments.columns, arguments.corpus_columns)) as miner:
        if (task := detect_task(model, **source)) != "sentence-embedding":
            raise UserError(f"'{model}' is a model for {task}, and mining needs one that embeds texts.")
        pipe = SentenceEmbeddingPipeline(model, device=arguments.device, **source)
        with writing(arguments.output, "Free some space, or name another file."):
            write_text(arguments.output, miner.mine(pipe, how))
    say(f"wrote {miner.row_count:,} rows to {arguments.output}, with negatives from {miner.corpus_size:,} documents")
    if miner.short_rows:
        fix = "Add documents with --corpus" if how.margin is None else "Raise --range-max, or lower --margin"
        warn(f"{miner.short_rows:,} rows got fewer than {how.negatives} negatives. {fix}.")
    if miner.lone_texts:
        warn(f"{miner.lone_texts:,} texts are alone in their class, and serve as their own positive.")
