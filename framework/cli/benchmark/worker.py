"""One measured run: `python -m framework.cli.benchmark.worker WAY FOLDER`."""

import dataclasses
import json
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.cli.benchmark.head import run_head
from framework.cli.benchmark.job import LEARNING_RATE, OURS, HeadJob, Job, Measurement

Rows = list[dict[str, Any]]
SEED = 42


class _LastStepDone(Exception):
    """Ends a run before it saves, which neither side is timed for."""


def _measured(job: Job, started: float, losses: list[float]) -> Measurement:
    if job.device == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(time.perf_counter() - started, peak / 2**20, losses)


def run_ours(job: Job, rows: Rows, folder: Path) -> Measurement:
    from framework.hooks import Hook
    from framework.trainers import DpoTrainer, KtoTrainer, SftTrainer

    losses = []

    class Recorder(Hook):
        def after_train_iter(self, trainer: Any) -> None:
            losses.append(trainer.train_outputs["loss"])
            if self.is_last_iter(trainer):
                raise _LastStepDone

    cfg = {
        "device": job.device,
        "model": {"name_or_path": job.model},
        "preprocessor": {"overflow": "error"},
        "train": {
            "work_dir": str(folder / "run"),
            "max_iters": job.steps,
            "precision": job.precision,
            "activation_checkpointing": False,
            "dataloader": {"global_batch_size": job.batch_size, "shuffle": False},
            "optimizer": {"type": "AdamW", "lr": LEARNING_RATE, "weight_decay": 0.0},
            "lr_scheduler": {"type": "constant"},
        },
    }

    class KtoWithTrlsPartners(KtoTrainer):
        def partners(self, examples: Sequence[Any]) -> list[int]:
            return np.roll(np.arange(len(examples)).reshape(-1, job.batch_size), 1, axis=1).ravel().tolist()

    if job.objective == "kto":  # TRL shuffles KTO's rows once, whatever its sampler.
        rows = [rows[index] for index in np.random.default_rng(SEED).permutation(len(rows))]
    trainer_class = {"dpo": DpoTrainer, "kto": KtoWithTrlsPartners, "sft": SftTrainer}[job.objective]
    trainer = trainer_class(cfg_file=cfg, train_dataset=rows)
    trainer.register_hook(Recorder())
    trainer.model.train()  # Loads the weights, before the clock starts.
    started = time.perf_counter()
    try:
        trainer.train()
    except _LastStepDone:
        return _measured(job, started, losses)
    raise RuntimeError("the run ended before its last step")


def run_trl(job: Job, rows: Rows, folder: Path, one_batch: bool) -> Measurement:
    import trl
    from datasets import Dataset

    config, trainer_class = (getattr(trl, job.objective.upper() + name) for name in ("Config", "Trainer"))
    smallest = 2 if job.objective == "kto" else 1  # It takes its KL estimate within a micro-batch.
    # By default TRL rounds lengths up to a multiple of 128, which its least padded way must not do.
    batching = {"per_device_train_batch_size": job.batch_size}
    least_padding = {
        "per_device_train_batch_size": smallest,
        "gradient_accumulation_steps": job.batch_size // smallest,
        "pad_to_multiple_of": None,
    }
    arguments = config(
        output_dir=str(folder / "run"),
        max_steps=job.steps,
        seed=SEED,
        **(batching if one_batch else least_padding),
        train_sampling_strategy="sequential",
        max_length=None,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        max_grad_norm=1.0,
        model_init_kwargs={"dtype": "float32"},
        bf16=job.precision == "bf16",
        use_cpu=job.device == "cpu",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trainer_class(job.model, args=arguments, train_dataset=Dataset.from_list(rows))
    started = time.perf_counter()
    trainer.train()
    return _measured(job, started, [line["loss"] for line in trainer.state.log_history if "loss" in line])


def main(way: str, folder: Path) -> None:
    given = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    if "shape" in given:
        result = run_head(HeadJob(**given), way)
    else:
        job, rows = Job(**given), json.loads((folder / "rows.json").read_text(encoding="utf-8"))
        result = run_ours(job, rows, folder) if way == OURS else run_trl(job, rows, folder, way == "trl-one-batch")
    (folder / "result.json").write_text(json.dumps(dataclasses.asdict(result)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
