"""One measured run: `python -m framework.benchmark.worker WAY FOLDER`."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.benchmark.embedding import run_embedding
from framework.benchmark.head import run_head
from framework.benchmark.job import LEARNING_RATE, OURS, PLAIN, HeadJob, Job, Measurement
from framework.benchmark.measure import (
    SEED,
    lora_config,
    measure_ours,
    measure_peer,
    our_config,
    peer_arguments,
    peer_dtype,
)
from framework.benchmark.plain import run_plain
from framework.benchmark.rows import Rows


def run_ours(job: Job, rows: Rows, folder: Path) -> Measurement:
    from framework.trainers import DpoTrainer, KtoTrainer, SftTrainer

    class KtoWithTrlsPartners(KtoTrainer):
        def partners(self, examples: Sequence[Any]) -> list[int]:
            return np.roll(np.arange(len(examples)).reshape(-1, job.batch_size), 1, axis=1).ravel().tolist()

    if job.objective == "kto":  # TRL shuffles KTO's rows once, whatever its sampler.
        rows = [rows[index] for index in np.random.default_rng(SEED).permutation(len(rows))]
    trainer_class = {"dpo": DpoTrainer, "kto": KtoWithTrlsPartners, "sft": SftTrainer}[job.objective]
    return measure_ours(job, trainer_class(cfg_file=our_config(job, folder, LEARNING_RATE), train_dataset=rows))


def run_trl(job: Job, rows: Rows, folder: Path, one_batch: bool, liger: bool = False) -> Measurement:
    import trl
    from datasets import Dataset

    config, trainer_class = (getattr(trl, job.objective.upper() + name) for name in ("Config", "Trainer"))
    smallest = 2 if job.objective == "kto" else 1  # It takes its KL estimate within a micro-batch.
    # By default TRL rounds lengths up to a multiple of 128, which its least padded way must not do.
    batching = {"per_device_train_batch_size": job.batch_size}
    if liger:
        smallest = job.peer_batch_size or job.batch_size
    least_padding = {
        "per_device_train_batch_size": smallest,
        "gradient_accumulation_steps": job.batch_size // smallest,
        "pad_to_multiple_of": None,
    }
    arguments = config(
        **peer_arguments(job, folder),
        **(batching if one_batch else least_padding),
        train_sampling_strategy="sequential",
        max_length=None,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": peer_dtype(job)},
        use_liger_kernel=liger,
    )
    adapter = lora_config() if job.lora else None
    trainer = trainer_class(job.model, args=arguments, train_dataset=Dataset.from_list(rows), peft_config=adapter)
    return measure_peer(job, trainer)


def main(way: str, folder: Path) -> None:
    given = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    if "shape" in given:
        result = run_head(HeadJob(**given), way)
    else:
        job, rows = Job(**given), json.loads((folder / "rows.json").read_text(encoding="utf-8"))
        if job.objective == "embedding":
            result = run_embedding(job, rows, folder, way)
        elif way == OURS:
            result = run_ours(job, rows, folder)
        elif way == PLAIN:
            result = run_plain(job, rows)
        else:
            result = run_trl(job, rows, folder, way == "trl-one-batch", way == "trl-liger")
    (folder / "result.json").write_text(json.dumps(dataclasses.asdict(result)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
