"""Turns a saved checkpoint into a model folder, with no need for a trainer or for the run's data."""

import itertools
import json
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from framework.checkpoint import Checkpoint, CheckpointStore, open_checkpoint
from framework.checkpoint.tensors import overwrite_weights
from framework.core.capabilities import Capability, has_capability
from framework.core.config.schema import Auto, Export, Precision
from framework.core.console import say
from framework.core.errors import ConfigError, UserError
from framework.core.files import read_json_file, writing
from framework.core.runtime.device import seed_everything
from framework.data import Encoder
from framework.data.tokens.template import read_template
from framework.models import ModelSource, fingerprint, model_source
from framework.models.export.change import Change, sample_trained_weights
from framework.models.export.coverage import check_export_coverage
from framework.models.export.manifest import RunSummary
from framework.models.export.weights import SettledExport
from framework.models.half_precision import published_precision, without_dither
from framework.models.quantization.marks import mark_quantized, round_as_marked
from framework.models.towers import present_name
from framework.trainers.checked_export import ExportCheck, export_checked, require_empty
from framework.trainers.identity import vocabulary_hash

_OPTIONS_BEYOND_THE_CONFIG = "use_rslora", "use_dora", "alpha_pattern", "rank_pattern", "modules_to_save", "lora_bias"


def export_checkpoint(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    dtype: Literal[Auto, Precision] = "auto",
    merge_lora: bool = True,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write the model that a run had at one of its checkpoints. `espalier export` calls this.

    Args:
        path: A folder in a run's `checkpoints/`, or a work folder for its newest checkpoint.
        output: A new or empty folder. By default, one inside the work folder is named after the step and the dtype.
        dtype: The dtype of the exported weights: `fp32`, `bf16`, `fp16`, or `auto` for the base model's.
        merge_lora: Whether a LoRA adapter is merged into the weights. Otherwise the adapter alone is written.
        base_model: The model that the run started from, if it has moved.
        trust_remote_code: Whether the model's own code may run. The run's saved config never decides this.

    Returns:
        The folder that was written.

    Raises:
        UserError: There is no checkpoint, `output` is in use, or the base model is missing or is not the run's.
    """
    checkpoint = _find_checkpoint(Path(path))
    step = checkpoint.state["step"]
    if not merge_lora and not (checkpoint.state["config"]["model"].get("lora") or _users_adapter(checkpoint)):
        raise UserError(f"--no-merge: {checkpoint.path} was trained without LoRA, so it has no adapter. Remove it.")
    if output is not None:
        require_empty(Path(output))
    source = _base_model_source(checkpoint, base_model, trust_remote_code)
    model = _load_as_trained(checkpoint, source)
    settings = SettledExport.of(Export(merge_lora, dtype), published_precision(model))
    suffix = "" if merge_lora else "-adapter"
    folder = Path(output or checkpoint.path.parent.parent / f"export-step-{step}-{settings.dtype}{suffix}")
    require_empty(folder)
    _write_model(checkpoint, source, model, folder.resolve(), settings)
    say(f"step {step} of the run is in {folder}")
    return folder


def _find_checkpoint(path: Path) -> Checkpoint:
    work_dir = path.parent if path.name == "checkpoints" else path
    if latest := CheckpointStore(work_dir).latest():
        return latest
    if (work_dir / "log.jsonl").exists():
        raise UserError(f"the run in '{work_dir}' has no checkpoint yet. Wait for one, or train it again.")
    return open_checkpoint(path)


def _base_model_source(checkpoint: Checkpoint, base_model: str | None, trust_remote_code: bool) -> ModelSource:
    section = {**checkpoint.state["config"]["model"], "trust_remote_code": trust_remote_code}
    if base_model:
        section["name_or_path"] = base_model
    elif saved_summary := checkpoint.state.get("origin"):
        section |= {"name_or_path": saved_summary["model"], "hub": saved_summary["hub"] or "auto"}
    try:
        source = model_source(section)
        source.check()
    except ConfigError as error:
        raise UserError(
            f"{error}\nThis is the model that the run started from. See --model, --trust-remote-code and --plugins."
        ) from None
    return source


def _users_adapter(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the whole config of the run's adapter, if the user's code has made that, and the config cannot."""
    if identity := checkpoint.state.get("identity"):
        return None if identity["is_as_configured"] else identity["peft_config"]
    # Release 0.1.0 kept it only with the run's exports.
    exported = _in_exports(checkpoint, "adapter/adapter_config.json")
    adapter = read_json_file(exported[0]) if exported else {}
    return adapter if any(map(adapter.get, _OPTIONS_BEYOND_THE_CONFIG)) else None


def _in_exports(checkpoint: Checkpoint, name: str) -> list[Path]:
    """Return the files of this name in the run's own exports."""
    paths = (checkpoint.path.parent.parent / export / name for export in ("output", "output_best"))
    return [path for path in paths if path.exists()]


def _load_as_trained(checkpoint: Checkpoint, source: ModelSource) -> Any:
    """Return the model as the run began with it, or raise a UserError if the source's weights are others."""
    identity = checkpoint.state.get("identity", {})
    source.mapped, source.peft_config = True, _users_adapter(checkpoint)
    if identity.get("transformers") == version("transformers"):  # Another release may spell the settings otherwise.
        _restore_settings(source.published_config, identity["model.config"])
    # The fingerprint covers a new head's random weights, so they are drawn as the run drew them.
    seed_everything(checkpoint.state["config"]["train"]["seed"], "model")
    another = f"{checkpoint.path} was trained from another model than '{source.name}'. Name it with --model."
    if not identity.get("is_as_configured", True):
        another += " If your code has changed or resized its weights, only the run's own output/ has those."
    try:
        model = source.complete(source.load_model())
    except (IndexError, RuntimeError) as error:  # Its tensors have other shapes than the run's config gives them.
        raise UserError(another) from error
    found, saved_hash = fingerprint(model), checkpoint.state["contents"]["model.name_or_path"]
    if identity:
        # A model that was passed as an object held its towers itself, so its whole hash is compared.
        is_same = found.base == identity["base_weights"] and identity["left_out_weights"] in ("", found.left_out)
        is_same = is_same or (not identity["is_as_configured"] and source.had_weights_hash(saved_hash))
    else:
        is_same = found.weights == saved_hash or source.had_weights_hash(saved_hash)
    if not is_same:
        raise UserError(another)
    return model


def _restore_settings(config: Any, saved: Mapping[str, Any]) -> None:
    """Give a transformers config the values that the run's had, in case its file or the user's code has changed any."""
    present = json.loads(json.dumps(config.to_dict(), default=str))
    for key in saved.keys() & present.keys() - {"vocab_size"}:
        if key in config.sub_configs and saved[key] and present[key]:
            _restore_settings(getattr(config, key), saved[key])
        elif saved[key] != present[key]:
            setattr(config, key, saved[key])


def _load_tokenizer(checkpoint: Checkpoint, source: ModelSource) -> Any:
    """Return the run's tokenizer: the model's, or else the one in an export of the run."""
    tokenizer, expected = source.load_tokenizer(), checkpoint.state.get("identity", {}).get("tokenizer")
    exports = (ModelSource(str(file.parent)) for file in _in_exports(checkpoint, "tokenizer_config.json"))
    for candidate in itertools.chain([tokenizer], (export.load_tokenizer() for export in exports)):
        if expected in (None, vocabulary_hash(candidate)):
            return candidate
    raise UserError(
        f"{checkpoint.path} was trained with another tokenizer than '{source.name}' has. Save that tokenizer in a "
        "copy of the model's folder, and name it with --model."
    )


def _write_model(
    checkpoint: Checkpoint, source: ModelSource, model: Any, folder: Path, settings: SettledExport
) -> None:
    """Give `model`, which is as the run began with it, the checkpoint's weights, and write it."""
    tokenizer = _load_tokenizer(checkpoint, source)
    if source.frozen_format:
        mark_quantized(model, source.quantization)
    is_standard = all(has_capability(writer, Capability.STANDARD_EXPORT) for writer in (source.export, source.save))
    if is_standard:
        check_export_coverage(model, settings.merge_lora)
    else:  # A writer of the user's own knows no marks.
        for parameter in model.parameters():
            round_as_marked(parameter)
    initial_weights = sample_trained_weights(model)
    overwrite_weights(checkpoint.path, model, partial(present_name, model))
    if dither := checkpoint.state.get("dither"):
        model = without_dither(model, dither, stays_fp32=not is_standard)
    check = None
    if is_standard and (probe := checkpoint.state.get("probe")):
        change = Change.of(model, initial_weights, settings.merge_lora)
        is_binding = not checkpoint.state["identity"]["has_model_code"]
        includes_adapter = settings.merge_lora and source.peft_config is not None
        check = ExportCheck(source, probe, change, settings.dtype, is_binding, includes_adapter)
    _restore_chat_template(checkpoint, tokenizer)
    summary = _run_summary(checkpoint, source, tokenizer)

    def write(stage: Path) -> None:
        source.export(model, tokenizer, checkpoint.state["config"], summary, stage, settings)

    with writing(folder, "Free some space, or name another folder."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            export_checked(folder, Path(scratch), write, check)


def _restore_chat_template(checkpoint: Checkpoint, tokenizer: Any) -> None:
    """Give the tokenizer the template that the run trained with."""
    if saved_summary := checkpoint.state.get("origin"):
        tokenizer.chat_template = saved_summary["chat_template"]
    elif (template := checkpoint.state["config"]["preprocessor"]["chat_template"]) is not None:
        tokenizer.chat_template = read_template(template)


def _run_summary(checkpoint: Checkpoint, source: ModelSource, tokenizer: Any) -> RunSummary:
    """Return the summary that the checkpoint holds. If it holds none, derive one from its config."""
    if saved_summary := checkpoint.state.get("origin"):
        return RunSummary(**saved_summary)
    preprocessor = checkpoint.state["config"]["preprocessor"]
    stop_tokens = []
    if source.task == "text-generation":
        stop_tokens = Encoder(tokenizer, preprocessor.get("chat_template_kwargs")).stop_tokens
    max_length = preprocessor["max_length"]
    if max_length == "auto":
        max_length = source.default_max_length(tokenizer)
    location = source.location
    return RunSummary(checkpoint.state["step"], stop_tokens, max_length, location.portable_name, location.hub)
