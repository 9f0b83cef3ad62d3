"""`espalier mine` adds hard negatives to rows of a query and its positive."""

import argparse
from contextlib import closing
from dataclasses import fields
from functools import partial
from pathlib import Path

from framework.cli.arguments import add_code_arguments, check_files, prepare_loading, whole_number
from framework.cli.choice import add_choice_arguments
from framework.cli.row_options import add_row_arguments, require_json_lines_name, row_file
from framework.config.beir_folder import beir_files, is_beir_folder
from framework.core import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from_zero = partial(whole_number, minimum=0)
    parser.add_argument("model", help="an embedding model's folder or hub id, or a work folder")
    parser.add_argument(
        "--input", type=Path, required=True, metavar="FILE", help="queries with positives, classes, or a BEIR folder"
    )
    parser.add_argument("--split", help="the judgments of a BEIR folder to use (default train)")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a new file for the JSON Lines")
    parser.add_argument(
        "--corpus", type=Path, metavar="FILE", help="further documents, in a field 'text' or a line each"
    )
    add_row_arguments(parser)
    add_row_arguments(parser, "--corpus", "--corpus-")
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


def _refuse_unused_flags(arguments: argparse.Namespace, is_folder: bool) -> None:
    unused = dict.fromkeys(("columns", "sheet") if is_folder else ("split",), "this kind of --input")
    if arguments.corpus is None:
        unused |= dict.fromkeys(("corpus_columns", "corpus_encoding", "corpus_sheet"), "a run without --corpus")
    for name, case in unused.items():
        if getattr(arguments, name) is not None:
            raise UserError(f"--{name.replace('_', '-')}: it does not apply to {case}. Remove it.")


def run(arguments: argparse.Namespace) -> None:
    from framework.run.choice import exported_model

    beir = None
    if is_beir_folder(arguments.input):
        beir = beir_files(arguments.input, arguments.split or "train", "--split")
    check_files(arguments.output, input=None if beir else arguments.input, corpus=arguments.corpus)
    require_json_lines_name(arguments.output)
    _refuse_unused_flags(arguments, is_folder=beir is not None)
    if arguments.range_max - arguments.range_min < arguments.negatives:
        raise UserError(f"--range-max: the range holds fewer than {arguments.negatives} negatives. Raise it.")
    if not -2 <= (arguments.margin or 0) <= 2:
        raise UserError("--margin: it is a difference of cosines. Give a number from -2 to 2.")
    model = exported_model(arguments.model, arguments.which)
    prepare_loading(arguments)

    from framework.core.console import say, warn
    from framework.core.files import write_text, writing
    from framework.data.readers.beir import BeirSplit
    from framework.pipelines import SentenceEmbeddingPipeline
    from framework.pipelines.builder import detect_task
    from framework.pipelines.mining import Miner, Mining

    how = Mining(**{field.name: getattr(arguments, field.name) for field in fields(Mining)})
    source = {"hub": arguments.hub, "trust_remote_code": arguments.trust_remote_code}
    rows = BeirSplit.of(row_file(arguments, path) for path in beir) if beir else row_file(arguments, arguments.input)
    corpus = arguments.corpus and row_file(arguments, arguments.corpus, "--corpus-")
    with closing(Miner(rows, corpus, arguments.columns, arguments.corpus_columns)) as miner:
        if (task := detect_task(model, **source)) != "sentence-embedding":
            raise UserError(f"'{model}' is a model for {task}, and mining needs one that embeds texts.")
        pipe = SentenceEmbeddingPipeline(model, device=arguments.device, **source)
        with writing(arguments.output, "Free some space, or name another file."):
            write_text(arguments.output, miner.mine(pipe, how))
    say(f"wrote {miner.row_count:,} rows to {arguments.output}, with negatives from {miner.corpus_size:,} documents")
    if miner.short_rows:
        fix = "Add documents with --corpus" if how.margin is None else "Raise --range-max, or lower --margin"
        warn(f"{miner.short_rows:,} rows got fewer than {how.negatives} negatives. {fix}.")
    if miner.unmatched_queries:
        warn(f"{miner.unmatched_queries:,} queries have no relevant document with a text, and are left out.")
    if miner.lone_texts:
        warn(f"{miner.lone_texts:,} texts are alone in their class, and serve as their own positive.")
