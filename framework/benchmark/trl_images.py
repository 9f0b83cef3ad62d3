"""Gives TRL's trainers a model that sees, its processor and rows with images, to train what Espalier trains."""

from typing import Any

from datasets import Dataset, Image, Sequence
from torch import nn
from transformers import AutoModelForImageTextToText, AutoProcessor

from framework.benchmark.job import Job, Record
from framework.benchmark.settings import peer_dtype, peer_lora_config


def inputs_with_images(job: Job, records: list[Record]) -> dict[str, Any]:
    """Return the trainer's arguments for its model, processor, rows and adapter. By itself, TRL trains the towers."""
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=peer_dtype(job))
    trained = model if job.train_towers else model.get_decoder()
    head = model.get_output_embeddings()
    model.requires_grad_(False)
    trained.requires_grad_(True)
    head.requires_grad_(True)
    adapted = {module for module in trained.modules() if isinstance(module, nn.Linear) and module is not head}
    return {
        "model": model,
        "processing_class": AutoProcessor.from_pretrained(job.model, **job.image_options or {}),
        "train_dataset": Dataset.from_list(records).cast_column("images", Sequence(Image(mode="RGB"))),
        "peft_config": peer_lora_config(job, [name for name, module in model.named_modules() if module in adapted]),
    }
