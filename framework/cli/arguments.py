"""Defines the arguments that several commands share, and builds a config and a trainer from them.

Imports that take long wait inside the functions, so that `--help` stays quick.
"""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from framework.core import ConfigError, UserError

if TYPE_CHECKING:
    from framework.config import Config
    from framework.trainers import EpochBasedTrainer


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the config file and its overrides, which `config_from` reads."""
    parser.add_argument("config", help="a JSON or YAML file, or the name of an example, such as quickstart")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="[TRAINER] dotted.key=value",
        help="a trainer's name in place of train.type, then changes to the config; a value is JSON, or else text",
    )


def add_code_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that allow code to run. A run's or a model's files never decide that."""
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model's own code run")
    add_plugins_argument(parser)


def add_plugins_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--plugins`, for a command that has no config to name them in."""
    parser.add_argument(
        "--plugins", action="append", default=[], metavar="FILE", help="import this first; may be repeated"
    )


def whole_number(text: str, minimum: int = 1) -> int:
    """Parse an integer of at least `minimum`, as an argparse `type`."""
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected a whole number of {minimum} or more, got '{text}'")
    return int(text)


def check_files(output: Path | None, output_flag: str = "--output", **inputs: Path | None) -> None:
    """Raise a UserError unless `output` can be made as a new file, and the `inputs`, by their flags' names, exist."""
    for name, path in inputs.items():
        if path and not path.is_file():
            raise UserError(f"--{name}: there is no file '{path}'. Check the path.")
    if output and output.exists():
        raise UserError(f"{output_flag}: '{output}' exists. Name another file, or remove it.")
    if output and not output.parent.is_dir():
        raise UserError(f"{output_flag}: there is no folder '{output.parent}'. Create it first.")


def prepare_loading(arguments: argparse.Namespace) -> None:
    """Import the `--plugins`, and hide transformers' bars, before a command without a config loads a model."""
    from framework.config.plugins import import_plugins
    from framework.core.progress import hide_loading_bars

    import_plugins(arguments.plugins)
    hide_loading_bars()


def config_from(arguments: argparse.Namespace) -> "Config":
    """Read the config file or the example that the arguments name, and apply their overrides."""
    from framework.cli.examples import find_example, resolve_example_paths
    from framework.config import Config, parse_overrides
    from framework.config.modelscope_keys import name_own_folder
    from framework.core.console import say

    overrides = arguments.overrides
    if overrides and "=" not in overrides[0]:
        overrides = [*overrides[1:], f"train.type={json.dumps(overrides[0])}"]
    if example := find_example(arguments.config):
        say(f"using the example {example}")
        cfg = Config(resolve_example_paths(Config.from_file(example)))
    else:
        cfg = Config.from_file(arguments.config)
        if "train" not in cfg and cfg.keys() & {"model_name_or_path", "output_dir"}:
            raise ConfigError(
                f"{arguments.config}: this looks like a job for another tool. "
                f"Run: espalier convert {shlex.quote(arguments.config)} -o config.json"
            )
        name_own_folder(cfg, Path(arguments.config))
    cfg.merge_from_dict(parse_overrides(overrides))
    return cfg


def check_early(cfg: "Config") -> None:
    """Raise for the config's mistakes if that spares the wait for torch. The trainer repeats these checks."""
    if "torch" not in sys.modules:
        from framework.cli.precheck import precheck

        precheck(cfg)


def trainer_from(arguments: argparse.Namespace, trains: bool = True, overwrite: bool = False) -> "EpochBasedTrainer":
    """Build the trainer that the arguments describe. Pass `trains=False` if it will only evaluate."""
    cfg = config_from(arguments)
    # A classifier's classes come from its training rows.
    if not trains and cfg.safe_get("dataset.val") and cfg.safe_get("train.type") != "classification-trainer":
        cfg.dataset.train = None  # Otherwise all of it would be tokenized for nothing.
    check_early(cfg)

    from framework.core.progress import hide_loading_bars
    from framework.trainers import build_trainer

    hide_loading_bars()
    overwriting = {"overwrite": True} if overwrite else {}  # A plug-in's trainer need not take this argument.
    return build_trainer(default_args={"cfg_file": cfg, **overwriting})
