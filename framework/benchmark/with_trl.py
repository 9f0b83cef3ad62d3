"""Measures TRL's side of the benchmarks of language models, reward models and distillation."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework.benchmark.episodes import MAX_EPISODE_TOKENS
from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import measure_peer
from framework.benchmark.settings import (
    MAX_NEW_TOKENS,
    SAMPLES,
    checksum_reward,
    max_new_tokens,
    peer_arguments,
    peer_dtype,
    peer_lora_config,
)
from framework.benchmark.trl_episodes import ChatRollouts
from framework.benchmark.trl_images import inputs_with_images

_ONE_BATCH = "trl-one-batch"
_IN_ORDER = {"train_sampling_strategy": "sequential"}


def run_trl(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure one of TRL's variants on any objective that it has."""
    runners = {
        "grpo": _run_grpo,
        "episodes": _run_grpo,
        "reward": _run_reward,
        "distill": _run_distill,
        "distill-online": _run_distill,
    }
    return runners.get(job.objective, _run_offline)(job, records, folder, variant)


def _run_offline(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure SFT, DPO or KTO. Without Liger Kernel, micro-batches are as small as they can be, to pad least."""
    if variant.startswith(_ONE_BATCH):
        batching: dict[str, object] = {"per_device_train_batch_size": job.batch_size}
    elif variant == "trl-liger":
        batching = _micro_batches(job.batch_size, job.peer_batch_size or job.batch_size)
    else:  # TRL takes KTO's KL estimate within a micro-batch, which therefore needs two rows.
        batching = _micro_batches(job.batch_size, job.peer_batch_size or (2 if job.objective == "kto" else 1))
    arguments = getattr(trl, f"{job.objective.upper()}Config")(
        **_common_arguments(job, folder, variant),
        **batching,
        **_IN_ORDER,
        max_length=None,
        model_init_kwargs=_loading(job),
        use_liger_kernel=variant == "trl-liger",
    )
    trainer = getattr(trl, f"{job.objective.upper()}Trainer")(args=arguments, **_inputs(job, records))
    return measure_peer(job, trainer)


def _run_grpo(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure whole steps: sampling, scoring and the update."""
    chats = ChatRollouts() if job.objective == "episodes" else None
    arguments = trl.GRPOConfig(
        **_arguments(job, folder, variant, job.batch_size * SAMPLES),
        num_generations=SAMPLES,
        max_completion_length=MAX_EPISODE_TOKENS if chats else max_new_tokens(job),
        shuffle_dataset=False,
        model_init_kwargs=_loading(job),
        use_transformers_continuous_batching="continuous" in variant,
    )
    lengths: list[int] = []
    trainer = trl.GRPOTrainer(
        reward_funcs=checksum_reward(lengths), args=arguments, rollout_func=chats, **_inputs(job, records)
    )
    measurement = measure_peer(job, trainer)
    return replace(measurement, sampled_tokens=chats.sampled_tokens if chats else sum(lengths))


def _run_reward(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure a reward model, which starts from the new head that Espalier would give it."""
    from framework.models import ClassifierSource

    arguments = trl.RewardConfig(**_arguments(job, folder, variant, job.batch_size), **_IN_ORDER, max_length=None)
    model = ClassifierSource(job.model).load_model()
    return measure_peer(job, trl.RewardTrainer(model, arguments, train_dataset=Dataset.from_list(records)))


def _run_distill(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure distillation on the rows' answers, or for `distill-online` on the student's own."""
    settings = _arguments(job, folder, variant, job.batch_size) | {"beta": 0.5}
    student = AutoModelForCausalLM.from_pretrained(job.model, dtype=peer_dtype(job))
    teacher = AutoModelForCausalLM.from_pretrained(job.teacher, dtype=peer_dtype(job))
    if job.objective == "distill-online":
        arguments = trl.DistillationConfig(**settings, max_completion_length=MAX_NEW_TOKENS, shuffle_dataset=False)
        prompts = Dataset.from_list(records)
        trainer = trl.DistillationTrainer(student, teacher_model=teacher, args=arguments, train_dataset=prompts)
        measurement = measure_peer(job, trainer)
        mean_lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
        return replace(measurement, sampled_tokens=round(job.batch_size * sum(mean_lengths)))

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    arguments = GKDConfig(**settings, **_IN_ORDER, lmbda=0.0, temperature=1.0, max_length=4096)
    chats = Dataset.from_list([{"messages": record["prompt"] + record["completion"]} for record in records])
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    return measure_peer(job, GKDTrainer(student, teacher, arguments, train_dataset=chats, processing_class=tokenizer))


def _inputs(job: Job, records: list[Record]) -> dict[str, Any]:
    """Return the trainer's arguments for its model, its rows and its adapter."""
    if job.has_images:
        return inputs_with_images(job, records)
    return {"model": job.model, "train_dataset": Dataset.from_list(records), "peft_config": peer_lora_config(job)}


def _loading(job: Job) -> dict[str, object] | None:
    """Return how the trainer loads its model, unless it is given one that is loaded."""
    return None if job.has_images else {"dtype": peer_dtype(job)}


def _common_arguments(job: Job, folder: Path, variant: str) -> dict[str, object]:
    return peer_arguments(job, folder) | {"gradient_checkpointing": "checkpointing" in variant}


def _arguments(job: Job, folder: Path, variant: str, rows_per_step: int) -> dict[str, object]:
    rows_at_once = rows_per_step if variant.startswith(_ONE_BATCH) else job.peer_batch_size or 1
    return _common_arguments(job, folder, variant) | _micro_batches(rows_per_step, rows_at_once)


def _micro_batches(rows_per_step: int, rows_at_once: int) -> dict[str, object]:
    return {
        "per_device_train_batch_size": rows_at_once,
        "gradient_accumulation_steps": rows_per_step // rows_at_once,
        "pad_to_multiple_of": None,  # By default TRL rounds lengths up to a multiple of 128.
    }
