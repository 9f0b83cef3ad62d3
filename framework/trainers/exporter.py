"""`Exporter`: what a run leaves for others to use, which is its model and the prompts for its report."""

from pathlib import Path
from typing import Any

import numpy as np

from framework.core.capabilities import Capability, declares, has_capability
from framework.core.config.schema import Export
from framework.core.log import evaluations, read_log
from framework.core.runtime import distributed
from framework.engine import Engine
from framework.models.export.coverage import check_export_coverage
from framework.models.export.manifest import RunSummary
from framework.models.quantization.marks import round_as_marked
from framework.objectives import Objective
from framework.trainers.work_folder import WorkFolder

SAMPLE_PROMPTS = 16


class Exporter:
    """Writes `output/`, `output_best/` and `sample_prompts.json`. All ranks call `export`, and rank 0 writes."""

    def __init__(self, objective: Objective, engine: Engine, folder: WorkFolder) -> None:
        self.objective, self.engine, self.folder = objective, engine, folder
        self.cfg, self.source = objective.cfg, objective.source
        self._step = 0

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
        self._step, model = step, self.gather_model()

        def write() -> None:
            with self.folder.writing_output(target) as staged:
                self.write_model(model, staged)

        distributed.run_on_main(write)

    def gather_model(self) -> Any:
        """Return a plain model with the present weights. It is complete on rank 0 at least."""
        model = self.engine.setup.model_to_export(self.engine.load().strategy)
        if distributed.is_main() and not self._has_standard_writers:  # Those round a layer at a time, to save memory.
            for parameter in model.parameters():
                round_as_marked(parameter)
        return model

    @declares(Capability.STANDARD_EXPORT)
    def write_model(self, model: Any, folder: Path) -> None:
        """Write the files of `model` into the empty `folder`."""
        cfg, tokenizer = self.cfg.to_dict(), self.objective.data.tokenizer
        self.source.export(model, tokenizer, cfg, self.summary(self._step), folder, Export(**cfg["train"]["export"]))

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
        )

    def write_sample_prompts(self) -> None:
        """Save where the run's model came from, and the first rows that have a target, from a validation set if any."""
        model = {}
        if self.source.is_located:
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
