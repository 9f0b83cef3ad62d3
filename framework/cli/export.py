"""`espalier export` makes a model folder from a checkpoint or an adapter, and uploads it."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from framework.cli.arguments import add_code_arguments, prepare_loading
from framework.cli.choice import add_choice_arguments, add_tensors_argument
from framework.core import Interrupted, UserError, say
from framework.core.hub import default_hub


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="a folder in a run's checkpoints/, a work folder, a LoRA adapter, or an export to push",
    )
    parser.add_argument("output", type=Path, nargs="?", help="a new or empty folder (default: in the work folder)")
    parser.add_argument(
        "--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="default: the base model's"
    )
    parser.add_argument("--no-merge", action="store_true", help="write the LoRA adapter alone")
    parser.add_argument("--model", help="the model that the run started from, if it has moved")
    parser.add_argument("--push", metavar="REPO", help="upload the export to this repository, as owner/name")
    parser.add_argument("--hub", choices=["huggingface", "modelscope"], help="default: ESPALIER_HUB, or huggingface")
    parser.add_argument("--public", action="store_true", help="let --push create, or write to, a public repository")
    add_choice_arguments(parser.add_mutually_exclusive_group())
    add_tensors_argument(parser)
    add_code_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from framework.export.upload import check_repository, upload_model
    from framework.run.choice import is_work_folder

    if not arguments.checkpoint.is_dir():
        raise UserError(
            f"there is no folder '{arguments.checkpoint}'. Name a run's work folder, or a checkpoint in it."
        )
    if arguments.push is not None:
        check_repository(arguments.push)
    elif arguments.hub or arguments.public:
        raise UserError("--hub and --public belong to --push. Name a repository there, or remove them.")
    if arguments.which and not is_work_folder(arguments.checkpoint):
        raise UserError(f"--{arguments.which}: '{arguments.checkpoint}' is no work folder. Name one, or remove it.")
    with _unwinding_on_signals():
        folder = arguments.checkpoint if _is_finished(arguments) else _export(arguments)
    if arguments.push:
        hub = arguments.hub or default_hub().replace("auto", "huggingface")
        say(f"uploaded to {upload_model(folder, arguments.push, hub, arguments.public)}")
    print(folder)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP end the block as Ctrl-C does, so that it removes what it has half written."""

    def stop(number: int, frame: object) -> None:
        raise Interrupted(number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()  # No other thread may handle signals.
    handled = [number for number in numbers if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _is_finished(arguments: argparse.Namespace) -> bool:
    """Return whether the folder is to be pushed as it is."""
    given = arguments.checkpoint
    if (given / "adapter_config.json").is_file():
        is_finished = arguments.no_merge
    else:
        is_finished = any(given.glob("model*.safetensors")) and (given / "config.json").is_file()
    if is_finished and (arguments.output or arguments.dtype != "auto" or not arguments.push):
        raise UserError(
            f"'{given}' is an export already, which can only be uploaded as it is, with --push. To write another, name "
            "the run's work folder."
        )
    return is_finished


def _export(arguments: argparse.Namespace) -> Path:
    prepare_loading(arguments)

    from framework.export.from_adapter import merge_adapter
    from framework.export.from_checkpoint import export_checkpoint
    from framework.export.from_work_folder import export_run
    from framework.run.choice import is_work_folder

    options = {
        "dtype": arguments.dtype,
        "base_model": arguments.model,
        "trust_remote_code": arguments.trust_remote_code,
    }
    if (arguments.checkpoint / "adapter_config.json").is_file():
        return merge_adapter(arguments.checkpoint, arguments.output, ignore_tensors=arguments.ignore_tensors, **options)
    if is_work_folder(arguments.checkpoint):
        return export_run(arguments.checkpoint, arguments.output, arguments.which, not arguments.no_merge, **options)
    return export_checkpoint(arguments.checkpoint, arguments.output, merge_lora=not arguments.no_merge, **options)
