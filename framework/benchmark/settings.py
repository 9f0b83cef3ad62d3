"""Expresses one job as Espalier's config and as its peers' arguments, so that both sides train alike."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from framework.benchmark.job import Job

if TYPE_CHECKING:
    from peft import LoraConfig

SEED = 42
WARMUP_STEPS = 10  # Only embeddings and classifiers have a warm-up.
# In online training, the completions of each prompt, and their greatest length.
SAMPLES = 8
MAX_NEW_TOKENS = 96
# The tasks.
GENERATED_TOKENS = 64
MINED_NEGATIVES = 5
MINED_RANGE = 50


def espalier_config(job: Job, folder: Path) -> dict[str, object]:
    """Return the config that trains `job` at a constant learning rate, with its work folder inside `folder`."""
    return {
        "device": job.device,
        "model": {"name_or_path": job.model, "lora": {} if job.lora else None},
        "preprocessor": {"overflow": "error"},
        "train": {
            "work_dir": str(folder / "run"),
            "max_iters": job.steps,
            "precision": job.precision,
            "activation_checkpointing": False,
            "compile": job.compile or "auto",
            "logging": {"tensorboard": False},
            "dataloader": {
                "global_batch_size": job.batch_size,
                "shuffle": False,
                "max_tokens": job.max_tokens or "auto",
            },
            "optimizer": {"type": "AdamW", "lr": job.learning_rate, "weight_decay": 0.0},
            "lr_scheduler": {"type": "constant", "options": {"warmup": None}},
        },
    }


def peer_arguments(job: Job, folder: Path, schedule: str = "constant") -> dict[str, object]:
    """Return the arguments of transformers' `TrainingArguments` that every peer's trainer is given."""
    return {
        "output_dir": str(folder / "run"),
        "max_steps": job.steps,
        "seed": SEED,
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": schedule,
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


def peer_dtype(job: Job) -> torch.dtype:
    """Return the dtype that a peer loads its model in. Trainable weights are fp32 on both sides."""
    return torch.bfloat16 if job.lora and job.precision == "bf16" else torch.float32


def peer_lora_config(job: Job) -> "LoraConfig | None":
    """Return the peft config that equals Espalier's default LoRA settings, or None if the job trains all weights."""
    if not job.lora:
        return None
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")


def checksum_reward(lengths: list[int]) -> Callable[..., list[float]]:
    """Return a reward that varies in every group, so that no pass is skipped.

    It adds each completion's length to `lengths`. The two libraries draw different samples, so they are compared per
    sampled token.
    """

    def checksum(completion_ids: list[list[int]], **columns: object) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [zlib.crc32(repr([index, ids]).encode()) / 2**32 for index, ids in enumerate(completion_ids)]

    return checksum
