"""Measures Espalier's side of the benchmarks that are not training steps, through what its commands call."""

import json
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import MeasurementDone, finish_measurement, process_start, write_rows
from framework.benchmark.settings import GENERATED_TOKENS, MINED_NEGATIVES, MINED_RANGE, espalier_config
from framework.core.files import write_text
from framework.core.runtime.host_memory import ALLOCATOR
from framework.data.readers.row import DataFile
from framework.hooks import Hook, Trainer
from framework.pipelines import Pipeline, SentenceEmbeddingPipeline, pipeline
from framework.pipelines.file_rows import InputFile
from framework.pipelines.mining import Miner, Mining
from framework.pipelines.over_file import FileJob, run_over_file
from framework.trainers import SftTrainer


def run_task(job: Job, records: list[Record], folder: Path) -> Measurement:
    """Measure the task that `job.objective` names."""
    tasks = {
        "evaluate": _evaluate,
        "generate": _generate,
        "embed": _embed,
        "rerank": _rerank,
        "mine": _mine,
        "tokenize": _tokenize,
    }
    return tasks.get(job.objective, _after_one_step)(job, write_rows(folder / "rows.jsonl", records), folder)


def _generate(job: Job, rows: Path, folder: Path) -> Measurement:
    pipe = _pipeline("chat", job, max_new_tokens=GENERATED_TOKENS, do_sample=False)
    return _over_file(job, pipe, rows, lambda result: len(result["message"]["content"]))


def _embed(job: Job, rows: Path, folder: Path) -> Measurement:
    return _over_file(job, _pipeline("sentence-embedding", job), rows, lambda result: result["text_embedding"][0][0])


def _rerank(job: Job, rows: Path, folder: Path) -> Measurement:
    return _over_file(job, _pipeline("text-ranking", job), rows, lambda result: result["scores"][0])


def _pipeline(task: str, job: Job, **options: Any) -> Pipeline:
    ALLOCATOR.keep_freed_memory()
    return pipeline(task, job.model, device=job.device, precision=job.precision, **options)


def _over_file(job: Job, pipe: Pipeline, rows: Path, figure: Callable[[Record], float]) -> Measurement:
    output = rows.with_name("output.jsonl")
    started = time.perf_counter()
    run_over_file(lambda: pipe, FileJob(InputFile(DataFile(rows)), output))
    measurement = finish_measurement(job, started, [])
    with output.open(encoding="utf-8") as lines:
        return replace(measurement, losses=[figure(json.loads(line)) for line in lines])


def _mine(job: Job, rows: Path, folder: Path) -> Measurement:
    pipe = _pipeline("sentence-embedding", job)
    assert isinstance(pipe, SentenceEmbeddingPipeline)
    started = time.perf_counter()
    with closing(Miner(DataFile(rows))) as miner:
        write_text(folder / "output.jsonl", miner.mine(pipe, Mining(MINED_NEGATIVES, range_max=MINED_RANGE)))
    return finish_measurement(job, started, [])


def _evaluate(job: Job, rows: Path, folder: Path) -> Measurement:
    trainer = SftTrainer(cfg_file=espalier_config(job, folder), eval_dataset=rows)
    trainer.engine.load()
    started = time.perf_counter()
    return finish_measurement(job, started, [trainer.evaluate()["loss"]])


def _tokenize(job: Job, rows: Path, folder: Path) -> Measurement:
    """Building a trainer reads and tokenizes its rows. A first one, on one row, does the imports."""
    with rows.open(encoding="utf-8") as lines:
        SftTrainer(cfg_file=espalier_config(job, folder), train_dataset=[json.loads(next(lines))])
    started = time.perf_counter()
    trainer = SftTrainer(cfg_file=espalier_config(job, folder), train_dataset=rows)
    measurement = finish_measurement(job, started, [])
    return replace(measurement, losses=[len(trainer.data.train.examples)])


def _after_one_step(job: Job, rows: Path, folder: Path) -> Measurement:
    """Measure `first-step`, or the `save` or `export` that follows it."""
    trainer = SftTrainer(cfg_file=espalier_config(replace(job, batch_size=1), folder), train_dataset=rows)
    actions: dict[str, Callable[[], object]] = {
        "save": trainer.save_checkpoint,
        "export": lambda: trainer.export(folder / "export"),
    }
    timer = _Timer(job, actions.get(job.objective))
    trainer.register_hook(timer)
    with suppress(MeasurementDone):
        trainer.train()
    assert timer.measurement is not None
    return timer.measurement


@dataclass(eq=False)
class _Timer(Hook):
    """Times an action after the first step, or without one the whole process up to there."""

    job: Job
    action: Callable[[], object] | None
    measurement: Measurement | None = None

    def after_train_iter(self, trainer: Trainer) -> None:
        started = process_start()
        if self.action is not None:
            started = time.perf_counter()
            self.action()
        self.measurement = finish_measurement(self.job, started, [trainer.train_outputs["loss"]])
        raise MeasurementDone
