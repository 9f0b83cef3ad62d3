"""Measures sentence-transformers' side of the benchmarks of embeddings and rerankers, and either side's accuracy."""

from dataclasses import replace
from pathlib import Path

import sentence_transformers as st
import torch.nn.functional as F
from datasets import Dataset
from sentence_transformers import cross_encoder
from sentence_transformers.base.sampler import DefaultBatchSampler
from sentence_transformers.sentence_transformer import losses
from torch.utils.data import SequentialSampler

from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import measure_peer
from framework.benchmark.records import read_classified_texts
from framework.benchmark.settings import WARMUP_STEPS, peer_arguments

# The cached loss sorts nothing, but trims each mini-batch to its own longest text.
CACHED_MINI_BATCH = 16


def run_embedding(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Measure Matryoshka InfoNCE, and then the accuracy that it has reached if the job names files for that."""
    model = st.SentenceTransformer(job.model, device=job.device)
    if "cached" in variant:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=CACHED_MINI_BATCH)
    else:
        loss = losses.MultipleNegativesRankingLoss(model)
    arguments = st.SentenceTransformerTrainingArguments(
        **peer_arguments(job, folder, schedule="linear"),
        per_device_train_batch_size=job.batch_size,
        batch_sampler=_sequential_batches,
        warmup_steps=WARMUP_STEPS,
    )
    pairs = Dataset.from_list([{"query": record["query"], "positive": record["positive"]} for record in records])
    loss = losses.MatryoshkaLoss(model, loss, list(job.sizes))
    measurement = measure_peer(job, st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss))
    return with_accuracies(measurement, job, model)


def run_reranker(job: Job, records: list[Record], folder: Path) -> Measurement:
    """Measure a cross-encoder with the pointwise loss, on rows that all have the same number of negatives."""
    pairs = [
        {"query": record["query"], "document": document, "label": float(index == 0)}
        for record in records
        for index, document in enumerate([record["positive"], *record["negatives"]])
    ]
    rows_at_once = job.peer_batch_size or job.batch_size
    arguments = cross_encoder.CrossEncoderTrainingArguments(
        **peer_arguments(job, folder),
        per_device_train_batch_size=rows_at_once * len(pairs) // len(records),
        gradient_accumulation_steps=job.batch_size // rows_at_once,
        batch_sampler=_sequential_batches,
    )
    model = cross_encoder.CrossEncoder(job.model, device=job.device)
    loss = cross_encoder.losses.BinaryCrossEntropyLoss(model)
    return measure_peer(job, cross_encoder.CrossEncoderTrainer(model, arguments, Dataset.from_list(pairs), loss=loss))


def with_accuracies(measurement: Measurement, job: Job, model: st.SentenceTransformer | Path) -> Measurement:
    """Add, for each dimension, the share of the job's test texts whose nearest known text has their class."""
    if job.accuracy_files is None:
        return measurement
    encoder = st.SentenceTransformer(str(model), device=job.device) if isinstance(model, Path) else model
    known_texts, known_classes = read_classified_texts(job.accuracy_files[0])
    test_texts, test_classes = read_classified_texts(job.accuracy_files[1])
    known_vectors = encoder.encode(known_texts, batch_size=128, convert_to_tensor=True)
    test_vectors = encoder.encode(test_texts, batch_size=128, convert_to_tensor=True)
    accuracies = {}
    for size in job.sizes:
        known = F.normalize(known_vectors[:, :size], dim=1)
        test = F.normalize(test_vectors[:, :size], dim=1)
        nearest = [index for chunk in test.split(1024) for index in (chunk @ known.T).argmax(1).tolist()]
        correct = sum(known_classes[index] == expected for index, expected in zip(nearest, test_classes, strict=True))
        accuracies[f"accuracy at {size}"] = correct / len(test_classes)
    return replace(measurement, accuracies=accuracies)


def _sequential_batches(dataset: Dataset, **arguments: object) -> DefaultBatchSampler:
    return DefaultBatchSampler(SequentialSampler(dataset), **arguments)
