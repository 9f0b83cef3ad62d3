"""`espalier infer` chats with a model, or runs it over a file to generate, classify, embed or score."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.arguments import add_code_arguments, check_files, prepare_loading, whole_number
from framework.cli.choice import add_choice_arguments, add_tensors_argument
from framework.cli.infer.images import add_image_arguments, read_picture
from framework.cli.row_options import add_row_arguments, require_json_lines_name, row_file
from framework.core import UserError
from framework.core.files import read_json_file

if TYPE_CHECKING:
    from framework.pipelines import Pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an export, an adapter, a hub id, or a work folder")
    parser.add_argument(
        "options", nargs="*", default=[], metavar="key=value", help="such as max_new_tokens=64 or temperature=0.7"
    )
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--prompt", metavar="TEXT", help="answer or embed this, and exit")
    inputs.add_argument("--input", type=Path, metavar="FILE", help="rows as for training, or a text a line")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="a new file for --input's JSON Lines, which a second run goes on with",
    )
    parser.add_argument("--column", metavar="NAME", help="the field of --input that holds the prompt or text")
    add_row_arguments(parser)
    add_image_arguments(parser)
    parser.add_argument(
        "--samples", type=whole_number, metavar="N", help="answers for each row of --input, a line each"
    )
    parser.add_argument(
        "--seed", type=partial(whole_number, minimum=0), help="decides sampled answers (default 42 for --input)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output, or a part of other settings")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a JSON list of the tools that a chat may call")
    parser.add_argument(
        "--task",
        choices=["chat", "text-generation", "text-classification", "sentence-embedding", "text-ranking", "reward"],
        help="default: the model's",
    )
    parser.add_argument("--batch-size", type=whole_number, help="rows of --input at a time (default 512)")
    parser.add_argument("--revision")
    parser.add_argument("--hub", choices=["auto", "huggingface", "modelscope"], default="auto")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "npu"], default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16", "fp16"], default="auto")
    add_choice_arguments(parser.add_mutually_exclusive_group())
    add_tensors_argument(parser)
    add_code_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from framework.config import parse_overrides
    from framework.run.choice import exported_model

    options = parse_overrides(arguments.options)
    _check_file_flags(arguments)
    if arguments.tools:
        options["tools"] = read_json_file(arguments.tools)
    if arguments.seed is not None:
        options["seed"] = arguments.seed
    model = exported_model(arguments.model, arguments.which)
    prepare_loading(arguments)

    from framework.cli.infer.conversation import converse
    from framework.pipelines.file_rows import FileImages, InputFile
    from framework.pipelines.over_file import ROWS_AT_ONCE, FileJob, run_over_file

    load = partial(_load_pipeline, arguments, model, options)
    if arguments.input:
        images = FileImages(arguments.image_folder, arguments.fetch_images, arguments.ignore_images)
        file = row_file(arguments, arguments.input)
        source = InputFile(file, arguments.column, arguments.columns, arguments.system, images)
        batch_size = arguments.batch_size or ROWS_AT_ONCE
        run_over_file(load, FileJob(source, arguments.output, arguments.samples, batch_size, arguments.overwrite))
    else:
        system_messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        pictures = [read_picture(path, "--image") for path in arguments.image]
        converse(load(), system_messages, arguments.prompt, pictures)


def _check_file_flags(arguments: argparse.Namespace) -> None:
    of_images = "image_folder", "fetch_images", "ignore_images"
    for name in ("output", "column", "columns", "encoding", "sheet", "samples", "overwrite", *of_images):
        if getattr(arguments, name) and not arguments.input:
            raise UserError(f"--{name.replace('_', '-')} belongs to --input. Name a file of rows there, or remove it.")
    if arguments.image and arguments.input:
        raise UserError("--image: the rows of --input name their own images, in the field 'images'. Remove it.")
    if arguments.image_folder and not arguments.image_folder.expanduser().is_dir():
        raise UserError(f"--image-folder: there is no folder '{arguments.image_folder}'. Name the one with the images.")
    check_files(None, input=arguments.input, tools=arguments.tools)
    output = arguments.output
    require_json_lines_name(output)
    if output and not output.exists():
        check_files(output)
    elif output and (not output.is_file() or output.samefile(arguments.input)):
        raise UserError(f"--output: '{output}' exists, and is the input or no plain file. Name another file.")


def _load_pipeline(arguments: argparse.Namespace, model: str, options: dict[str, Any]) -> "Pipeline":
    from framework.pipelines import pipeline
    from framework.pipelines.builder import detect_task

    source = {
        "model_revision": arguments.revision,
        "hub": arguments.hub,
        "trust_remote_code": arguments.trust_remote_code,
    }
    task = arguments.task or detect_task(model, prefers_chat=True, **source)
    if arguments.system is not None and task != "chat":
        raise UserError(f"--system: only a chat has a system message, and the task here is {task}. Remove it.")
    if arguments.tools and task != "chat":
        raise UserError(f"--tools: only a chat has tools, and the task here is {task}. Remove it.")
    if arguments.image and task not in ("chat", "text-generation", "reward"):
        raise UserError(f"--image: the task {task} takes no images. Remove it.")
    if task in ("text-ranking", "reward") and not arguments.input:
        raise UserError(f"--input: the task {task} scores the rows of a file. Name one.")
    if task in ("text-ranking", "reward") and arguments.column:
        raise UserError(f"--column: the task {task} reads several fields. Map them with --columns.")
    if arguments.ignore_tensors:
        source["ignore_tensors"] = arguments.ignore_tensors
    if arguments.image_options:
        source["image_options"] = arguments.image_options
    pipe = pipeline(task, model, device=arguments.device, precision=arguments.precision, **source)
    if arguments.image and pipe.image_processor is None:
        raise UserError(f"--image: '{arguments.model}' sees no images. Choose a model that does, or remove it.")
    pipe.defaults = options
    return pipe
