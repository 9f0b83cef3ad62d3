"""`export`: the one way from trained weights to a model folder.

A run, a checkpoint and an adapter each bring their `Weights` and a `Description`. The folder is written aside, loaded
again and compared with the trained model, before it is put in place.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.core import Model, Precision, Tokenizer, TrainingError, UserError, warn
from framework.core.files import writing
from framework.core.owned import clear_up, staged_folder, unused_name
from framework.core.runtime.host_memory import ALLOCATOR
from framework.export.check import Change, ExportCheck
from framework.export.description import Description, write_description
from framework.export.merge_choice import choose_merge
from framework.export.response_template import with_response_template
from framework.models import ModelSource
from framework.models.half_precision import without_dither
from framework.models.quantization.marks import round_as_marked
from framework.models.saving.weights import SettledExport, export_folders
from framework.models.weight_sample import WeightSample


@dataclass(frozen=True)
class Weights:
    """A trained model, and what its export must give when it is loaded again.

    Attributes:
        source: Where the model came from. Its `save` writes the files.
        model: The unsharded transformers or peft model.
        settings: The dtype, and whether an adapter is merged.
        dither: The precision for which the trained weights are dithered, if they are.
        probe: What `take_probe` returned for the model, or None to leave the export unchecked.
        initial: What `sample_trained_weights` returned before training.
        is_binding: Whether a difference is an error. With the user's own code in the model it is only a warning, since
            plain transformers cannot know that code.
        has_users_adapter: Whether the user's code has made the adapter. It may then depend on more than its files hold,
            as after a random PiSSA initialisation, and so is checked beside the merged model.
        base_hash: The hash of the weights under that adapter, as the run was given them.
    """

    source: ModelSource
    model: Model
    settings: SettledExport
    dither: Precision | None = None
    probe: Mapping[str, Any] | None = None
    initial: WeightSample = field(default_factory=dict)
    is_binding: bool = True
    has_users_adapter: bool = False
    base_hash: str | None = None


def export(weights: Weights, description: Description, target: Path, scratch: Path, unverified: Path) -> None:
    """Replace the recorded files of `target` with a checked model, which is put together in `scratch`, above it.

    Raises:
        TrainingError: It fails the check. It is then kept in `unverified`, beside `target`.
    """
    source = weights.source
    settings = weights.settings
    model = weights.model
    if not source.saves_stock_files:  # A writer of the user's own knows no marks.
        for parameter in model.parameters():
            round_as_marked(parameter)
    if weights.dither is not None:
        model = without_dither(model, weights.dither, stays_fp32=not source.saves_stock_files)
    if weights.is_binding and not weights.has_users_adapter and settings.merge_lora:
        description, probe = choose_merge(source, model, description, weights.probe)
        weights = replace(weights, probe=probe)
    check = None
    if weights.probe is not None and source.saves_stock_files:
        change = Change.of(model, weights.initial, settings.merge_lora)
        check = ExportCheck(source, weights.probe, change, settings.dtype)
    about = provenance(description.summary.step, settings)
    with staged_folder(target, scratch, about) as stage:
        source.save(model, _tokenizer(description, source), description.summary, stage, settings)
        ALLOCATOR.release()  # The check maps the files in place of the rounded copy that they were written from.
        write_description(description, source, export_folders(model, stage))
        if check is not None and (problem := _binding_problem(check, weights, description, stage, target)):
            with staged_folder(unverified, scratch, about) as kept:
                for path in list(stage.iterdir()):
                    path.rename(kept / path.name)
            raise TrainingError(
                f"the export is not the model that was trained: {problem}. It is in {unverified}, and the checkpoints "
                "are intact. Check that the model's config describes its modules, and that its base has not changed."
            )


def provenance(step: int, settings: SettledExport) -> dict[str, Any]:
    """Return what an export's record says of how it was made."""
    return {"step": step, "settings": asdict(settings)}


def export_to_new_folder(weights: Weights, description: Description, folder: Path) -> None:
    """Call `export` for a `folder` outside any work folder, which `require_empty` has passed."""
    with writing(folder, "Free some space, or name another folder."):
        target = folder.resolve()
        export(weights, description, target, target.parent, unused_name(target.with_name(f"{target.name}-unverified")))


def require_empty(folder: Path) -> None:
    """Refuse to export into a folder that holds anything. What a killed export has left beside it is cleared up."""
    clear_up(folder.resolve().parent)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"'{folder}' exists and is not empty. Name another folder, or remove it.")


def _tokenizer(description: Description, source: ModelSource) -> Tokenizer:
    preprocessor = (description.config or {}).get("preprocessor", {})
    if source.task != "text-generation" or preprocessor.get("chat_template") is None:
        return description.tokenizer
    options = preprocessor.get("chat_template_kwargs")
    return with_response_template(description.tokenizer, options, description.summary.stop_tokens)


def _binding_problem(
    check: ExportCheck, weights: Weights, description: Description, stage: Path, target: Path
) -> str | None:
    """Return why the staged export must be refused, if it must. A difference that is the user's gives a warning."""
    problem = check.problem(stage)
    if problem is None:
        checks_adapter = weights.has_users_adapter and weights.settings.merge_lora
        if checks_adapter and (problem := check.problem(stage / "adapter")):
            warn(f"{target / 'adapter'} on its base is not the model that was trained: {problem}. Use {target}.")
            # If the base was changed in memory, this keeps the adapter from being loaded on the base's files.
            summary = replace(description.summary, base_weights=weights.base_hash)
            write_description(replace(description, summary=summary), weights.source, [stage / "adapter"])
    elif not weights.is_binding:
        warn(
            f"{target} alone is not the model that was trained: {problem}. It lacks whatever your code did to the "
            "model in memory, so do that again after loading it."
        )
    else:
        return problem
    return None
