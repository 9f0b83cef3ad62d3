"""`espalier infer` chats with a model, or runs it over a file to generate or embed."""

import argparse
from pathlib import Path

from framework.cli.arguments import add_code_arguments, check_files, prepare_loading, whole_number
from framework.cli.choice import add_choice_arguments, add_tensors_argument
from framework.core import UserError
from framework.core.files import read_json_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an export, an adapter, a hub id, or a work folder")
    parser.add_argument(
        "options", nargs="*", default=[], metavar="key=value", help="such as max_new_tokens=64 or temperature=0.7"
    )
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument("--prompt", metavar="TEXT", help="answer or embed this, and exit")
    inputs.add_argument("--input", type=Path, metavar="FILE", help="rows as for training, or a text a line")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="a new file for --input's JSON Lines (default: stdout)"
    )
    parser.add_argument("--column", metavar="NAME", help="the field of --input that holds the prompt or text")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a JSON list of the tools that a chat may call")
    parser.add_argument(
        "--task",
        choices=["chat", "text-generation", "sentence-embedding", "text-ranking", "reward"],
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
    if not arguments.input and (arguments.output or arguments.column):
        flag = "--output" if arguments.output else "--column"
        raise UserError(f"{flag} belongs to --input. Name a file of rows there, or remove it.")
    check_files(arguments.output, input=arguments.input, tools=arguments.tools)
    if arguments.tools:
        options["tools"] = read_json_file(arguments.tools)
    model = exported_model(arguments.model, arguments.which)
    prepare_loading(arguments)

    from framework.cli.infer.conversation import converse
    from framework.pipelines import pipeline
    from framework.pipelines.builder import detect_task
    from framework.pipelines.over_file import ROWS_AT_ONCE, run_over_file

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
    if task in ("text-ranking", "reward") and not arguments.input:
        raise UserError(f"--input: the task {task} scores the rows of a file. Name one.")
    if arguments.ignore_tensors:
        source["ignore_tensors"] = arguments.ignore_tensors
    pipe = pipeline(task, model, device=arguments.device, precision=arguments.precision, **source)
    pipe.defaults = options
    system_messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    if arguments.input:
        batch_size = arguments.batch_size or ROWS_AT_ONCE
        run_over_file(pipe, system_messages, arguments.input, arguments.column, arguments.output, batch_size)
    else:
        converse(pipe, system_messages, arguments.prompt)
