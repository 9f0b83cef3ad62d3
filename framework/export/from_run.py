"""`Exporter`: exports the model of a run that is under way."""

from dataclasses import replace
from pathlib import Path

from framework.core import Model, TrainingError, UserError
from framework.core.files import writing
from framework.core.runtime import distributed
from framework.engine.output_probe import take_probe
from framework.export.coverage import check_export_coverage
from framework.export.description import Description
from framework.export.write import Weights, export
from framework.models import has_adapter
from framework.models.loading.fingerprint import left_out_hash
from framework.models.saving.weights import SettledExport
from framework.run.identity import RunIdentity
from framework.run.summary import summarize_run
from framework.run.work_folder import WorkFolder


class Exporter:
    """Writes `output/` and `output_best/`. All ranks call `export`, and rank 0 writes."""

    def __init__(self, identity: RunIdentity, folder: WorkFolder) -> None:
        self.identity = identity
        self.folder = folder
        self.engine = identity.engine
        self.source = identity.engine.setup.source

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
        """Replace `target` with the present model, which has been trained for `step` steps."""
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
            )
            self._write(weights, target, step)

        distributed.run_on_main(write)

    def _write(self, weights: Weights, target: Path, step: int) -> None:
        summary = summarize_run(self.identity, self.folder, step)
        description = Description(self.identity.objective.data.tokenizer, summary, self.engine.cfg.to_dict())
        with writing(target, "The checkpoints are intact: free some space and run again."):
            export(weights, description, target, self.folder.path)

    def _with_exact_base(self, trained: Model, step: int) -> Model:
        """Return the model to merge. If its base cannot be had, export the adapter alone, and raise an error."""
        try:
            return self.engine.setup.with_exact_base(trained, self.engine.fingerprint)
        except UserError as error:
            kept = self.folder.path / "output-adapter"
            self._write(Weights(self.source, trained, replace(self.settings, merge_lora=False)), kept, step)
            raise TrainingError(
                f"the adapter cannot be merged: {str(error).rstrip('.')}. It is in {kept}, and the checkpoints are "
                "intact. Restore the base model and run again, or run `espalier export` with --model."
            ) from None
