"""Times a run in this process."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from framework.benchmark.job import Job, Measurement
from framework.core.runtime.host_memory import peak_host_memory

SEED = 42


class _LastStepDone(Exception):
    """Ends a run before it saves, which neither side is timed for."""


def measured(job: Job, started: float, losses: list[float]) -> Measurement:
    if job.device == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = peak_host_memory()
    return Measurement(time.perf_counter() - started, peak / 2**20, losses)


def private_mib() -> float:
    """Resident memory, less the files that are mapped into it."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def worker_environment(folder: Path) -> dict[str, str]:
    """Cold caches, and this copy of the package."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    caches = dict.fromkeys(("ESPALIER_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(folder / "cache"))
    return {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(paths)}


def our_config(job: Job, folder: Path, lr: float) -> dict[str, Any]:
    return {
        "device": job.device,
        "model": {"name_or_path": job.model, "lora": {} if job.lora else None},
        "preprocessor": {"overflow": "error"},
        "train": {
            "work_dir": str(folder / "run"),
            "max_iters": job.steps,
            "precision": job.precision,
            "activation_checkpointing": False,
            "compile": job.compile,
            "logging": {"tensorboard": False},
            "dataloader": {
                "global_batch_size": job.batch_size,
                "shuffle": False,
                "max_tokens": job.max_tokens or "auto",
            },
            "optimizer": {"type": "AdamW", "lr": lr, "weight_decay": 0.0},
            "lr_scheduler": {"type": "constant"},
        },
    }


def peer_dtype(job: Job) -> torch.dtype:
    """Trained weights are fp32 on both sides."""
    return torch.bfloat16 if job.lora and job.precision == "bf16" else torch.float32


def lora_config() -> Any:
    """Espalier's default."""
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")


def peer_arguments(job: Job, folder: Path) -> dict[str, Any]:
    """For a peer that builds on transformers' `TrainingArguments`."""
    return {
        "output_dir": str(folder / "run"),
        "max_steps": job.steps,
        "seed": SEED,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "bf16": job.precision == "bf16",
        "use_cpu": job.device == "cpu",
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def measure_ours(job: Job, trainer: Any) -> Measurement:
    from framework.hooks import Hook

    steps = []

    class Recorder(Hook):
        def after_train_iter(self, trainer: Any) -> None:
            steps.append(trainer.train_outputs)
            if self.is_last_iter(trainer):
                raise _LastStepDone

    trainer.register_hook(Recorder())
    trainer.model.train()  # Loads the weights, before the clock starts.
    started = time.perf_counter()
    with suppress(_LastStepDone):
        trainer.train()
    whole = measured(job, started, [step["loss"] for step in steps])
    return replace(
        whole,
        utilisations=[step["mfu"] for step in steps if "mfu" in step],
        step_seconds=[step["step_seconds"] for step in steps],
    )


def measure_peer(job: Job, trainer: Any) -> Measurement:
    started = time.perf_counter()
    trainer.train()
    return measured(job, started, [line["loss"] for line in trainer.state.log_history if "loss" in line])
