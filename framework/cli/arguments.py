"""The arguments of every command that starts from a config."""

import argparse
from typing import Any


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a JSON or YAML file")
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="[TRAINER] dotted.key=value",
        help="a trainer's name in place of train.type, then changes to the config; a value is JSON, or else text",
    )


def trainer_from(arguments: argparse.Namespace, trains: bool = True) -> Any:
    from framework.core.config import Config, parse_overrides

    overrides = list(arguments.overrides)
    name = overrides.pop(0) if overrides and "=" not in overrides[0] else None
    cfg = Config.from_file(arguments.config)
    cfg.merge_from_dict(parse_overrides(overrides))
    if not trains and cfg.safe_get("dataset.val"):
        cfg.dataset.train = None  # Or all of it would be tokenized for nothing.

    from transformers.utils import logging

    from framework.trainers import build_trainer

    # Its bars for loading and writing weights would cut into ours. The hub's bars for downloads stay.
    logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    return build_trainer(name, default_args={"cfg_file": cfg})
