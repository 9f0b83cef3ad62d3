"""`Exporter`: exports the model of a run that is under way."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from framework.core import Model, TrainingError, UserError, say
from framework.core.files import writing
from framework.core.log import read_log
from framework.core.model_files import holds_weights, is_weights
from framework.core.owned import RECORD, unused_name
from framework.core.runtime import distributed
from framework.engine.output_probe import take_probe
from framework.export.coverage import check_export_coverage
from framework.export.description import Description
from framework.export.write import Weights, export, provenance
from framework.models import has_adapter
from framework.models.loading.fingerprint import left_out_hash
from framework.models.patches.conversions import holding_no_whole_model
from framework.models.saving.weights import SettledExport
from framework.run.exports import RunExports
from framework.run.identity import RunIdentity
from framework.run.summary import summarize_run
from framework.run.upgrade_records import export_record
from framework.run.work_folder import WorkFolder


class Exporter:
    """Writes `output/` and `output_best/`. All ranks call `export`, and rank 0 writes."""

    def __init__(self, identity: RunIdentity, folder: WorkFolder) -> None:
        self.identity = identity
        self.folder = folder
        self.engine = identity.engine
        self.source = identity.engine.setup.source
        self._has_exported = False

    @property
    def settings(self) -> SettledExport:
        """The config's `train.export`, with the dtype that `auto` stands for."""
        return SettledExport.of(self.engine.cfg.train.export, self.engine.load().rounding.published)

    def check_given_model(self) -> None:
        """Check a model that the caller has quantized before any pass, which on some CPUs fails with a vaguer error."""
        if getattr(getattr(self.source.loaded, "config", None), "quantization_config", None):
            self.check_model()

    def check_model(self) -> None:
        """Refuse to train a parameter that the export would leave out. A user's own writer is trusted to save all."""
        if self.source.saves_stock_files:
            check_export_coverage(self.engine.setup.model, self.engine.cfg.train.export.merge_lora)

    def export(self, target: Path, step: int) -> None:
        """Put the present model, which has been trained for `step` steps, in `target`, unless that has it already."""
        distributed.run_on_main(lambda: self._require_no_loss(target))
        is_first = not self._has_exported
        self._has_exported = True
        if is_first and distributed.run_on_main(lambda: self._is_current(target, step)):
            say(f"{target} holds the model of step {step} already, and is left as it is")
            return
        with holding_no_whole_model(self.folder.path) if self.engine.setup.spills else nullcontext():
            self._gather_and_write(target, step)

    def _gather_and_write(self, target: Path, step: int) -> None:
        engine = self.engine
        setup = engine.setup
        merges = self.settings.merge_lora
        engine.dither.repair()
        probe = take_probe(engine) if self.source.saves_stock_files else None
        gathered = engine.strategy.whole_model(trained_only=setup.merges_into_files or not merges)

        def write() -> None:
            model = self._with_exact_base(gathered, step) if setup.merges_into_files else gathered
            if merges and left_out_hash(model) != engine.fingerprint.left_out:
                raise TrainingError(
                    f"the files of '{self.source.files.base_location.name}' have changed since the run began, and the "
                    "export copies their towers. The checkpoints are intact: restore the files and run again."
                )
            weights = Weights(
                self.source,
                model,
                self.settings,
                engine.loaded.rounding.dither,
                probe,
                engine.loaded.initial_weights,
                is_binding=not engine.has_users_model_code and (merges or setup.is_as_configured),
                has_users_adapter=has_adapter(setup.model) and not setup.is_as_configured,
                base_hash=engine.fingerprint.base,
            )
            self._write(weights, target, step, is_runs=target in (self.folder.output, self.folder.output_best))

        distributed.run_on_main(write)

    def _require_no_loss(self, target: Path) -> None:
        """Refuse to pass the untrained model off as the run's, or to replace a model of another work folder."""
        folder = self.folder
        if folder.is_claimed and target in (folder.output, folder.output_best):
            return
        has_run = folder.saved_step or folder.identity_of_outputs()
        if self.engine.has_initial_weights and not folder.is_claimed and (has_run or holds_weights(target)):
            raise UserError(
                f"this trainer holds the untrained model, and there is a trained one in "
                f"'{folder.path if has_run else target}'. Call train() first, which resumes the run, or use "
                "`espalier export`."
            )
        is_elsewhere = target.parent.resolve() != folder.path.resolve()
        if is_elsewhere and target in RunExports(target.parent).folders():
            raise UserError(f"'{target}' holds the model of another run. Export to another folder.")

    def _is_current(self, target: Path, step: int) -> bool:
        """Return whether a run that has resumed at its end finds that step's export, whole and as it would write it."""
        folder = self.folder
        if not (target == folder.output and folder.is_claimed and self.source.saves_stock_files):
            return False
        record = folder.exports.record(target.name)
        starts = list(read_log(folder.log.path, mode="start"))
        return (
            [line["first_step"] for line in starts[-1:]] == [step + 1]
            and folder.exports.step_of(target.name) == step
            and record.about == provenance(step, self.settings)
            and all(map(record.owns, filter(is_weights, record.files)))
        )

    def _write(self, weights: Weights, target: Path, step: int, is_runs: bool) -> None:
        """Export to `target`. One that `is_runs` goes when the run is overwritten, and a program's own stays."""
        summary = summarize_run(self.identity, self.folder, step)
        description = Description(self.identity.objective.data.tokenizer, summary, self.engine.cfg.to_dict())
        exports = self.folder.exports
        unverified = f"{target.name}-unverified"
        with writing(target):
            if not is_runs:
                if not (target / RECORD).exists() and (released := export_record(target)).files:
                    released.save()
                export(weights, description, target, target.parent, unused_name(target.with_name(unverified)))
                return
            self.folder.complete_records()
            if target == self.folder.output_best:
                exports.keep_earlier_best(self.folder.saved_step)
            kept = exports.free_folder(unverified)
            with exports.writing(target.name, kept.name):
                export(weights, description, target, exports.path, kept)

    def _with_exact_base(self, trained: Model, step: int) -> Model:
        """Return the model to merge. If its base cannot be had, export the adapter alone, and raise an error."""
        try:
            return self.engine.setup.with_exact_base(trained, self.engine.fingerprint)
        except UserError as error:
            kept = self.folder.exports.free_folder("output-adapter")
            adapter = Weights(self.source, trained, replace(self.settings, merge_lora=False))
            self._write(adapter, kept, step, is_runs=True)
            raise TrainingError(
                f"the adapter cannot be merged: {str(error).rstrip('.')}. It is in {kept}, and the checkpoints are "
                "intact. Restore the base model and run again, or run `espalier export` with --model."
            ) from None
