"""What a run leaves for others to use: its model, and the prompts for its report."""

from pathlib import Path
from typing import Any

import numpy as np

from framework.core.config.schema import Export
from framework.core.log import evaluations, read_log
from framework.core.runtime import distributed
from framework.models.export.manifest import RunSummary
from framework.trainers.evaluation import EvaluatingTrainer

SAMPLES = 16


class ExportingTrainer(EvaluatingTrainer):
    def export(self, folder: Path) -> None:
        """Replace `folder`, in the work folder, with the present model."""
        model = self.whole_model()

        def write() -> None:
            with self.folder.writing_output(folder) as stage:
                self.write_model(model, stage)

        distributed.run_on_main(write)

    def write_model(self, model: Any, folder: Path) -> None:
        how = Export(**self.cfg.train.export)
        self.source.export(model, self.tokenizer, self.cfg.to_dict(), self._origin(), folder, how)

    def _origin(self) -> RunSummary:
        place = self.source.location if self.source.is_located else None
        return RunSummary(
            self.step,
            self.stop_tokens,
            self.data.longest_allowed,
            place.portable_name if place else self.source.name,
            place.hub if place else None,
            self.tokenizer.chat_template,
            len(self.data.train.examples),
            evaluations(read_log(self.log.path, mode="eval")).get(self.step, {}),
        )

    def _write_prompts(self) -> None:
        place = self.source.location if self.source.is_located else None
        start = {"name_or_path": place.portable_name, "hub": place.hub, "revision": place.revision} if place else {}
        self.folder.write_prompts(start, self._sample_prompts())

    def _sample_prompts(self) -> list[dict[str, Any]]:
        """Of the first rows that have a target: validation rows, if there are any."""
        data = next(iter(self.data.val.values()), self.data.train)
        rows = data.examples.picked(np.flatnonzero(data.examples.column("has_target"))[:SAMPLES])
        samples = []
        for row in rows:
            sequence = row.answers[0][-1]
            prompt, target = np.split(sequence.input_ids, [sequence.last_answer])
            texts = {"prompt": self.tokenizer.decode(prompt), "target": self._text(target.tolist())}
            samples.append({"place": row.place, "dataset": data.name, "input_ids": prompt.tolist(), **texts})
        return samples
