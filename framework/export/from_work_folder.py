"""Exports the best or the last model of a work folder, from its checkpoint or else from the run's own export."""

from pathlib import Path
from typing import Any, Literal

from framework.config import Auto
from framework.core import Precision, UserError, say
from framework.export.contents import copy_model, model_files
from framework.export.from_adapter import merge_adapter
from framework.export.from_checkpoint import export_checkpoint
from framework.export.write import require_empty
from framework.models.folder import read_settings
from framework.run.choice import Which, choose

_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def export_run(
    work_dir: Path,
    output: Path | None,
    which: Which | None,
    merge_lora: bool,
    dtype: Literal[Auto, Precision],
    **loading: Any,
) -> Path:
    """Write the model that `choose` takes, and return its folder. The other arguments are `export_checkpoint`'s."""
    choice = choose(work_dir, which)
    if choice.checkpoint or choice.export:
        say(choice.sentence)
    if choice.checkpoint or not choice.export:
        checkpoint = choice.checkpoint if choice.which == "best" else None
        return export_checkpoint(checkpoint or work_dir, output, dtype=dtype, merge_lora=merge_lora, **loading)

    export = choice.export
    has_adapter = (export / "adapter" / "adapter_config.json").exists()
    if not (merge_lora or has_adapter):
        raise UserError(f"--no-merge: {export} was trained without LoRA, so it has no adapter. Remove it.")
    written = _DTYPE_NAMES.get(read_settings(export / "config.json").get("dtype", ""))
    name_parts = f"export-step-{choice.step}", written if dtype == "auto" else dtype, None if merge_lora else "adapter"
    folder = output or work_dir / "-".join(filter(None, name_parts))
    if dtype == "auto" and not merge_lora:
        files = model_files(export, "adapter")
    elif merge_lora and written and dtype in ("auto", written):
        files = model_files(export)
    elif merge_lora and has_adapter:
        return merge_adapter(export / "adapter", folder, dtype=dtype, **loading)
    else:
        raise UserError(
            f"--dtype: step {choice.step} has no checkpoint any more, so it can only be had as it is in '{export}'. "
            "Remove --dtype, or name a checkpoint."
        )
    require_empty(folder)
    copy_model(files, folder, choice.step)
    say(f"step {choice.step} of the run is in {folder}")
    return folder
