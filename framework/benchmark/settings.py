"""Expresses one job as Espalier's config and as its peers' arguments, so that both sides train alike."""

from pathlib import Path
from typing import Any

import torch

from framework.benchmark.job import Job

SEED = 42


def espalier_config(job: Job, folder: Path, lr: float) -> dict[str, Any]:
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
            "optimizer": {"type": "AdamW", "lr": lr, "weight_decay": 0.0},
            "lr_scheduler": {"type": "constant"},
        },
    }


def peer_arguments(job: Job, folder: Path) -> dict[str, Any]:
    """Return the arguments of transformers' `TrainingArguments` that every peer's trainer is given."""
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


def peer_dtype(job: Job) -> torch.dtype:
    """Return the dtype that a peer loads its model in. Trainable weights are fp32 on both sides."""
    return torch.bfloat16 if job.lora and job.precision == "bf16" else torch.float32


def peer_lora_config() -> Any:
    """Return the PEFT config that equals Espalier's default LoRA settings."""
    from peft import LoraConfig

    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
