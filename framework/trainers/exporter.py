"""`Exporter`: what a run leaves for others to use, which is its model and the prompts for its report."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.core.capabilities import Capability, declares, has_capability
from framework.core.config.schema import Export, RunExport
from framework.core.errors import TrainingError, UserError
from framework.core.log import evaluations, read_log
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES
from framework.engine import Engine
from framework.engine.output_probe import take_probe
from framework.models.export.change import Change
from framework.models.export.coverage import check_export_coverage
from framework.models.export.manifest import RunSummary
from framework.models.export.weights import SettledExport
from framework.models.half_precision import without_dither
from framework.models.loading.fingerprint import left_out_hash
from framework.models.lora import has_adapter
from framework.models.quantization.marks import round_as_marked
from framework.objectives import Objective
from framework.trainers.checked_export import ExportCheck, export_checked
from framework.trainers.work_folder import WorkFolder

SAMPLE_PROMPTS = 16


class Exporter:
    """Writes `output/`, `output_best/` and `sample_prompts.json`. All ranks call `export`, and rank 0 writes."""

    def __init__(self, objective: Objective, engine: Engine, folder: WorkFolder) -> None:
        self.objective, self.engine, self.folder = objective, engine, folder
        self.cfg, self.source = objective.cfg, objective.source
        self._step, self._given_optimizer = 0, None
        if (optimizer := engine.setup.given_optimizer) is not None:
            rates = list(dict.fromkeys(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups))
            self._given_optimizer = {"type": type(optimizer).__name__, "lr": rates[0] if len(rates) == 1 else rates}

    def check_given_model(self) -> None:
        """Check a model that the caller has quantized before any pass, which on some CPUs fails with a vaguer error."""
        if getattr(getattr(self.source.loaded, "config", None), "quantization_config", None):
            self.check_model()

    def check_model(self) -> None:
        """Refuse to train a parameter that the export would leave out. A user's own writer is trusted to save all."""
        if self._has_standard_writers:
            check_export_coverage(self.engine.setup.model, self.cfg.train.export.merge_lora)

    @property
    def _has_standard_writers(self) -> bool:
        writers = self.write_model, self.source.export, self.source.save
        return all(has_capability(writer, Capability.STANDARD_EXPORT) for writer in writers)

    def export(self, target: Path, step: int) -> None:
        """Replace `target` with the present model, which has been trained for `step` steps."""
        self._step, setup = step, self.engine.setup
        self.engine.dither.repair()
        probe = take_probe(self.engine) if self._has_standard_writers else None
        model, initial = self.gather_model(), self.engine.fingerprint

        def write() -> None:
            merges = self._settings.merge_lora
            if merges and left_out_hash(model) != initial.left_out:
                raise TrainingError(
                    f"the files of '{self.source.base_location.name}' have changed since the run began, and the export "
                    "copies their towers. The checkpoints are intact: restore the files and run again."
                )
            is_binding = not self.engine.has_users_model_code and (merges or setup.is_as_configured)
            includes_adapter = merges and has_adapter(setup.model) and not setup.is_as_configured
            check = None
            if probe:
                change = Change.of(model, self.engine.loaded.initial_weights, merges)
                check = ExportCheck(self.source, probe, change, self._settings.dtype, is_binding, includes_adapter)
            export_checked(target, self.folder.path, partial(self.write_model, model), check)

        distributed.run_on_main(write)

    def write_for_serving(self, model: Any, folder: Path) -> None:
        """Write what `gather_model(merged=True)` returned, without checks.

        A server rounds to nearest as it loads, by default to the base model's dtype, so that is what it is given.
        """
        published = self.engine.loaded.rounding.published
        precision: Any = self.engine.runtime.precision if published == "fp32" else published
        self._write(model, Export(merge_lora=True, dtype=precision), folder)

    def gather_model(self, merged: bool = False) -> Any:
        """Return a plain model with the present weights. It is complete on rank 0 at least.

        Dithered weights are rounded as every pass rounds them, and no others are. If `merged`, any adapter will be
        merged whatever the config says, and the frozen weights may stay rounded.
        """
        self.engine.dither.repair()
        model = self._gather(merged)
        dither = self.engine.loaded.rounding.dither
        if not distributed.is_main() or dither is None:
            return model
        return without_dither(model, dither, stays_fp32=not self._has_standard_writers)

    def _gather(self, merged: bool) -> Any:
        setup = self.engine.setup
        if merged and setup.source.frozen_format is None:
            return self.engine.load().strategy.whole_model()
        if merged:
            trained = self.engine.load().strategy.whole_model(trained_only=True)
            return setup.with_exact_base(trained, self.engine.fingerprint) if distributed.is_main() else None
        trained_only = setup.merges_into_files or not self._settings.merge_lora
        model = self.engine.load().strategy.whole_model(trained_only=trained_only)

        def complete() -> None:
            nonlocal model
            if setup.merges_into_files:
                model = self._with_exact_base(model)
            if not self._has_standard_writers:  # Those round a layer at a time, to save memory.
                for parameter in model.parameters():
                    round_as_marked(parameter)

        distributed.run_on_main(complete)
        return model

    def _with_exact_base(self, trained: Any) -> Any:
        """Return the model to merge. If its base cannot be had, export the adapter alone, and raise an error."""
        try:
            return self.engine.setup.with_exact_base(trained, self.engine.fingerprint)
        except UserError as error:
            kept = self.folder.path / "output-adapter"
            write = partial(self._write, trained, replace(self._settings, merge_lora=False))
            export_checked(kept, self.folder.path, write, None)
            raise TrainingError(
                f"the adapter cannot be merged: {str(error).rstrip('.')}. It is in {kept}, and the checkpoints are "
                "intact. Restore the base model and run again, or run `espalier export` with --model."
            ) from None

    @property
    def _settings(self) -> SettledExport:
        settings = RunExport(**self.cfg.to_dict()["train"]["export"])
        return SettledExport.of(settings, self.engine.load().rounding.published)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the exported weights."""
        return DTYPES[self._settings.dtype]

    @declares(Capability.STANDARD_EXPORT)
    def write_model(self, model: Any, folder: Path) -> None:
        """Write the files of `model` into the empty `folder`."""
        self._write(model, self._settings, folder)

    def _write(self, model: Any, settings: Export, folder: Path) -> None:
        cfg, tokenizer = self.cfg.to_dict(), self.objective.data.tokenizer
        self.source.export(model, tokenizer, cfg, self.summary(self._step), folder, settings)

    def summary(self, step: int) -> RunSummary:
        """Return what an export of `step` must know about the run. Checkpoints keep it for `espalier export`."""
        data, location = self.objective.data, self.source.location if self.source.is_located else None
        return RunSummary(
            step=step,
            stop_tokens=self.objective.stop_tokens(),
            max_length=data.longest_allowed,
            model=location.portable_name if location else self.source.name,
            hub=location.hub if location else None,
            chat_template=data.tokenizer.chat_template,
            rows=len(data.train.examples),
            metrics=evaluations(read_log(self.folder.log.path, mode="eval")).get(step, {}),
            base_weights=self.engine.fingerprint.base if self.engine.setup.is_as_configured else None,
            origin=self.source.manifest.get("origin") if location else None,
            optimizer=self._given_optimizer,
        )

    def write_sample_prompts(self) -> None:
        """Save where the run's model came from, and the first rows that have a target, from a validation set if any."""
        model = {}
        if self.source.is_located:
            _ = self.source.manifest  # It is read now, since nothing later may depend on the model's files.
            location = self.source.location
            model = {"name_or_path": location.portable_name, "hub": location.hub, "revision": location.revision}
        data = self.objective.data
        data_set = next(iter(data.val.values()), data.train)
        samples = []
        for row in data_set.examples.picked(np.flatnonzero(data_set.examples.column("has_target"))[:SAMPLE_PROMPTS]):
            last_turn = row.answers[0][-1]
            prompt, target = np.split(last_turn.input_ids, [last_turn.last_answer])
            texts = {"prompt": data.tokenizer.decode(prompt), "target": data.decode(target.tolist())}
            samples.append({"place": row.place, "dataset": data_set.name, "input_ids": prompt.tolist(), **texts})
        self.folder.write_prompts(model, samples)
