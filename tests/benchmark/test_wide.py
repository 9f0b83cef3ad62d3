"""Both sides of each task in the wide benchmark do the same work. Nothing here is timed."""

import json
from pathlib import Path

import pytest

from framework.benchmark.episodes import TURNS, write_brief_model
from framework.benchmark.features import FEATURES, numbered
from framework.benchmark.job import TASKS, Job
from framework.benchmark.records import read_pairs
from framework.benchmark.wide import wide_table
from framework.benchmark.worker import run_variant
from tests.support import sentences
from tests.support.runs import pairs, write_jsonl


def both_sides(job):
    source = numbered(read_pairs(write_jsonl("pairs.jsonl", pairs(8))), 64)
    records = [FEATURES[job.objective].record(source, index) for index in range(job.batch_size)]
    for name in ("own", "peer"):
        Path(name).mkdir()
    return run_variant(job, records, Path("own"), "espalier"), run_variant(job, records, Path("peer"), "peer")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["embed", "rerank", "tokenize", "first-step", "save", "export"])
def test_both_sides_of_a_task_give_the_same_figures(task, saved, encoder):
    model = saved()
    if task == "embed":
        model = "embedder"
        sentences.peer(encoder()).save(model)
    elif task == "rerank":
        model = scorer()
    own, peer = both_sides(Job(task, str(model), 12, 1, "fp32", "cpu"))
    assert own.losses
    assert own.losses == pytest.approx(peer.losses, rel=1e-4, abs=1e-6)
    if task in ("save", "export"):
        assert all(any(Path(side).rglob("model.safetensors")) for side in ("own", "peer"))


def scorer():
    from sentence_transformers import CrossEncoder

    CrossEncoder(str(sentences.save_for_pairs(Path("encoder"))), num_labels=1).save_pretrained("scorer")
    return "scorer"


@pytest.mark.slow
def test_both_sides_play_every_turn_of_an_episode(saved):
    write_brief_model(saved(), Path("brief"))
    settings = json.loads(Path("brief/generation_config.json").read_text())
    settings["eos_token_id"] += range(60, 200)  # A random model writes no sentences.
    Path("brief/generation_config.json").write_text(json.dumps(settings))
    config = json.loads(Path("brief/config.json").read_text())
    Path("brief/config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    job = Job("episodes", "brief", 1, 1, "fp32", "cpu", peer_batch_size=8)
    records = [{"prompt": [{"role": "user", "content": "the plan"}]}]
    for variant in ("espalier", "trl-micro-batches"):
        assert 8 * TURNS < run_variant(job, records, Path(variant), variant).sampled_tokens < 8 * TURNS * 10
    (rollouts,) = Path("espalier/run/rollouts").glob("*.jsonl")
    assert {len(json.loads(line)["turns"]) for line in rollouts.read_text().splitlines()} == {TURNS}


def test_pairs_that_come_again_differ_from_all_before():
    source = read_pairs(write_jsonl("pairs.jsonl", pairs(3)))
    records = numbered(source, 10)
    assert records[:3] == source
    assert len({json.dumps(record["chosen"]) + json.dumps(record["prompt"]) for record in records}) == 10


def test_every_task_is_a_feature_and_the_table_takes_the_fastest_peer():
    assert set(TASKS) < set(FEATURES)
    summary = {
        "espalier": {"seconds": 1.0},
        "st-malloc": {"seconds": 3.0, "speedup": 3.0, "memory_ratio": 0.5},
        "st-tuned": {"seconds": 2.0, "speedup": 2.0, "memory_ratio": 0.9, "loss_difference": 1e-7},
    }
    last = wide_table({"embed": {"8 rows": summary}}).splitlines()[-1]
    assert last == "| embed | 8 rows | 1.00 | st-tuned | 2.00 | 2.00x | 90% | 1e-07 |"
