"""What a cluster's file system and hubs ask of a run. NFS itself is not run: its late look-ups are imitated."""

import json
import os
import sqlite3
import threading
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from framework import UserError
from framework.checkpoint import CheckpointStore, open_checkpoint
from framework.checkpoint import store as store_module
from framework.core.hub import locate
from framework.core.runtime import distributed, network
from framework.data import Batch, Example, TokenSequence
from framework.models import ReferenceTable, reference_table
from tests.parallel.jobs import job, launch_jobs
from tests.support import sentences
from tests.support.runs import logged, pairs, read_log, write_jsonl


def writing(*names):
    def write(folder):
        stages.append(folder.name)
        for name in names:
            save_file({"x": torch.zeros(1)}, folder / f"{name}.safetensors")

    stages = write.stages = []
    return write


def test_no_two_saves_use_the_same_stage():
    store, write = CheckpointStore(Path("run")), writing("model")
    Path("run/.partial").mkdir(parents=True)
    for step in (1, 2):
        store.save(step, {}, write, None)
    assert len(set(write.stages)) == 2
    assert os.listdir("run") == ["checkpoints"]


def test_a_checkpoint_is_not_committed_without_a_file_that_another_rank_wrote(monkeypatch):
    listed = store_module._checksums_of_writers
    monkeypatch.setattr(store_module, "_checksums_of_writers", lambda at: listed(at) | {"model-1.safetensors": 1})
    with pytest.raises(Exception, match=r"rank 0 cannot see model-1\.safetensors"):
        CheckpointStore(Path("run")).save(1, {}, writing("model"), None)
    assert CheckpointStore(Path("run")).paths() == []


def test_a_checkpoint_with_a_gap_or_a_stray_shard_is_damaged():
    store = CheckpointStore(Path("run"))
    with pytest.raises(UserError, match=r"optimizer-1\.safetensors was never written"):
        open_checkpoint(store.save(1, {}, writing("model", "optimizer", "optimizer-2"), None))
    writing("model-1")(path := store.save(2, {}, writing("model"), None))
    with pytest.raises(UserError, match=r"model-1\.safetensors is not one of its files"):
        open_checkpoint(path)


def test_only_several_machines_wait_for_a_name(monkeypatch):
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    (late := threading.Timer(0.3, Path("late").touch)).start()
    assert not distributed.wait_for(Path("late"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert distributed.wait_for(Path("late"))
    late.join()
    monkeypatch.setattr(distributed, "SHARED_FOLDER_SECONDS", 0.1)
    assert not distributed.wait_for(Path("never"))


def row(number):
    return Example(number, "", [[TokenSequence(np.array([1, number], np.int32), np.array([False, True]))]])


def test_runs_share_reference_scores_without_locks_and_never_change_a_file(monkeypatch):
    monkeypatch.setattr(reference_table, "_MOST_PARTS", 6)
    tables = [ReferenceTable("abc", "fp32") for _ in range(2)]
    tables[0].store(Batch([row(0)]), torch.tensor([0.0]))
    first = tables[0].path.read_bytes()
    with sqlite3.connect(tables[0].path) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        for number in range(1, 5):
            tables[number % 2].store(Batch([row(number)]), torch.tensor([-1.0 * number]))
        assert ReferenceTable("abc", "fp32").has(row(0))
    assert tables[0].path.read_bytes() == first
    for number in range(5, 20):
        ReferenceTable("abc", "fp32").store(Batch([row(number)]), torch.tensor([-1.0 * number]))
    assert len(os.listdir(tables[0].path.parent)) <= 6
    assert ReferenceTable("abc", "fp32").lookup(Batch(list(map(row, range(20)))).sequences).equal(-torch.arange(20.0))


@pytest.mark.slow
def test_a_read_only_cache_is_used(make, monkeypatch, capsys):
    def refuse(*arguments, **options):
        raise PermissionError(30, "Read-only file system")

    options = {"dataset.train": write_jsonl("rows.jsonl", pairs(3))}
    make("dpo", None, options).train()
    acquire = filelock.FileLock.acquire
    monkeypatch.setattr(
        filelock.FileLock, "acquire", lambda lock, **given: (refuse if "cache" in lock.lock_file else acquire)(lock)
    )
    monkeypatch.setattr(reference_table, "sync", refuse)
    capsys.readouterr()
    (again := make("dpo", None, options)).train()
    assert "warning" not in capsys.readouterr().err
    (more := make("dpo", pairs(4))).train()
    assert [logged(trainer, "scored", "reference") for trainer in (again, more)] == [[0], [1]]
    assert "Set ESPALIER_CACHE" in capsys.readouterr().err


def test_modelscope_sends_just_the_weights_that_are_needed(hubs):
    folder = Path(sentences.save("published"))
    for name in ("consolidated.safetensors", "pytorch_model.bin", "2_Dense/pytorch_model.bin", "2_Dense/config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(name))
    hubs.publish("modelscope", "acme/tiny", folder)
    locate("acme/tiny", hub="modelscope").fetch_weights()
    sent = {name for _, name in hubs.sent if name.endswith((".bin", ".safetensors"))}
    assert sent == {"model.safetensors", "2_Dense/pytorch_model.bin"}


@pytest.mark.slow
def test_rank_0_alone_chooses_the_hub_and_asks_modelscope(root, hubs, saved, tmp_path, monkeypatch):
    jobs = {}
    for hub in ("huggingface", "modelscope"):
        hubs.publish(hub, f"acme/{hub}", saved())
        jobs[hub] = job(root, "sft", "ddp") | {"forbids_hub_on_rank": 1}
        jobs[hub]["options"]["model.name_or_path"] = f"acme/{hub}"
    jobs["modelscope"]["options"]["model.hub"] = "modelscope"
    monkeypatch.setenv("ESPALIER_TEST_HUBS", hubs.url)
    assert launch_jobs(2, jobs, tmp_path) == {}
    for hub in jobs:
        assert len(read_log(tmp_path / hub)) == 3
        assert hubs.sent.count((hub, "model.safetensors")) == 1


@pytest.mark.parametrize(
    ("own_route", "reached_at", "expected"),
    [
        (("10.0.0.2", "10.0.0.1"), "127.0.1.1", "second"),  # Another machine.
        (("127.0.0.1", "127.0.1.1"), "10.0.0.1", "first"),  # The first machine, whose name resolves to loopback.
        (("127.0.0.1", "127.0.1.1"), "127.0.1.1", None),  # There is only one.
    ],
)
def test_gloo_gets_the_interface_that_leads_to_the_other_machines(own_route, reached_at, expected, monkeypatch):
    addresses = {"lo": "127.0.0.1", "first": "10.0.0.1", "second": "10.0.0.2"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(network, "_route_to", lambda host: own_route if host == "master" else (host, host))
    monkeypatch.setenv("MASTER_ADDR", "master")
    (store := torch.distributed.HashStore()).set("address/1", reached_at)
    assert network.interface_towards_peers(store, 0, 2) == expected
