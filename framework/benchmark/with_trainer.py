"""Measures transformers' `Trainer` on the benchmark of classifiers, and either side's accuracy."""

from dataclasses import replace
from pathlib import Path

from transformers import (
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import measure_peer
from framework.benchmark.records import read_classified_texts
from framework.benchmark.settings import WARMUP_STEPS, peer_arguments
from framework.data.classes import Classes
from framework.models import TextClassifierSource


def run_classification(job: Job, records: list[Record], folder: Path, variant: str) -> Measurement:
    """Train from the new head that Espalier would give the model.

    Each batch is padded to its longest text. A `grouped` variant forms other batches, of texts with like lengths.
    """

    numbers = {name: number for number, name in enumerate(sorted({record["label"] for record in records}))}
    source = TextClassifierSource(job.model)
    source.use_classes(Classes(tuple(numbers)), takes_chats=False)
    model = source.load_model()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = [{**tokenizer(record["text"], truncation=True), "label": numbers[record["label"]]} for record in records]
    arguments = TrainingArguments(
        **peer_arguments(job, folder, schedule="linear"),
        per_device_train_batch_size=job.batch_size,
        warmup_steps=WARMUP_STEPS,
        train_sampling_strategy="group_by_length" if "grouped" in variant else "sequential",
    )
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    measurement = measure_peer(job, trainer)
    if job.accuracy_files is None:
        return measurement
    trainer.save_model(str(folder / "output"))
    return with_accuracy(measurement, job, folder / "output")


def with_accuracy(measurement: Measurement, job: Job, model: Path) -> Measurement:
    """Add the share of the job's test texts to which transformers' pipeline gives their class."""
    assert job.accuracy_files is not None
    texts, classes = read_classified_texts(job.accuracy_files[1])
    results = pipeline("text-classification", str(model), device=job.device)(texts, batch_size=64, truncation=True)
    right = sum(result["label"] == expected for result, expected in zip(results, classes, strict=True))
    return replace(measurement, accuracies={"accuracy": right / len(classes)})
