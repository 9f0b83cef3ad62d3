"""Measures one variant in a process of its own: `python -m framework.benchmark.worker VARIANT FOLDER`.

The folder holds `job.json` and `rows.json`, and the measurement is written there as `result.json`. Only the library
that is measured is imported, since any other would count towards its memory.
"""

import sys
from dataclasses import asdict
from pathlib import Path

import torch

from framework.benchmark.head import run_head
from framework.benchmark.job import ESPALIER, PLAIN_TRANSFORMERS, TASKS, TUNED, HeadJob, Job, Measurement, Record
from framework.benchmark.plain import run_plain
from framework.core.files import read_json_file, write_json_file
from framework.core.runtime.device import is_mkl_slow


def run_variant(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Do the job on `records` as `variant` does, with any files in `folder`, and return the measurement."""
    if job.objective in TASKS and variant == ESPALIER:
        from framework.benchmark import tasks_espalier

        return tasks_espalier.run_task(job, records, folder)
    if job.objective in TASKS:
        from framework.benchmark import tasks_peers

        return tasks_peers.run_task(job, records, folder)
    if variant == PLAIN_TRANSFORMERS:
        return run_plain(job, records)
    if variant.startswith("trainer"):
        from framework.benchmark.with_trainer import run_classification

        return run_classification(job, records, folder, variant)
    if variant.startswith("trl"):
        from framework.benchmark.with_trl import run_trl

        return run_trl(job, records, folder, variant)
    if variant == ESPALIER:
        from framework.benchmark.with_espalier import run_espalier

        measurement = run_espalier(job, records, folder)
        if job.accuracy_files is None:
            return measurement
        if job.objective == "classification":
            from framework.benchmark.with_trainer import with_accuracy

            return with_accuracy(measurement, job, folder / "run" / "output")
        from framework.benchmark.with_sentence_transformers import with_accuracies

        return with_accuracies(measurement, job, folder / "run" / "output")
    from framework.benchmark.with_sentence_transformers import run_embedding, run_reranker

    if job.objective == "reranker":
        return run_reranker(job, records, folder)
    return run_embedding(job, records, folder, variant)


def _main(variant: str, folder: Path) -> None:
    job_fields = read_json_file(folder / "job.json")
    if variant.endswith(TUNED) and job_fields["device"] == "cpu" and is_mkl_slow():
        # This allows bf16 products, which sends them to oneDNN. On these processors it still computes them in fp32.
        torch.set_float32_matmul_precision("medium")
    if "shape" in job_fields:
        measurement = run_head(HeadJob(**job_fields), variant)
    else:
        measurement = run_variant(Job(**job_fields), read_json_file(folder / "rows.json"), folder, variant)
    write_json_file(folder / "result.json", asdict(measurement))


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
