"""Measures one variant in a process of its own: `python -m framework.benchmark.worker VARIANT FOLDER`.

The folder holds `job.json` and `rows.json`, and the measurement is written there as `result.json`.
"""

import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.benchmark.embedding import run_embedding
from framework.benchmark.head import run_head
from framework.benchmark.job import ESPALIER, LEARNING_RATE, PLAIN_TRANSFORMERS, HeadJob, Job, Measurement, Record
from framework.benchmark.measure import measure_espalier, measure_peer
from framework.benchmark.online import run_grpo
from framework.benchmark.plain import run_plain
from framework.benchmark.scorers import run_distill, run_reranker, run_reward
from framework.benchmark.settings import SEED, espalier_config, peer_arguments, peer_dtype, peer_lora_config

_OWN_RUNNERS = {
    "embedding": run_embedding,
    "grpo": run_grpo,
    "reward": run_reward,
    "reranker": run_reranker,
    **dict.fromkeys(("distill", "distill-online"), run_distill),
}


def run_espalier(job: Job, records: list[Record], folder: Path) -> Measurement:
    """Measure SFT, DPO or KTO with Espalier, on the batches that TRL would form."""
    from framework.objectives import KtoObjective
    from framework.trainers import DpoTrainer, KtoTrainer, SftTrainer

    class KtoWithTrlPartners(KtoObjective):
        """Takes the KL estimate as TRL does: each prompt gets the answer of the row before it in its batch."""

        def partners(self, examples: Sequence[Any]) -> list[int]:
            return np.roll(np.arange(len(examples)).reshape(-1, job.batch_size), 1, axis=1).ravel().tolist()

    class KtoTrainerLikeTrl(KtoTrainer):
        objective_class = KtoWithTrlPartners

    if job.objective == "kto":  # TRL shuffles KTO's rows once, whatever its sampler.
        records = [records[index] for index in np.random.default_rng(SEED).permutation(len(records))]
    trainer_class = {"dpo": DpoTrainer, "kto": KtoTrainerLikeTrl, "sft": SftTrainer}[job.objective]
    trainer = trainer_class(cfg_file=espalier_config(job, folder, LEARNING_RATE), train_dataset=records)
    return measure_espalier(job, trainer)


def run_trl(job: Job, records: list[Record], folder: Path, one_batch: bool, liger: bool = False) -> Measurement:
    """Measure SFT, DPO or KTO with TRL, taking each step in one batch or else in micro-batches."""
    import trl
    from datasets import Dataset

    config_class = getattr(trl, f"{job.objective.upper()}Config")
    trainer_class = getattr(trl, f"{job.objective.upper()}Trainer")
    batching = {"per_device_train_batch_size": job.batch_size} if one_batch else _trl_micro_batching(job, liger)
    arguments = config_class(
        **peer_arguments(job, folder),
        **batching,
        train_sampling_strategy="sequential",
        max_length=None,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": peer_dtype(job)},
        use_liger_kernel=liger,
    )
    adapter = peer_lora_config() if job.lora else None
    trainer = trainer_class(job.model, args=arguments, train_dataset=Dataset.from_list(records), peft_config=adapter)
    return measure_peer(job, trainer)


def _trl_micro_batching(job: Job, liger: bool) -> dict[str, Any]:
    """Return the arguments under which TRL pads least."""
    if liger:
        micro_batch_size = job.peer_batch_size or job.batch_size
    elif job.objective == "kto":
        micro_batch_size = 2  # TRL takes its KL estimate within a micro-batch.
    else:
        micro_batch_size = 1
    return {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": job.batch_size // micro_batch_size,
        "pad_to_multiple_of": None,  # By default TRL rounds lengths up to a multiple of 128.
    }


def _run_variant(variant: str, folder: Path) -> Measurement:
    job_fields = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    if "shape" in job_fields:
        return run_head(HeadJob(**job_fields), variant)
    job = Job(**job_fields)
    records = json.loads((folder / "rows.json").read_text(encoding="utf-8"))
    if job.objective in _OWN_RUNNERS:
        return _OWN_RUNNERS[job.objective](job, records, folder, variant)
    if variant == ESPALIER:
        return run_espalier(job, records, folder)
    if variant == PLAIN_TRANSFORMERS:
        return run_plain(job, records)
    return run_trl(job, records, folder, one_batch=variant == "trl-one-batch", liger=variant == "trl-liger")


def main(variant: str, folder: Path) -> None:
    measurement = _run_variant(variant, folder)
    (folder / "result.json").write_text(json.dumps(dataclasses.asdict(measurement)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
