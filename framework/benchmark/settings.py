"""Expresses one job as Espalier's config and as its peers' arguments, so that both sides train alike."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from framework.benchmark.job import Job
from framework.core import UserError

if TYPE_CHECKING:
    from peft import LoraConfig

SEED = 42
WARMUP_STEPS = 10  # Only embeddings and classifiers have a warm-up.
# In online training, the completions of each prompt, and their greatest length.
SAMPLES = 8
MAX_NEW_TOKENS = 96
MAX_NEW_TOKENS_ON_IMAGES = 32
# The tasks.
GENERATED_TOKENS = 64
MINED_NEGATIVES = 5
MINED_RANGE = 50


def espalier_config(job: Job, folder: Path) -> dict[str, object]:
    """Return the config that trains `job` at a constant learning rate, with its work folder inside `folder`."""
    towers = {"train_towers": "all"} if job.train_towers else {}
    images = {"image": job.image_options} if job.image_options else {}
    return {
        "device": job.device,
        "model": {"name_or_path": job.model, "lora": {} if job.lora else None, **towers},
        "preprocessor": {"overflow": "error", **images},
        "train": {
            "work_dir": str(folder / "run"),
            "max_iters": job.steps * job.epochs,
            "precision": job.precision,
            "activation_checkpointing": False,
            "compile": job.compile or "auto",
            "checkpoint": {"enabled": not job.has_images},  # Saving between epochs would count as their time.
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
        "max_steps": job.steps * job.epochs,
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


def check_peer_batch_size(objective: str, batch_size: int, peer_batch_size: int | None) -> None:
    """Raise a UserError unless a peer can cut a step into micro-batches of this size."""
    samples = SAMPLES if objective in ("grpo", "episodes") else 1
    if peer_batch_size and batch_size * samples % peer_batch_size:
        raise UserError(f"--peer-batch-size: {peer_batch_size} does not divide a step's {batch_size} rows.")


def max_new_tokens(job: Job) -> int:
    """Return the greatest length of a completion in GRPO."""
    return MAX_NEW_TOKENS_ON_IMAGES if job.has_images else MAX_NEW_TOKENS


def peer_dtype(job: Job) -> torch.dtype:
    """Return the dtype that a peer loads its model in. Trainable weights are fp32 on both sides."""
    return torch.bfloat16 if job.lora and job.precision == "bf16" else torch.float32


def peer_lora_config(job: Job, layers: str | list[str] = "all-linear") -> "LoraConfig | None":
    """Return the peft config that equals Espalier's default LoRA settings, or None if the job trains all weights."""
    if not job.lora:
        return None
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=layers)


def checksum_reward(lengths: list[int]) -> Callable[..., list[float]]:
    """Return a reward that varies in every group, so that no pass is skipped.

    It adds each completion's length to `lengths`. The two libraries draw different samples, so they are compared per
    sampled token.
    """

    def checksum(completion_ids: list[list[int]], **columns: object) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [zlib.crc32(repr([index, ids]).encode()) / 2**32 for index, ids in enumerate(completion_ids)]

    return checksum
