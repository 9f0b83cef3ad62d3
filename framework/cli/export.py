"""`espalier export` makes a model folder from a checkpoint."""

import argparse
from pathlib import Path

from framework.cli.arguments import add_code_arguments
from framework.core.errors import UserError
from framework.core.progress import hide_loading_bars


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", type=Path, help="a folder in a run's checkpoints/, or a work folder for its newest"
    )
    parser.add_argument("output", type=Path, nargs="?", help="a new or empty folder (default: in the work folder)")
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32", help="default: %(default)s")
    parser.add_argument("--no-merge", action="store_true", help="write the LoRA adapter alone")
    parser.add_argument("--model", help="the model that the run started from, if it has moved")
    add_code_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.checkpoint.is_dir():
        raise UserError(
            f"there is no folder '{arguments.checkpoint}'. Name a run's work folder, or a checkpoint in it."
        )

    from framework.core.config.plugins import import_plugins

    import_plugins(arguments.plugins)

    from framework.trainers.checkpoint_export import export_checkpoint

    hide_loading_bars()
    folder = export_checkpoint(
        arguments.checkpoint,
        arguments.output,
        dtype=arguments.dtype,
        merge_lora=not arguments.no_merge,
        base_model=arguments.model,
        trust_remote_code=arguments.trust_remote_code,
    )
    print(folder)
