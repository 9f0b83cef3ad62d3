"""Launches FSDP on two ranks again and again, and counts the ranks that die: `python -m tests.soak.launches [COUNT]`.

The ranks are forked after the imports, and then shut down as any interpreter does. Run it on a busy machine.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from framework.cli import main
from tests.soak.jobs import write_job
from tests.support.ranks import free_port, rank_environment

ARGUMENTS = ["train", "dpo.json", "parallel.type=FullyShardedDataParallel", "train.max_epochs=1"]


def start_rank(rank, port):
    if process := os.fork():
        return process
    os.environ.update(rank_environment(rank, 2, port), ESPALIER_CACHE="cache")
    output = os.open(f"rank{rank}.txt", os.O_WRONLY | os.O_TRUNC | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.exit(main(ARGUMENTS))


def soak(launches):
    write_job("dpo")
    failed, results = 0, set()
    for number in range(launches):
        port = free_port()
        statuses = [os.waitstatus_to_exitcode(os.wait4(rank, 0)[1]) for rank in [start_rank(r, port) for r in (0, 1)]]
        if any(statuses):
            failed += 1
            print(f"launch {number}: {statuses}", *(Path(f"rank{r}.txt").read_text()[-3000:] for r in (0, 1)), sep="\n")
            sys.stdout.flush()
        else:
            results.add(hash(Path("work_dir/output/model.safetensors").read_bytes()))
        for folder in ("work_dir", "cache"):
            shutil.rmtree(folder, ignore_errors=True)
    print(f"{failed} of {launches} launches failed, and the others gave {len(results)} different model(s)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.chdir(scratch := tempfile.mkdtemp())
    soak(int(sys.argv[1]) if sys.argv[1:] else 100)
    shutil.rmtree(scratch)
