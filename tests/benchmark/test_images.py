"""On images, both sides train the same weights on the same pixels, and Espalier's clock misses no image."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from framework.benchmark import images, with_espalier
from framework.benchmark.image_records import random_image_rows, read_image_rows, records_for
from framework.benchmark.job import Job, Measurement
from framework.benchmark.worker import run_variant
from framework.cli import main
from framework.data.images.processor import ImageProcessor
from tests.support import seeing
from tests.support.runs import assistant, user, write_jsonl

ONE_TILE = {"do_image_splitting": False}


def job_and_records(objective, **changes):
    job = Job(objective, seeing.save("model", "idefics3"), 2, 2, "fp32", "cpu", learning_rate=1e-2)
    job = replace(job, image_options=ONE_TILE, **changes)
    return job, records_for(objective, random_image_rows(4, Path.cwd()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "changes", "variant"),
    [("sft", {"train_towers": True}, "trl-one-batch-tuned"), ("dpo", {"epochs": 2}, "trl-micro-batches")],
)
def test_losses_equal_trls(objective, changes, variant):
    job, records = job_and_records(objective, **changes)
    ours, theirs = (run_variant(job, records, Path(name), name) for name in ("espalier", variant))
    assert abs(ours.losses[-1] - ours.losses[0]) > 0.02
    assert theirs.losses == pytest.approx(ours.losses, rel=1e-4, abs=1e-6)
    assert len(ours.epoch_seconds) == len(theirs.epoch_seconds) == job.epochs
    assert not list(Path("espalier").rglob("*.safetensors"))  # A checkpoint's time would count.


@pytest.mark.slow
def test_trls_adapter_stays_out_of_frozen_towers():
    from framework.benchmark.trl_images import inputs_with_images

    layers = inputs_with_images(*job_and_records("sft", lora=True))["peft_config"].target_modules
    assert {name.split(".layers.")[0] for name in layers} == {"model.text_model"}


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["sft", "dpo", "grpo"])
def test_each_image_is_prepared_while_the_first_epochs_clock_runs(objective, monkeypatch):
    job, records = job_and_records(objective, epochs=2 if objective == "dpo" else 1)
    prepare, epochs = ImageProcessor.inputs, with_espalier.seconds_of_epochs
    moments, bounds = [], []

    def inputs(self, placed):
        moments.extend(time.perf_counter() for image in placed if image.picture.name)
        return prepare(self, placed)

    def seconds_of_epochs(job, started, step_ends):
        bounds.extend([started, step_ends[job.steps - 1]])
        return epochs(job, started, step_ends)

    monkeypatch.setattr(ImageProcessor, "inputs", inputs)
    monkeypatch.setattr(with_espalier, "seconds_of_epochs", seconds_of_epochs)
    if objective == "dpo":  # The reference pass comes earlier, and its time is added.
        from framework.engine.reference import CachedReference

        fill = CachedReference.fill

        def timed_fill(*arguments, **others):
            line = fill(*arguments, **others)
            bounds.append(time.perf_counter() - line["seconds"])
            return line

        monkeypatch.setattr(CachedReference, "fill", timed_fill)
    run_variant(job, records, Path("espalier"), "espalier")
    assert len(moments) == 4
    assert bounds[0] < min(moments) <= max(moments) < bounds[-1]


def test_a_files_rows_become_pairs_with_images_of_their_own():
    def chat(number, answer):
        return {"messages": [user("See <image>."), assistant(answer)], "images": [seeing.picture(number)]}

    pair = {"prompt": "Which?", "chosen": "c", "rejected": "d", "images": [seeing.picture(3)]}
    rows = [chat(0, "a"), chat(0, "seen"), {"messages": [user("Hi"), assistant("text")], "images": []}]
    rows = seeing.in_files([*rows, chat(1, "a"), pair], "data")
    file = write_jsonl("data/rows.jsonl", rows)
    records = records_for("dpo", read_image_rows(file, 3, Path.cwd()))
    answers = [[record[side][0]["content"][0]["text"] for side in ("chosen", "rejected")] for record in records]
    assert answers == [["a", "c"], ["a", "c"], ["c", "d"]]
    assert [part["type"] for part in records[0]["prompt"][0]["content"]] == ["text", "image", "text"]
    assert Path(records[1]["images"][0]).read_bytes() == Path("data/pictures/3-0.png").read_bytes()


def test_the_report_has_each_epoch_beside_the_fastest_peer(monkeypatch, capsys):
    def measure_in_turns(job, variants, records, rounds):
        times = [4, 1], [20, 18], [16, 19]
        tokens = (10, 20, 30) if job.objective == "grpo" else (None,) * 3
        losses = [1.0] * job.steps * job.epochs
        runs = zip(variants, times, tokens, strict=True)
        return {name: [Measurement(9, 1, losses, epoch_seconds=t, sampled_tokens=n)] for name, t, n in runs}

    monkeypatch.setattr(images, "measure_in_turns", measure_in_turns)
    assert main(["benchmark", "images", "--only", "dpo", "grpo", "--json", "all.json"]) == 0
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| dpo | 2 steps of 4 rows | 4.00 | trl-one-batch-tuned | 16.00 | 4.00x | 100% | 0e+00 |",
        "| dpo, epoch 2 | 2 steps of 4 rows | 1.00 | trl-micro-batches-tuned | 18.00 | 18.00x | 100% | 0e+00 |",
        "| grpo | 2 steps of 1 row | 4.00 | trl-one-batch-tuned | 16.00 | 4.00x | 100% | - |",
    ]
