"""The benchmarks of reward models, rerankers and distillation."""

import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.benchmark.job import ESPALIER, LEARNING_RATE, Job, Measurement, Record
from framework.benchmark.measure import measure_espalier, measure_peer
from framework.benchmark.online import MAX_NEW_TOKENS
from framework.benchmark.settings import espalier_config, peer_arguments, peer_dtype
from framework.core.log import read_log


def run_reward(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure a reward model. Both libraries start from the same new head."""
    from framework.models import ClassifierSource
    from framework.trainers import RewardTrainer

    if variant == ESPALIER:
        cfg = espalier_config(job, folder, LEARNING_RATE)
        return measure_espalier(job, RewardTrainer(cfg_file=cfg, train_dataset=records))
    import trl
    from datasets import Dataset

    arguments = trl.RewardConfig(**_trl_arguments(job, folder, variant), max_length=None)
    return measure_peer(
        job,
        trl.RewardTrainer(
            ClassifierSource(job.model).load_model(), arguments, train_dataset=Dataset.from_list(records)
        ),
    )


def run_distill(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure distillation on the rows' answers, or for `distill-online` on the student's own."""
    from framework.trainers import DistillTrainer

    is_online = job.objective == "distill-online"
    if variant != ESPALIER:
        return (_run_trl_distillation if is_online else _run_trl_gkd)(job, records, folder, variant)
    cfg = espalier_config(job, folder, LEARNING_RATE)
    cfg["teacher"] = job.teacher
    if not is_online:
        return measure_espalier(job, DistillTrainer(cfg_file=cfg, train_dataset=records))
    cfg["train"] |= {"on_policy": 1, "rollout": {"max_new_tokens": MAX_NEW_TOKENS}}
    measurement = measure_espalier(job, trainer := DistillTrainer(cfg_file=cfg, train_dataset=records))
    lengths = [line["completion_length"] for line in read_log(trainer.log.path, mode="train")]
    return replace(measurement, sampled_tokens=round(job.batch_size * sum(lengths)))


def _run_trl_gkd(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    arguments = GKDConfig(**_trl_arguments(job, folder, variant), lmbda=0.0, beta=0.5, temperature=1.0, max_length=4096)
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=peer_dtype(job)) for name in (job.model, job.teacher)
    )
    chats = Dataset.from_list([{"messages": record["prompt"] + record["completion"]} for record in records])
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    return measure_peer(job, GKDTrainer(student, teacher, arguments, train_dataset=chats, processing_class=tokenizer))


def _run_trl_distillation(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM

    settings = _trl_arguments(job, folder, variant)
    del settings["train_sampling_strategy"]
    arguments = trl.DistillationConfig(
        **settings, beta=0.5, max_completion_length=MAX_NEW_TOKENS, shuffle_dataset=False
    )
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, dtype=peer_dtype(job)) for name in (job.model, job.teacher)
    )
    prompts = Dataset.from_list([{"prompt": record["prompt"]} for record in records])
    trainer = trl.DistillationTrainer(student, teacher_model=teacher, args=arguments, train_dataset=prompts)
    measurement = measure_peer(job, trainer)
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    return replace(measurement, sampled_tokens=round(job.batch_size * sum(lengths)))


def _trl_arguments(job: Job, folder: Path, variant: str) -> dict[str, Any]:
    micro_batch_size = job.batch_size if variant == "trl-one-batch" else job.peer_batch_size or 1
    return peer_arguments(job, folder) | {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": job.batch_size // micro_batch_size,
        "pad_to_multiple_of": None,
        "train_sampling_strategy": "sequential",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
    }


def run_reranker(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure a cross-encoder with the pointwise loss, on rows with one number of negatives."""
    from framework.trainers import RerankerTrainer

    if variant == ESPALIER:
        cfg, options = espalier_config(job, folder, LEARNING_RATE), {"preprocessor.overflow": "truncate"}
        return measure_espalier(job, RerankerTrainer(cfg_file=cfg, cfg_options=options, train_dataset=records))
    from datasets import Dataset
    from sentence_transformers import cross_encoder
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from torch.utils.data import SequentialSampler

    def sequential_batches(dataset: Any, **arguments: Any) -> Any:
        return DefaultBatchSampler(SequentialSampler(dataset), **arguments)

    pairs = [
        {"query": record["query"], "document": document, "label": label}
        for record in records
        for document, label in zip(
            [record["positive"], *record["negatives"]], itertools.chain([1.0], itertools.repeat(0.0)), strict=False
        )
    ]
    rows_at_once = job.peer_batch_size or job.batch_size
    arguments = cross_encoder.CrossEncoderTrainingArguments(
        **peer_arguments(job, folder),
        per_device_train_batch_size=rows_at_once * len(pairs) // len(records),
        gradient_accumulation_steps=job.batch_size // rows_at_once,
        batch_sampler=sequential_batches,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
    )
    model = cross_encoder.CrossEncoder(job.model, device=job.device)
    loss = cross_encoder.losses.BinaryCrossEntropyLoss(model)
    return measure_peer(job, cross_encoder.CrossEncoderTrainer(model, arguments, Dataset.from_list(pairs), loss=loss))
