"""Turns a saved checkpoint into a model folder, with no need for a trainer or for the run's data."""

import json
import os
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from framework.checkpoint import Checkpoint, CheckpointStore, open_checkpoint
from framework.checkpoint.store import work_dir_named
from framework.checkpoint.tensors import overwrite_weights
from framework.config import Auto, Export, parameter_names
from framework.core import ConfigError, Model, ModelConfig, Precision, Tokenizer, UserError, say
from framework.core.runtime.device import seed_everything
from framework.core.secret import without_secrets
from framework.data.run_data import EARLIER_MAX_LENGTH
from framework.data.tokens.template import read_template
from framework.export.coverage import check_export_coverage
from framework.export.description import Description
from framework.export.write import Weights, export_to_new_folder, require_empty
from framework.models import MODELS, ModelSource, RunSummary, fingerprint, load_exact, model_source
from framework.models.half_precision import published_precision
from framework.models.patches.conversions import holding_no_whole_model
from framework.models.saving.weights import SettledExport
from framework.models.towers import present_name
from framework.models.weight_sample import sample_trained_weights
from framework.run.identity import vocabulary_hash
from framework.run.layout import LOG
from framework.run.upgrade import upgraded
from framework.run.work_folder import WorkFolder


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
    checkpoint = upgraded(_find_checkpoint(Path(path)))
    state = checkpoint.state
    if not merge_lora and not (state["config"]["model"].get("lora") or state["users_adapter"]):
        raise UserError(f"--no-merge: {checkpoint.path} was trained without LoRA, so it has no adapter. Remove it.")
    if output is not None:
        require_empty(Path(output))
    source = _base_model_source(state, base_model, trust_remote_code)
    was_divided = (state["config"].get("parallel") or {}).get("expert_parallel_size", 1) > 1
    scratch = Path(output).parent if output else checkpoint.path.parent.parent
    with holding_no_whole_model(scratch) if was_divided else nullcontext():
        return _export(checkpoint, source, Export(merge_lora, dtype), output)


def _export(checkpoint: Checkpoint, source: ModelSource, how: Export, output: str | os.PathLike[str] | None) -> Path:
    state = checkpoint.state
    merge_lora = how.merge_lora
    model = _load_as_trained(checkpoint, source)
    settings = SettledExport.of(how, published_precision(model))
    suffix = "" if merge_lora else "-adapter"
    folder = Path(output or checkpoint.path.parent.parent / f"export-step-{state['step']}-{settings.dtype}{suffix}")
    require_empty(folder)
    description = _describe(state, source, _load_tokenizer(checkpoint, source))
    if source.saves_stock_files:
        check_export_coverage(model, merge_lora)
    initial = sample_trained_weights(model)
    overwrite_weights(checkpoint.path, model, partial(present_name, model))
    weights = Weights(
        source,
        model,
        settings,
        state["dither"],
        state["probe"],
        initial,
        is_binding=not state["identity"].get("has_model_code"),
        has_users_adapter=state["users_adapter"] is not None,
    )
    export_to_new_folder(weights, description, folder)
    say(f"step {state['step']} of the run is in {folder}")
    return folder


def _find_checkpoint(path: Path) -> Checkpoint:
    work_dir = work_dir_named(path)
    if latest := CheckpointStore(work_dir).latest():
        return latest
    if (work_dir / LOG).exists():
        raise UserError(f"the run in '{work_dir}' has no checkpoint yet. Wait for one, or train it again.")
    return open_checkpoint(path)


def _base_model_source(state: Mapping[str, Any], base_model: str | None, trust_remote_code: bool) -> ModelSource:
    section = {**without_secrets(state["config"]["model"]), "trust_remote_code": trust_remote_code}
    if base_model:
        section["name_or_path"] = base_model
    elif origin := state["origin"]:
        section |= {"name_or_path": origin["model"], "hub": origin["hub"] or "auto"}
    try:
        # `upgrade` adds later keys as None, whichever type of source the section has.
        known = parameter_names(MODELS.require(section["type"]))
        section = {key: value for key, value in section.items() if value is not None or key in known}
        source = model_source(section, peft_config=state["users_adapter"]).mapped_copy()
        source.take_data_settings((state["origin"] or {}).get("data_settings", {}))
        source.check()
    except ConfigError as error:
        raise UserError(
            f"{error}\nThis is the model that the run started from. See --model, --trust-remote-code and --plugins."
        ) from None
    return source


def _load_as_trained(checkpoint: Checkpoint, source: ModelSource) -> Model:
    identity = checkpoint.state["identity"]
    if identity.get("transformers") == version("transformers"):  # Another release may spell the settings otherwise.
        _restore_settings(source.published_config, identity["model.config"])
    # The fingerprint covers a new head's random weights, so they are drawn as the run drew them.
    seed_everything(checkpoint.state["config"]["train"]["seed"], "model")
    another = f"{checkpoint.path} was trained from another model than '{source.name}'. Name it with --model."
    if not identity.get("is_as_configured", True):
        another += " If your code has changed or resized its weights, only the run's own output/ has those."
    try:
        model = load_exact(source)
    except (IndexError, RuntimeError) as error:  # Its tensors have other shapes than the run's config gives them.
        raise UserError(another) from error
    found = fingerprint(model)
    saved_hash = checkpoint.state["contents"]["model.name_or_path"]
    if identity:
        # A model that was passed as an object held its towers itself, so its whole hash is compared.
        is_same = found.base == identity["base_weights"] and identity["left_out_weights"] in ("", found.left_out)
        is_same = is_same or (not identity["is_as_configured"] and source.had_weights_hash(saved_hash))
    else:
        is_same = found.weights == saved_hash or source.had_weights_hash(saved_hash)
    if not is_same:
        raise UserError(another)
    return model


def _restore_settings(config: ModelConfig, saved: Mapping[str, Any]) -> None:
    """Give a transformers config the values that the run's had, in case its file or the user's code has changed any."""
    present = json.loads(json.dumps(config.to_dict(), default=str))
    for key in saved.keys() & present.keys() - {"vocab_size"}:
        if key in config.sub_configs and saved[key] and present[key]:
            _restore_settings(getattr(config, key), saved[key])
        elif saved[key] != present[key]:
            setattr(config, key, saved[key])


def _load_tokenizer(checkpoint: Checkpoint, source: ModelSource) -> Tokenizer:
    """Return the run's tokenizer: the model's, or else the one in an export of the run."""
    expected = checkpoint.state["identity"].get("tokenizer")
    folder = WorkFolder(str(checkpoint.path.parent.parent))
    exports = [path for path in (folder.output, folder.output_best) if (path / "tokenizer_config.json").exists()]
    for holder in (source, *(ModelSource(str(path)) for path in exports)):
        candidate = holder.load_tokenizer()
        if expected in (None, vocabulary_hash(candidate)):
            return candidate
    raise UserError(
        f"{checkpoint.path} was trained with another tokenizer than '{source.name}' has. Save that tokenizer in a "
        "copy of the model's folder, and name it with --model."
    )


def _describe(state: Mapping[str, Any], source: ModelSource, tokenizer: Tokenizer) -> Description:
    """Give the tokenizer the run's template, and return it with the run's summary, derived if none was recorded."""
    if state["origin"]:
        tokenizer.chat_template = state["origin"]["chat_template"]
        return Description(tokenizer, RunSummary(**state["origin"]), state["config"])
    preprocessor = state["config"]["preprocessor"]
    if preprocessor["chat_template"] is not None:
        tokenizer.chat_template = read_template(preprocessor["chat_template"])
    stop_tokens = source.default_stop_tokens(tokenizer, preprocessor.get("chat_template_kwargs"))
    max_length = preprocessor["max_length"]
    if max_length == "auto":
        max_length = source.default_max_length(tokenizer, EARLIER_MAX_LENGTH)
    location = source.files.location
    summary = RunSummary(state["step"], stop_tokens, max_length, location.portable_name, location.hub)
    return Description(tokenizer, summary, state["config"])
