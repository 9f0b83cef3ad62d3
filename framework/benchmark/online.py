"""The benchmark of online RL. The two libraries draw different samples, so they are compared per sampled token."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.benchmark.job import ESPALIER, Job, Measurement, Record
from framework.benchmark.measure import measure_espalier, measure_peer
from framework.benchmark.settings import espalier_config, peer_arguments, peer_dtype, peer_lora_config

SAMPLES, MAX_NEW_TOKENS, LEARNING_RATE = 8, 96, 1e-6


def run_grpo(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure whole steps: sampling, scoring and the update."""
    lengths: list[int] = []

    def checksum(completion_ids: list[list[int]], **columns: Any) -> list[float]:
        """A reward that varies in every group, so that no pass is skipped."""
        lengths.extend(map(len, completion_ids))
        return [zlib.crc32(repr([index, ids]).encode()) / 2**32 for index, ids in enumerate(completion_ids)]

    prompts = [{"prompt": record["prompt"]} for record in records]
    if variant == ESPALIER:
        measurement = _run_espalier(job, prompts, folder, checksum)
    else:
        measurement = _run_trl(job, prompts, folder, checksum, variant)
    return replace(measurement, sampled_tokens=sum(lengths))


def _run_espalier(job: Job, prompts: list[Record], folder: Path, reward: Any) -> Measurement:
    from framework.rl.rewards import REWARDS
    from framework.trainers import GrpoTrainer

    REWARDS.register_module(module_name="checksum", module_cls=reward)
    cfg = espalier_config(job, folder, LEARNING_RATE)
    cfg["train"] |= {"rewards": "checksum", "rollout": {"num_generations": SAMPLES, "max_new_tokens": MAX_NEW_TOKENS}}
    return measure_espalier(job, GrpoTrainer(cfg_file=cfg, train_dataset=prompts))


def _run_trl(job: Job, prompts: list[Record], folder: Path, reward: Any, variant: str) -> Measurement:
    import trl
    from datasets import Dataset

    completions = job.batch_size * SAMPLES
    micro_batch_size = completions if variant == "trl-one-batch" else job.peer_batch_size or 1
    arguments = trl.GRPOConfig(
        **peer_arguments(job, folder),
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=completions // micro_batch_size,
        num_generations=SAMPLES,
        max_completion_length=MAX_NEW_TOKENS,
        shuffle_dataset=False,
        pad_to_multiple_of=None,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": peer_dtype(job)},
        use_transformers_continuous_batching="continuous" in variant,
    )
    adapter = peer_lora_config() if job.lora else None
    dataset = Dataset.from_list(prompts)
    return measure_peer(job, trl.GRPOTrainer(job.model, reward, arguments, dataset, peft_config=adapter))
