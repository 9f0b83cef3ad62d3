import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.arguments import add_code_arguments
from framework.core.console import say
from framework.core.errors import ConfigError, UserError
from framework.core.progress import hide_loading_bars

if TYPE_CHECKING:
    from framework.checkpoint import Checkpoint
    from framework.models import ModelSource
    from framework.models.export.manifest import RunSummary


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
    checkpoint = _find(arguments.checkpoint)
    cfg = checkpoint.state["config"]
    if arguments.no_merge and not cfg["model"].get("lora"):
        raise UserError(f"--no-merge: {checkpoint.path} was trained without LoRA, so it has no adapter. Remove it.")
    name = f"export-step-{checkpoint.state['step']}-{arguments.dtype}{'-adapter' * arguments.no_merge}"
    output = arguments.output or checkpoint.path.parent.parent / name
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"'{output}' exists and is not empty. Name another folder, or remove it.")
    hide_loading_bars()
    _write(checkpoint, _source(checkpoint, arguments), output.resolve(), arguments)
    say(f"step {checkpoint.state['step']} of the run is in {output}")
    print(output)


def _find(path: Path) -> "Checkpoint":
    from framework.checkpoint import CheckpointStore, open_checkpoint

    work_dir = path.parent if path.name == "checkpoints" else path
    if latest := CheckpointStore(work_dir).latest():
        return latest
    if (work_dir / "log.jsonl").exists():
        raise UserError(f"the run in '{work_dir}' has no checkpoint yet. Wait for one, or train it again.")
    return open_checkpoint(path)


def _source(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> "ModelSource":
    from framework.models import model_source

    section = {**checkpoint.state["config"]["model"], "trust_remote_code": arguments.trust_remote_code}
    if arguments.model:
        section["name_or_path"] = arguments.model
    elif origin := checkpoint.state.get("origin"):
        section |= {"name_or_path": origin["model"], "hub": origin["hub"] or "auto"}
    try:
        source = model_source(section)
        source.check()
    except ConfigError as error:
        raise UserError(
            f"{error}\nThis is the model that the run started from. See --model, --trust-remote-code and --plugins."
        ) from None
    return source


def _origin(checkpoint: "Checkpoint", source: "ModelSource", tokenizer: Any) -> "RunSummary":
    """A checkpoint that keeps none has the config that it follows from. The tokenizer gets the training template."""
    from framework.data import Encoder
    from framework.data.tokens.template import read_template
    from framework.models.export.manifest import RunSummary

    if kept := checkpoint.state.get("origin"):
        tokenizer.chat_template = kept["chat_template"]
        return RunSummary(**kept)
    settings = checkpoint.state["config"]["preprocessor"]
    if settings["chat_template"] is not None:
        tokenizer.chat_template = read_template(settings["chat_template"])
    stops = (
        Encoder(tokenizer, settings.get("chat_template_kwargs")).stop_tokens if source.task == "text-generation" else []
    )
    limit = source.default_max_length(tokenizer) if settings["max_length"] == "auto" else settings["max_length"]
    return RunSummary(checkpoint.state["step"], stops, limit, source.location.portable_name, source.location.hub)


def _write(checkpoint: "Checkpoint", source: "ModelSource", output: Path, arguments: argparse.Namespace) -> None:
    from framework.checkpoint.tensors import overwrite_weights
    from framework.core.config.schema import Export
    from framework.core.files import staged_folder, writing
    from framework.models import fingerprint

    source.mapped = True
    tokenizer, model = source.load_tokenizer(), source.complete(source.load_model())
    if fingerprint(model).weights != checkpoint.state["contents"]["model.name_or_path"]:
        raise UserError(f"{checkpoint.path} was trained from another model than '{source.name}'. Name it with --model.")
    overwrite_weights(checkpoint.path, model)
    origin, how = _origin(checkpoint, source, tokenizer), Export(not arguments.no_merge, arguments.dtype)
    with writing(output, "Free some space, or name another folder."):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch, staged_folder(output, Path(scratch)) as stage:
            source.export(model, tokenizer, checkpoint.state["config"], origin, stage, how)
