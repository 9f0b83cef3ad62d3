"""Builds the trainers with which `espalier eval` measures a model that is not the config's own."""

import argparse
import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.arguments import trainer_from
from framework.core import UserError, say, warn
from framework.core.secret import without_secrets

if TYPE_CHECKING:
    from framework.checkpoint import Checkpoint
    from framework.trainers import EpochBasedTrainer

_SYSTEM_PROMPT = "preprocessor.system_prompt"
_IMAGE_OPTIONS = "preprocessor.image"
# An export holds what these keys have done to the model. That of an adapter names its base's quantization.
_DONE_TO_EXPORTS = "lora", "new_tokens", "quantization", "freeze", "revision"


def evaluating_trainer(arguments: argparse.Namespace) -> "EpochBasedTrainer":
    """Return a trainer for the config, whose evaluation takes the rows that `--split` names."""
    takes_training_rows = arguments.split == "train"
    trainer = trainer_from(arguments, trains=takes_training_rows)
    trainer.evaluator.takes_training_rows = takes_training_rows
    return trainer


def trainer_with_model(arguments: argparse.Namespace, own: "EpochBasedTrainer", model: str) -> "EpochBasedTrainer":
    """Return a trainer like `own`, with an export or any other model in place of the one that it starts from."""
    from framework.models.manifest import read_manifest
    from framework.trainers.export_split import require_held_out

    values = _as_loaded(own)
    folder = Path(model).expanduser()
    values["model.name_or_path"] = str(folder / "adapter") if (folder / "adapter").is_dir() else model
    if arguments.models and (
        manifest := read_manifest(lambda name: folder / name if (folder / name).is_file() else None)
    ):
        values |= _as_served(arguments, own, model, manifest.get("system_prompt"), manifest.get("templates"))
        values |= _as_it_sees(arguments, own, model, manifest.get("image_options"))
    trainer = _rebuilt(arguments, own, values)
    require_held_out(trainer, folder)
    say(f"evaluating {model}")
    return trainer


def open_model(
    arguments: argparse.Namespace, own: "EpochBasedTrainer", name: str
) -> tuple["EpochBasedTrainer", "Checkpoint | None"]:
    """Return a trainer for a work folder, a checkpoint or a model, and the checkpoint that it must load, if any."""
    from framework.checkpoint.store import STATE_FILE
    from framework.run.choice import choose, is_work_folder
    from framework.trainers.export_split import warn_of_trained_files

    path = Path(name).expanduser()
    if is_work_folder(path):
        choice = choose(path, arguments.which)
        say(f"{name}: {choice.sentence}")
        if choice.export:
            return trainer_with_model(arguments, own, str(choice.export)), None
        if choice.checkpoint is None:
            raise UserError(
                f"--models: the run in '{name}' holds no model of its last step. Finish it, or leave it out."
            )
        path = choice.checkpoint
    if not (path / STATE_FILE).is_file():
        return trainer_with_model(arguments, own, name), None
    checkpoint = own.checkpointer.open(path)
    assert checkpoint is not None
    warn_of_trained_files(own, checkpoint.state, path)
    config = checkpoint.state["config"]
    served = _as_served(
        arguments, own, name, config["preprocessor"].get("system_prompt"), config["dataset"].get("templates")
    )
    served |= _as_it_sees(arguments, own, name, config["preprocessor"].get("image"))
    return _rebuilt(arguments, own, _as_trained(checkpoint.state, own) | served), checkpoint


def trainer_for_checkpoint(
    arguments: argparse.Namespace, own: "EpochBasedTrainer", checkpoint: "Checkpoint"
) -> "EpochBasedTrainer":
    """Return `own`, or a trainer like it that prepares images as the checkpoint's run did."""
    values = _as_it_sees(arguments, own, "the model", checkpoint.state["config"]["preprocessor"].get("image"))
    return _rebuilt(arguments, own, values) if values else own


def _as_served(
    arguments: argparse.Namespace, own: "EpochBasedTrainer", name: str, system_prompt: str | None, templates: object
) -> dict[str, object]:
    """Return the override that gives a model its run's system prompt, unless the command has set one for all."""
    if (templates or {}) != dict(own.cfg.dataset.templates):
        warn(
            f"{name} was trained with other dataset.templates, and is evaluated on the rows as this config writes them."
        )
    is_typed = any(override.startswith(f"{_SYSTEM_PROMPT}=") for override in arguments.overrides)
    if is_typed or system_prompt == own.cfg.preprocessor.system_prompt:
        return {}
    say(f"{name} gets the {_SYSTEM_PROMPT} of its own run, as it does when it is served")
    return {_SYSTEM_PROMPT: system_prompt}


def _as_it_sees(
    arguments: argparse.Namespace, own: "EpochBasedTrainer", name: str, options: Mapping[str, Any] | None
) -> dict[str, object]:
    """Return the overrides that give a model its run's options for images, unless the command has set some for all."""
    options = options or {}
    is_typed = any(
        override.startswith((f"{_IMAGE_OPTIONS}=", f"{_IMAGE_OPTIONS}.")) for override in arguments.overrides
    )
    if is_typed or own.data.image_processor is None or options == own.cfg.preprocessor.image:
        return {}
    say(f"{name} gets the {_IMAGE_OPTIONS} of its own run, as it does when it is served")
    return {_IMAGE_OPTIONS: None} | {f"{_IMAGE_OPTIONS}.{key}": value for key, value in options.items()}


def _as_loaded(own: "EpochBasedTrainer") -> dict[str, object]:
    """Return the overrides that keep the config from adapting another model as it does its own."""
    values: dict[str, object] = {f"model.{key}": None for key in _DONE_TO_EXPORTS if own.cfg.model.get(key) is not None}
    return values | ({"model.train_towers": "none"} if own.cfg.model.get("train_towers") else {})


def _as_trained(state: Mapping[str, Any], own: "EpochBasedTrainer") -> dict[str, object]:
    """Return the overrides that give the model of a checkpoint's run. That run has no say on trusting code."""
    section = {key: value for key, value in without_secrets(state["config"]["model"]).items() if value is not None}
    section["trust_remote_code"] = own.cfg.model.get("trust_remote_code", False)
    if origin := state["origin"]:
        section |= {"name_or_path": origin["model"], "hub": origin["hub"] or "auto"}
    values = _as_loaded(own) | {f"model.{key}": value for key, value in section.items()}
    if own.cfg.preprocessor.chat_template is None:
        values["preprocessor.chat_template"] = state["config"]["preprocessor"]["chat_template"]
    return values


def _rebuilt(
    arguments: argparse.Namespace, own: "EpochBasedTrainer", values: Mapping[str, object]
) -> "EpochBasedTrainer":
    """Return a trainer with further overrides. The model that `own` starts from stays the reference."""
    if own.objective.reference and own.cfg.ref_model is None:
        section = own.cfg.to_dict()["model"]
        kept = "name_or_path", "revision", "hub", "trust_remote_code", "quantization"
        values = {**values, "ref_model": {key: section[key] for key in kept if section.get(key) is not None}}
    changed = copy.copy(arguments)
    changed.overrides = [*arguments.overrides, *(f"{key}={json.dumps(value)}" for key, value in values.items())]
    return evaluating_trainer(changed)
