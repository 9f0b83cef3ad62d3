"""Measures the peers' side of the benchmarks that are not training steps. Each reads and writes what Espalier does."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from framework.benchmark.job import Job, Measurement, Record
from framework.benchmark.measure import finish_measurement, process_start, write_rows
from framework.benchmark.settings import (
    GENERATED_TOKENS,
    MINED_NEGATIVES,
    MINED_RANGE,
    peer_arguments,
    peer_dtype,
    peer_lora_config,
)

if TYPE_CHECKING:
    from trl import SFTTrainer

# The peers' batches where `--peer-batch-size` is not given. Their rows are sorted by length.
_PROMPTS_AT_ONCE = 64
_TEXTS_AT_ONCE = 32
_EVALUATED_AT_ONCE = 4
# From this many rows on, starting worker processes pays.
_FEWEST_ROWS_FOR_WORKERS = 2000


def run_task(job: Job, records: list[Record], folder: Path) -> Measurement:
    """Measure the task that `job.objective` names."""
    tasks = {
        "evaluate": _evaluate,
        "generate": _generate,
        "embed": _embed,
        "rerank": _rerank,
        "mine": _mine,
        "tokenize": _tokenize,
    }
    return tasks.get(job.objective, _after_one_step)(job, write_rows(folder / "rows.jsonl", records), folder)


def _generate(job: Job, rows: Path, folder: Path) -> Measurement:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=_inference_dtype(job)).to(job.device)
    started = time.perf_counter()
    records = _read(rows)
    prompts = tokenizer.apply_chat_template([record["messages"] for record in records], add_generation_prompt=True)
    order = sorted(range(len(records)), key=lambda row: len(prompts["input_ids"][row]))
    size = job.peer_batch_size or _PROMPTS_AT_ONCE
    for batch in (order[start : start + size] for start in range(0, len(order), size)):
        inputs = tokenizer.pad({"input_ids": [prompts["input_ids"][row] for row in batch]}, return_tensors="pt")
        tokens = model.generate(**inputs.to(job.device), max_new_tokens=GENERATED_TOKENS, do_sample=False)
        answers = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        for row, answer in zip(batch, answers, strict=True):
            records[row]["answer"] = answer
    write_rows(folder / "output.jsonl", records)
    return finish_measurement(job, started, [len(record["answer"]) for record in records])


def _embed(job: Job, rows: Path, folder: Path) -> Measurement:
    model = _encoder(job)
    started = time.perf_counter()
    records = _read(rows)
    vectors = model.encode([record["text"] for record in records], batch_size=job.peer_batch_size or _TEXTS_AT_ONCE)
    results = ({**record, "vector": vector.tolist()} for record, vector in zip(records, vectors, strict=True))
    write_rows(folder / "output.jsonl", results)
    return finish_measurement(job, started, vectors[:, 0].tolist())


def _rerank(job: Job, rows: Path, folder: Path) -> Measurement:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(job.model, device=job.device, model_kwargs={"dtype": _inference_dtype(job)})
    started = time.perf_counter()
    records = _read(rows)
    pairs = [(record["query"], document) for record in records for document in record["documents"]]
    scores = iter(model.predict(pairs, batch_size=job.peer_batch_size or _TEXTS_AT_ONCE).tolist())
    results = [{**record, "scores": [next(scores) for _ in record["documents"]]} for record in records]
    write_rows(folder / "output.jsonl", results)
    return finish_measurement(job, started, [result["scores"][0] for result in results])


def _mine(job: Job, rows: Path, folder: Path) -> Measurement:
    from datasets import Dataset
    from sentence_transformers.util import mine_hard_negatives

    model = _encoder(job)
    started = time.perf_counter()
    mined = mine_hard_negatives(
        Dataset.from_list(_read(rows)),
        model,
        num_negatives=MINED_NEGATIVES,
        range_max=MINED_RANGE,
        output_format="n-tuple",
        batch_size=job.peer_batch_size or _TEXTS_AT_ONCE,
        verbose=False,
    )
    write_rows(folder / "output.jsonl", mined.to_list())
    return finish_measurement(job, started, [])


def _encoder(job: Job) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(job.model, device=job.device, model_kwargs={"dtype": _inference_dtype(job)})


def _evaluate(job: Job, rows: Path, folder: Path) -> Measurement:
    trainer = _sft_trainer(job, _read(rows), folder, _language_model(job))
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
    trainer.eval_dataset = trainer.train_dataset.select(sorted(range(len(lengths)), key=lengths.__getitem__))
    started = time.perf_counter()
    trainer.evaluate()
    return finish_measurement(job, started, [])  # Its loss is a mean over batches, and so another figure.


def _tokenize(job: Job, rows: Path, folder: Path) -> Measurement:
    """Building a trainer tokenizes its rows. A first one, on one row, does the imports."""
    model = _language_model(job)
    _sft_trainer(job, _read(rows)[:1], folder, model)
    started = time.perf_counter()
    trainer = _sft_trainer(job, _read(rows), folder, model)
    return finish_measurement(job, started, [len(trainer.train_dataset)])


def _after_one_step(job: Job, rows: Path, folder: Path) -> Measurement:
    """Measure `first-step`, or the `save` or `export` that follows it."""
    from transformers import TrainerCallback

    trainer = _sft_trainer(job, _read(rows), folder, _language_model(job))
    measurements = []

    class Timer(TrainerCallback):
        def on_step_end(self, args: object, state: object, control: Any, **others: object) -> None:
            control.should_save = job.objective == "save"
            measurements.append(finish_measurement(job, process_start(), []))
            self.started = time.perf_counter()

        def on_save(self, *arguments: object, **others: object) -> None:
            measurements.append(finish_measurement(job, self.started, []))

    trainer.add_callback(Timer)
    loss = trainer.train().training_loss
    if job.objective == "export":
        started = time.perf_counter()
        (trainer.model.merge_and_unload() if job.lora else trainer.model).save_pretrained(folder / "export")
        trainer.processing_class.save_pretrained(folder / "export")
        measurements.append(finish_measurement(job, started, []))
    return replace(measurements[-1], losses=[loss])


def _language_model(job: Job) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(job.model, dtype=peer_dtype(job))


def _sft_trainer(job: Job, records: list[Record], folder: Path, model: Any) -> "SFTTrainer":
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(
        **peer_arguments(job, folder),
        per_device_train_batch_size=1,
        per_device_eval_batch_size=job.peer_batch_size or _EVALUATED_AT_ONCE,
        train_sampling_strategy="sequential",
        pad_to_multiple_of=None,
        max_length=None,
        dataset_num_proc=os.cpu_count() if len(records) >= _FEWEST_ROWS_FOR_WORKERS else None,
    )
    return SFTTrainer(model, arguments, train_dataset=Dataset.from_list(records), peft_config=peer_lora_config(job))


def _inference_dtype(job: Job) -> torch.dtype:
    return torch.bfloat16 if job.precision == "bf16" else torch.float32


def _read(path: Path) -> list[Record]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
