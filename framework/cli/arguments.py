"""Defines the arguments that several commands share, and builds a config and a trainer from them."""

import argparse
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework.config import Config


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
    parser.add_argument(
        "--plugins", action="append", default=[], metavar="FILE", help="import this first; may be repeated"
    )


def whole_number(text: str, minimum: int = 1) -> int:
    """Parse an integer of at least `minimum`, as an argparse `type`."""
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected a whole number of {minimum} or more, got '{text}'")
    return int(text)


def config_from(arguments: argparse.Namespace) -> "Config":
    """Read the config file or the example that the arguments name, and apply their overrides."""
    from framework.cli.examples import find_example, resolve_example_paths
    from framework.config import Config, parse_overrides
    from framework.config.modelscope_keys import name_own_folder
    from framework.core.console import say
    from framework.core.errors import ConfigError

    overrides = list(arguments.overrides)
    if overrides and "=" not in overrides[0]:
        trainer_name = overrides.pop(0)
        overrides.append(f"train.type={json.dumps(trainer_name)}")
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


def trainer_from(arguments: argparse.Namespace, trains: bool = True) -> Any:
    """Build the trainer that the arguments describe. Pass `trains=False` if it will only evaluate."""
    cfg = config_from(arguments)
    if not trains and cfg.safe_get("dataset.val"):
        cfg.dataset.train = None  # Otherwise all of it would be tokenized for nothing.
    if "torch" not in sys.modules:  # The precheck only spares the wait for torch. The trainer repeats its checks.
        from framework.cli.precheck import precheck

        precheck(cfg)

    from framework.core.progress import hide_loading_bars
    from framework.trainers import build_trainer

    hide_loading_bars()
    overwriting = {"overwrite": True} if getattr(arguments, "overwrite", False) else {}
    return build_trainer(default_args={"cfg_file": cfg, **overwriting})
