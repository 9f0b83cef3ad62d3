"""The benchmark compares like with like, which also makes TRL an oracle. Nothing here is timed."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from framework.benchmark.head import run_head
from framework.benchmark.job import HeadJob, Job, Measurement
from framework.benchmark.memory import run_memory
from framework.benchmark.records import read_records
from framework.benchmark.roofline import run_roofline
from framework.benchmark.summary import summarize
from framework.benchmark.synthetic import random_records, write_model
from framework.benchmark.worker import run_variant
from framework.cli import main
from tests.support import sentences
from tests.support.runs import ROWS, pairs, write_jsonl


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo", "kto"])
def test_losses_equal_trls_in_one_batch_and_in_micro_batches(kind, saved):
    # The rate is large enough that a wrong gradient would show in the next step's loss.
    job = Job(kind, saved(), batch_size=3, steps=4, precision="fp32", device="cpu", learning_rate=1e-3)
    rows = read_records(job, write_jsonl("rows.jsonl", ROWS[kind](12)))
    losses = run_variant(job, rows, Path("espalier"), "espalier").losses
    assert abs(losses[-1] - losses[0]) > 0.02
    # In micro-batches, TRL takes KTO's KL estimate within each, which is another loss.
    variants = ["trl-one-batch"] if kind == "kto" else ["trl-one-batch", "trl-micro-batches"]
    for variant in variants:
        assert run_variant(job, rows, Path("trl"), variant).losses == pytest.approx(losses, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_losses_equal_plain_transformers_on_a_random_model(kind):
    write_model("tiny", Path("model"))
    job = Job(kind, "model", 4, 3, "fp32", "cpu", peer_batch_size=2, learning_rate=1e-3)
    rows = random_records("tiny", kind, 12)
    losses = run_variant(job, rows, Path("espalier"), "espalier").losses
    assert run_variant(job, rows, Path("plain"), "transformers").losses == pytest.approx(losses, rel=1e-5)
    # Each side draws its own adapter, so with one only the first step is the same.
    job = replace(job, lora=True, steps=1)
    for variant in ("transformers", "trl-micro-batches"):
        assert run_variant(job, rows[:4], Path(variant), variant).losses[0] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.slow
def test_embedding_losses_and_accuracies_equal_the_peers(encoder):
    files = write_jsonl("known.jsonl", sentences.classed(30)), write_jsonl("asked.jsonl", sentences.classed(40))
    job = Job("embedding", encoder(), 4, 4, "fp32", "cpu", sizes=(32, 8), accuracy_files=files, learning_rate=1e-2)
    rows = read_records(job, write_jsonl("rows.jsonl", sentences.triples(15, 0)))
    espalier_run = run_variant(job, rows, Path("espalier"), "espalier")
    assert 0.75 <= espalier_run.accuracies["accuracy at 32"] < 1  # Three in four are known texts.
    for variant in ("st", "st-cached-malloc"):
        peer_run = run_variant(job, rows, Path(variant), variant)
        assert peer_run.losses == pytest.approx(espalier_run.losses, rel=1e-4)
        assert peer_run.accuracies == espalier_run.accuracies


@pytest.mark.slow
def test_a_classifiers_losses_and_accuracy_equal_the_trainers(encoder):
    file = write_jsonl("rows.jsonl", sentences.labelled(12))
    job = Job("classification", encoder(), 4, 5, "fp32", "cpu", accuracy_files=(file, file), learning_rate=1e-2)
    rows = read_records(job, file)
    ours, theirs = (run_variant(job, rows, Path(variant), variant) for variant in ("espalier", "trainer"))
    assert theirs.losses == pytest.approx(ours.losses, rel=1e-4)
    assert theirs.accuracies == ours.accuracies


@pytest.mark.slow
def test_the_command_runs_each_variant_in_a_process_of_its_own(saved, capsys):
    data = write_jsonl("rows.jsonl", pairs(4))
    options = ["--model", saved(), "--steps", "2", "--device", "cpu", "--peers", "trl-one-batch", "--json", "all.json"]
    assert main(["benchmark", "dpo", data, *options]) == 0
    assert "| trl-one-batch |" in capsys.readouterr().out
    assert json.loads(Path("all.json").read_text())["summary"]["trl-one-batch"]["loss_difference"] < 1e-4
    assert not Path("cache").exists()


def test_ratios_are_taken_within_a_round():
    espalier_runs = [Measurement(seconds, 100, [1.0, 2.0]) for seconds in (1, 10, 2)]
    peer_runs = [Measurement(seconds, 400, [1.0, loss]) for seconds, loss in ((3, 2.0), (30, 2.5), (20, 2.0))]
    assert summarize({"espalier": espalier_runs, "peer": peer_runs})["peer"] == {
        "seconds": 20,
        "peak_mib": 400,
        "speedup": 3,
        "memory_ratio": 0.25,
        "loss_difference": 0.5,
    }


@pytest.mark.parametrize("peer", ["liger-uncompiled", "plain"])
def test_the_heads_peers_compute_the_same_loss(peer):
    job = HeadJob((4, 6, 8, 50), "fp32", "cpu")
    assert run_head(job, peer).losses == pytest.approx(run_head(job, "espalier").losses, rel=1e-6)


@pytest.mark.slow
def test_memory_follows_the_tokens():
    shared_prompt, chat, long_row = run_memory("cpu", "fp32", long_row=6000).values()
    assert shared_prompt.tokens < 1500  # Sequence by sequence, it would be over 32,000.
    assert shared_prompt.mib <= 1.5 * shared_prompt.baseline_mib
    assert chat.mib <= 1.5 * chat.baseline_mib
    assert long_row.tokens == 6000
    assert long_row.mib <= long_row.baseline_mib


def test_too_few_rows(capsys):
    assert main(["benchmark", "dpo", write_jsonl("rows.jsonl", pairs(3))]) == 2
    assert "has 3 rows, and 8 steps need 16" in capsys.readouterr().err


@pytest.mark.slow
def test_a_compiled_layer_moves_little_outside_its_products():
    counts = run_roofline("qwen3-1.7b", 16_384, "bf16")
    kib = {name: count.bytes / 16_384 / 1024 for name, count in counts.items()}
    # A trace made apart from this code gave 1,312 KiB for plain transformers.
    assert kib["Plain transformers"] == pytest.approx(1312, rel=0.01)
    # A layer has seven products, each with two gradients. Around them, it must at least read and write its states.
    assert {counts[name].products for name in ("Plain transformers", "Espalier")} == {21}
    assert 300 < kib["Espalier"] <= 500
    # Frozen weights are never cast and get no gradient, and LoRA's sums happen inside the products.
    assert 300 < kib["Espalier, LoRA"] < kib["Espalier"]
    assert counts["Espalier"].graph_breaks == counts["Espalier, LoRA"].graph_breaks == 0
