"""Trains Matryoshka InfoNCE with Espalier or with sentence-transformers, and measures the accuracy that it reaches."""

import dataclasses
from pathlib import Path
from typing import Any

import torch.nn.functional as F

from framework.benchmark.job import ESPALIER, Job, Measurement, Record
from framework.benchmark.measure import measure_espalier, measure_peer
from framework.benchmark.records import read_classified_texts
from framework.benchmark.settings import espalier_config, peer_arguments

LEARNING_RATE = 1e-4
WARMUP_STEPS = 10
# sentence-transformers' cached loss sorts nothing, but trims each mini-batch to its own longest text.
CACHED_MINI_BATCH = 16


def run_embedding(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure one variant's training, and then its accuracy if the job names files for that."""
    if variant == ESPALIER:
        measurement, model = _train_espalier(job, records, folder)
    else:
        measurement, model = _train_peer(job, records, folder, variant)
    if job.accuracy_files is None:
        return measurement
    from sentence_transformers import SentenceTransformer

    if variant == ESPALIER:
        model = SentenceTransformer(str(model), device=job.device)
    return dataclasses.replace(measurement, accuracies=_accuracies(model, *job.accuracy_files, job.sizes))


def _accuracies(model: Any, known_file: str, test_file: str, sizes: tuple[int, ...]) -> dict[str, float]:
    """Return, for each embedding dimension, the share of test texts whose nearest known text has their class."""
    known_texts, known_classes = read_classified_texts(known_file)
    test_texts, test_classes = read_classified_texts(test_file)
    known_vectors = model.encode(known_texts, batch_size=128, convert_to_tensor=True)
    test_vectors = model.encode(test_texts, batch_size=128, convert_to_tensor=True)
    accuracies = {}
    for size in sizes:
        known = F.normalize(known_vectors[:, :size], dim=1)
        test = F.normalize(test_vectors[:, :size], dim=1)
        nearest = [index for chunk in test.split(1024) for index in (chunk @ known.T).argmax(1).tolist()]
        correct = sum(known_classes[index] == expected for index, expected in zip(nearest, test_classes, strict=True))
        accuracies[str(size)] = correct / len(test_classes)
    return accuracies


def _train_espalier(job: Job, records: list[Record], folder: Path) -> tuple[Measurement, Path]:
    """Return the measurement and the folder of the exported model."""
    from framework.trainers import EmbeddingTrainer

    options = {
        "preprocessor.overflow": "truncate",
        "train.loss": {"type": "infonce", "mrl_dims": list(job.sizes)},
        "train.lr_scheduler": {
            "type": "linear",
            "options": {"warmup": {"warmup_iters": WARMUP_STEPS, "warmup_ratio": 0}},
        },
    }
    cfg = espalier_config(job, folder, LEARNING_RATE)
    trainer = EmbeddingTrainer(cfg_file=cfg, cfg_options=options, train_dataset=records)
    measurement = measure_espalier(job, trainer)
    trainer.export(trainer.folder.output)
    return measurement, trainer.folder.output


def _train_peer(job: Job, records: list[Record], folder: Path, variant: str) -> tuple[Measurement, Any]:
    """Return the measurement and the trained `SentenceTransformer`."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from sentence_transformers.sentence_transformer import losses
    from torch.utils.data import SequentialSampler

    def sequential_batches(dataset: Any, **arguments: Any) -> Any:
        return DefaultBatchSampler(SequentialSampler(dataset), **arguments)

    model = st.SentenceTransformer(job.model, device=job.device)
    if "cached" in variant:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=CACHED_MINI_BATCH)
    else:
        loss = losses.MultipleNegativesRankingLoss(model)
    arguments = st.SentenceTransformerTrainingArguments(
        **peer_arguments(job, folder),
        per_device_train_batch_size=job.batch_size,
        batch_sampler=sequential_batches,
        learning_rate=LEARNING_RATE,
        warmup_steps=WARMUP_STEPS,
    )
    pairs = Dataset.from_list([{"query": record["query"], "positive": record["positive"]} for record in records])
    loss = losses.MatryoshkaLoss(model, loss, list(job.sizes))
    return measure_peer(job, st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss)), model
