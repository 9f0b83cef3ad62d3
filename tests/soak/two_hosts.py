"""Runs FSDP on two hosts, cuts their link in mid-run, and resumes: `python -m tests.soak.two_hosts`.

The hosts are network namespaces with a virtual cable between them, inside namespaces of this script's own, so it needs
`unshare`, `nsenter` and `ip`. On each host, its own name resolves to loopback.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from framework.cli import main
from tests.soak.jobs import write_job
from tests.support.ranks import ROOT
from tests.support.runs import read_log

ADDRESSES = {"first": "10.9.0.1", "second": "10.9.0.2"}
PLUGIN = """
import os, time
from pathlib import Path
from framework import HOOKS
from framework.hooks import Hook

@HOOKS.register_module()
class AwaitTheCut(Hook):
    def before_train_iter(self, trainer):
        if trainer.step == 2 and not Path("cut").exists():
            Path("ready").touch()
            while not Path("cut").exists():
                time.sleep(0.05)
"""


def shell(command):
    subprocess.run(command, shell=True, check=True)


def connect():
    shell("mount -t tmpfs tmpfs /run && ip link add cable0 type veth peer name cable1")
    for number, (host, address) in enumerate(ADDRESSES.items()):
        inside = f"ip -n {host}"
        shell(f"ip netns add {host} && ip link set cable{number} netns {host} && {inside} link set lo up")
        shell(f"{inside} addr add {address}/24 dev cable{number} && {inside} link set cable{number} up")
        names = {**ADDRESSES, host: "127.0.1.1", "localhost": "127.0.0.1"}
        Path(f"hosts-{host}").write_text("".join(f"{address} {name}\n" for name, address in names.items()))


def launch(number):
    hosts = []
    for rank, host in enumerate(ADDRESSES):
        torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr first"
        train = "-m framework train dpo.json plugins=cut.py train.hooks='[\"AwaitTheCut\"]' train.max_epochs=1"
        train += " parallel.type=FullyShardedDataParallel"
        script = f"hostname {host} && mount --bind hosts-{host} /etc/hosts && exec {torchrun} {train}"
        environment = os.environ | {"ESPALIER_SILENCE_TIMEOUT": "5", "ESPALIER_CACHE": f"cache-{host}"}
        with Path(f"{host}-{number}.log").open("w") as log:
            command = ["nsenter", f"--net=/run/netns/{host}", "unshare", "--uts", "--mount", "sh", "-c", script]
            hosts.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return hosts


def soak():
    connect()
    write_job("dpo")
    Path("cut.py").write_text(PLUGIN)
    hosts = launch(0)
    while not Path("ready").exists() and all(host.poll() is None for host in hosts):
        time.sleep(0.1)
    shell("ip -n second link set cable1 down")
    Path("cut").touch()
    started, statuses = time.monotonic(), [host.wait(200) for host in hosts]
    print(f"both hosts ended {time.monotonic() - started:.0f} s after the cut, with the statuses {statuses}")
    for host in ADDRESSES:
        log = Path(f"{host}-0.log").read_text()
        assert "and run the same command to resume" in log, log
        print(host, "says:", next(line for line in log.splitlines() if line.startswith("error")))
    assert all(statuses)
    shell("ip -n second link set cable1 up")
    assert [host.wait(200) for host in launch(1)] == [0, 0], Path("first-1.log").read_text()
    assert [line["first_step"] for line in read_log("work_dir", "start")] == [1, 3]
    assert main(["train", "dpo.json", "train.work_dir=alone", "train.max_epochs=1"]) == 0
    losses = [torch.tensor([line["loss"] for line in read_log(folder)]) for folder in ("work_dir", "alone")]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    print("the same command resumed at step 3, and gave the losses of one unbroken process")


if __name__ == "__main__":
    if not sys.argv[1:]:
        namespaces = "--user", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
        script = f'ip link set lo up && exec "$0" -m {__spec__.name} inside'
        os.execvp("unshare", ["unshare", *namespaces, "sh", "-c", script, sys.executable])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ.update(ESPALIER_CACHE="cache", PYTHONPATH=str(ROOT))
        soak()
