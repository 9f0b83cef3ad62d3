"""InfoNCE at several sizes, with Espalier and with sentence-transformers, and the accuracy that each reaches."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from framework.benchmark.job import OURS, Job, Measurement
from framework.benchmark.measure import measure_ours, measure_peer, our_config, peer_arguments
from framework.benchmark.rows import Rows, classed_texts

LEARNING_RATE = 1e-4
WARMUP_STEPS = 10
# sentence-transformers' cached loss sorts nothing, but trims each mini-batch to its own longest text.
CACHED_MINI_BATCH = 16


def run_embedding(job: Job, rows: Rows, folder: Path, way: str) -> Measurement:
    measurement, model = _train_ours(job, rows, folder) if way == OURS else _train_peer(job, rows, folder, way)
    if job.accuracy_files is None:
        return measurement
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(model), device=job.device) if isinstance(model, Path) else model
    (known, known_classes), (asked, classes) = map(classed_texts, job.accuracy_files)
    vectors = [model.encode(texts, batch_size=128, convert_to_tensor=True) for texts in (known, asked)]
    accuracies = {str(size): _accuracy(vectors, size, known_classes, classes) for size in job.sizes}
    return dataclasses.replace(measurement, accuracies=accuracies)


def _accuracy(vectors: Sequence[Tensor], size: int, known_classes: Sequence[str], classes: Sequence[str]) -> float:
    known, asked = (F.normalize(part[:, :size], dim=1) for part in vectors)
    nearest = [index for chunk in asked.split(1024) for index in (chunk @ known.T).argmax(1).tolist()]
    return sum(known_classes[index] == name for index, name in zip(nearest, classes, strict=True)) / len(classes)


def _train_ours(job: Job, rows: Rows, folder: Path) -> tuple[Measurement, Path]:
    from framework.trainers import EmbeddingTrainer

    options = {
        "preprocessor.overflow": "truncate",
        "train.loss": {"type": "infonce", "mrl_dims": list(job.sizes)},
        "train.lr_scheduler": {
            "type": "linear",
            "options": {"warmup": {"warmup_iters": WARMUP_STEPS, "warmup_ratio": 0}},
        },
    }
    trainer = EmbeddingTrainer(cfg_file=our_config(job, folder, LEARNING_RATE), cfg_options=options, train_dataset=rows)
    measurement = measure_ours(job, trainer)
    trainer.export(trainer.folder.output)
    return measurement, trainer.folder.output


def _train_peer(job: Job, rows: Rows, folder: Path, way: str) -> tuple[Measurement, Any]:
    import sentence_transformers as peer
    from datasets import Dataset
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from sentence_transformers.sentence_transformer import losses
    from torch.utils.data import SequentialSampler

    def in_order(dataset: Any, **arguments: Any) -> Any:
        return DefaultBatchSampler(SequentialSampler(dataset), **arguments)

    model = peer.SentenceTransformer(job.model, device=job.device)
    if "cached" in way:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=CACHED_MINI_BATCH)
    else:
        loss = losses.MultipleNegativesRankingLoss(model)
    arguments = peer.SentenceTransformerTrainingArguments(
        **peer_arguments(job, folder),
        per_device_train_batch_size=job.batch_size,
        batch_sampler=in_order,
        learning_rate=LEARNING_RATE,
        warmup_steps=WARMUP_STEPS,
    )
    pairs = Dataset.from_list([{name: row[name] for name in ("query", "positive")} for row in rows])
    loss = losses.MatryoshkaLoss(model, loss, list(job.sizes))
    return measure_peer(job, peer.SentenceTransformerTrainer(model, arguments, pairs, loss=loss)), model
